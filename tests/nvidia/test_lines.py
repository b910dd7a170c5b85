import pytest

from imexd.nvidia.imex import failures, lines


def explain(*errors):
    return failures.explain(1, errors, served=False, imex="580.1", driver="580.1.2")


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("Connection established to node 4 with ip address 10.0.0.4. Number of times...", True),
        ("Received notification of shutdown from node 2 - tray-2", True),
        ("Node disconnect event detected for node 2 with address tray-2", True),
        ("Attempting connection for target node 9 - tray-9:50000, attempt #12", False),
        ("continuing initialization without waiting for connections to all nodes.", False),
    ],
)
def test_only_a_link_that_comes_or_goes_is_a_change(message, changes):
    assert lines.changes_links(message) is changes


def test_the_warnings_of_every_start_are_never_the_cause():
    warning = "WARNING: failed to open IMEX log file  errno = No such file or directory"
    unlisted = "No matching network interface found for any IP addresses in the node config"

    assert explain(warning).cause == "nvidia-imex exited with status 1"
    assert explain(unlisted, warning).code == "imex-not-listed"


def test_every_published_log_is_understood(samples):
    found = {}
    for path in samples.glob("imex/*.log"):
        said = path.read_text().splitlines()
        errors = [line for line in said if "ERROR" in line or "WARNING" in line]
        found[path.stem.removeprefix("daemon-")] = (
            explain(*errors).code,
            sum(map(lines.changes_links, said)),
            sum(map(lines.is_import_error, said)),
        )
    assert {name: what for name, what in found.items() if what != ("imex-exited", 0, 0)} == {
        "570-own-address-missing": ("imex-not-listed", 0, 0),
        "570-start-1-node": ("imex-exited", 1, 0),
        "580-import-errors": ("imex-exited", 0, 1),
        "590-nogpu-names": ("imex-exited", 2, 0),
        "peer-shutdown": ("imex-exited", 2, 0),
    }
