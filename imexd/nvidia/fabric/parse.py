"""Parse a whole report of nvidia-smi, as text, XML or CSV, into one record per GPU."""

import csv
import re
from dataclasses import dataclass, field
from xml.etree import ElementTree

from imexd.common.problem import ImexdError
from imexd.common.text import counted, decode, one_line

MAX_GPUS = 128
# Parsing costs by the line, tag and cell, not by the byte. 8 MiB of real XML has under 590,000.
MAX_PIECES = 600_000
_MAX_COLUMNS = 2000  # nvidia-smi knows about 250 fields

_ID_KEYS = ("cliqueid", "clusteruuid")
_FABRIC_KEYS = ("state", "status", *_ID_KEYS)
TOOL_ERRORS = (
    "Failed to initialize NVML",
    "Unable to determine",
    "NVIDIA-SMI has failed",
    "NVIDIA-SMI couldn't",
    "No devices were found",
)
_TEXT_FIELDS = {"Tray Index": "tray", "Product Name": "product", "GPU Recovery Action": "recovery"}
_GPU_HEADING = re.compile(r"GPU ([0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]+)")
_COMPUTE = re.compile(r"<type>(M\+)?C")  # G is graphics, such as a display server
_HEADERLESS_ROW = re.compile(r"(Completed|In Progress|Not Started|\[?N/A\]?) *,")


@dataclass
class Gpu:
    id: str
    # Keys are lower-case letters only, so that the three formats agree.
    fabric: dict[str, str] = field(default_factory=dict)
    health: dict[str, str] = field(default_factory=dict)
    tray: str = ""
    product: str = ""
    recovery: str = ""  # the action that the driver asks for
    memory_used: str = ""
    computing: bool = False  # it lists a compute process


@dataclass
class Report:
    gpus: list[Gpu]
    driver: str = ""


def lines_of(data: bytes) -> list[str]:
    text = decode(data)
    if sum(map(text.count, "\n<=,;")) > MAX_PIECES:
        raise too_large(f"{MAX_PIECES:,} lines, tags and cells")
    # Tickets and mails indent or quote what is pasted into them.
    return [line for line in (raw.lstrip("> \t").rstrip() for raw in text.split("\n")) if line]


def parse(lines: list[str]) -> Report:
    if not lines:
        raise _unusable("nvidia-smi's output is empty")
    for line in lines:
        if line.startswith(TOOL_ERRORS):
            raise tool_error(line)
    if "<nvidia_smi_log" in (text := "\n".join(lines)):
        return _parse_xml(text)
    if any(map(_GPU_HEADING.fullmatch, lines)):  # a transcript may hold a CSV query too
        return _parse_text(lines)
    for index, line in enumerate(lines):
        if "fabric.state" in line.lower() and "nvidia-smi" not in line:
            return _parse_csv(line, lines[index + 1 :])
        if _HEADERLESS_ROW.match(line):
            uuid_first = "-" in "".join(line.split(",")[2:3])
            keys = ("state", "status", *_ID_KEYS[:: -1 if uuid_first else 1])
            return _parse_csv(",".join(f"fabric.{key}" for key in keys), lines[index:])
    return _parse_text(lines)


def tool_error(message: str) -> ImexdError:
    if "mismatch" in message:
        fix = "reload the NVIDIA kernel module or reboot, so that it matches the libraries"
    elif "No devices" in message:
        fix = (
            "on the host, read dmesg: on Grace, GPU memory that could not be onlined needs the "
            "kernel option memhp_default_state=online_movable; in a container, give it the GPUs"
        )
    elif "Unable to determine" in message:
        fix = "look for Xid errors in dmesg; the GPU probably needs a reset"
    else:
        fix = "check that the NVIDIA driver is loaded and that nvidia-smi works on the node"
    return ImexdError("smi-failed", f"nvidia-smi failed: {one_line(message)}", fix)


def too_large(limit: str) -> ImexdError:
    cause = f"nvidia-smi's output is over the limit of {limit}"
    return ImexdError(
        "too-large", cause, "give the report of one node, or fewer lines of each host's"
    )


def add_gpu(gpus: list[Gpu], name: str = "") -> Gpu:
    if len(gpus) == MAX_GPUS:
        raise too_large(f"{MAX_GPUS} GPUs on a node")
    gpus.append(Gpu(name or str(len(gpus))))
    return gpus[-1]


def _unusable(cause: str) -> ImexdError:
    return ImexdError(
        "smi-output", cause, "check that `nvidia-smi -q` prints a whole report, and use all of it"
    )


def is_absent(value: str) -> bool:
    return value.strip("[]").lower() in ("n/a", "not supported")


def key_of(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _condensed(element: str, text: str) -> str:
    """Drop the content of each such element, but leave <computing/> for a compute process."""
    head, *parts = text.split(f"<{element}>")
    pieces = (part.partition(f"</{element}>") for part in parts)
    marked = ("<computing/>" * bool(_COMPUTE.search(cut)) + rest for cut, _, rest in pieces)
    return head + "".join(marked)


def _parse_xml(text: str) -> Report:
    closing = "</nvidia_smi_log>"
    if closing not in text:
        raise _unusable("nvidia-smi's XML is cut off")
    # Starting at the root drops any DTD, and with it all entities.
    text = text[text.index("<nvidia_smi_log") : text.index(closing) + len(closing)]
    try:
        # nvidia-smi does not escape process names, and its clock tables are most of the bytes.
        root = ElementTree.fromstring(_condensed("supported_clocks", _condensed("processes", text)))
    except (ElementTree.ParseError, ValueError) as error:
        raise _unusable(f"nvidia-smi's XML is malformed: {error}") from None

    def leaves(gpu: ElementTree.Element, path: str) -> dict[str, str]:
        return {key_of(leaf.tag): (leaf.text or "").strip() for leaf in gpu.iterfind(path)}

    gpus: list[Gpu] = []
    for element in root.iterfind("gpu"):
        gpu = add_gpu(gpus, element.get("id", ""))
        gpu.fabric, gpu.health = leaves(element, "fabric/*"), leaves(element, "fabric/health/*")
        gpu.product = element.findtext("product_name", "")
        gpu.recovery = element.findtext("gpu_recovery_action", "").strip()
        gpu.memory_used = element.findtext("fb_memory_usage/used", "").strip()
        gpu.computing = element.find("computing") is not None
        gpu.tray = leaves(element, "platformInfo/*").get("trayindex", "")
        if element.find("fabric") is not None:
            gpu.fabric.setdefault("state", element.findtext("fabric", "").strip())
    if not gpus:
        raise _unusable("nvidia-smi's XML lists no GPU")
    return Report(gpus, root.findtext("driver_version", ""))


def _parse_csv(header: str, lines: list[str]) -> Report:
    delimiter = max(",;\t", key=header.count)
    if any(line.count(delimiter) > _MAX_COLUMNS for line in (header, *lines)):
        raise too_large(f"{_MAX_COLUMNS} columns")
    if len(lines) > 4 * MAX_GPUS:  # leaves room for repeated headers and prompts
        raise too_large(f"{MAX_GPUS} GPUs on a node")
    try:
        names, *rows = csv.reader([header, *lines], delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise _unusable(f"the CSV is malformed: {error}") from None
    keys = [key_of(name) for name in names]
    if any(f"fabric{key}" not in keys for key in _FABRIC_KEYS):
        raise ImexdError(
            "smi-output",
            "the CSV lacks a fabric column",
            "query fabric.state,fabric.status,fabric.cliqueId,fabric.clusterUuid",
        )
    report = Report([])
    for cells in ([cell.strip() for cell in row] for row in rows):
        if not any(cells) or [key_of(cell) for cell in cells] == keys or _is_noise(cells):
            continue
        row = dict(zip(keys, cells, strict=False))
        if len(cells) < len(names) or not all(row[f"fabric{key}"] for key in _FABRIC_KEYS):
            raise _unusable(f"the CSV row of GPU {len(report.gpus)} is cut off")
        gpu = add_gpu(report.gpus, row.get("pcibusid", ""))
        gpu.tray, gpu.product = row.get("platformtrayindex", ""), row.get("name", "")
        gpu.recovery = row.get("gpurecoveryaction", "")
        gpu.fabric = {key: row[f"fabric{key}"] for key in _FABRIC_KEYS}
        gpu.health = {key[12:]: row[key] for key in row if key.startswith("fabrichealth")}
        report.driver = row.get("driverversion", "")
    if not report.gpus:
        raise _unusable("the CSV has a header but no GPU")
    return report


def _is_noise(cells: list[str]) -> bool:
    """A shell prompt, code fence or warning among the rows."""
    line = cells[0]
    return len(cells) == 1 and (line.startswith(("```", "#", "WARNING")) or line[-1] in "$#%")


def _parse_text(lines: list[str]) -> Report:
    """Goes by the keys and not by indentation, which pasting often destroys."""
    entries = [
        (name.strip(), value.strip()) for name, _, value in (x.partition(":") for x in lines)
    ]
    report, attached = Report([]), ""
    ended: set[int] = set()  # GPUs whose section reached "Processes", which follows "Fabric"
    for index, (name, value) in enumerate(entries):
        if heading := _GPU_HEADING.fullmatch(lines[index]):
            add_gpu(report.gpus, heading[1])
        elif name == "Fabric":
            if not report.gpus or report.gpus[-1].fabric:
                add_gpu(report.gpus)
            _read_fabric_block(report.gpus[-1], value, entries[index + 1 : index + 20])
        elif (known := _TEXT_FIELDS.get(name)) and report.gpus:
            setattr(report.gpus[-1], known, value)
        elif name == "FB Memory Usage" and report.gpus:  # the GPU's own follows its MIG devices'
            report.gpus[-1].memory_used = dict(entries[index : index + 4]).get("Used", "")
        elif name == "Processes":
            ended.add(len(report.gpus) - 1)
        elif name == "Attached GPUs":
            attached = value
        elif name == "Driver Version" and not report.gpus:
            report.driver = value.partition(" ")[0]
    if not report.gpus:
        raise _unusable(f"found no GPU in this output, which starts {one_line(lines[0], 80)!r}")
    _check_whole(report.gpus, attached, ended)
    return report


def _read_fabric_block(gpu: Gpu, value: str, following: list[tuple[str, str]]) -> None:
    gpu.fabric["state"] = value
    block = gpu.fabric
    for name, text in following:
        if name == "Health":
            block = gpu.health
        elif name in ("Processes", "Fabric", "--") or name.startswith("GPU "):
            return
        elif block is gpu.health or key_of(name) in _FABRIC_KEYS:
            block[key_of(name)] = text
        else:
            return


def _check_whole(gpus: list[Gpu], attached: str, ended: set[int]) -> None:
    if re.fullmatch("[0-9]{1,4}", attached) and len(gpus) < int(attached):
        raise _unusable(f"the output is cut off after {counted(len(gpus), 'GPU')} of {attached}")
    for index, gpu in enumerate(gpus):
        # An excerpt has no header. It is whole enough if it shows the entire Fabric block.
        excerpt = not attached and all(gpu.fabric.get(key) for key in _FABRIC_KEYS)
        if index not in ended and not excerpt:
            raise _unusable(f"the output is cut off in the section of GPU {gpu.id}")
