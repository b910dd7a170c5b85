"""Build all four packages, look inside, and run this machine's in a root with no other Python."""

import os
import re
import sys

import pytest

from imexd.version import VERSION
from manifests.packages import build
from tests.support.layers import APART, debian, require, run
from tests.verify import stand_in

pytestmark = [pytest.mark.image, pytest.mark.timeout(1800)]
FROM_THE_SYSTEM = r"ld-linux.*|lib(c|m|dl|rt|util|pthread|gcc_s|stdc\+\+)\.so\.\d"
RHEL_9 = {"GLIBC": (2, 34), "GLIBCXX": (3, 4, 29), "GCC": (7, 0, 0)}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    require("dpkg-deb", "rpmbuild", "readelf")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, build.__file__, "--out", folder, "--compression=none")
    return folder


def packages(dist, arch):
    rpm = f"imexd-{VERSION}-1.{build.MACHINES[arch]}.rpm"
    return dist / f"imexd_{VERSION}_{arch}.deb", dist / rpm


@pytest.mark.parametrize(("arch", "machine"), [("amd64", "X86-64"), ("arm64", "AArch64")])
def test_its_programs_fit_the_architecture_and_rhel_9(dist, tmp_path, arch, machine):
    run("dpkg-deb", "--extract", packages(dist, arch)[0], tmp_path)
    paths = [*tmp_path.rglob("*.so*"), tmp_path / "opt/imexd/bin/python3"]
    programs = [path for path in paths if path.read_bytes()[:4] == b"\x7fELF"]
    shown = run(
        "readelf", "--wide", "--file-header", "--dynamic", "--version-info", *programs
    ).stdout

    assert set(re.findall(r"Machine:.* (\S+)", shown)) == {machine}
    assert any("cuda/bindings/driver" in str(path) for path in programs)
    needed = set(re.findall(r"\(NEEDED\).*\[(.*)\]", shown)) - {path.name for path in programs}
    assert [name for name in needed if not re.fullmatch(FROM_THE_SYSTEM, name)] == []
    for library, newest in RHEL_9.items():
        versions = re.findall(rf"Name: {library}_([\d.]+)", shown)
        assert max(tuple(map(int, each.split("."))) for each in versions) <= newest
    assert not run("grep", "-rlF", build.ROOT, tmp_path, check=False).stdout


@pytest.mark.parametrize("arch", build.MACHINES)
def test_the_rpm_has_the_debs_files_and_only_root_can_change_them(dist, arch):
    deb, rpm = packages(dist, arch)
    rows = [line.split(None, 5) for line in run("dpkg-deb", "-c", deb).stdout.splitlines()]
    in_deb = {(row[0], row[1], row[5][1:].partition(" -> ")[0]) for row in rows if row[0][0] != "d"}
    fields = "[%{FILEMODES:perms}\t%{FILEUSERNAME}/%{FILEGROUPNAME}\t%{FILENAMES}\n]"
    listed = run("rpm", "-qp", f"--queryformat={fields}", rpm).stdout.splitlines()

    assert {tuple(line.split("\t")) for line in listed if line[0] != "d"} == in_deb
    assert {path[1:] for _, _, path in in_deb} >= {*build.FILES, *build.LINKS}
    assert {row[1] for row in rows} == {"root/root"}
    assert {row[0] for row in rows} == {"drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--", "lrwxrwxrwx"}
    assert run("rpm", "-qp", "--queryformat=%{ARCH}", rpm).stdout == build.MACHINES[arch]


@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_it_installs_runs_and_leaves_only_the_settings(dist, tmp_path, kind):
    arch = next(arch for arch, machine in build.MACHINES.items() if machine == os.uname().machine)
    (deb, rpm), root = packages(dist, arch), tmp_path / "root"
    run("cp", "-a", debian(), root)
    run("rm", "-r", *root.glob("usr/bin/python*"), *root.glob("usr/lib/python*"))
    stand_in.build(root / "mnt")
    tool, install, remove = {
        "deb": (["dpkg", "--log=/dev/null"], ["--install", deb], ["--purge", "imexd"]),
        "rpm": (["rpm", "--nodeps"], ["--install", rpm], ["--erase", "imexd"]),
    }[kind]

    def inside(script):
        command = "chroot", root, "sh", "-c", f"mount -t proc proc /proc; {script}"
        return run(*APART, *command, check=False).stdout

    run(*APART, *tool, f"--root={root}", *install)
    assert inside("PYTHONHOME=/nowhere imexd --version") == f"imexd {VERSION}\n"
    assert "800 NOT_PERMITTED" in inside("PYTHONHOME=/nowhere LD_LIBRARY_PATH=/mnt imexd verify")
    assert "4 of 4 nodes ended ready" in inside("imexd dry-run")

    run(*APART, *tool, f"--root={root}", *remove)
    assert not (root / "opt/imexd").exists()
    assert (root / "etc/default/imexd").read_text() == "IMEXD_RESTART=when-idle\n"
