"""The child process that makes the CUDA calls, since any of them can hang or crash.

Its standard input is a socket, on which it answers each line of JSON with one of its own.
"""

import hashlib
import json
import os
import socket
from typing import Any

FILLED_BYTES = 2**16  # of each buffer; CUDA allocates 2 MiB at the least


class CallError(Exception):
    """Its arguments are the call and the error, such as "cuInit" and "802 SYSTEM_NOT_READY"."""


def pattern(seed: str) -> bytes:
    return hashlib.shake_128(seed.encode()).digest(FILLED_BYTES)


class Gpus:
    """A context on each GPU that this process can see."""

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise CallError("import cuda.bindings", "no-bindings") from None
        self._cuda = driver
        self._fabric = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
        self._exported: list[tuple[Any, Any, int]] = []
        try:
            self._call("cuInit", 0)
        except RuntimeError:  # how the bindings say that libcuda.so.1 did not load
            raise CallError("cuInit", "no-driver") from None
        self._devices = [
            self._call("cuDeviceGet", n) for n in range(self._call("cuDeviceGetCount"))
        ]
        if not self._devices:
            raise CallError("cuDeviceGetCount", "100 NO_DEVICE")
        self._contexts = [self._call("cuDevicePrimaryCtxRetain", gpu) for gpu in self._devices]

    def export_buffers(self) -> list[dict[str, Any]]:
        buffers = []
        for number, context in enumerate(self._contexts):
            self._call("cuCtxSetCurrent", context)
            wanted = self._cuda.CUmemAllocationProp()
            wanted.type = self._cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            wanted.requestedHandleTypes = self._fabric
            self._locate(wanted.location, number)
            least = self._cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            size = self._call("cuMemGetAllocationGranularity", wanted, least)
            memory = self._call("cuMemCreate", size, wanted, 0)
            address, seed = self._map(memory, size, [number]), os.urandom(8).hex()
            self._exported.append((memory, address, size))
            self._call("cuMemcpyHtoD", address, pattern(seed), FILLED_BYTES)
            self._call("cuCtxSynchronize")  # the copy returns before its bytes have arrived
            handle = self._call("cuMemExportToShareableHandle", memory, self._fabric, 0)
            buffers.append({"handle": bytes(handle.data).hex(), "size": size, "seed": seed})
        return buffers

    def check_buffer(self, handle: str, size: int, seed: str) -> None:
        """Import it, and read it through every local GPU."""
        memory = self._call("cuMemImportFromShareableHandle", bytes.fromhex(handle), self._fabric)
        address, expected = self._map(memory, size, list(range(len(self._devices)))), pattern(seed)
        for context in self._contexts:
            found = bytearray(FILLED_BYTES)
            self._call("cuCtxSetCurrent", context)
            self._call("cuMemcpyDtoH", found, address, FILLED_BYTES)
            if found != expected:
                raise CallError("cuMemcpyDtoH", "wrong-bytes")
        self._free(memory, address, size)

    def release(self) -> None:
        for exported in self._exported:
            self._free(*exported)
        for device in self._devices:
            self._call("cuDevicePrimaryCtxRelease", device)

    def _call(self, name: str, *arguments: object) -> Any:
        status, *results = getattr(self._cuda, name)(*arguments)
        if status:
            raise CallError(name, f"{status.value} {status.name.removeprefix('CUDA_ERROR_')}")
        return results[0] if results else None

    def _locate(self, location: Any, gpu: int) -> None:
        location.type, location.id = self._cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, gpu

    def _map(self, memory: Any, size: int, gpus: list[int]) -> Any:
        address = self._call("cuMemAddressReserve", size, 0, 0, 0)
        self._call("cuMemMap", address, size, 0, memory, 0)
        rights = [self._cuda.CUmemAccessDesc() for _ in gpus]
        for right, gpu in zip(rights, gpus, strict=True):
            self._locate(right.location, gpu)
            right.flags = self._cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._call("cuMemSetAccess", address, size, rights, len(rights))
        return address

    def _free(self, memory: Any, address: Any, size: int) -> None:
        self._call("cuMemUnmap", address, size)
        self._call("cuMemAddressFree", address, size)
        self._call("cuMemRelease", memory)


def serve() -> None:
    # Descriptor 0 itself stays open, so the parent sees its end only when this process is gone.
    with socket.socket(fileno=os.dup(0)) as link, link.makefile("rb") as requests:
        for request in map(json.loads, requests):
            reply: dict[str, Any] = {}
            try:
                if request["do"] == "export":
                    gpus = Gpus()
                    reply = {"buffers": gpus.export_buffers()}
                elif request["do"] == "import":
                    for buffer in request["buffers"]:
                        gpus.check_buffer(buffer["handle"], buffer["size"], buffer["seed"])
                else:
                    gpus.release()
                    break  # the exit is the answer, since it can hang too
            except CallError as failure:
                reply = dict(zip(("call", "error"), failure.args, strict=True))
            link.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    serve()
