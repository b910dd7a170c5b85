"""An emulated machine. A kubelet, containerd or systemd must never run outside one."""

import contextlib
import inspect
import io
import json
import re
import shlex
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

from imexd.sim.node import wait_for
from tests.support.layers import run
from tests.vm.network import address_of

# Emulation is slow, and slower on a busy machine.
PATIENCE = 600
OPERATOR_ROOT = "/run/nvidia/driver"
# A guest's clock counts its instructions, one a nanosecond, so timeouts hold as on a slow real CPU.
# On the real clock it would be 30 times slower than one, and the chart's probes would swamp it.
_CPU = "-accel", "tcg", "-icount", "shift=0", "-cpu", "qemu64"


def eventually(condition):
    value = wait_for(condition, PATIENCE, poll=5)  # each look costs a guest up to a second
    assert value, f"waited in vain for: {inspect.getsource(condition).strip()}"
    return value


def on_each(guests, action):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(action, guests))


class Guest:
    def __init__(self, number, key, folder):
        self.number, self.name, self.address = number, f"node-{number}", address_of(number)
        options = {
            "IdentityFile": key,
            "IdentityAgent": "none",
            "BatchMode": "yes",
            "StrictHostKeyChecking": "no",
            "UserKnownHostsFile": "/dev/null",
            "LogLevel": "ERROR",
            "KexAlgorithms": "curve25519-sha256",
            "ControlMaster": "auto",
            "ControlPath": folder / "ssh",
            "ControlPersist": 600,
            "ServerAliveInterval": 60,
        }
        self._ssh = ["ssh", "-F", "none", *(f"-o{name}={to}" for name, to in options.items())]

    def attempt(self, script, timeout=PATIENCE, data=b""):
        """Run a shell script as root, up to its first failing line."""
        command = [*self._ssh, f"root@{self.address}", f"bash -ec {shlex.quote(script)}"]
        done = subprocess.run(command, input=data, capture_output=True, timeout=timeout)
        done.stdout, done.stderr = (x.decode(errors="replace") for x in (done.stdout, done.stderr))
        return done

    def run(self, script, timeout=PATIENCE, data=b""):
        done = self.attempt(script, timeout, data)
        assert done.returncode == 0, f"on {self.name}: {script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def succeeds(self, script):
        return self.attempt(script).returncode == 0

    def write(self, path, text):
        self.run(f"install -D --mode 644 /dev/stdin {path}", data=text.encode())

    def copy(self, folder, path):
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.add(folder, ".")
        self.run(f"mkdir -p {path} && tar -xm -C {path}", data=archive.getvalue())

    def wait_until_up(self):
        eventually(lambda: self.succeeds("true"))

    def disconnect(self):
        run(*self._ssh, "-O", "exit", f"root@{self.address}", check=False)

    def install_driver(self, root="/", **knobs):
        """Load the made-up kernel module, and put the simulated binaries under `root`."""
        if root == OPERATOR_ROOT:  # a mount, which pods that are older see only by propagation
            self.run(f"mkdir -p {root} && mount -t tmpfs driver {root}")
            self.run(f"mkdir {root}/dev")
        self.run(f"modprobe fake_nvidia swap={self.number - 1}")
        self.simulate(root, devices="kernel", **knobs)

    def simulate(self, root="/", **knobs):
        """Set knobs of the simulated driver."""
        words = shlex.join(f"{name}={value}" for name, value in knobs.items())
        self.run(f"cd /root/current && /opt/imexd/bin/python -m imexd.sim {root} {words}")

    def remove_driver(self):
        self.run(
            f"""modprobe -r fake_nvidia
            ! mountpoint -q {OPERATOR_ROOT} || umount {OPERATOR_ROOT}
            rm -rf /usr/bin/nvidia-* /usr/lib/simulator /usr/lib/*/libnvidia-* /knobs
            rm -rf /dev/nvidia-caps* /etc/nvidia-imex/imex_ctrl.sock"""
        )

    def imex_pids(self):
        """As the guest's kernel sees them, whatever imexd says."""
        return self.attempt("pgrep -f '[ ]nvidia-imex -c '").stdout.split()

    def imex_state(self):
        """IMEX's PID, the names that it resolves, and its open connections to its peer."""
        (pid,) = self.imex_pids()
        sockets = self.run("ss -Htn state established '( sport = 50000 or dport = 50000 )'")
        ends = sorted(re.findall(r"10\.77\.0\.\d+\]?:\d+", sockets))
        assert ends, f"IMEX on {self.name} has no connection"
        return pid, self.run(f"cat /proc/{pid}/root/etc/hosts"), ends

    def status(self):
        """Of an imexd on the guest itself."""
        return json.loads(self.attempt("/opt/imexd/bin/imexd status --json").stdout)


@contextlib.contextmanager
def boot(source, number, folder):
    """Start a guest whose changes go to `folder`/disk. Needs the private network."""
    kind = "qcow2" if (source / "console").exists() else "raw"
    run("qemu-img", "create", "-f", "qcow2", "-F", kind, "-b", source / "disk", folder / "disk")
    guest = Guest(number, source / "key", folder)
    arguments = (
        "root=/dev/vda rw console=ttyS0 mitigations=off net.ifnames=0 tsc=reliable nosoftlockup "
        "norandmaps init_on_alloc=0 "  # QEMU can reuse translated code only at the same address
        f"systemd.hostname={guest.name} systemd.setenv=ADDRESS={guest.address}"
    )
    process = subprocess.Popen(
        [
            *("setpriv", "--pdeathsig", "KILL"),  # also when the tests are killed
            *("qemu-system-x86_64", "-nodefaults", "-display", "none"),
            *(*_CPU, "-m", "3072"),
            *("-kernel", source / "vmlinuz", "-initrd", source / "initrd.img"),
            *("-append", arguments, "-serial", f"file:{folder}/console"),
            *("-drive", f"file={folder}/disk,if=virtio,cache=unsafe"),
            *("-netdev", f"tap,id=rack,ifname=tap{number},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=rack,mac=52:54:00:77:00:0{number}"),
            *("-device", "virtio-rng-pci"),
        ],
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C must not take it from under the clean-up
    )
    try:
        yield guest
    finally:
        guest.disconnect()
        process.terminate()  # it writes the disk out
        process.wait()


def is_linked(status):
    return status.get("ready") and [peer["link"] for peer in status["peers"]] == ["connected"]
