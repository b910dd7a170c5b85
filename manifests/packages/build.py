"""Build imexd's .deb and .rpm for amd64 and arm64, each with a Python of its own.

Nothing of another architecture is run: Python comes from conda-forge and the libraries as wheels.
"""

import argparse
import asyncio
import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import rattler

from imexd.version import VERSION

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CACHE = ROOT / ".cache/packages"
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
TARGETS = [f"{arch}.{kind}" for arch in MACHINES for kind in ("deb", "rpm")]
PACKAGERS = {"deb": ("dpkg-deb", "dpkg"), "rpm": ("rpmbuild", "rpm")}  # and Debian's package
SUMMARY = "Supervisor of NVIDIA's IMEX daemon"

GLIBC = 28  # 2.28 is RHEL 8's, and the oldest that NVIDIA's bindings are built for
PYTHON = "python3.11"
PREFIX = "opt/imexd/python"
LIBRARY = f"lib/{PYTHON}"
# Python's other dependencies serve only the modules in UNUSED.
CONDA_PACKAGES = {
    *("python", "openssl", "ca-certificates", "libffi", "libexpat", "libuuid"),
    *("libzlib", "bzip2", "liblzma"),
}
UNUSED = [
    *(
        "conda-meta",
        "include",
        "share",
        "man",
        "*compat",
        "*-linux-gnu",
        "ssl/misc",
        "CACHEDIR.TAG",
    ),
    *("lib/*.a", "lib/pkgconfig", "lib/cmake", "lib/libpython*", "lib/python3.1"),
    *(f"{LIBRARY}/{name}" for name in ("test", "config-*", "idlelib", "lib2to3", "ensurepip")),
    *(
        f"{LIBRARY}/{name}"
        for name in ("tkinter", "turtle*", "sqlite3", "curses", "**/__pycache__")
    ),
    *(
        f"{LIBRARY}/lib-dynload/{name}*"
        for name in ("_tkinter", "_sqlite3", "_curses", "readline", "_crypt", "nis", "_test")
    ),
    *(f"{LIBRARY}/site-packages/{name}" for name in ("bin", "kubernetes/aio")),
]
CONFIG_FILE = "etc/needrestart/conf.d/imexd.conf"
FILES = {  # in the package: (in manifests/, mode)
    "opt/imexd/bin/imexd": ("packages/imexd", 0o755),
    "opt/imexd/share/slurm-hook": ("systemd/slurm-prolog.sh", 0o755),
    "opt/imexd/share/no-manual-start.conf": ("systemd/no-manual-start.conf", 0o644),
    "usr/lib/systemd/system/imexd.service": ("systemd/imexd.service", 0o644),
    "usr/lib/systemd/system/imexd-observe.service": ("systemd/imexd-observe.service", 0o644),
    CONFIG_FILE: ("systemd/needrestart.conf", 0o644),
}
# A running holder starts each new supervisor by the path that it was itself started with.
LINKS = {
    "opt/imexd/bin/python3": f"../python/bin/{PYTHON}",
    "opt/imexd/bin/python": "python3",
    "usr/bin/imexd": "../../opt/imexd/bin/imexd",
}
# Each runs after the functions of scripts.sh. rpm's $1 counts the versions that will be installed.
SCRIPTS = {
    "deb": {
        "postinst": '[ "$1" = configure ] || exit 0\n[ -n "$2" ] || first_install\nreload_units',
        "prerm": '[ "$1" != remove ] || before_removal',
        "postrm": '[ "$1" != remove ] || after_removal',
    },
    "rpm": {
        "post": '[ "$1" != 1 ] || first_install',
        "posttrans": "reload_units",  # only then are the old version's files gone
        "preun": '[ "$1" != 0 ] || before_removal',
        "postun": '[ "$1" != 0 ] || after_removal',
    },
}


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def script(kind: str, name: str) -> str:
    return f"{(HERE / 'scripts.sh').read_text()}\n{SCRIPTS[kind][name]}\n"


async def install_python(machine: str, prefix: Path) -> None:
    subdir = rattler.Subdir("linux-64" if machine == "x86_64" else f"linux-{machine}")
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in (("__glibc", f"2.{GLIBC}"), ("__linux", "4.18"), ("__unix", "0"))
    ]
    wanted = PYTHON.replace("python", "python=")
    records = await rattler.solve(
        ["conda-forge"], [wanted], platforms=[subdir, "noarch"], virtual_packages=system
    )
    await rattler.install(
        [record for record in records if record.name.normalized in CONDA_PACKAGES],
        prefix,
        platform=subdir,
        execute_link_scripts=False,
        show_progress=False,
        alternative_target_prefix=f"/{PREFIX}",
    )


def copy_licences(prefix: Path) -> None:
    for path in prefix.glob("conda-meta/*.json"):
        licences = Path(json.loads(path.read_text())["extracted_package_dir"], "info/licenses")
        if licences.is_dir():
            shutil.copytree(licences, prefix / "licenses" / path.stem)


def compile_all(folder: Path, prefix: Path) -> None:
    """Bytecode is the same on every architecture, so this machine's build of Python makes it."""
    native = os.uname().machine
    python = (prefix if prefix.name == f"{native}.draft" else runtime(native)) / "bin" / PYTHON
    paths = "-s", prefix, "-p", f"/{PREFIX}", folder
    run(python, "-IB", "-m", "compileall", "-qj0", "--invalidation-mode=unchecked-hash", *paths)


def runtime(machine: str) -> Path:
    """Python with the locked libraries. It is kept until one of its inputs changes."""
    lock = ROOT / "requirements.lock"
    inputs = lock.read_text(), PYTHON, GLIBC, PREFIX, sorted(CONDA_PACKAGES), UNUSED
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]
    finished, draft = CACHE / f"{machine}-{key}", CACHE / f"{machine}.draft"
    if finished.exists():
        return finished
    for stale in CACHE.glob(f"{machine}*"):
        shutil.rmtree(stale)
    asyncio.run(install_python(machine, draft))
    copy_licences(draft)
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-deps"),
        *("--require-hashes", "--only-binary=:all:", "--requirement", lock),
        *(f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, GLIBC + 1)),
        f"--platform=manylinux2014_{machine}",
        f"--python-version={PYTHON.removeprefix('python')}",
        f"--target={draft / LIBRARY}/site-packages",
    )
    programs = [path for path in draft.glob("bin/*") if path.name != PYTHON]
    run("rm", "-rf", *programs, *(path for pattern in UNUSED for path in draft.glob(pattern)))
    compile_all(draft / LIBRARY, draft)
    return draft.rename(finished)


def lay_out(tree: Path, machine: str, version: str) -> None:
    """Make the files as they are installed."""
    (tree / PREFIX).parent.mkdir(parents=True)
    run("cp", "-a", runtime(machine), tree / PREFIX)
    package = tree / PREFIX / LIBRARY / "site-packages/imexd"
    shutil.copytree(ROOT / "imexd", package, ignore=shutil.ignore_patterns("__pycache__"))
    stamp = package / "version.py"
    stamp.write_text(stamp.read_text().replace(VERSION, version))
    compile_all(package, tree / PREFIX)
    add_files(tree)


def add_files(tree: Path) -> None:
    for name in (*FILES, *LINKS):
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
    for name, (source, mode) in FILES.items():
        shutil.copyfile(ROOT / "manifests" / source, tree / name)
        (tree / name).chmod(mode)
    for name, target in LINKS.items():
        (tree / name).symlink_to(target)
    run("chmod", "-R", "u+w,go=rX", tree)


def build_deb(tree: Path, arch: str, version: str, out: Path, compression: str) -> Path:
    sizes = (path.lstat().st_size for path in tree.rglob("*"))
    control = f"""\
Package: imexd
Version: {version}
Architecture: {arch}
Maintainer: imexd
Section: admin
Priority: optional
Installed-Size: {sum(sizes) // 1024}
Depends: libc6 (>= 2.{GLIBC}), libgcc-s1, libstdc++6
Description: {SUMMARY}
"""
    (folder := tree / "DEBIAN").mkdir()
    (folder / "control").write_text(control)
    (folder / "conffiles").write_text(f"/{CONFIG_FILE}\n")
    for name in SCRIPTS["deb"]:
        (folder / name).write_text(script("deb", name))
        (folder / name).chmod(0o755)
    path = out / f"imexd_{version}_{arch}.deb"
    level = ["-z6"] * (compression != "none")
    run("dpkg-deb", "--root-owner-group", f"-Z{compression}", *level, "--build", tree, path)
    shutil.rmtree(folder)
    return path


def build_rpm(tree: Path, arch: str, version: str, out: Path, compression: str) -> Path:
    scripts = "\n".join(
        f"%{name}\n{script('rpm', name).replace('%', '%%')}" for name in SCRIPTS["rpm"]
    )
    elsewhere = [name for name in (*FILES, *LINKS) if name.startswith("usr/")]
    (spec := tree.with_suffix(".spec")).write_text(f"""\
%global _rpmfilename %%{{NAME}}-%%{{VERSION}}-%%{{RELEASE}}.%%{{ARCH}}.rpm
%global _binary_payload {"w.ufdio" if compression == "none" else "w6.gzdio"}
%global _buildhost imexd
%global _build_id_links none
%global debug_package %{{nil}}
%global __os_install_post %{{nil}}
Name: imexd
Version: {version}
Release: 1
Summary: {SUMMARY}
License: see /{PREFIX}/licenses
AutoReqProv: no
Requires: glibc >= 2.{GLIBC}, libgcc, libstdc++

%description
{SUMMARY}

%install
cp -al '{tree}'/. '%{{buildroot}}'

%files
%defattr(-,root,root)
%config(noreplace) /{CONFIG_FILE}
/opt/imexd
{os.linesep.join(f"/{name}" for name in elsewhere)}

{scripts}""")
    folders = f"--define=_topdir {tree.parent}/rpm", f"--define=_rpmdir {out.absolute()}"
    run("rpmbuild", "-bb", "--quiet", f"--target={MACHINES[arch]}-linux", *folders, spec)
    return out / f"imexd-{version}-1.{MACHINES[arch]}.rpm"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=TARGETS, help="may be repeated")
    parser.add_argument("--version", default=VERSION, help="to try an upgrade")
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    parser.add_argument("--compression", choices=["gzip", "none"], default="gzip")
    options = parser.parse_args()
    if not re.fullmatch(r"[0-9][0-9a-z.]*", options.version):
        parser.error("--version takes digits, small letters and dots, such as 0.3.0.post1")
    targets = [target.split(".") for target in options.only or TARGETS]
    for program, package in (PACKAGERS[kind] for _, kind in targets):
        if not shutil.which(program):
            sys.exit(f"{program} is missing. Fix: apt install {package}, or choose with --only")
    os.umask(0o022)
    options.out.mkdir(parents=True, exist_ok=True)
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arch, kind in targets:
            if not (tree := Path(scratch, arch)).exists():
                lay_out(tree, MACHINES[arch], options.version)
            build = build_deb if kind == "deb" else build_rpm
            print(build(tree, arch, options.version, options.out, options.compression), flush=True)


if __name__ == "__main__":
    main()
