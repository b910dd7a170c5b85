"""From each node's incidents, by way of its published digest, to the rack's timeline."""

import json

from hypothesis import given
from hypothesis import strategies as st

from imexd.common.problem import Problem
from imexd.common.records import compact
from imexd.nvidia.imex.links import Link, fault
from imexd.policy.incidents import Incidents
from imexd.report.domain.pods import PlacedNode
from imexd.report.domain.timeline import merge, of_nodes
from imexd.status import digest

NAMES = [f"n{n:02}" for n in range(18)]
CRASH = Problem("imex-exited", "nvidia-imex was killed by SIGKILL")


class Rack:
    def __init__(self):
        self.nodes = {name: Incidents() for name in NAMES}

    def suffer(self, names, faults, start, end=None):
        for delay, name in enumerate(names):
            self.nodes[name].follow(faults, start + delay)
            if end:
                self.nodes[name].follow([], end + delay)

    def lines(self, since=0):
        packed = {n: json.loads(compact(digest.pack(k.entries))) for n, k in self.nodes.items()}
        self.found = merge([(n, i) for n in NAMES for i in digest.unpack(packed[n])], since)
        return [(line["code"], *line["nodes"], len(line["seen_by"])) for line in self.found]


def test_a_crash_that_17_nodes_saw_is_one_line():
    rack = Rack()
    rack.suffer(NAMES[:1], [CRASH], 1000, 1060)
    rack.suffer(NAMES[1:], [fault(Link.DOWN, ["n00"])], 1006, 1062)

    assert rack.lines() == [("imex-exited", "n00", 17)]
    assert (rack.found[0]["at"], rack.found[0]["ended_at"]) == (1000, 1060)
    assert (rack.lines(since=1050), rack.lines(since=1200)) == ([("imex-exited", "n00", 17)], [])


def test_a_node_that_is_cut_off_accuses_nobody():
    rack = Rack()
    rack.suffer(NAMES[:1], [Problem("cut-off", "alone"), fault(Link.UNREACHABLE, NAMES[1:])], 1000)
    rack.suffer(NAMES[1:], [fault(Link.UNREACHABLE, ["n00"])], 1000)
    assert rack.lines(since=9000) == [("cut-off", "n00", 17)]


def test_a_broken_pair_is_one_line():
    rack = Rack()
    rack.suffer(["n03"], [fault(Link.UNREACHABLE, ["n05"])], 1000, 1100)
    rack.suffer(["n05"], [fault(Link.UNREACHABLE, ["n03"])], 1004, 1100)
    assert rack.lines() == [("peer-unreachable", "n03", "n05", 0)]


def test_nodes_that_lose_power_together_are_one_line_and_a_later_loss_another():
    rack = Rack()
    rack.suffer(NAMES[2:], [fault(Link.UNREACHABLE, ["n00", "n01"])], 1000, 1300)
    rack.suffer(NAMES[1:], [digest.absence("n00")], 5000)

    assert rack.lines() == [("peer-unreachable", "n00", "n01", 16), ("peer-absent", "n00", 17)]
    assert rack.found[1]["cause"] == "the pod on n00 was deleted or ended, and IMEX with it"


def test_a_pod_that_stays_away_goes_on_whatever_came_just_before_or_one_witness_says():
    rack = Rack()
    rack.suffer(NAMES[1:5], [fault(Link.DOWN, ["n00"])], 1000, 1010)
    rack.suffer(NAMES[1:5], [digest.absence("n00")], 1010)
    rack.suffer(NAMES[1:2], [], 1100)
    assert (rack.lines(), rack.found[0]["ended_at"]) == ([("peer-absent", "n00", 4)], None)


def test_a_new_pods_own_fault_does_not_hide_in_the_old_ones_absence():
    rack = Rack()
    rack.suffer(NAMES[1:3], [digest.absence("n00")], 1000, 1010)
    rack.suffer(NAMES[1:3], [fault(Link.UNREACHABLE, ["n00"])], 1020)
    assert rack.lines() == [("peer-absent", "n00", 2), ("peer-unreachable", "n00", 2)]


def test_the_same_fault_of_many_nodes_is_one_line_and_explains_no_lost_link():
    rack = Rack()
    for n, name in enumerate(NAMES):
        rack.nodes[name].note(Problem("import-failed", f"IMEX logged: handle 0x{n}f"), 1000 + n)
    rack.suffer(NAMES[1:], [fault(Link.DOWN, ["n00"])], 1020)
    assert rack.lines() == [("import-failed", *NAMES, 0), ("peer-down", "n00", 17)]


def test_a_peers_flapping_is_never_news_and_pushes_out_nothing_of_the_nodes_own():
    kept = Incidents()
    kept.note(CRASH, 1000)
    before = digest.news(kept.entries)
    for flap in range(40):
        kept.follow([fault(Link.UNREACHABLE, [NAMES[flap % 18]])], 2000 + 200 * flap)
        assert digest.news(kept.entries) == before

    packed = digest.pack(kept.entries)
    assert [row[3] for row in packed["rows"]] == ["imex-exited"] + ["peer-unreachable"] * 12
    assert packed["whole_since"] == 2000 + 200 * 28


def test_an_hour_of_import_errors_is_news_ten_times_at_most():
    kept, news = Incidents(), set()
    for second in range(3600):
        kept.note(Problem("import-failed", "IMEX logged: it failed"), 1000 + second)
        news.add(str(digest.news(kept.entries)))
    assert 6 <= len(news) <= 10


def test_the_digest_stays_small():
    kept = Incidents()
    for n in range(100):
        faults = [Problem("imex-exited", "x" * 900), fault(Link.DOWN, [f"gb200-rack12-tray{n}"])]
        kept.follow(faults, 1.8e9 + 1000 * n)
        kept.follow([], 1.8e9 + 1000 * n + 300)
    assert len(compact(digest.pack(kept.entries))) < 1700


ANYTHING = st.none() | st.integers() | st.text() | st.sampled_from(["peer-down", "cut-off", "{0}"])
ROW = st.tuples(st.integers(), st.integers(), st.integers(), ANYTHING, ANYTHING).map(list)


@given(st.lists(ROW | st.lists(ANYTHING) | ANYTHING))
def test_a_damaged_digest_gives_only_printable_lines(rows):
    for line in merge([("a", each) for each in digest.unpack({"rows": rows})], 0):
        assert (line["code"] + line["cause"]).isprintable()


def test_incidents_that_0_2_stored_without_their_nodes_still_show():
    old = {"at": 1000, "ended_at": 1009, "code": "peer-down", "cause": "on a and {b}", "count": 1}
    for incidents in (digest.well_formed([old]), digest.unpack(digest.pack([old]))):
        (line,) = merge([("n00", each) for each in incidents], 0)
        assert (line["nodes"], line["cause"]) == (["n00"], "on a and {b}")


def test_the_rows_that_0_2_publishes_name_their_nodes():
    (incident,) = digest.unpack({"rows": [[1000, 9, 1, "peer-down", "a, b, c and 5 more"]]})
    assert incident["nodes"] == ["a", "b", "c"]


def timeline(rack, job=()):
    nodes = [PlacedNode(name, incidents=kept.entries) for name, kept in rack.nodes.items()]
    return [(each["code"], each["ends_jobs"]) for each in of_nodes(nodes, 0, job)["incidents"]]


def test_a_killed_imex_comes_before_the_import_errors_that_were_logged_first():
    rack = Rack()
    rack.nodes["n02"].note(Problem("import-failed", "an earlier job"), 500)
    rack.nodes["n01"].note(Problem("import-failed", "IMEX logged it"), 999)
    rack.suffer(["n00"], [CRASH], 1000, 1002)
    assert timeline(rack) == [
        ("import-failed", False),
        ("imex-exited", True),
        ("import-failed", False),
    ]


def test_a_jobs_timeline_has_what_anybody_saw_of_its_nodes_and_nothing_else():
    rack = Rack()
    rack.suffer(["n09"], [CRASH], 1000, 1002)
    rack.suffer(["n08", "n09"], [digest.absence("n01")], 2000, 2001)
    for one, other in (("n00", "n05"), ("n05", "n00")):
        rack.suffer([one], [fault(Link.UNREACHABLE, [other])], 3000, 3100)

    assert timeline(rack, ["n00", "n01"]) == [("peer-absent", True)]
    assert timeline(rack, ["n00", "n05"]) == [("peer-unreachable", None)]
