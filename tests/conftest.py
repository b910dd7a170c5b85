import contextlib
import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

from imexd.nvidia.imex import ports
from imexd.sim.knobs import read
from tests.support.cluster import Cluster
from tests.support.container import require_namespaces
from tests.support.nodes import Fleet
from tests.support.proxy import FaultProxy
from tests.support.rack import PodRack
from tests.support.tools import ROOT, UnavailableError, tool

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """On a real node IMEX holds its ports on every address, so move to a network of our own."""
    if config.option.markexpr in ("vm", "image") or "TEST_HAS_NETWORK" in os.environ:
        return
    os.environ["TEST_HAS_NETWORK"] = "1"
    if any(ports.is_open("127.0.0.3", port) for port in (50000, 50005)):
        sandbox = [tool("bwrap"), "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
        os.execv(sandbox[0], [*sandbox, sys.executable, *sys.orig_argv[1:]])


def pytest_collection_modifyitems(items):
    """`make mutants` stops at a mutant's first failure, so the quickest tests come first."""
    if "MUTANT_UNDER_TEST" in os.environ:
        items.sort(key=lambda item: ("simulation" in item.path.parts, item.nodeid))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A missing real part skips the test on a laptop, and fails it in CI."""
    report = yield
    if call.excinfo and call.excinfo.errisinstance(UnavailableError) and not os.environ.get("CI"):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), 0, str(call.excinfo.value))
    if report.failed and (fleet := getattr(item, "funcargs", {}).get("fleet")):
        for node in fleet.nodes[:6]:
            report.sections.append((f"log of {node.name}", read(str(node.log_file))[-2500:]))
    return report


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def fleet(tmp_path):
    with contextlib.closing(Fleet(tmp_path)) as nodes:
        yield nodes


@pytest.fixture
def node(fleet):
    """One node with a given nodes file, not yet started."""
    return fleet.with_given_file()[0]


@pytest.fixture
def rack(cluster, fleet):
    return PodRack(cluster, fleet)


@pytest.fixture
def proxy(rack):
    with contextlib.closing(FaultProxy(rack.cluster)) as running:
        rack.url = running.url
        yield running


@pytest.fixture
def samples():
    if not (folder := ROOT.parent / "shared/samples").is_dir():
        pytest.skip("the real captures are not beside this checkout")
    return folder


@pytest.fixture
def namespaces():
    require_namespaces()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Run a test marked `isolated` as root of a network and mount namespace of its own."""
    if not pyfuncitem.get_closest_marker("isolated") or os.environ.get("TEST_IS_ISOLATED"):
        return None
    require_namespaces()
    sandbox = ["--unshare-user", "--unshare-net", "--uid", "0", "--gid", "0", "--cap-add", "ALL"]
    temporary = f"--basetemp={pyfuncitem.funcargs['tmp_path']}/inner"
    test = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        temporary,
        pyfuncitem.nodeid,
    ]
    done = subprocess.run(
        [tool("bwrap"), *sandbox, "--die-with-parent", "--dev-bind", "/", "/", *test],
        cwd=ROOT,
        env={**os.environ, "TEST_IS_ISOLATED": "1", "CI": "true"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return True
