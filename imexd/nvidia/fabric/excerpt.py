"""Judge a part of a report, such as grep leaves, as far as its fields decide."""

import re

from imexd.common.problem import ImexdError
from imexd.common.text import listed
from imexd.nvidia.fabric.parse import Gpu, Report, add_gpu, is_absent, key_of
from imexd.nvidia.fabric.verdict import ERROR_TEXT, UUID, Reading, Verdict, judge_report

KEYS = {"state": "State", "status": "Status", "cliqueid": "CliqueId", "clusteruuid": "ClusterUUID"}
_STATES = ("completed", "in progress", "not started")  # no other block's State has these
_ELEMENT = re.compile(r"<(\w{1,40})>([^<]*)")
_COLUMN = re.compile(r"fabric[. _](state|status|clique.?id|cluster.?uuid)", re.IGNORECASE)
_ANY_FIELD = re.compile("|".join(["fabric", "n/a", *KEYS, *_STATES, UUID.pattern]))
_LONGEST_ROW = 20_000  # a CSV header with all of nvidia-smi's fields has 7,000 characters
Field = tuple[str, str]


def judge(lines: list[str]) -> Reading | None:
    """None if it has no fabric field, or is the start of a whole report."""
    text = "\n".join(lines).lower()
    if "<nvidia_smi_log" in text or not _ANY_FIELD.search(text):
        return None
    lines = [line for line in lines if len(line) <= _LONGEST_ROW]
    # A transcript may hold both forms. Prefer the one that has all fields.
    forms = filter(None, (_gpus(_csv_fields(lines)), _gpus(_named_fields(lines))))
    gpus: list[Gpu] = min(forms, key=lambda form: any(map(_missing, form)), default=[])
    attached = (re.fullmatch(r"Attached GPUs *: *(\d{1,4})", line) for line in lines)
    if not gpus or any(count and int(count[1]) > len(gpus) for count in attached):
        return None
    missing = next(filter(None, map(_missing, gpus)), [])
    decided = [gpu for gpu in gpus if not _missing(gpu)]
    shown = [dict(gpu.fabric) for gpu in decided]
    for gpu in decided:
        # A ClusterUUID implies Completed and Success, so an excerpt need not show them.
        gpu.fabric = {"state": "Completed", "status": "Success"} | gpu.fabric
    reading = judge_report(Report(decided))
    if missing and reading.verdict not in (Verdict.ERROR, Verdict.PENDING):
        raise ImexdError(
            "smi-output",
            f"this excerpt does not decide the verdict: it lacks the Fabric's {listed(missing)}",
            "paste the output of `nvidia-smi -q | grep -A 4 'Fabric$'`",
        )
    for described, fields in zip(reading.gpus, shown, strict=True):
        described |= {key: "not shown" for key in ("state", "status") if key not in fields}
    return reading


def _missing(gpu: Gpu) -> list[str]:
    """The fields that would be needed for a verdict on this GPU."""
    state, status, _, uuid = (gpu.fabric.get(key, "").lower() for key in KEYS)
    if ERROR_TEXT.search(f"{state} {status}") or state in _STATES[1:] or is_absent(state):
        return []
    if state not in ("", "completed"):
        return ["State"]  # it is cut off
    if not uuid:
        needed = list(KEYS)
    elif is_absent(uuid) or not uuid.strip("0-"):
        # A failed GPU prints a zero UUID too, and one that is still registering prints N/A.
        needed = [] if status == "success" else ["state", "status"]
    else:
        needed = ["cliqueid"]
    return [KEYS[key] for key in needed if key not in gpu.fabric]


def _gpus(fields: list[Field]) -> list[Gpu]:
    gpus: list[Gpu] = []
    for key, value in fields:
        if not gpus or key == "fabric" or key in gpus[-1].fabric:
            add_gpu(gpus)
        if key != "fabric" and value:
            gpus[-1].fabric[key] = value
    return gpus


def _named_fields(lines: list[str]) -> list[Field]:
    """Other blocks have a State and a Status too, so those count only next to fabric fields."""
    entries: list[Field] = []
    for line in lines:
        name, _, value = line.partition(":")
        for each, text in _ELEMENT.findall(line) or [(name, value)]:
            entries.append((key_of(each), text.strip()))
    keys = [key for key, _ in entries]
    fields, previous = [], ""
    for n, (key, value) in enumerate(entries):
        belongs = {
            "fabric": not value,
            "state": previous == "fabric"
            or value.lower() in _STATES
            or keys[n + 1 : n + 3] == ["status", "cliqueid"],
            "status": previous in ("fabric", "state") or keys[n + 1 : n + 2] == ["cliqueid"],
        }.get(key, key in KEYS)
        previous = key if belongs else ""
        fields += [(key, value)] * belongs
    return fields


def _csv_fields(lines: list[str]) -> list[Field]:
    fields: list[Field] = []
    header: list[str] = []
    for line in lines:
        cells = [cell.strip(' "') for cell in re.split("[,;\t]", line)]
        if any(_COLUMN.fullmatch(cell) for cell in cells) and "--query" not in line:
            header = [key_of(cell).removeprefix("fabric") for cell in cells]
            continue
        row = dict(zip(header, cells, strict=False)) if header else _guess_columns(cells)
        # Under a header of one column, a shell prompt would pass for a row.
        known = [field for field in row.items() if field[0] in KEYS and field[1].strip("-=")]
        if known and not re.search("[$#`]", line):
            fields += [("fabric", ""), *known]
    return fields


def _guess_columns(cells: list[str]) -> dict[str, str]:
    if any(re.search(r":\s", cell) for cell in cells):
        return {}  # a line of the text report
    row = {"clusteruuid": "N/A"} if all(map(is_absent, cells)) else {}
    for before, cell in zip(["", *cells], cells, strict=False):
        if UUID.fullmatch(cell.lower()):
            row["clusteruuid"] = cell
        elif cell.lower() in _STATES:
            row["state"] = cell
        elif cell == "Success" or (before.lower() in _STATES and not cell.isdecimal()):
            row["status"] = cell
    # With two numbers, either could be the GPU's index.
    numbers = [cell for cell in cells if cell.isdecimal()]
    return row | {"cliqueid": numbers[0]} if row and len(numbers) == 1 else row
