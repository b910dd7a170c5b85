"""Stand-ins for scontrol, squeue and scancel. They answer from files, in Slurm's layout."""

import subprocess

from tests.support.container import SCRIPTS
from tests.support.tools import MANIFESTS

_PROGRAM = r"""#!/bin/sh
PATH=/usr/bin:/bin
cd "${0%/bin/*}"
if [ -e down ]; then echo "Unable to contact slurm controller (connect failure)" >&2; exit 1; fi
case "${0##*/} $*" in
"scontrol show "*) cat "$2" ;;
squeue*) cat jobs ;;
"scontrol update "*) echo "$*" >>updates ;;
*) echo "${0##*/} $*" >>orders; [ -e deaf ] || sed -i '$s/RUNNING   /COMPLETING/' jobs ;;
esac
"""
_NODE = """NodeName={0} Arch=aarch64 CoresPerSocket=72
   CPUAlloc=144 CPUEfctv=144 CPUTot=144 CPULoad=0.10
   Gres=gpu:4
   NodeAddr={1} NodeHostName={0} Version=22.05.8
   State=ALLOCATED ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A

"""


class Slurm:
    """Installed under a prefix of its own, which no PATH names."""

    def __init__(self, prefix):
        self.prefix = prefix
        (prefix / "bin").mkdir(parents=True)
        for name in ("scontrol", "squeue", "scancel"):
            (prefix / "bin" / name).write_text(_PROGRAM)
            (prefix / "bin" / name).chmod(0o755)
        self.configure()

    def configure(self, switch="switch/none", scheduler="(null)"):
        text = f"SchedulerParameters     = {scheduler}\nSwitchType              = {switch}\n"
        (self.prefix / "config").write_text(text)

    def allocate(self, *addresses, name="7", batch=1, beside=""):
        """Job 7 gets nodes gpu0 and up. `beside` is the state of an older job on them."""
        nodes = {f"gpu{n}": address for n, address in enumerate(addresses)}
        jobs = [(3, 3, beside, 1700000000, 1, 1)] * bool(beside)
        jobs.append((7, name, "RUNNING", 1700000060, batch, 1))
        row = "{:<24}{:<48}{:<24}{:<24}{:<4}{:<4}\n"
        for file, text in {
            "hostnames": "".join(f"{node}\n" for node in nodes),
            "node": "".join(_NODE.format(*node) for node in nodes.items()),
            "jobs": "".join(row.format(*job) for job in jobs),
            "orders": "",
            "updates": "",
        }.items():
            (self.prefix / file).write_text(text)

    @property
    def orders(self):
        return (self.prefix / "orders").read_text().splitlines()

    @property
    def updates(self):
        return (self.prefix / "updates").read_text()

    @property
    def environment(self):
        return {"SLURM_CONF": f"{self.prefix}/etc/slurm.conf"}

    def hook(self, node, context="prolog", **variables):
        """Run the shipped script as Slurm 22.05 does. It is not told of the nodes file."""
        defaults = node.folder / "defaults"
        defaults.write_text(f"IMEXD_STATE_DIR={node.state_dir}\n")
        environment = self.environment | {
            "PATH": str(SCRIPTS),
            "IMEXD_DEFAULTS_FILE": str(defaults),
            "IMEXD_DRIVER_ROOT": str(node.machine.root),
            "SLURM_SCRIPT_CONTEXT": f"{context}_slurmd",
            "SLURM_JOB_ID": "7",
            "SLURM_NODELIST": "gpu[0-9]",
            "SLURMD_NODENAME": "gpu0",
        }
        return subprocess.run(
            [MANIFESTS / "systemd/slurm-prolog.sh"],
            env=environment | {name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
        )
