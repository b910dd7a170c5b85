"""Fetch the real programs that the tests run, once, into the checkout's .cache folder."""

import asyncio
import fcntl
import functools
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANIFESTS = ROOT / "manifests"
PACKAGES = [
    "bubblewrap",
    "etcd",
    "kubernetes-client=1.34",
    "kubernetes-helm",
    "kubernetes-server=1.34",
    "kustomize",
    "openssl",
]


class UnavailableError(Exception):
    """This machine cannot run a real part."""


async def _install(prefix):
    import rattler

    system = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=system)
    await rattler.install(records, target_prefix=prefix, show_progress=False)


@functools.cache
def _fetch():
    prefix = ROOT / ".cache/tools"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "tools.lock").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != str(PACKAGES):
            try:
                asyncio.run(_install(prefix))
            except Exception as error:
                return f"cannot fetch {', '.join(PACKAGES)} from conda-forge: {error}"
            stamp.truncate(0)
            stamp.write(str(PACKAGES))
    return prefix / "bin"


def tool(name):
    if isinstance(folder := _fetch(), str):
        raise UnavailableError(folder)
    return str(folder / name)
