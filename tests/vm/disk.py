"""The guests' disk, in layers. None of them depends on imexd's source."""

import shutil
from pathlib import Path

from tests.support.layers import CA_BUNDLE, debian, layer, run, run_inside
from tests.support.tools import PACKAGES, ROOT, tool
from tests.vm.guest import boot
from tests.vm.images import REPOSITORY, serve
from tests.vm.network import private_network

RECIPES = Path(__file__).with_name("recipes")


def _system():
    base, script = debian(), (RECIPES / "packages.sh").read_text()

    def build(tree):
        run("cp", "-a", f"{base}/.", tree)
        run_inside(tree, script)

    return layer("system", (base.name, script), build)


def _configured():
    system, script = _system(), (RECIPES / "configure.sh").read_text()
    inputs = RECIPES / "fake_nvidia.c", ROOT / "requirements.lock"

    def build(folder):
        run("cp", "-a", system, tree := folder / "tree")
        run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", folder / "key")
        (tree / "build").mkdir()
        for path in (*inputs, folder / "key.pub", tool("kubelet")):
            shutil.copy(path, tree / "build")
        shutil.copy(CA_BUNDLE, f"{tree}{CA_BUNDLE}")
        run_inside(tree, script)
        for name in ("vmlinuz", "initrd.img"):
            shutil.copy(tree / name, folder)
        run("mkfs.ext4", "-q", "-d", tree, folder / "disk", "8G")
        shutil.rmtree(tree)

    return layer("disk", (system.name, script, PACKAGES, *map(Path.read_text, inputs)), build)


def with_images(store):
    """A folder to boot from, whose containerd has all of the image but imexd's own layer."""
    configured = _configured()

    def build(folder):
        with private_network(), serve(store), boot(configured, 1, folder) as guest:
            guest.wait_until_up()
            guest.run("systemctl start containerd")
            guest.run(f"ctr -n k8s.io images pull --plain-http {REPOSITORY}:libraries", 3000)
            guest.run("systemctl stop containerd && sync")
        for name in ("vmlinuz", "initrd.img", "key"):
            (folder / name).symlink_to(configured / name)

    return layer("pulled", (configured.name, store.name), build)
