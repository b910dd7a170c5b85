import os

from imexd.nvidia.imex import hosts

THEIRS = b"127.0.0.1 localhost\r\n127.4.4.4\tcompute-domain-daemon-x7k2p\n# \xff note\n"


def names(count):
    return {f"compute-domain-daemon-{slot:04d}": f"127.1.1.{slot}" for slot in range(count)}


def test_the_file_is_whole_after_every_system_call(tmp_path, monkeypatch):
    (path := tmp_path / "hosts").write_bytes(THEIRS)
    seen = []
    for name in ("pwrite", "ftruncate"):
        call = getattr(os, name)
        monkeypatch.setattr(
            os, name, lambda *a, call=call: (call(*a), seen.append(path.read_bytes()))[0]
        )
    inode = path.stat().st_ino
    for count in (3, 9, 1):
        hosts.write(path, names(count))

    wholes = {THEIRS, *(hosts.merge(THEIRS, names(count)) for count in (3, 9, 1))}
    assert {content.rstrip(b"\n") + b"\n" for content in seen} == wholes
    assert path.read_bytes() == THEIRS + b"127.1.1.0\tcompute-domain-daemon-0000\n"
    assert path.stat().st_ino == inode


def test_the_dry_run_reads_past_the_fragment_that_a_write_in_place_can_show(node):
    node.nodes_file.write_text("slot-0\n")
    node.hosts_file.write_text("127.1.0.1\tslot-0\n7\n")

    assert node.lines == [("slot-0", "127.1.0.1")]
