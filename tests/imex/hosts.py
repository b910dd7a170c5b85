"""Two hosts for nvidia-imex --nogpu, made of namespaces and joined only to each other.

Each has its own network, /run, /var/log, /etc/hosts and /etc/nvidia-imex, and a /dev without
NVIDIA's devices. So a daemon there cannot reach the machine's IMEX, its files or its driver.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess

from imexd.common import settings
from imexd.nvidia.imex import config, ctl, links
from tests.support.tools import UnavailableError

ADDRESSES = "192.0.2.1", "192.0.2.2"
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
# The binaries are bound first, since they may lie under /run. `cat` ends when the test does.
_SET_UP = """
mkdir bin dev
mount --rbind "$1" bin
mount -t tmpfs none dev
for name in null zero random urandom; do touch dev/$name; mount --bind /dev/$name dev/$name; done
mount --rbind dev /dev
mount --bind hosts /etc/hosts
for path in /var/log /etc/nvidia-imex /run; do [ ! -d $path ] || mount -t tmpfs none $path; done
mkdir /run/nvidia-imex
ip link set lo up
echo ready
exec cat
"""


class Host:
    def __init__(self, stack, binaries, folder, address, transcript, beside=None):
        self.folder, self.address, self.daemon = folder, address, None
        self._stack, self._transcript = stack, transcript
        self.nodes_file, self.log = folder / "nodes.cfg", folder / "daemon.log"
        folder.mkdir()
        self.resolve({})
        user = ["nsenter", *beside.user, "unshare"] if beside else ["unshare", "--map-root-user"]
        command = *user, "--net", "--mount", "sh", "-ec", _SET_UP, "-", binaries
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self.keeper = stack.enter_context(
            subprocess.Popen(command, cwd=folder, env={"PATH": _PATH}, text=True, **pipes)
        )
        if self.keeper.stdout.readline() != "ready\n":
            raise UnavailableError(f"cannot make namespaces: {self.keeper.stderr.read().strip()}")
        self.user = f"--target={self.keeper.pid}", "--user", "--preserve-credentials"
        stack.callback(self._keep_log)
        stack.callback(self._end_strays)

    def note(self, text):
        print(f"[{self.folder.name}] {text}", file=self._transcript, flush=True)

    def spawn(self, *command, **options):
        """Of the environment, only LD_LIBRARY_PATH is passed on."""
        kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        enter = "nsenter", *self.user, "--net", "--mount", "setpriv", "--pdeathsig=KILL"
        self.note(f"$ {shlex.join(map(str, command))}")
        process = subprocess.Popen(
            [*enter, *command],
            env={"PATH": f"{self.folder}/bin:{_PATH}", **kept},
            **{"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, **options},
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def run(self, *command, within=20):
        """Its exit status, or None if it is too slow, and its output."""
        process = self.spawn(*command, stdout=subprocess.PIPE)
        try:
            output, status = process.communicate(timeout=within)[0], process.returncode
        except subprocess.TimeoutExpired as late:
            process.kill()
            output, status = late.output or b"", None
        self.note(f"exit {status}: {output.decode(errors='replace').rstrip()}")
        return status, output

    def resolve(self, names):
        lines = [
            f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **names}.items()
        ]
        (self.folder / "hosts").write_text("".join(lines))
        self.note(f"/etc/hosts: {names}")

    def configure(self, nodes=ADDRESSES, **keys):
        """Write the files that imexd would give it."""
        self.nodes_file.write_text("".join(f"{node}\n" for node in nodes))
        (given := self.folder / "given.cfg").write_text("STATS_FILE_NAME=\n")
        loaded = config.load(settings.load({"IMEXD_CONFIG": str(given)}))
        text = loaded.render(self.address, IMEX_NODE_CONFIG_FILE=str(self.nodes_file), **keys)
        (self.folder / "imex.cfg").write_text(text)
        self.note(f"nodes: {nodes}; config: {' '.join(text.splitlines()[1:])}")

    def start(self):
        with self.log.open("ab") as log:
            arguments = "-c", self.folder / "imex.cfg", "--nogpu"
            self.daemon = self.spawn("nvidia-imex", *arguments, stdout=log)

    def signal(self, number):
        self.note(f"sending {number.name}")
        self.daemon.send_signal(number)

    def ctl(self, *arguments, within=20):
        return self.run(
            "nvidia-imex-ctl", "-c", self.folder / "imex.cfg", *arguments, within=within
        )

    def answer(self, within=20):
        status, output = self.ctl("-q", within=within)
        return (
            ctl.Answer(ctl.Outcome.TIMED_OUT) if status is None else ctl.interpret(status, output)
        )

    def links(self, own_id):
        return links.parse(self.ctl("-N", "-j")[1], own_id)

    def _end_strays(self):
        """Such as a daemon that forked away. Only what we started is in this host's network."""
        ours = os.readlink(f"/proc/{self.keeper.pid}/ns/net")
        assert ours != os.readlink("/proc/self/ns/net")
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == ours:
                    os.kill(int(pid), signal.SIGKILL)

    def _keep_log(self):
        if self.log.exists():
            self.note(f"the daemon's output:\n{self.log.read_text(errors='replace')}")


@contextlib.contextmanager
def pair(binaries, folder, transcript):
    for program in ("ip", "mount", "nsenter", "setpriv", "unshare"):
        if not shutil.which(program, path=_PATH):
            raise UnavailableError(f"{program} is missing; install iproute2 and util-linux")
    with contextlib.ExitStack() as stack:
        one = Host(stack, binaries, folder / "one", ADDRESSES[0], transcript)
        two = Host(stack, binaries, folder / "two", ADDRESSES[1], transcript, beside=one)
        cable = f"ip link add eth0 type veth peer name eth0 netns {two.keeper.pid}; "
        for host, first in ((one, cable), (two, "")):
            script = f"{first}ip address add {host.address}/24 dev eth0; ip link set eth0 up"
            status, output = host.run("sh", "-ec", script)
            if status != 0:
                raise UnavailableError(f"cannot join the namespaces: {output.decode()}")
        yield one, two
