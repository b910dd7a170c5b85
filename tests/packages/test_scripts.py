"""The packages' scripts, in packages without a Python, on a root folder with a fake systemctl."""

import os
import shutil
import subprocess

import pytest

from manifests.packages import build

SYSTEMCTL = """#!/bin/sh
case "$*" in
*is-active*) grep -qx "$3" "$DPKG_ROOT/active" ;;
*) echo "$*" >>"$DPKG_ROOT/calls" ;;
esac
"""


class Host:
    """dpkg really installs. rpm would chroot, so its scripts are run in the order that it uses."""

    def __init__(self, root, kind, package):
        self.root, self.kind, self.package, self.installed = root, kind, package, False
        self.defaults, self.said = root / "etc/default/imexd", ""
        for folder in ("run/systemd/system", "etc/default", "var/lib/dpkg", "tools"):
            (root / folder).mkdir(parents=True)
        (root / "tools/systemctl").write_text(SYSTEMCTL)
        (root / "tools/systemctl").chmod(0o755)
        self.runs()

    def runs(self, *units):
        (self.root / "active").write_text("\n".join(units))

    def _run(self, *command):
        path = f"{self.root}/tools:{os.environ['PATH']}:/usr/sbin:/sbin"
        environment = {"PATH": path, "DPKG_ROOT": str(self.root)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        self.said += done.stdout + done.stderr
        return done.returncode == 0

    def _change(self, dpkg_arguments, rpm_steps):
        """Whether it worked, and what it asked of systemd."""
        (calls := self.root / "calls").write_text("")
        if self.kind == "deb":
            force = "--force-script-chrootless,depends,not-root"
            worked = self._run(
                "dpkg", f"--root={self.root}", "--log=/dev/null", force, *dpkg_arguments
            )
        else:
            worked = all(self._run("sh", "-c", self._script(tag), "-", n) for tag, n in rpm_steps)
        return worked, calls.read_text().replace("--quiet ", "").splitlines()

    def _script(self, tag):
        query = "rpm", "-qp", f"--queryformat=%{{{tag}}}", self.package
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout

    def install(self):
        steps = [("POSTIN", "2"), ("PREUN", "1"), ("POSTUN", "1"), ("POSTTRANS", "2")]
        steps = steps if self.installed else [("POSTIN", "1"), ("POSTTRANS", "1")]
        self.installed = True
        return self._change(["--install", self.package], steps)

    def remove(self):
        return self._change(["--remove", "imexd"], [("PREUN", "0"), ("POSTUN", "0")])


@pytest.fixture(scope="module", params=["deb", "rpm"])
def package(request, tmp_path_factory):
    if not shutil.which(program := build.PACKAGERS[request.param][0]):
        pytest.skip(f"{program} is not installed")
    folder = tmp_path_factory.mktemp(request.param)
    build.add_files(folder / "tree")
    arch = next(arch for arch, machine in build.MACHINES.items() if machine == os.uname().machine)
    packager = getattr(build, f"build_{request.param}")
    return request.param, packager(folder / "tree", arch, "1.0", folder, "none")


@pytest.fixture
def host(package, tmp_path):
    return Host(tmp_path, *package)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, "IMEXD_RESTART=when-idle\n"),
        ("IMEXD_CHANNELS=0", "IMEXD_CHANNELS=0\nIMEXD_RESTART=when-idle\n"),
        ("IMEXD_RESTART=at-once\n", "IMEXD_RESTART=at-once\n"),
    ],
)
def test_a_first_install_starts_and_stops_nothing_and_keeps_the_settings(host, before, after):
    host.runs("nvidia-imex.service")
    if before:
        host.defaults.write_text(before)

    assert host.install() == (True, ["daemon-reload"]), host.said
    assert host.defaults.read_text() == after


@pytest.mark.parametrize("unit", ["imexd.service", "imexd-observe.service"])
def test_an_upgrade_only_reloads(host, unit):
    host.install()
    host.defaults.write_text("")
    host.runs(unit)

    assert host.install() == (True, ["daemon-reload", f"reload {unit}"]), host.said
    assert host.defaults.read_text() == ""


def test_removal_is_refused_while_it_would_kill_jobs(host):
    host.install()
    host.runs("imexd.service")
    assert host.remove() == (False, [])
    assert "kills every job" in host.said

    host.runs("imexd-observe.service")
    (host.root / "etc/slurm").mkdir()
    (host.root / "etc/slurm/slurm.conf").write_text("Prolog=/opt/imexd/share/slurm-hook\n")
    calls = ["disable imexd.service", "disable --now imexd-observe.service", "daemon-reload"]
    assert host.remove() == (True, calls)
    assert "Slurm will drain this node" in host.said
    assert not (host.root / "opt/imexd").exists()


def test_an_install_by_pip_is_set_aside_and_its_holder_gets_our_python(host):
    home = host.root / "opt/imexd"
    for name in ("pyvenv.cfg", "bin/pip", "lib/python3.12/site-packages/mine.py"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).touch()
    (home / "bin/python3.12").symlink_to("/usr/bin/python3.12")
    host.runs("imexd.service")

    assert host.install() == (True, ["daemon-reload", "reload imexd.service"]), host.said
    assert not any((home / name).exists() for name in ("pyvenv.cfg", "lib", "bin/pip"))
    assert os.readlink(home / "bin/python3.12") == "python3"
    assert list(home.glob("old-venv.*/lib/python3.12/site-packages/mine.py"))
