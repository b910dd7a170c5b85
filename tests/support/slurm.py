"""Stand-ins for scontrol, squeue and scancel. They answer from files, in Slurm's layout."""

import re
import subprocess

from tests.support.container import SCRIPTS
from tests.support.tools import MANIFESTS

_PROGRAM = r"""#!/bin/sh
PATH=/usr/bin:/bin
cd "${0%/bin/*}"
echo "${0##*/} $*" >>calls
if [ -e down ]; then echo "Unable to contact slurm controller (connect failure)" >&2; exit 1; fi
case "${0##*/} $*" in
"scontrol show "*) cat "$2" ;;
"scontrol getaddrs "*) cat getaddrs ;;
squeue*) cat jobs ;;
"scontrol update "*) echo "$*" >>updates ;;
*) echo "${0##*/} $*" >>orders; [ -e deaf ] || sed -i '/^7 /s/RUNNING   /COMPLETING/' jobs ;;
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

    def allocate(self, *addresses, name="7", batch=1, restarts=0, beside="", younger=""):
        """Job 7 gets nodes gpu0 and up. `beside` is the state of job 3 there, `younger` of 8."""
        nodes = {f"gpu{n}": address for n, address in enumerate(addresses)}
        jobs = [(3, 3, beside, 1700000000, 1, 1, 0)] * bool(beside)
        jobs.append((7, name, "RUNNING", 1700000060, batch, 1, restarts))
        jobs += [(8, 8, younger, 1700000060, 1, 1, 0)] * bool(younger)
        row = "{:<24}{:<48}{:<24}{:<24}{:<8}{:<8}{:<8}\n"
        for file, text in {
            "hostnames": "".join(f"{node}\n" for node in nodes),
            "node": "".join(_NODE.format(*node) for node in nodes.items()),
            "jobs": "".join(row.format(*job) for job in jobs),
            "orders": "",
            "updates": "",
            "calls": "",
        }.items():
            (self.prefix / file).write_text(text)

    @property
    def calls(self):
        """The commands that have reached the controller. Before 23.11, getaddrs is unknown."""
        lines = (self.prefix / "calls").read_text().splitlines()
        short = [re.sub(r"--all .*--(nodelist|jobs)=.*| gpu.*", r"\1", line) for line in lines]
        local = ["scontrol show hostnames"]
        local += [] if (self.prefix / "getaddrs").exists() else ["scontrol getaddrs"]
        return [call for call in short if call not in local]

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
