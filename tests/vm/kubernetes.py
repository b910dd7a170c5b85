"""A control plane beside the guests, and a real kubelet and containerd in each."""

import contextlib
import json
import os
import sys
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.layers import run
from tests.support.tools import ROOT, tool
from tests.verify import stand_in
from tests.vm.disk import RECIPES
from tests.vm.guest import PATIENCE, eventually, on_each
from tests.vm.network import API_ADDRESS, pod_range_of

CHANNEL = "/dev/nvidia-caps-imex-channels/channel0"
_API_FLAGS = (
    f"--service-cluster-ip-range={API_ADDRESS}/24",
    "--kubelet-preferred-address-types=InternalIP",
)
_CONTROLLERS = "job,nodelifecycle,podgc,serviceaccount,root-ca-cert-publisher"
_NVIDIA_RUNTIME = """
containerd.runtimes.runc.options.BinaryName = "/usr/local/bin/nvidia-runtime"
containerd.runtimes.nvidia.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.options.BinaryName = "/usr/local/bin/nvidia-runtime"
"""


class Kubernetes:
    def __init__(self, guests, folder):
        self.guests, self._libraries = guests, folder / "libraries"
        self._libraries.mkdir()
        self.cluster = Cluster(folder, API_ADDRESS, 443, _API_FLAGS)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.cluster).start_controllers(
                f"--controllers={_CONTROLLERS}",
                f"--root-ca-file={self.cluster.ca}",
                "--node-monitor-grace-period=10m",
            )
            stack.callback(on_each, self.guests, self._leave)
            on_each(self.guests, self._set_up)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _set_up(self, guest):
        addresses = {"type": "host-local", "subnet": pod_range_of(guest.number)}
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": addresses}
        network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
        guest.write("/etc/cni/net.d/pods.conflist", json.dumps(network))
        guest.write("/etc/kubernetes/ca.crt", self.cluster.ca.read_text())
        access = self.cluster.kubeconfig.read_text().replace(str(self.cluster.ca), "ca.crt")
        guest.write("/etc/kubernetes/kubeconfig", access)
        guest.write("/usr/local/bin/nvidia-runtime", (RECIPES / "nvidia-runtime").read_text())
        guest.run("chmod +x /usr/local/bin/nvidia-runtime")
        guest.run("cat >>/etc/containerd/config.toml", data=_NVIDIA_RUNTIME.encode())
        for other in set(self.guests) - {guest}:
            guest.run(f"ip route replace {pod_range_of(other.number)} via {other.address}")
        # Under emulation an idle kubelet and containerd would take most of the core from the pods.
        guest.run("systemctl set-property --runtime system.slice CPUWeight=50")
        self.join(guest)

    def join(self, guest):
        guest.run(f"hostname {guest.name}; systemctl restart kubelet")
        ready = f"kubectl wait --for=condition=Ready node/{guest.name} --timeout=0"
        eventually(lambda: self.attempt(ready).returncode == 0)

    def start_device_plugin(self, guest, driver_root):
        """As NVIDIA's does with IMEX_CHANNEL_IDS=0: it looks in two places, and names one."""
        in_root = driver_root.rstrip("/") + CHANNEL
        eventually(lambda: guest.succeeds(f"test -c {CHANNEL} || test -c {in_root}"))
        guest.copy(stand_in.build(self._libraries), "/opt/cuda")
        mounts = {
            "/usr/lib/x86_64-linux-gnu/libcuda.so.1": "/opt/cuda/libcuda.so.1",
            "/journal": f"{driver_root}/journal",  # tells that stand-in the address of each slot
        }
        edits = {"devices": {CHANNEL: in_root}, "mounts": mounts}
        guest.write("/run/nvidia-cdi.json", json.dumps(edits))
        gpus = {"status": {"capacity": {"nvidia.com/gpu": "4"}}}
        self.cluster.call("PATCH", f"/api/v1/nodes/{guest.name}/status", gpus)

    def _leave(self, guest):
        guest.attempt(
            f"""systemctl stop kubelet containerd
            echo 1 | tee /sys/fs/cgroup/kubepods*/cgroup.kill || true
            rm -f /run/nvidia-cdi.json
            sed -i '/^containerd.runtimes.nvidia\\|BinaryName/d' /etc/containerd/config.toml
            hostname node-{guest.number}"""
        )
        guest.name = f"node-{guest.number}"
        eventually(lambda: not guest.imex_pids())
        guest.remove_driver()

    def attempt(self, script, text=None):
        """Run shell lines as the administrator, in the checkout."""
        environment = {
            "PATH": f"{Path(tool('helm')).parent}:{Path(sys.executable).parent}:{os.defpath}",
            "PYTHONPATH": str(ROOT),
            "HOME": str(self.cluster.folder),
            "KUBECONFIG": str(self.cluster.kubeconfig),
        }
        options = {"env": environment, "cwd": ROOT, "input": text, "timeout": PATIENCE}
        return run("bash", "-ec", script, check=False, **options)

    def run(self, script, text=None):
        done = self.attempt(script, text)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def pods(self):
        """imexd's pods, by node."""
        path = "/api/v1/namespaces/imexd/pods?labelSelector=app.kubernetes.io/name=imexd"
        return {pod["spec"].get("nodeName"): pod for pod in self.cluster.call("GET", path)["items"]}

    def supervisor(self, guest):
        """The kubelet's status of the container `imexd`."""
        statuses = self.pods().get(guest.name, {}).get("status", {}).get("containerStatuses", [])
        return next((each for each in statuses if each["name"] == "imexd"), {})

    def execute(self, guest, command, container="imexd"):
        name = self.pods()[guest.name]["metadata"]["name"]
        return self.attempt(f"kubectl -n imexd exec {name} -c {container} -- {command}")

    def status(self, guest):
        """The pod's status.json. Reading it from the guest costs far less than `kubectl exec`."""
        uid = self.pods().get(guest.name, {}).get("metadata", {}).get("uid")
        path = f"/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~empty-dir/state/status.json"
        return json.loads(guest.attempt(f'echo "$(<{path})"').stdout.strip() or "{}")

    def evidence(self):
        each = "kubectl -n imexd logs -l app.kubernetes.io/name=imexd --prefix --tail 30 -c"
        events = "kubectl get events -A --sort-by=.lastTimestamp | tail -30"
        script = f"exec 2>&1; set +e; kubectl get pods -A; {events}; {each} imex; {each} imexd"
        return self.attempt(script).stdout
