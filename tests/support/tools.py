"""Fetch the real programs that the tests run, once, into the checkout's .cache folder."""

import asyncio
import contextlib
import fcntl
import functools
import shutil
import subprocess
import tempfile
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


def _unpack_prometheus(prefix):
    """conda-forge has no promtool. This needs no root, and installs and starts nothing."""
    with tempfile.TemporaryDirectory() as folder:
        (lists := Path(folder, "lists/partial")).mkdir(parents=True)
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={lists.parent}", f"-oDir::Cache={folder}"]
        subprocess.run([*apt, "update"], capture_output=True, check=True)
        for package in ("prometheus", "promtool"):  # before Debian 13, the first has both
            subprocess.run([*apt, "download", package], cwd=folder, capture_output=True)
        for file in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg", "-x", file, prefix], check=True)


def _prometheus_tool(name):
    prefix = ROOT / ".cache/prometheus"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix.parent / "prometheus.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (path := prefix / "usr/bin" / name).exists():
            with contextlib.suppress(OSError, subprocess.CalledProcessError):
                _unpack_prometheus(prefix)
    if not path.exists():
        raise UnavailableError(f"{name} is not on PATH, and apt-get cannot download it")
    return str(path)


def tool(name):
    if name in ("prometheus", "promtool"):
        return shutil.which(name) or _prometheus_tool(name)
    if isinstance(folder := _fetch(), str):
        raise UnavailableError(folder)
    return str(folder / name)
