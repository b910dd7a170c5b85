"""Things that are slow to build, kept in .cache under a hash of what they are made from."""

import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

from tests.support.tools import ROOT

CACHE = (ROOT / ".cache").resolve() / "layers"
# What a build mounts or leaves running ends with it.
APART = "unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
BASE = "localhost/base"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
BUILD_OPTIONS = "--isolation=chroot", f"--volume={CA_BUNDLE}:{CA_BUNDLE}:ro"


def run(*command, check=True, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def require(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    assert not missing, f"install {', '.join(missing)}"


def layer(name, inputs, build):
    """The folder that `build(folder)` fills, once for these inputs. It replaces older ones."""
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    folder = CACHE / f"{name}-{key}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        stamp.seek(0)
        if stamp.read() != key or not folder.exists():
            stamp.truncate(0)
            for stale in CACHE.glob(f"{name}-*"):
                shutil.rmtree(stale)
            folder.mkdir()
            build(folder)
            stamp.write(key)
    return folder


def run_inside(tree, script):
    """Run a script in a root folder, which reaches packages the way this machine does."""
    for name in ("etc/resolv.conf", "etc/hosts"):
        shutil.copy(Path("/", name), tree / name)
    command = "chroot", tree, "sh", "-euc", f"mount -t proc proc /proc\n{script}"
    run(*APART, "env", "DEBIAN_FRONTEND=noninteractive", "LC_ALL=C", *command)


def debian():
    """A root folder with Debian and Python, made without any image registry."""
    options = "--variant=minbase", "--include=python3,python3-venv,ca-certificates", "bookworm"

    def build(tree):
        require("debootstrap")
        run(*APART, "debootstrap", *options, tree)
        shutil.rmtree(tree / "var/cache/apt")

    return layer("debian", options, build)


def import_base(buildah):
    """Make that folder an image, and return its name."""
    container = buildah("from", "scratch")
    buildah("add", container, debian(), "/")
    buildah("commit", "--rm", container, BASE)
    return BASE
