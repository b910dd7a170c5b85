"""A real etcd and kube-apiserver on loopback, with RBAC and an audit log."""

import json
import os
import random
import secrets
import socket
import subprocess

import urllib3

from imexd.sim.node import wait_for
from tests.support.tools import UnavailableError, tool

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}, {"level": "None"}],
}


def free_port():
    """One below the ephemeral range, so that no client takes it before its server does."""
    while True:
        with socket.socket() as probe:
            try:
                probe.bind(("", port := random.SystemRandom().randrange(10000, 20000)))
            except OSError:
                continue
            return port


class RefusedError(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body.get('message')}")
        self.status = status


class Cluster:
    def __init__(self, folder, address="127.0.0.1", port=None, flags=()):
        self.folder, self.port = folder, port or free_port()
        self.url = f"https://{address}:{self.port}"
        self._flags = f"--bind-address={address}", f"--advertise-address={address}", *flags
        self.ca = folder / "certs/apiserver.crt"
        self.admin_token = secrets.token_hex(16)
        self._processes = {}
        self._etcd = f"http://127.0.0.1:{free_port()}"
        self._http = urllib3.PoolManager(
            ca_certs=str(self.ca), retries=False, maxsize=8, timeout=60
        )
        self.kubeconfig = self.write_kubeconfig(folder / "admin.yaml", {"token": self.admin_token})

    def __enter__(self):
        folder, peer = self.folder, f"http://127.0.0.1:{free_port()}"
        (folder / "tokens.csv").write_text(f"{self.admin_token},admin,1,system:masters\n")
        (folder / "audit.json").write_text(json.dumps(AUDIT_POLICY))
        subprocess.run([tool("openssl"), "genrsa", "-out", folder / "sa.key"], capture_output=True)
        self._spawn(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={self._etcd}",
            f"--advertise-client-urls={self._etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        try:
            self.start_apiserver()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(*self._processes)

    def _spawn(self, name, *arguments):
        environment = {"PATH": os.environ["PATH"], "ETCD_UNSUPPORTED_ARCH": "arm64"}
        with (self.folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [tool(name), *arguments], stdout=log, stderr=log, env=environment
            )

    def pid(self, name):
        return self._processes[name].pid

    def stop(self, *names):
        for name in names:
            process = self._processes.pop(name)
            process.kill()
            process.wait()

    def start_apiserver(self):
        folder = self.folder
        self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd}",
            f"--cert-dir={folder}/certs",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--allow-privileged",
            "--service-cluster-ip-range=127.255.0.0/24",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={folder}/sa.key",
            f"--service-account-signing-key-file={folder}/sa.key",
            f"--audit-policy-file={folder}/audit.json",
            f"--audit-log-path={folder}/audit.log",
            "--audit-log-maxsize=2000",
            *self._flags,
        )
        if not wait_for(self._is_up, 120, poll=0.2):
            log = (folder / "kube-apiserver.log").read_text()[-600:]
            raise UnavailableError(f"kube-apiserver does not start here: {log}")

    def start_controllers(self, *flags):
        common = f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"
        controllers = "--controllers=daemonset,garbagecollector"
        self._spawn("kube-controller-manager", *common, controllers, *flags)
        self._spawn("kube-scheduler", *common)

    def _is_up(self):
        try:
            return self.ca.exists() and self._send("GET", "/readyz").status == 200
        except (urllib3.exceptions.HTTPError, OSError):
            return False

    def _send(self, method, path, body=None, token=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {token or self.admin_token}"}
        headers |= {"Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body)
        return self._http.request(method, self.url + path, body=data, headers=headers)

    def call(self, method, path, body=None, token=None):
        response = self._send(method, path, body, token)
        if response.status >= 300:
            raise RefusedError(response.status, response.json())
        return response.json()

    def run(self, name, *arguments, text=None):
        """Run kubectl or helm as the administrator."""
        environment = {"HOME": str(self.folder), "KUBECONFIG": str(self.kubeconfig)}
        command = [tool(name), *map(str, arguments)]
        done = subprocess.run(command, input=text, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def new_namespace(self):
        name = f"test-{secrets.token_hex(4)}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        return name

    def token(self, namespace, account, bound_to=None):
        spec = {"expirationSeconds": 7200}
        if bound_to:
            identity = {key: bound_to["metadata"][key] for key in ("name", "uid")}
            spec["boundObjectRef"] = {"apiVersion": "v1", "kind": bound_to["kind"], **identity}
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": spec})["status"]["token"]

    def allows(self, namespace, account, verb, resource, group=""):
        attributes = {"namespace": namespace, "verb": verb, "resource": resource, "group": group}
        spec = {
            "user": f"system:serviceaccount:{namespace}:{account}",
            "resourceAttributes": attributes,
        }
        path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        return self.call("POST", path, {"spec": spec})["status"]["allowed"]

    def write_kubeconfig(self, path, user, url=None, namespace="default"):
        server = (
            {"server": url} if url else {"server": self.url, "certificate-authority": str(self.ca)}
        )
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": user}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        path.write_text(json.dumps(config))
        return path

    def requests(self, namespace):
        """What the namespace's service accounts have asked for, from the audit log."""
        account = f"system:serviceaccount:{namespace}:"
        with (self.folder / "audit.log").open() as log:
            entries = [json.loads(line) for line in log if account in line and line.endswith("\n")]
        return list({entry["auditID"]: entry for entry in reversed(entries)}.values())[::-1]
