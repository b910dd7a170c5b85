from pathlib import Path

import pytest

from imexd.peers.driver import rows
from imexd.peers.file import nodes_file as given
from imexd.problem import ImexdError


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("fd00::1\nFD00:0::1\n", "line 2 repeats fd00::1 of line 1"),
        ("a\n\n10.0.0.256\n", "line 3, '10.0.0.256', is not"),
        ("10.0.0.1 10.0.0.2\n", "line 1"),
        ("10.0.0.1:50000\n", "line 1"),
        ("tray[01-18]\n", "line 1"),
        ("# nothing\n", "lists no node"),
        ("".join(f"n{number}\n" for number in range(1025)), "line 1025 is past the limit"),
    ],
    ids=range(7),
)
def test_a_bad_node_is_named_with_its_line(text, words):
    with pytest.raises(ImexdError, match=words):
        given.parse(text.encode(), Path("nodes"))


def test_without_pod_ip_the_node_is_found_by_its_interfaces(tmp_path):
    nodes = given.parse(b"127.5.5.5\n127.0.0.1\n", Path("nodes"))
    assert given.find_self(nodes, Path("nodes"), "", tmp_path / "hosts") == (
        "127.0.0.1",
        "127.0.0.1",
    )


def test_slot_names_are_those_of_nvidias_daemon():
    assert rows.slot_names("plain", "any", 2) == (
        "compute-domain-daemon-0000",
        "compute-domain-daemon-0001",
    )
    # FNV-1a of "foobar" is the published 0xbf9cf968, or 3214735720. 0-9 encode as 456789bcdf.
    assert rows.slot_names("hashed", "foobar", 1) == ("compute-domain-daemon-7658c79c64-0000",)


@pytest.mark.parametrize(
    ("line", "form"),
    [
        ("compute-domain-daemon-0000", "plain"),
        ("compute-domain-daemon-7658c79c64-0000", "hashed"),
        ("compute-domain-daemon-5e7f03ab-0000", "compute-domain-daemon-5e7f03ab"),
        ("compute-domain-daemon-5e7f03ab-0001", None),
        ("compute-domain-daemon-a other.host-0000", None),
        ("compute-domain-daemon-a\n-0000", None),
        ("hashed-0000", None),
        ("10.0.0.1", None),
        ("", None),
    ],
)
def test_the_form_of_a_nodes_file_gives_its_first_line_back(line, form):
    assert rows.form_of(line, "foobar") == form
    if form:
        assert rows.slot_names(form, "foobar", 1) == (line,)
