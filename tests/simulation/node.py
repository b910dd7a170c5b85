"""A node, and a pod's view of its disks."""

import itertools

from tests.simulation.clock import STEP, block

CLIQUE, OTHER_CLIQUE, WRONG_CLIQUE = (f"5a1e0000-0000-4000-8000-00000000000{n}.7" for n in "123")
STATE, SHARED, HOSTS = "/run/imexd/", "/shared/", "/pod/hosts"
HISTORY, STATUS = SHARED + "history.json", STATE + "status.json"
_versions = itertools.count()


class Node:
    """Its attributes are the truth about it, and what faults change."""

    def __init__(self, name, address, folder):
        self.name, self.address, self.folder = name, address, folder
        self.pods, self.imex, self.absent = [], None, False
        self.clique, self.gpu_fault = CLIQUE, ""
        self.smi_shows, self.smi_delay = "", 0.1  # instead of the truth: a clique, error or none
        self.smi_last_lied, self.smi_slow_until = False, 0  # a slow call outlasts its fault
        self.ctl_says, self.ctl_hangs_on = b"", ""  # an argument, such as -N; -c is in every call
        self.imex_delay, self.crashes, self.lost_importers, self.cut_off = 0, False, False, False
        self.api_fault, self.watch_lag, self.repeats_events = None, STEP, False
        self.api_writes, self.skew = 0, 0
        self.shared_files, self.disk_fault = {}, ""
        self.stalled = {}  # path -> the calls that wait for it
        self.log_level, self.nodes_file_name = "4", "given"  # the config
        # The lines of the nodes file that the operator gives, if any; none if it is spoilt.
        self.given, self.given_is_spoilt = None, False

    def __str__(self):
        return self.name


class Disk:
    def __init__(self, node):
        self._node, self.files = node, {}

    def get(self, path, default=""):
        return self._volume(path).get(path, (default,))[0]

    def version(self, path):
        return self._volume(path).get(path, (None, "absent"))[1]

    def put(self, path, content):
        self._volume(path)[path] = content, str(next(_versions))

    def remove(self, path):
        self._volume(path).pop(path, None)

    def wait_for(self, path, process):
        """Blocks the caller while that path is stalled."""
        while path in self._node.stalled:
            block(process, self._node.stalled[path])

    def _volume(self, path):
        return self._node.shared_files if path.startswith(SHARED) else self.files
