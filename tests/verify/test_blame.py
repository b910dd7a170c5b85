from imexd.common.problem import Problem
from imexd.verify.blame import Fault, Findings, explain

REFUSED = Fault("cuMemImportFromShareableHandle", "400 INVALID_HANDLE")
HANG = Fault("import", "hang")


def rack(size=18, per_node=1):
    return [Findings(rank, f"n{rank // per_node}", "clique") for rank in range(size)]


def cut(ranks, one, others, fault=REFUSED):
    for other in set(others) - {one}:
        ranks[one].imports[other] = ranks[other].imports[one] = fault


def blamed(ranks):
    return [(problem.code, *problem.nodes) for problem in explain(ranks, len(ranks))]


def test_one_bad_node_of_18_is_one_problem():
    ranks = rack()
    cut(ranks, 7, range(18))
    assert blamed(ranks) == [("import-failed", "n7")]


def test_a_node_with_several_ranks_is_named_once():
    ranks = rack(12, per_node=4)
    for rank in range(4, 8):
        cut(ranks, rank, [*range(4), *range(8, 12)])
    assert blamed(ranks) == [("import-failed", "n1")]


def test_a_cut_link_names_both_ends_beside_a_bad_node():
    ranks = rack()
    cut(ranks, 7, range(18))
    cut(ranks, 1, [3])
    assert blamed(ranks) == [("import-failed", "n7"), ("import-failed", "n1", "n3")]


def test_two_bad_nodes_keep_their_own_causes():
    ranks = rack()
    cut(ranks, 2, range(18), Fault("cuMemImportFromShareableHandle", "800 NOT_PERMITTED"))
    cut(ranks, 7, range(18))
    assert blamed(ranks) == [("channel-differs", "n2"), ("import-failed", "n7")]


def test_a_hang_is_the_exporters_if_others_hang_on_it_too():
    ranks = rack(3)
    ranks[0].imports[2] = HANG
    assert blamed(ranks) == [("cuda-hang", "n0")]
    ranks[1].imports[2], ranks[2].imports[0] = HANG, HANG
    assert blamed(ranks) == [("cuda-hang", "n2")]


def test_a_hang_of_two_importers_on_one_exporter_is_the_exporters():
    ranks = rack(3)
    ranks[0].imports[2] = ranks[1].imports[2] = HANG
    assert blamed(ranks) == [("cuda-hang", "n2")]


def test_failures_with_a_node_that_has_its_own_problem_add_nothing():
    ranks = rack()
    for rank in (0, 5, 9, 10):
        cut(ranks, rank, range(18))
    ranks[0].clique = ranks[5].clique = "other"
    ranks[9].fabric_problem = Problem("fabric-degraded", "Route Unhealthy")
    ranks[10].left = True
    assert blamed(ranks) == [
        ("fabric-degraded", "n9"),
        ("rank-missing", "n10"),
        ("clique-split", "n0", "n5"),
    ]


def test_the_same_fault_everywhere_is_one_problem():
    ranks = rack(3)
    for rank in ranks:
        rank.fault = Fault("cuInit", "802 SYSTEM_NOT_READY")
    assert blamed(ranks) == [("fabric-pending", "n0", "n1", "n2")]
