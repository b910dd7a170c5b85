"""Build the image for arm64, which GB200 hosts are, and run it there. Needs root.

Both happen in an emulated arm64 guest without a network, so the kernel is arm64's too.
"""

import re
import shutil
import sys
import tomllib

import pytest

from tests.support.layers import APART, layer, require, run
from tests.support.tools import ROOT

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]
PYTHON = "python3,python3-venv"
SOURCES = "Dockerfile", "requirements.lock", "pyproject.toml", "README.md", "imexd"
UNPACK = """for package in var/cache/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink
done
[ ! -L proc ] || { unlink proc; mkdir proc; }
cp usr/share/base-passwd/passwd.master etc/passwd
cp usr/share/base-passwd/group.master etc/group
rm -rf var/cache/apt var/lib/apt/lists usr/share/doc usr/share/locale usr/lib/modules"""
INIT = """#!/bin/sh -e
export PATH=/usr/sbin:/usr/bin HOME=/root BUILDAH_ISOLATION=chroot
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mkdir /dev/shm; mount -t tmpfs shm /dev/shm
ip link set lo up
printf '[storage]\\ndriver = "vfs"\\ngraphroot = "/store"\\nrunroot = "/run/store"\\n' \\
    >/etc/containers/storage.conf
printf '[global]\\nno-index = true\\nfind-links = /wheels\\n' >/wheels/pip.conf
empty=$(buildah from scratch)
buildah add --quiet "$empty" /base /
buildah commit --quiet --rm "$empty" base
buildah build --build-arg BASE=localhost/base --volume /wheels:/wheels:ro \\
    --volume /wheels/pip.conf:/etc/pip.conf:ro --tag imexd /source
image=$(buildah from --pull-never localhost/imexd)
for check in /checks/*; do
    echo "=== ${check##*/}"
    buildah run "$image" -- sh -ec "$(cat "$check")" </dev/null 2>&1 | cat
done
echo "=== end"
sleep 1
"""
CHECKS = {
    "machine": "uname -m",
    "dry-run": "imexd dry-run --nodes 2; echo exit $?",
    "probes": """python -m imexd.sim /tmp/driver
echo 127.0.0.1 >/tmp/nodes
export IMEXD_DRIVER_ROOT=/tmp/driver IMEXD_NODES_FILE=/tmp/nodes
imexd probe || echo before: $?
imexd run & holder=$!
imexd wait --timeout 5m
imexd probe && compute-domain-daemon check && [ /run/imexd/ready -nt /proc/self ]; echo during: $?
kill $holder; wait $holder; echo stopped: $?
imexd probe || echo after: $?""",
}


def debian(name, packages):
    """Its packages are only unpacked, because their scripts cannot run on this machine."""
    options = "--arch=arm64", "--foreign", "--variant=minbase", f"--include={packages}", "bookworm"

    def build(tree):
        run(*APART, "debootstrap", *options, tree)
        run("sh", "-ec", UNPACK, cwd=tree)

    return layer(name, (options, UNPACK), build)


def download_wheels(folder):
    platforms = "--platform=manylinux2014_aarch64", "--platform=manylinux_2_28_aarch64"
    options = *platforms, "--python-version=3.11", "--only-binary=:all:", f"--dest={folder}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for wanted in (
        ["-r", ROOT / "requirements.lock"],
        ["pip", *project["build-system"]["requires"]],
    ):
        run(sys.executable, "-m", "pip", "download", *options, *wanted)


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """What each of the checks printed inside the image."""
    require("qemu-system-aarch64", "debootstrap", "cpio")
    folder = tmp_path_factory.mktemp("arm64")
    tree = folder / "tree"
    run("cp", "-a", debian("builder-arm64", "buildah,iproute2,linux-image-cloud-arm64"), tree)
    run("cp", "-a", debian("base-arm64", PYTHON), tree / "base")
    download_wheels(tree / "wheels")
    for name in ("source", "checks"):
        (tree / name).mkdir()
    run("cp", "-r", *SOURCES, ".dockerignore", tree / "source", cwd=ROOT)
    for name, script in CHECKS.items():
        (tree / "checks" / name).write_text(script)
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    run("sh", "-ec", "find . | cpio --create --format=newc >../initrd", cwd=tree)
    run(
        *("setpriv", "--pdeathsig", "KILL"),  # also when the tests are killed
        *("qemu-system-aarch64", "-nodefaults", "-display", "none", "-no-reboot"),
        *("-machine", "virt", "-cpu", "neoverse-n1", "-smp", "2", "-m", "8192"),
        *("-kernel", next(tree.glob("boot/vmlinuz-*")), "-initrd", folder / "initrd"),
        *("-append", "console=ttyAMA0 quiet panic=-1", "-serial", f"file:{folder}/console"),
    )
    shutil.rmtree(tree)
    (folder / "initrd").unlink()
    console = (folder / "console").read_text(errors="replace")
    assert "=== end" in console, console[-3000:]
    return dict(re.findall(r"^=== (\S+)\n(.*?)(?=^===)", console, re.DOTALL | re.MULTILINE))


def test_the_probes_follow_a_real_supervisor(printed):
    exits = dict(re.findall(r"^(\w+): (\d+)$", printed["probes"], re.MULTILINE))

    assert printed["machine"] == "aarch64\n"
    assert exits == {"before": "1", "during": "0", "stopped": "0", "after": "1"}, printed["probes"]


def test_the_dry_run_works(printed):
    assert "2 of 2 nodes ended ready" in printed["dry-run"]
    assert printed["dry-run"].endswith("exit 0\n")
