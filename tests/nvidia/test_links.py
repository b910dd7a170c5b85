import json

import pytest

from imexd.common.problem import ImexdError
from imexd.nvidia.imex import ctl, links
from imexd.nvidia.imex.links import Link, LinkReading
from imexd.nvidia.imex.log import DaemonLog, last_errors
from imexd.peers.model import Member


@pytest.mark.parametrize(
    ("seen", "says", "link"),
    [
        (LinkReading("CONNECTED", "READY"), (True,), Link.CONNECTED),
        (LinkReading("CONNECTED", "UNAVAILABLE"), (True,), Link.CONNECTED),  # port 50005 is blocked
        (LinkReading("CONNECTED", "UNAVAILABLE"), (False,), Link.DOWN),
        (LinkReading("NEVER_CONNECTED", "UNAVAILABLE"), (), Link.DOWN),
        (LinkReading("NEVER_CONNECTED", "UNAVAILABLE"), (True,), Link.UNREACHABLE),
        (LinkReading("SOME_NEW_WORD", "READY"), (), Link.UNREACHABLE),
        (LinkReading("SOME_NEW_WORD", "READY", "570.1"), (), Link.VERSION),
        (LinkReading("INVALID"), (True, "570.1"), Link.VERSION),
        (LinkReading("SOME_NEW_WORD", "READY", other_nodes=True), (), Link.NODES_FILE),
        (LinkReading("INVALID"), (True, "580.1", "theirs"), Link.NODES_FILE),
        (LinkReading("INVALID", "READY", "580"), (), Link.UNREACHABLE),
        (LinkReading("INVALID", "READY", "NO_GPU"), (), Link.UNREACHABLE),
        (LinkReading("INVALID", "READY", "580"), (True, "580.2"), Link.VERSION),
        (LinkReading("INVALID", "READY", "580.1"), (True, "570.1"), Link.UNREACHABLE),
        (LinkReading("AuthError", "READY"), (True,), Link.AUTHENTICATION),
        (None, (True,), Link.UNKNOWN),
    ],
)
def test_links_are_told_apart_without_relying_on_undocumented_words(seen, says, link):
    assert links.classify(Member(1, "b", "127.1.1.1", *says), seen, "580.1", "ours") is link


def test_a_peer_whose_row_names_other_hosts_holds_another_file():
    def node(*hosts):
        cells = {str(n): {"host": host, "status": "INVALID"} for n, host in enumerate(hosts)}
        return {"status": "READY", "connections": cells}

    nodes = {"2": node("a", "c", "b"), "0": node("a", "b", "c"), "1": node("a", "b", "c")}
    readings = links.parse(b"WARNING: x\n" + json.dumps({"nodes": nodes}).encode(), 0)
    assert [readings[n].other_nodes for n in range(3)] == [False, False, True]


def test_the_link_back_is_read_from_the_peers_own_row():
    def node(*words):
        return {"connections": {str(n): {"host": "a", "status": w} for n, w in enumerate(words)}}

    nodes = {"0": node("CONNECTED", "NEVER_CONNECTED"), "1": node(*["CONNECTED"] * 3)}
    readings = links.parse(json.dumps({"nodes": nodes}).encode(), 1)
    assert [seen.word_back for seen in readings.values()] == ["NEVER_CONNECTED", "CONNECTED", ""]


@pytest.mark.parametrize("item", [b"{},", b"[],", b"0,0,0,0,"])
def test_more_values_than_the_largest_matrix_has_are_refused(item):
    with pytest.raises(ImexdError, match="matrix of 1024 nodes"):
        links.parse(b'{"nodes":[' + item * 1_100_000 + b"0]}", 0)


def test_real_captures_are_read(samples):
    matrix = (samples / "imex/ctl-N-j-580-degraded-abridged.json").read_bytes()
    assert links.parse(matrix, 3) == {
        1: LinkReading("CONNECTED", "READY", "580.30"),
        6: LinkReading("CONNECTED"),
    }
    assert ctl.interpret(0, (samples / "imex/ctl-q-570-ready.txt").read_bytes()).state == "READY"
    start = (samples / "imex/daemon-570-start-1-node.log").read_bytes()
    assert (DaemonLog().feed(start).version, last_errors(start)) == ("570.124.06", [])
