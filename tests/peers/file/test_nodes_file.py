from pathlib import Path

import pytest

from imexd.common.problem import ImexdError
from imexd.peers.file import nodes_file as given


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
