import pytest
from hypothesis import given
from hypothesis import strategies as st

from imexd.nvidia.fabric.pasted import judge_hosts, overall
from imexd.nvidia.fabric.verdict import judge
from imexd.sim.nvidia_smi import report

UUID, ZERO = "0badcafe-0001-4002-8003-00000000beef", "00000000-0000-0000-0000-000000000000"
CLIQUE = f"{UUID}.17"
IDS = f"    CliqueId : 17\n    ClusterUUID : {UUID}\n"


def smi(mode, *arguments, clique=CLIQUE):
    return report(list(arguments or ["-q"]), mode, clique, "580.95.05", "7")


def grep(text, *words):
    return "".join(line for line in text.splitlines(True) if any(word in line for word in words))


def outcome(reading):
    return reading.clique or reading.verdict.value


def outcomes(text):
    return {host: outcome(reading) for host, reading in judge_hosts(text.encode()).items()}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("GPU Fabric GUID : 0x1\n--\n Fabric\n State : In Progress\n Status : N/A", "pending"),
        ("Fabric\n State : Completed\n Status : Insufficient Resources", "error"),
        ("Fabric\n State : N/A", "no-fabric"),
        (f"State : In Progress\n{IDS}State : Completed", "pending"),
        (IDS * 4, CLIQUE),
        (f"CliqueId: 17\nClusterUUID: {UUID}\nSummary: Healthy", CLIQUE),
        (f"41:   CliqueId : 17\n42-   ClusterUUID : {UUID}", CLIQUE),
        (IDS + IDS.replace("17", "18"), "error"),
        (grep(smi("fabric"), "Stat", "Cl"), CLIQUE),
        (grep(smi("no-fabric"), "Stat", "Cl"), "no-fabric"),
        (grep(smi("absent"), "Stat", "Cl"), "no-fabric"),
        (grep(smi("fabric"), "GPU 0", "Attached", "Cl"), CLIQUE),
        (grep(smi("fabric", "-q", "-x"), "<cl"), CLIQUE),
        ("$ nvidia-smi -q -i 0\n" + smi("fabric").partition("GPU 00000009")[0], CLIQUE),
        (smi("fabric").partition("GPU 00000009")[0], "error"),
        (f"{UUID}, 17\n" * 4, CLIQUE),
        (f"17,{UUID}", CLIQUE),
        (f"Completed, Success, {UUID}, 17", CLIQUE),
        (f"Completed, Success, {ZERO}", "no-fabric"),
        (f"Index;Fabric ClusterUuid;Fabric CliqueId\n--;--;--\n0;{UUID};17\n;;", CLIQUE),
        ("In Progress, [N/A]", "pending"),
        (f"index, fabric.clusterUuid, fabric.cliqueId\n0, {UUID}, 17\nroot@a:~#", CLIQUE),
    ],
    ids=lambda value: value[:30],
)
def test_an_excerpt_gets_the_verdict_that_its_fields_decide(text, wanted):
    assert outcomes(text) == {"": wanted}


@pytest.mark.parametrize(
    ("text", "missing"),
    [
        ("Fabric\n State : Completed\n Status : Success", "CliqueId and ClusterUUID"),
        ("Fabric\n State : Comp", "State"),
        (f"ClusterUUID : {UUID}", "CliqueId"),
        (f"{IDS}CliqueId : 17", "State, Status and ClusterUUID"),
        (f"0, {UUID}, 17", "CliqueId"),
        ("[N/A], [N/A]", "State and Status"),
        (f"{ZERO}, 0", "State and Status"),
        (grep(smi("in-progress"), "Cl"), "State and Status"),
    ],
)
def test_otherwise_the_missing_field_is_named(text, missing):
    assert judge_hosts(text.encode())[""].finding.cause.endswith(f"Fabric's {missing}")


@pytest.mark.parametrize("mode", ["fabric", "failed", "in-progress", "no-fabric"])
def test_an_excerpt_that_is_cut_anywhere_gives_no_other_verdict(mode):
    whole = smi(mode)
    block = whole[whole.index("    Fabric") : whole.index("        Health")]
    found = {outcomes(block[:size])[""] for size in range(len(block))}
    assert found == {"error", outcome(judge(whole.encode()))}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("style", ["--format=csv", "--format=csv,noheader"])
@pytest.mark.parametrize("whole", [smi("fabric"), smi("fabric", "-q", "-x"), IDS * 4], ids=len)
def test_a_transcript_is_judged_by_the_command_that_shows_the_ids(whole, style, order):
    query = "--query-gpu=fabric.state,fabric.status"
    parts = f"$ nvidia-smi {query} {style}\n{smi('fabric', query, style)}", f"$ more\n{whole}"
    reading = judge_hosts("".join(parts[::order]).encode())[""]
    assert (reading.clique, len(reading.gpus)) == (CLIQUE, 4)


def test_the_table_of_ctl_is_named_with_what_to_run():
    table = "Nodes:\nNode #0  * 10.0.0.1 *  - READY\nNode #1  - 10.0.0.2  - UNAVAILABLE  - Version:"
    finding = judge_hosts(table.encode())[""].finding
    assert "`nvidia-imex-ctl -N`" in finding.cause
    assert finding.cause.endswith("In it, 10.0.0.2 is UNAVAILABLE")
    assert "imexd observe --once" in finding.fix


def test_the_supervisor_still_takes_no_excerpt():
    assert judge(IDS.encode()).verdict == "error"


def pdsh(hosts):
    """Interleaved, as the lines arrive."""
    lines = [
        (n, f"{host}: {line}\n")
        for host, text in hosts.items()
        for n, line in enumerate(text.splitlines())
    ]
    return "".join(line for _, line in sorted(lines))


def dshbak(hosts):
    return "".join(f"{'-' * 16}\n{host}\n{'-' * 16}\n{text}" for host, text in hosts.items())


def ansible(hosts):
    return "".join(f"{host} | CHANGED | rc=0 >>\n{text}" for host, text in hosts.items())


@pytest.mark.parametrize("tool", [pdsh, dshbak, ansible])
@pytest.mark.parametrize("form", [["-q"], ["-q", "-x"], ["--format=csv,noheader"]])
def test_each_host_gets_its_own_verdict(tool, form):
    hosts = {
        "a": smi("fabric", *form),
        "b": smi("fabric", *form, clique=f"{UUID}.2"),
        "c": smi("in-progress", *form),
        "d": "No devices were found\n",
    }
    wanted = {"a": CLIQUE, "b": f"{UUID}.2", "c": "pending", "d": "error"}
    assert outcomes("head:~$ run it\n" + tool(hosts)) == wanted


def test_a_rack_is_in_a_clique_only_if_every_host_is():
    rack = pdsh({"a": IDS, "b": IDS})
    together, apart, silent = (
        overall(judge_hosts((rack + more).encode()))
        for more in ("", f"c: {UUID}, 2", "pdsh@head: c: ssh exited with exit code 255")
    )

    assert (together.clique, together.warning, len(together.gpus)) == (CLIQUE, None, 2)
    assert (apart.clique, apart.warning.code) == (None, "fabric-split")
    assert (silent.verdict, silent.finding.cause[:8]) == ("error", "c: error")


@pytest.mark.parametrize(
    ("line", "limit"),
    [(f"{UUID}, 17\n", "128 GPUs"), (IDS, "128 GPUs"), (f"h{{}}: {UUID}, 17\n", "1024 hosts")],
)
def test_too_much_is_refused(line, limit):
    text = "".join(line.format(n) for n in range(1025))
    assert limit in judge_hosts(text.encode())[""].finding.cause


PIECES = [UUID, "a: ", "\n", ",", " : ", "-" * 12, "Fabric", "State", "Completed", "7", "\x1b", "²"]


@given(st.lists(st.sampled_from([*PIECES, "fabric.cliqueId", IDS]), max_size=20).map("".join))
def test_any_paste_gives_printable_findings(text):
    hosts = judge_hosts(text.encode())
    assert "".join([str(overall(hosts).finding), *hosts]).isprintable()


def test_the_pasted_samples_and_the_real_captures_get_their_verdicts(samples):
    clique = "3d6f0b52-8c1a-4e77-9b20-5a4c7e19d803.7"
    assert {path.stem: outcomes(path.read_text()) for path in samples.glob("pasted/*")} == {
        "csv-ids-no-header": {"": clique},
        "gb200-all-na": {"": "no-fabric"},
        "grep-in-progress": {"": "pending"},
        "pdsh-blocks": {"tray-01": clique},
        "pdsh-ids": {"tray-01": clique},
    }
    for path in samples.glob("smi/*"):
        assert judge_hosts(path.read_bytes()) == {"": judge(path.read_bytes())}, path.name
