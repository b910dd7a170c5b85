"""Two emulated machines, booted once. Needs root, and takes the machine's cores for itself."""

import contextlib
import fcntl
import sys
import time

import pytest

from tests.support.layers import CACHE, require, run
from tests.support.tools import MANIFESTS
from tests.vm import disk, images
from tests.vm.bare_metal import installed
from tests.vm.guest import boot, on_each
from tests.vm.kubernetes import Kubernetes
from tests.vm.network import NUMBERS, private_network

_JOURNAL = "journalctl -n 25 --no-hostname -u imexd -u kubelet -u 'slurm*'"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    fixtures = getattr(item, "funcargs", {})
    if report.failed and "kubernetes" in fixtures:
        report.sections.append(("pods", fixtures["kubernetes"].evidence()))
    for guest in fixtures.get("guests", ()) if report.failed else ():
        report.sections.append((guest.name, guest.attempt(_JOURNAL).stdout))
    return report


@pytest.fixture(scope="session")
def debs(tmp_path_factory):
    """`guests` has them built first, since its private network reaches no package index."""
    folder = tmp_path_factory.mktemp("debs")
    for version in (images.CURRENT, images.NEXT):
        options = "--only=amd64.deb", "--compression=none", f"--version={version}"
        run(sys.executable, MANIFESTS / "packages/build.py", *options, f"--out={folder}")
    return folder


@pytest.fixture(scope="session")
def guests(tmp_path_factory, debs):
    """They have the source in /root/current and /root/next, and no driver yet."""
    require("qemu-system-x86_64", "qemu-img", "buildah", "mkfs.ext4", "ssh", "ip")
    CACHE.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        fcntl.flock(stack.enter_context((CACHE / "vm.lock").open("w")), fcntl.LOCK_EX)
        store = images.build_images()
        source = disk.with_images(store)
        stack.enter_context(private_network())
        stack.enter_context(images.serve(store))
        folders = {number: tmp_path_factory.mktemp("guest") for number in NUMBERS}
        both = [stack.enter_context(boot(source, *each)) for each in folders.items()]

        def prepare(guest):
            guest.wait_until_up()
            for name, version in {"current": images.CURRENT, "next": images.NEXT}.items():
                copy = images.checkout(folders[guest.number] / name, version)
                guest.copy(copy, f"/root/{name}")
            guest.run("python3 -m compileall -q /root/current/imexd/sim")

        on_each(both, prepare)
        yield both


@pytest.fixture(scope="module", autouse=True)
def _clocks_set(guests):
    """A guest's clock falls behind while it is busy, and munge bears only five minutes of that."""
    on_each(guests, lambda guest: guest.run(f"date --set @{time.time():.0f}"))


@pytest.fixture(scope="module")
def kubernetes(guests, tmp_path_factory):
    with Kubernetes(guests, tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture(scope="module")
def bare_metal(guests):
    """The guests with a host driver, and imexd running as the docs install it. No nodes file."""
    with installed(guests):
        yield guests
