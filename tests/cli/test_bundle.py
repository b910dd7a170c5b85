import base64
import io
import json
import os
import random
import signal
import subprocess
import sys
import tarfile

import pytest

from imexd.cli.bundle.secrets import Secrets
from imexd.peers.model import CLIQUE_LABEL
from imexd.sim.node import IMEXD
from tests.live.test_observe import stock  # noqa: F401
from tests.support.nodes import start_ready, tuned
from tests.support.rack import OTHER_CLIQUE
from tests.support.waiting import is_alive, until

BODY = base64.encodebytes(random.Random(0).randbytes(130)).decode().split()
PEM = "\n".join(["-----BEGIN PRIVATE KEY-----", *BODY, "-----END PRIVATE KEY-----"])
JWT = "eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJpbWV4ZCJ9.c2lnbmVk"


def bundle(node, command=IMEXD, **variables):
    environment = node.environment | variables
    done = subprocess.run([*command, "bundle", "-"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    with tarfile.open(fileobj=io.BytesIO(done.stdout), mode="r|gz") as tar:
        parts = {e.name.partition("/")[2]: tar.extractfile(e).read().decode() for e in tar}
    return parts, done.stderr.decode()


def test_it_has_every_part_and_none_of_the_planted_secrets(node):
    planted = {
        "IMEXD_SET_IMEX_CLIENT_KEY": "in-an-override",
        "IMEX_CONFIG_OVERRIDES": "IMEX_CLIENT_CERT=in-the-list",
        "HARMLESS": "named-by-the-config",
        "VAULT_TOKEN": "in-the-environment",
        "HTTPS_PROXY": "http://me:in-a-url@127.0.0.1:1",
        "KUBECONFIG": str(node.folder / "kubeconfig"),
    }
    secrets = ["in-an-override", "in-the-list", "named-by-the-config", "in-the-environment"]
    secrets += ["in-a-url", "in-the-kubeconfig", "in-the-config", "under-a-strange-key", JWT, *BODY]
    (node.folder / "kubeconfig").write_text("users:\n- user:\n    token: in-the-kubeconfig\n")
    with node.config.open("a") as config:
        config.write("IMEX_SERVER_KEY=in-the-config\nIMEX_SERVER_CERT=HARMLESS\n# in-a-comment\n")
        config.write("OURS=under-a-strange-key\nIMEX_SERVER_CERT_AUTH=/etc/tls/ca.crt\n")
    start_ready(node, **planted)
    node.signal_daemon(signal.SIGKILL)
    until(lambda: node.starts == 2 and node.ready)
    with (node.state_dir / "imexd.log.1").open("a") as log:
        log.write(f"an old line with {' '.join(secrets[:-3])}\n{PEM}\n")
    (node.state_dir / "imexd.log").touch()
    node.hosts_file.write_text("127.0.0.1 localhost in-the-environment # in-a-comment\n")

    parts, said = bundle(node)

    assert "Nothing is missing" in parts["README.txt"], said
    assert [s for s in (*secrets, "in-a-comment") if s in said + "".join(parts.values())] == []
    assert json.loads(parts["status.json"])["ready"]
    assert json.loads(parts["incidents.json"])[0]["code"] == "imex-exited"
    assert json.loads(parts["ctl-N.json"])["status"] == "UP"
    for name, words in {
        "doctor.txt": "passed",
        "rack.txt": "imex-exited",
        "versions.txt": "580.95.05",
        "settings.txt": "IMEX_CLIENT_KEY=[removed]",
        "imex.cfg": "IMEX_SERVER_CERT_AUTH=/etc/tls/ca.crt",
        "given-config.cfg": "IMEX_SERVER_CERT=HARMLESS",
        "nodes.cfg": node.address,
        "hosts": "localhost",
        "ctl-q.txt": "READY",
        "nvidia-smi-q.txt": "ClusterUUID",
        "imex.log": "Identified this node",
        "imexd.log": "an old line",
    }.items():
        assert words in parts[name], name


def test_in_a_cluster_it_shows_its_own_rack_and_no_other(rack):
    node = start_ready(rack.add("here"))
    rack.stand_in("neighbour", 1)
    rack.stand_in("far-away", 0, labels={CLIQUE_LABEL: OTHER_CLIQUE})
    kubeconfig = node.folder / "kubeconfig"  # in a pod, the account brings its namespace
    rack.cluster.write_kubeconfig(kubeconfig, {"token": rack.token}, namespace=rack.namespace)

    shown = bundle(node)[0]["rack.txt"]
    assert [name in shown for name in ("here", "neighbour", "far-away")] == [True, True, False]


def test_under_observe_it_has_every_part_and_imexs_lines(stock):  # noqa: F811
    node, peer = stock
    start_ready(node, [*IMEXD, "observe"])
    until(lambda: node.links == {peer.address: "connected"})
    node.machine.set(faults="import-errors")
    until(lambda: node.status["daemon"]["import_errors"])

    parts, said = bundle(node)

    assert "Nothing is missing" in parts["README.txt"], said
    assert "Failed to allocate memory reference" in parts["imex.log"]
    for name in ("rack.txt", "nodes.cfg", "given-nodes.cfg", "ctl-N.txt"):
        assert peer.address in parts[name], name


def test_it_ends_with_what_it_has_when_everything_hangs(node):
    start_ready(node)
    node.signal_supervisor(signal.SIGSTOP)
    node.machine.set(smi="hang", ctl="hang")
    node.hosts_file.unlink()
    os.mkfifo(node.hosts_file)

    parts, said = bundle(node, tuned(cli__bundle__WITHIN=6)[:-1])

    for name in ("nvidia-smi-q.txt", "ctl-N.txt", "hosts"):
        assert f"Missing: {name}: it did not finish" in said
        assert f"Missing: {name}" in parts["README.txt"]
    assert "Identified this node" in parts["imex.log"]
    assert json.loads(parts["status.json"])["node"] == node.name


def test_it_works_with_no_imexd_a_bad_setting_and_a_config_that_doctor_quotes(node):
    node.config.write_text("IMEX_SERVER_KEY a-key-that-lacks-its-sign\n")
    parts, said = bundle(node)
    assert "line 1" in parts["doctor.txt"]
    assert "lacks-its-sign" not in said + "".join(parts.values())

    done = node.command("bundle", str(target := node.folder / "b.tgz"), IMEXD_HANG_TIMEOUT="soon")
    assert (done.returncode, target.stat().st_mode & 0o777) == (0, 0o600)
    assert "Missing: holder.json: no supervisor is running" in done.stderr
    assert "IMEXD_HANG_TIMEOUT is 'soon'" in done.stderr
    assert tarfile.is_tarfile(target)


def test_a_target_that_cannot_be_written_is_refused(node):
    done = node.command("bundle", str(node.folder / "no/such.tgz"))
    assert (done.returncode, "cannot write" in done.stderr) == (1, True)


def test_a_hung_command_gives_its_whole_lines_and_ends_with_the_bundle():
    program = """if True:
        import os
        from imexd.cli.bundle import gather
        from imexd.cli.bundle.parts import Command, output_of
        hangs = Command(["/bin/sh", "-c", "echo $$; printf half; exec sleep 600"], os.environ)
        print(*gather({"it": output_of(hangs)}, 2)["it"], sep="")
    """
    pid, flaw = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert flaw == "it did not finish in time"
    until(lambda: not is_alive(int(pid)))


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("via https://me:p@ss@proxy:3128/", "ss@"),
        ("Authorization: Bearer abcdef123456", "abcdef123456"),
        (f"sent {JWT}", "eyJzdWIi"),
        ("    client-key-data: c2hvcnQ=", "c2hvcnQ"),
        ('{"password": "hunter2"}', "hunter2"),
        ("GET /x?access_token=hunter2", "hunter2"),
        (PEM, BODY[-1]),
        (PEM.partition("\n")[2], BODY[0]),
    ],
)
def test_a_secret_that_nobody_named_is_known_by_its_shape(text, secret):
    assert secret not in Secrets().clean(text)
    as_json = Secrets().clean(json.dumps({"cause": text}))
    assert secret not in json.loads(as_json)["cause"]


def test_a_secret_is_found_cut_off_or_escaped():
    secrets = Secrets()
    secrets.learn_environment(
        {"A_TOKEN": "a-long-token-that-a-message-cuts-off", "KEY": 'a"b\\cdef'}
    )
    assert secrets.clean("it is 'a-long-token-that-a-message-c...'") == "it is '[removed]'"
    assert secrets.clean(json.dumps('a"b\\cdef')) == '"[removed]"'


def test_what_nvidias_tools_print_stays_whole(samples):
    for path in [*(samples / "smi").glob("*.txt"), *(samples / "imex").glob("[cd][ta]*")]:
        assert Secrets().clean(path.read_text()) == path.read_text(), path.name
