"""What the simulated nvidia-imex prints: the real one's published lines, and marked guesses."""

import collections
import contextlib
import os
import threading
import time

# Published.
VERSION = "IMEX version {} is running with the following configuration options"
NO_GPU = "IMEX version {} is running in NO GPU MODE"
HOST_NAME = "Treating node config entry '{}' as a host name."
NOT_LISTED = (
    "No matching network interface found for any IP addresses in the node configuration file {}."
)
IDENTIFIED = "Identified this node as ID {}, using bind IP of '{}', and network interface of lo"
IDENTIFIED_BY_NAME = "Identified this node as ID {}, using bind address of '{}'"
NO_IMPORTERS = (
    "nvidia-imex persistence file /var/run/nvidia-imex/persist.dat does not exist.  "
    "Assuming no previous importers."
)
VERSION_MATCHED = "NvGpu Library version matched with GPU Driver version"
PROCESSING = "Started processing of incoming messages."
CHANNELS = "Creating gRPC channels to all peers (nPeers = {})."
NO_QUORUM = (
    "IMEX_WAIT_FOR_QUORUM != FULL, continuing initialization without waiting for connections to "
    "all nodes."
)
SUBSCRIBED = "GPU event successfully subscribed"
CONNECTED = "Connection established to node {} with ip address {}. Number of times connected: {}"
CONNECTED_BY_NAME = "Connection established to node {} with address {}"
ATTEMPT = "Attempting connection for target node {} - {}:{}, attempt #{}"
PEER_SHUTDOWN = "Received notification of shutdown from node {} - {}"
DISCONNECTED = "Node disconnect event detected for node {} with address {}"  # its end is cut off
IMPORT_FAILED = (
    "Failed to get new memory reference with rc: 87",
    "Failed to allocate memory reference.",
    "Failed to get export ref for UUID: 5a1e0000-0000-4000-8000-000000000001 for request from "
    "node id 0",
    "Received import response from node id 0 with failure status 3",
)
_TO_CONSOLE = (
    "WARNING: failed to open IMEX log file  errno = No such file or directory\n"
    "INFO: using stderr for IMEX logging\n"
    "WARNING: failed to chmod IMEX log file  errno = No such file or directory\n"
)
_OPTIONS = {
    "LOG_LEVEL": ("Logging level = {}", "4"),
    "LOG_FILE_NAME": ("Logging file name/path = {}", ""),
    "LOG_APPEND_TO_LOG": ("Append to log file = {}", "0"),
    "LOG_FILE_MAX_SIZE": ("Max Log file size = {} (MBs)", "1024"),
    "LOG_USE_SYSLOG": ("Use Syslog file = {}", "0"),
    "IMEX_ENABLE_AUTH_ENCRYPTION": ("Authentication and Encryption enabled = {}", "0"),
    "BIND_INTERFACE_IP": ("IMEX Library communication bind interface = {}", ""),
    "SERVER_PORT": ("IMEX library communication bind port = {}", "50000"),
}

# Guesses. Of the first, "Failed to allocate Imex session" and NV_ERR_IN_USE have been quoted.
GUESSED_IN_USE = "Failed to allocate Imex session: NV_ERR_IN_USE"
GUESSED_NO_MANAGEMENT = "Failed to allocate Imex session: NV_ERR_INSUFFICIENT_PERMISSIONS"
GUESSED_NO_CONTROL = "Failed to open /dev/nvidiactl: No such file or directory"
GUESSED_MISMATCH = "NvGpu Library version does not match GPU Driver version {}"
GUESSED_BIND = "Failed to bind {}: {}"
GUESSED_STATE = "State: {}"

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Log:
    def __init__(self, config: dict[str, str]) -> None:
        self._config, self._file = config, 2
        self._recent: collections.deque[str] = collections.deque(maxlen=1000)
        self._path = config.get("LOG_FILE_NAME", "")
        self._rotating = threading.Lock()
        if self._path:
            self._file = os.open(self._path, _APPEND, 0o644)
            if config.get("LOG_APPEND_TO_LOG") != "1":
                os.ftruncate(self._file, 0)

    def __call__(self, message: str, level: str = "INFO") -> None:
        when, thread = time.strftime("%b %d %Y %H:%M:%S"), threading.get_native_id()
        self._recent.append(line := f"[{when}] [{level}] [tid {thread}] {message}\n")
        self.raw(line.encode())

    def raw(self, data: bytes) -> None:
        limit = float(self._config.get("LOG_FILE_MAX_SIZE", "1024")) * 2**20
        with self._rotating:
            if self._path and os.fstat(self._file).st_size > limit:
                os.replace(self._path, f"{self._path}.1")  # the old file's name is a guess
                os.close(self._file)
                self._file = os.open(self._path, _APPEND, 0o644)
            os.write(self._file, data)

    def open(self, heading: str) -> None:
        self.raw(_TO_CONSOLE.encode() * (self._file == 2))
        self.raw(f"IMEX Log initializing at: {time.strftime('%-m/%-d/%Y %T')}.000\n".encode())
        self(heading)
        for key, (line, stock) in _OPTIONS.items():
            self(line.format(self._config.get(key, stock)))

    def dump(self, path: str) -> None:
        with contextlib.suppress(OSError), open(path, "w") as file:
            file.writelines(list(self._recent))
