"""`imexd upgrade` with real holders and supervisors, which the stand-in kubelet runs."""

import subprocess
import time
from types import SimpleNamespace

from imexd.sim.node import IMEXD
from imexd.upgrade import pods, wave
from tests.support.nodes import is_linked
from tests.support.waiting import until
from tests.upgrade.conftest import running, tag_of


def test_imex_and_its_links_outlast_a_bad_image_and_a_good_one(
    kubelet, fleet, monkeypatch, request, capsys
):
    nodes, containers = {}, {}

    def start(pod, restarts):
        if (name := pod["spec"]["nodeName"]) not in nodes:
            node = nodes[name] = fleet.machine(name)
            kubelet.patch(pod, {"status": {"podIP": node.address}}, "/status")
            node.variables |= {
                "IMEXD_PEERS": "pods",
                "IMEXD_HOLDER": str(node.state_dir / "holder.sock"),
                "KUBECONFIG": str(kubelet.cluster.kubeconfig),
                **{
                    f"POD_{key.upper()}": pod["metadata"][key]
                    for key in ("name", "namespace", "uid")
                },
            }
            holder = subprocess.Popen([*IMEXD, "hold"], env=node.environment)
            request.addfinalizer(lambda: (holder.kill(), holder.wait()))
        nodes[name].stop()
        containers[name] = running(), restarts
        kubelet.set_status(pod, *containers[name], ready=False)
        # Its ctl hangs, so it runs and reports, but is not ready.
        nodes[name].machine.set(ctl="hang" if tag_of(pod) == "bad" else "")
        nodes[name].start()

    def probe(seconds=0):
        time.sleep(seconds)
        kubelet.step()
        for name, pod in kubelet.pods().items():
            if pod["status"]["containerStatuses"][0]["image"].endswith(tag_of(pod)):
                kubelet.set_status(pod, *containers[name], ready=nodes[name].ready)

    def all_usable():
        return all(
            pod.verdict["usable"] for pod in pods.judged([*kubelet.pods().values()]).values()
        )

    def imex():
        return [(node.status["daemon"]["pid"], node.starts) for node in nodes.values()]

    monkeypatch.setattr(kubelet, "start", start)
    monkeypatch.setattr(wave, "time", SimpleNamespace(monotonic=time.monotonic, sleep=probe))
    monkeypatch.setattr(wave, "STEADY_FOR", 1)
    monkeypatch.setattr(wave, "POLL", 0.5)
    kubelet.install(count=2, nodeSelector={"rack-b": "yes"})
    until(lambda: is_linked(list(nodes.values())))
    until(lambda: probe(0.5) or all_usable())
    before = imex()

    assert (kubelet.upgrade("--image=imexd:2"), len(kubelet.started)) == (0, 2), capsys.readouterr()
    assert kubelet.upgrade("--image=imexd:bad", "--timeout=6") == 1
    until(lambda: is_linked(list(nodes.values())))
    assert (imex(), set(kubelet.tags().values())) == (before, {"2"})
