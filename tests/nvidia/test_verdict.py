import json

import pytest

from imexd.nvidia.fabric.verdict import Verdict, judge
from imexd.sim.nvidia_smi import report

UUID = "0badcafe-0001-4002-8003-00000000beef"
CLIQUE, ZERO = f"{UUID}.0", "00000000-0000-0000-0000-000000000000"
FORMATS = {"text": ["-q"], "xml": ["-q", "-x"], "csv": ["--format=csv"]}
SAVED_AS = {
    "clean": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "prompt": lambda text: (
        f"root@tray:~# nvidia-smi --query-gpu=fabric.state\n{text}root@tray:~# ".encode()
    ),
    "indented": lambda text: "".join(f"    {line}\n" for line in text.splitlines()).encode(),
    "quoted": lambda text: "".join(f"> {line}\n" for line in text.splitlines()).encode(),
    "fenced": lambda text: f"```\n{text}```\n".encode(),
    "double-spaced": lambda text: text.replace("\n", "\n\n").encode(),
    "no-final-newline": lambda text: text.rstrip().encode(),
}


def output(mode, form="text", clique=CLIQUE):
    return report(FORMATS[form], mode, clique, "580.95.05", "7")


def rows(*fabrics):
    return "\n".join(
        ["fabric.state, fabric.status, fabric.cliqueId, fabric.clusterUuid", *fabrics]
    ).encode()


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("mode", "verdict"),
    [
        ("fabric", "fabric"),
        ("degraded", "fabric"),
        ("no-fabric", "no-fabric"),
        ("absent", "no-fabric"),
        ("in-progress", "pending"),
        ("failed", "error"),
        ("lost", "error"),
    ],
)
def test_every_format_gives_the_verdict_however_it_was_saved(form, mode, verdict):
    for name, save in SAVED_AS.items():
        reading = judge(save(output(mode, form)))
        wanted = (verdict, CLIQUE if verdict == "fabric" else None, 4)
        assert (reading.verdict, reading.clique, len(reading.gpus)) == wanted, name


@pytest.mark.parametrize("form", ["text", "xml"])
@pytest.mark.parametrize("mode", ["fabric", "no-fabric", "absent"])
def test_output_cut_off_anywhere_is_an_error(form, mode):
    whole = output(mode, form)
    end = whole.rindex("Processes" if form == "text" else ">")
    assert {judge(whole[:size].encode()).verdict for size in range(end)} == {Verdict.ERROR}


def test_a_cut_off_row_or_excerpt_is_never_no_fabric():
    row = f"Completed, Success, 0, {UUID}"
    assert {judge(rows(row[:size])).verdict for size in range(len(row))} == {Verdict.ERROR}
    excerpt = f"Fabric\n State : Completed\n Status : Success\n CliqueId : 0\n ClusterUUID : {UUID}"
    assert {judge(excerpt[:size].encode()).verdict for size in range(len(excerpt))} == {
        Verdict.ERROR
    }
    assert judge(excerpt.encode()).clique == CLIQUE


@pytest.mark.parametrize(
    ("fabrics", "verdict"),
    [
        ([f"Completed, Success, 1, {UUID}", f"Completed, Success, 2, {UUID}"], "error"),
        ([f"Completed, Success, 1, {UUID}", f"Completed, Success, 0, {ZERO}"], "error"),
        ([f"Completed, Success, 1, {UUID}", "[N/A], [N/A], [N/A], [N/A]"], "fabric"),
        ([f"Completed, Success, 1, {UUID}", "In Progress, [N/A], [N/A], [N/A]"], "pending"),
        ([f"Completed, Success, 1, {UUID}", f"Completed, Success, 1, {UUID.upper()}"], "fabric"),
        ([f"Completed, Success, [N/A], {UUID}"], "error"),
        (["[GPU requires reset], [N/A], [N/A], [N/A]"], "error"),
    ],
)
def test_the_gpus_of_a_node_must_agree(fabrics, verdict):
    assert judge(rows(*fabrics)).verdict == verdict


def test_old_drivers_print_less_and_have_no_fabric():
    head = "Attached GPUs : 1\nGPU 00000000:01:00.0\n    Addressing Mode : Unknown Error\n"
    for block in ("", "    Fabric\n        State : Completed\n        Status : Success\n"):
        assert judge(f"{head}{block}    Processes : None\n".encode()).verdict == "no-fabric"


def test_an_error_for_one_gpu_outweighs_the_report_on_the_others():
    lost = "Unable to determine the device handle for GPU3: Unknown Error\n"
    assert "GPU3" in judge((lost + output("fabric")).encode()).finding.cause


def test_a_process_name_cannot_spoil_the_xml_and_entities_are_not_expanded():
    xml = output("fabric", "xml")
    assert judge(xml.replace("<processes>", "<processes>a & <b \x01").encode()).clique == CLIQUE
    bomb = '<!DOCTYPE x [<!ENTITY a "Completed">]>' + xml.replace("Completed", "&a;")
    assert judge(bomb.encode()).verdict == "error"


@pytest.mark.parametrize("form", ["text", "xml"])
def test_tray_driver_and_health_are_read(form):
    reading = judge(output("degraded", form).encode())
    assert (reading.tray, reading.driver, reading.gpus[0]["degraded"]) == (7, "580.95.05", True)
    assert not judge(output("fabric", form).encode()).gpus[0]["degraded"]


@pytest.mark.parametrize("form", ["text", "xml"])
@pytest.mark.parametrize(("job", "in_use"), [("", False), ("visible", True), ("hidden", True)])
def test_a_job_shows_even_where_its_processes_do_not(form, job, in_use):
    said = report(FORMATS[form], "fabric", CLIQUE, "580.95.05", "7", job=job)
    assert judge(said.encode()).in_use is in_use


def test_gpus_are_idle_only_if_each_says_so():
    idle = output("fabric", "xml")

    def in_use(old, new):
        return judge(idle.replace(old, new, 1).encode()).in_use

    assert in_use("<used>1 MiB", "<used>Insufficient Permissions") is None
    assert in_use("<processes>", "<processes><process_info><type>C</type></process_info>") is True
    assert in_use("<processes>", "<processes><process_info><type>G</type></process_info>") is False
    assert judge(output("fabric", "csv").encode()).in_use is None


def test_the_real_captures_of_idle_data_center_gpus_show_no_job(samples):
    found = {path.name[:-4]: judge(path.read_bytes()).in_use for path in samples.glob("smi/*")}
    idle = "gb200-580-completed", "h100-570-zero-uuid", "a100-535-mig-na", "h200-590-mig-zero-uuid"
    assert {found[name] for name in idle} == {False}
    assert found["rtx4090-535-unknown-error-field"] is True


@pytest.mark.parametrize(
    ("mode", "change", "code", "blocks"),
    [
        ("degraded", (), "fabric-degraded", True),
        ("misconfigured", (), "fabric-degraded", True),
        ("unassigned", (), "fabric-degraded", True),
        ("low-bandwidth", (), "fabric-degraded", False),
        ("fabric", ("progress>False", "progress>True"), "fabric-degraded", False),
        ("fabric", ("unhealthy>False", "unhealthy>Unknown Error"), "fabric-degraded", False),
        ("low-bandwidth", ("Limited Capacity", "Unhealthy"), "fabric-degraded", True),
        ("low-bandwidth", ("action>None", "action>Reset"), "gpu-recovery", True),
        ("fabric", ("<state>Completed", "<state>N/A"), "fabric-missing", True),
        ("all-na", (), "fabric-missing", False),
        ("lost", (), "fabric-failed", True),
        ("in-progress", (), "fabric-pending", True),
    ],
)
def test_only_what_fails_a_job_blocks_it(mode, change, code, blocks):
    """The change is made on the last GPU alone."""
    old, new = change or ("<fabric>", "<fabric>")
    reading = judge(new.join(output(mode, "xml").rsplit(old, 1)).encode())
    problem = reading.warning or reading.finding
    assert (problem.code, problem.blocks) == (code, blocks)


def test_real_captures_get_their_verdict_however_they_were_saved(samples):
    for name, wanted in json.loads((samples / "smi/expected.json").read_text()).items():
        for how, save in SAVED_AS.items():
            found = judge(save((samples / "smi" / name).read_text())).as_json()
            assert {key: found[key] for key in wanted} == wanted, (name, how)


@pytest.mark.parametrize("form", ["text", "xml"])
@pytest.mark.parametrize(
    ("mode", "action", "code", "words"),
    [
        ("fabric", "None", None, ""),
        ("no-fabric", "N/A", None, ""),
        ("absent", "Unknown Error", None, ""),
        ("all-na", "None", "fabric-missing", "GB200 normally has one"),
        ("degraded", "None", "fabric-degraded", "Route Unhealthy: True instead of False"),
        ("misconfigured", "None", "fabric-degraded", "Incorrect Configuration: "),
        ("unassigned", "None", "fabric-degraded", "Partition Assigned: False"),
        ("degraded", "Node Reboot", "gpu-recovery", "'Node Reboot'"),
        ("fabric", "Recover IMEX Domain", "gpu-recovery", "once a new IMEX runs"),
    ],
)
def test_a_good_verdict_can_come_with_a_warning(form, mode, action, code, words):
    said = report(FORMATS[form], mode, CLIQUE, "580.95.05", "7", action, padded=True)
    reading = judge(said.encode())

    assert reading.verdict in (Verdict.FABRIC, Verdict.NO_FABRIC)
    assert (reading.warning and reading.warning.code) == code
    assert words in str(reading.warning)


def test_only_the_real_captures_of_sick_gpus_get_a_warning(samples):
    paths = [*samples.glob("smi/*"), samples / "pasted/gb200-all-na.xml"]
    warnings = {path.name: judge(path.read_bytes()).warning for path in paths}
    assert {name: warning.code for name, warning in warnings.items() if warning} == {
        "gb200-580-route-unhealthy-mock.xml": "fabric-degraded",
        "gb200-all-na.xml": "fabric-missing",
    }


@pytest.mark.parametrize(
    ("head", "gpu", "tail"),
    [
        ("<nvidia_smi_log>", "<gpu/>", "</nvidia_smi_log>"),
        ("", "GPU 00000000:01:00.0\nProcesses : None\n", ""),
        ("", "Fabric\nState : N/A\nStatus : N/A\nCliqueId : N/A\nClusterUUID : N/A\n", ""),
        ("", "[N/A], [N/A], [N/A], [N/A]\n", ""),
    ],
)
def test_gpus_past_the_limit_are_refused_in_every_format(head, gpu, tail):
    assert len(judge(f"{head}{gpu * 128}{tail}".encode()).gpus) == 128
    assert "limit of 128 GPUs" in judge(f"{head}{gpu * 129}{tail}".encode()).finding.cause
    assert judge(f"{head}{gpu * (2**23 // len(gpu))}{tail}".encode()).finding.code == "too-large"
