#!/usr/bin/env python
"""An empty program in a supervisor's place: the imports and calls that it needs, and no logic.

`make bench` runs it in the same containers. What it costs, no tuning of imexd can save.
"""

import json
import os
import ssl
import xml.etree.ElementTree
from pathlib import Path

import anyio
import structlog
import urllib3

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
CONFIG, NODES = "/run/imexd/imex.cfg", "/run/imexd/nodes"
SLOTS = 18


def spawn(*command, output=1):
    return os.posix_spawnp(
        command[0], command, os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, output, 1)]
    )


def call(*command):
    reader, writer = os.pipe()
    pid = spawn(*command, output=writer)
    os.close(writer)
    with open(reader, "rb") as output:
        text = output.read()
    os.waitpid(pid, 0)
    return text


def claim_a_slot():
    name, namespace = os.environ["POD_NAME"], os.environ["POD_NAMESPACE"]
    server = f"https://127.0.0.1:{os.environ['KUBERNETES_SERVICE_PORT']}"
    pool = urllib3.PoolManager(ssl_context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
    pods = f"{server}/api/v1/namespaces/{namespace}/pods"
    leases = f"{server}/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
    for method, url, metadata in (
        ("PATCH", f"{pods}/{name}", {"labels": {"clique": "a"}}),
        ("GET", f"{pods}?resourceVersion=0", None),
        ("GET", f"{leases}?resourceVersion=0", None),
        ("POST", leases, {"name": name}),
        ("PATCH", f"{pods}/{name}", {"annotations": {"slot": "0"}}),
    ):
        headers = {
            "Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}",
            "Content-Type": f"application/{'merge-patch+' * (method == 'PATCH')}json",
        }
        body = metadata and json.dumps({"metadata": metadata})
        answer = pool.request(method, url, body=body, headers=headers)
        assert answer.status < 300, answer.json()
        answer.json()


def start():
    xml.etree.ElementTree.fromstring(call("nvidia-smi", "-q", "-x"))
    call("nvidia-imex", "--version")
    claim_a_slot()
    address = os.environ["POD_IP"]
    Path("/etc/hosts").write_text(f"{address} slot\n")
    Path(NODES).write_text("slot\n" * SLOTS)
    Path(CONFIG).write_text(
        f"\nIMEX_CMD_BIND_INTERFACE_IP={address}\nIMEX_NODE_CONFIG_FILE={NODES}\n"
    )
    spawn("nvidia-imex", "-c", CONFIG)
    structlog.get_logger().info("started")


async def main():
    start()
    for second in range(4, 10**6, 4):
        await anyio.sleep(4)
        call("nvidia-imex-ctl", "-c", CONFIG, "-q")
        if second % 16 == 0:
            json.loads(call("nvidia-imex-ctl", "-c", CONFIG, "-N", "-j"))
        if second % 60 == 0:
            xml.etree.ElementTree.fromstring(call("nvidia-smi", "-q", "-x"))


if __name__ == "__main__":
    anyio.run(main)
