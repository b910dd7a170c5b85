"""The image and the chart under real kubelets. The tests share one install, in this order."""

import json
import re

import pytest
import yaml

from imexd.sim.knobs import DEFAULTS
from tests.support.manual import blocks
from tests.support.tools import MANIFESTS
from tests.vm.bare_metal import NODES_FILE, STOCK_CONFIG
from tests.vm.guest import OPERATOR_ROOT, Guest, eventually, is_linked, on_each
from tests.vm.images import BROKEN, CURRENT, NEXT, REGISTRY, REPOSITORY
from tests.vm.kubernetes import CHANNEL

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]
DRIVER_620 = {
    "version": "620.12.01",
    "package-number": "version log matrix",
    "library": "linked",
    "retry": 20,  # or 16 unused slots keep the guest busy
    "chatter": 3600,
}
ROOTS = "/", OPERATOR_ROOT  # of the two guests' drivers
HOSTNAME = "kubernetes.io/hostname"


def linked(kubernetes, version=CURRENT):
    """Wait until both pods are Ready, and their supervisors have that version and a link."""

    def status_of(guest):
        status = kubernetes.status(guest) if kubernetes.supervisor(guest).get("ready") else {}
        return is_linked(status) and status["supervisor"]["version"] == version and status

    return on_each(kubernetes.guests, lambda guest: eventually(lambda: status_of(guest)))


@pytest.fixture(scope="module")
def installed(kubernetes):
    """The first guest has a host driver. The second gets the Operator's after its pod runs."""
    first, second = kubernetes.guests
    first.install_driver(**DRIVER_620)
    kubernetes.run(
        "helm install imexd manifests/chart -n imexd --create-namespace "
        f"--set image.repository={REPOSITORY}"
    )
    eventually(lambda: "missing-binary" in json.dumps(kubernetes.status(second)))
    second.install_driver(OPERATOR_ROOT, **DRIVER_620)
    return linked(kubernetes)


@pytest.fixture(scope="module")
def for_jobs(kubernetes, installed):
    """New pods with the values for jobs."""
    upgrade = "helm upgrade imexd manifests/chart -n imexd --reuse-values"
    kubernetes.run(f"{upgrade} --set upgradeGuard=true,nvidia.hostManaged=true,probes.type=http")
    kubernetes.run(blocks("running-jobs.md", "With the chart and a shared channel")[0])
    kubernetes.run(blocks("deploy-helm.md", "Change anything else", CLIQUE=DEFAULTS["clique"])[0])
    return linked(kubernetes)


@pytest.fixture
def undisturbed(kubernetes, for_jobs):
    """Fails the test if IMEX, its names or its connections are not the same afterwards."""
    linked(kubernetes)
    before = on_each(kubernetes.guests, Guest.imex_state)
    yield
    linked(kubernetes)
    assert on_each(kubernetes.guests, Guest.imex_state) == before


def test_with_only_the_image_set_both_kinds_of_driver_form_a_linked_domain(kubernetes, installed):
    assert [status["peers"][0]["node"] for status in installed] == ["node-2", "node-1"]
    majors = set()
    for guest in kubernetes.guests:
        major = guest.run("awk '$2 == \"nvidia-caps\" { print $1 }' /proc/devices")
        assert guest.run("stat -c %Hr:%Lr:%a /dev/nvidia-caps/*") == f"{major}:4323:400"
        majors.add(major)
    assert len(majors) == 2

    look = blocks("deploy-helm.md", "Install")[0].splitlines()[-1]
    eventually(lambda: "2 of 2 nodes ready" in kubernetes.attempt(look).stdout)
    assert "READY" in kubernetes.run("kubectl -n imexd logs ds/imexd -c imexd")


def test_new_pods_get_their_slots_back(installed, for_jobs):
    assert [status["slot"] for status in for_jobs] == [status["slot"] for status in installed]


@pytest.fixture
def under_a_job(kubernetes, undisturbed):
    for guest, root in zip(kubernetes.guests, ROOTS, strict=True):
        guest.write(f"{root}/knobs/job", "visible")
    yield
    for guest, root in zip(kubernetes.guests, ROOTS, strict=True):
        guest.write(f"{root}/knobs/job", "")


def test_upgrade_puts_a_bad_image_back_and_rolls_a_good_one_out(kubernetes, under_a_job):
    def page(heading, version):
        words = {"REGISTRY": REGISTRY, "VERSION": version, "CLIQUE": DEFAULTS["clique"]}
        return blocks("upgrade.md", heading, **words)[0]

    for version, why in (("mistyped", "cannot be pulled"), (BROKEN, "exited: cannot start")):
        eventually(lambda: kubernetes.attempt("imexd domain -n imexd --strict").returncode == 0)
        done = kubernetes.attempt(page("Try an image first", version))
        found = done.returncode, why in done.stderr, "health back" in done.stderr
        assert found == (1, True, True), done.stdout + done.stderr
        assert "Wave 2" not in done.stdout
    assert "Done." in kubernetes.run(page("Run it as a hook", NEXT))
    linked(kubernetes, NEXT)
    kubernetes.run(
        "helm upgrade imexd manifests/chart -n imexd --reuse-values "
        "--set upgradeHook.enabled=false --wait=legacy"
    )
    assert "Done." in kubernetes.run(page("Upgrade", CURRENT))


def test_imex_outlives_an_out_of_memory_kill_and_a_debug_container(kubernetes, undisturbed):
    first, second = kubernetes.guests
    container = kubernetes.supervisor(first)["containerID"].partition("://")[2]
    first.run(f"echo 1M >$(find /sys/fs/cgroup -name '*{container}*')/memory.max")
    pod = kubernetes.pods()[second.name]["metadata"]["name"]
    kubernetes.run(f"kubectl -n imexd debug {pod} --image={REPOSITORY}:{CURRENT} -- true")

    eventually(lambda: kubernetes.supervisor(first).get("containerID", "")[-64:] != container)
    assert first.succeeds("dmesg | grep -q 'Memory cgroup out of memory: Killed.*(imexd)'")
    debugged = "{.status.ephemeralContainerStatuses[0].state.terminated.reason}"
    eventually(lambda: kubernetes.run(f"kubectl -n imexd get pod {pod} -o jsonpath='{debugged}'"))


@pytest.fixture(scope="module")
def gpu_nodes(kubernetes, for_jobs):
    for guest, root in zip(kubernetes.guests, ROOTS, strict=True):
        kubernetes.start_device_plugin(guest, root)
    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    kubernetes.cluster.call("POST", "/apis/node.k8s.io/v1/runtimeclasses", runtime)
    kubernetes.run("kubectl label namespace default pod-security.kubernetes.io/enforce=restricted")


def run_shared_channel_job(kubernetes):
    labelled = "kubectl get nodes -l imexd/ready -o name"
    eventually(lambda: len(kubernetes.run(labelled).split()) == 2)  # or one node runs both workers
    job = (MANIFESTS / "examples/shared-channel.yaml").read_text().replace("REGISTRY", REGISTRY)
    kubernetes.run("kubectl apply -f -", job.replace("debian:stable-slim", f"{REPOSITORY}:pause"))
    kubernetes.run("kubectl wait --for=condition=Complete job/shared-channel --timeout=9m")
    seen = kubernetes.run("kubectl logs -l job-name=shared-channel -c worker")
    assert not kubernetes.run("kubectl get job shared-channel -o jsonpath={.status.failed}")
    kubernetes.run("kubectl delete job shared-channel")
    assert len(set(re.findall(r"crw-rw-rw- .* (\d+), +0 .* channel0", seen))) == 2


def test_an_unprivileged_job_passes_the_link_check_and_opens_its_channel(kubernetes, gpu_nodes):
    run_shared_channel_job(kubernetes)


def test_the_indexed_job_starts_once_verify_has_shared_memory(kubernetes, gpu_nodes):
    text = (MANIFESTS / "examples/workloads/indexed-job.yaml").read_text()
    text = text.replace("REGISTRY", REGISTRY).replace("debian:stable-slim", f"{REPOSITORY}:pause")
    service, job = yaml.safe_load_all(text)
    for name, path in {"POD_IP": "status.podIP", "STAND_IN_IMEX": "status.hostIP"}.items():
        variable = {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
        job["spec"]["template"]["spec"]["initContainers"][0]["env"].append(variable)
    kubernetes.run(f"kubectl label nodes --all nvidia.com/gpu.clique={DEFAULTS['clique']}")
    kubernetes.run("kubectl apply -f -", yaml.safe_dump_all([service, job]))

    def started_pods():
        pods = kubernetes.cluster.call("GET", "/api/v1/namespaces/default/pods")["items"]
        return [pod for pod in pods if '"running"' in json.dumps(pod["status"])]

    # There is no cluster DNS here. The leader's name comes late, as it can with one.
    eventually(lambda: len(started_pods()) == 2)
    leader, other = sorted(started_pods(), key=lambda pod: pod["metadata"]["name"])
    guest = next(each for each in kubernetes.guests if each.name == other["spec"]["nodeName"])
    hosts = f"/var/lib/kubelet/pods/{other['metadata']['uid']}/etc-hosts"
    guest.run(f"echo {leader['status']['podIP']} training-0.training >>{hosts}")
    kubernetes.attempt(
        "kubectl wait --for=jsonpath={.status.conditions[0].type} job/training --timeout=9m"
    )

    logs = "kubectl logs -l job-name=training -c"
    said = kubernetes.run(f"{logs} verify")
    assert said.count("passed: 2 ranks on 2 nodes") == 2, said
    kubernetes.run("kubectl wait --for=condition=Complete job/training --timeout=5m")
    assert kubernetes.run(f"{logs} worker").count("channel0") == 2
    kubernetes.run("kubectl delete job/training service/training")


def claim_would_pass(guest, root):
    """Make the call that the DRA driver's plugin makes in host-managed mode."""
    return guest.attempt(
        f"""mkdir -p /run/plugin; ln -sf {root}/usr/lib/*/libnvidia-imex.so.1 /run/plugin
        LD_LIBRARY_PATH=/run/plugin {root}/usr/bin/nvidia-imex-ctl -q \\
            --u={root}/etc/nvidia-imex/imex_ctrl.sock"""
    ).stdout.split() == ["READY"]


def test_imex_its_socket_and_the_channel_outlast_a_new_driver_root(
    kubernetes, gpu_nodes, undisturbed
):
    second = kubernetes.guests[1]
    assert list(map(claim_would_pass, kubernetes.guests, ROOTS)) == [True, True]

    second.run(f"umount --lazy {OPERATOR_ROOT}")
    second.install_driver(OPERATOR_ROOT, **DRIVER_620)
    second.run(f"touch {OPERATOR_ROOT}/journal")  # the stand-in runtime mounts it

    eventually(lambda: claim_would_pass(second, OPERATOR_ROOT))
    eventually(lambda: second.succeeds(f"test -c {OPERATOR_ROOT}{CHANNEL}"))
    run_shared_channel_job(kubernetes)


def maintain(kubernetes, heading, selector=""):
    words = {"SELECTOR": selector, "CLIQUE": DEFAULTS["clique"]}
    return kubernetes.run(blocks("maintenance.md", heading, **words)[0])


def test_each_node_of_a_rack_says_whether_it_has_a_job(kubernetes, for_jobs):
    maintain(kubernetes, "Label a rack")
    assert maintain(kubernetes, "See whether IMEX is in use", "rack=r12").count("jobs") == 2
    kubernetes.run("kubectl uncordon -l rack=r12")


def take_out(kubernetes, guest):
    selector = f"{HOSTNAME}={guest.name}"
    assert "none" in maintain(kubernetes, "See whether IMEX is in use", selector)
    maintain(kubernetes, "Take nodes out", selector)
    assert not guest.imex_pids()


def test_a_driver_upgrade_and_a_tray_swap_leave_the_other_node_alone(kubernetes, for_jobs):
    first, second = kubernetes.guests
    pids, slot = first.imex_pids(), linked(kubernetes)[1]["slot"]
    assert "in use" in second.attempt("rmmod fake_nvidia").stderr

    take_out(kubernetes, second)
    second.run("rmmod fake_nvidia; modprobe fake_nvidia")  # with other majors
    maintain(kubernetes, "Bring them back", f"{HOSTNAME}={second.name}")
    assert linked(kubernetes)[1]["slot"] == slot

    take_out(kubernetes, second)
    second.run("systemctl stop kubelet")
    kubernetes.run(f"kubectl delete node {second.name}")
    second.name = "new-tray"
    kubernetes.join(second)
    assert [peer["node"] for peer in linked(kubernetes)[0]["peers"]] == ["new-tray"]
    assert first.imex_pids() == pids


def test_uninstalling_stops_imex_and_takes_the_label_off(kubernetes, for_jobs):
    labelled = "kubectl get nodes -l imexd/ready -o name"
    eventually(lambda: kubernetes.run(labelled))

    kubernetes.run(blocks("maintenance.md", "Uninstall")[0])

    assert not kubernetes.run(labelled)
    eventually(lambda: not any(guest.imex_pids() for guest in kubernetes.guests))
    eventually(lambda: not kubernetes.run("kubectl -n imexd get pods,leases -o name"))


@pytest.mark.parametrize("mode", ["hostRoot", "runtimeClass"])
def test_an_observer_reports_on_the_hosts_imex_and_leaves_it_running(kubernetes, gpu_nodes, mode):
    first = kubernetes.guests[0]
    kubernetes.run("helm uninstall imexd -n imexd --ignore-not-found")
    eventually(lambda: not kubernetes.pods())
    first.write("/etc/nvidia-imex/config.cfg", STOCK_CONFIG)
    first.write(NODES_FILE, f"{first.address}\n")
    first.simulate(library="")  # the simulator does not search the host's own library folders
    first.run("systemctl start nvidia-imex")
    try:
        pids = eventually(first.imex_pids)
        install, look = blocks("deploy-helm.md", "Only watch", REGISTRY=REGISTRY)[0].split("\nkube")
        only_there = f"--set-json 'nodeSelector={json.dumps({HOSTNAME: first.name})}'"
        kubernetes.run(f"{install},nvidia.mode={mode} {only_there}")
        eventually(lambda: kubernetes.supervisor(first).get("ready"))
        assert "1 of 1 node" in kubernetes.run(f"kube{look}")
        assert kubernetes.status(first)["observing"]
        kubernetes.run("helm uninstall imexd -n imexd")
        eventually(lambda: not kubernetes.pods())
        assert first.imex_pids() == pids
    finally:
        first.run("systemctl stop nvidia-imex; rm -r /etc/nvidia-imex")
