"""One private network namespace for the guests, the control plane and the registry."""

import contextlib
import ctypes
import os

from tests.support.layers import run

GATEWAY, API_ADDRESS = "10.77.0.1", "10.96.0.1"
NUMBERS = 1, 2
_CLONE_NEWNET = 0x40000000


def address_of(number):
    return f"10.77.0.{10 + number}"


def pod_range_of(number):
    return f"10.88.{number}.0/24"


@contextlib.contextmanager
def private_network():
    """Move this thread there. The threads and processes that it starts follow."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            run("ip", "-batch", "-", input="\n".join(_wiring()))
            yield
        finally:
            libc.setns(outside.fileno(), _CLONE_NEWNET)


def _wiring():
    # With the Service's address on the API server itself, pods need no kube-proxy.
    yield from ("link set lo up", f"address add {API_ADDRESS}/32 dev lo")
    yield from ("link add rack up type bridge", f"address add {GATEWAY}/24 dev rack")
    for number in NUMBERS:
        yield f"tuntap add tap{number} mode tap"
        yield f"link set tap{number} master rack up"
        yield f"route add {pod_range_of(number)} via {address_of(number)}"
