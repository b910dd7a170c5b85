"""The lines of docs/slurm.md under Debian's slurmctld and slurmd, with two-node jobs."""

import json
import re

import pytest

from tests.support.manual import blocks
from tests.support.tools import ROOT
from tests.verify import stand_in
from tests.vm.bare_metal import NODES_FILE, lines
from tests.vm.guest import eventually, is_linked, on_each

pytestmark = [pytest.mark.vm, pytest.mark.timeout(3600)]

PROGRAMS = "{scontrol,squeue,scancel}"
# No name of a node resolves, and slurmd is told which one it is by the host's name.
CONF = """ClusterName=test
SlurmctldHost=node-1({0})
SlurmUser=root
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
ReturnToService=2
TaskProlog=/etc/slurm/for-libcuda
NodeName=gpu1 NodeHostname=node-1 NodeAddr={0} CPUs=2
NodeName=gpu2 NodeHostname=node-2 NodeAddr={1} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def configure(guests, **variables):
    """The last line for a variable counts."""
    text = "".join(f"{name}={value}\n" for name, value in variables.items())
    on_each(guests, lambda guest: guest.run("cat >>/etc/default/imexd", data=text.encode()))


@pytest.fixture(scope="module")
def slurm(bare_metal):
    first, second = bare_metal
    documented = (ROOT / "docs/slurm.md").read_text().partition("```ini\n")[2].partition("```")[0]
    conf = CONF.format(first.address, second.address) + documented
    configure(bare_metal, IMEXD_CHANNELS=0)

    def start(guest):
        guest.write("/etc/slurm/slurm.conf", conf)
        variables = f"echo export POD_IP={guest.address}"
        guest.run(
            "install /dev/stdin /etc/slurm/for-libcuda", data=f"#!/bin/sh\n{variables}".encode()
        )
        guest.run(f"cp /etc/hosts /root/hosts; echo 127.0.1.1 {guest.name} >>/etc/hosts")
        guest.run(f"systemctl restart imexd\n{blocks('slurm.md', 'Set up')[0]}")
        guest.run(f"systemctl start munge {'slurmctld' * (guest is first)} slurmd")

    def stop(guest):
        guest.attempt(f"mv /opt/slurm/bin/{PROGRAMS} /usr/bin")
        guest.run("systemctl stop slurmd slurmctld munge; cp /root/hosts /etc/hosts")
        guest.run("rm -rf /etc/slurm/{slurm.conf,imexd-hook,for-libcuda} /var/lib/slurm/*/*")

    try:
        on_each(bare_metal, start)
        second.run(f"mkdir -p /opt/slurm/bin; mv /usr/bin/{PROGRAMS} /opt/slurm/bin")
        eventually(lambda: states(first) == ["idle", "idle"])
        yield bare_metal
    finally:
        on_each(bare_metal, stop)


def states(guest):
    # The backfill scheduler calls an idle node planned while it has a job in mind for it.
    return guest.attempt("sinfo -hN -o %T").stdout.replace("planned", "idle").split()


def submit(guest, arguments):
    return guest.run(f"cd /tmp; sbatch --parsable {arguments}")


def settled(guest, job):
    """The job's record, once its nodes are free again."""
    ended = r"JobState=(?!PENDING|RUNNING|COMPLETING)|(?s:Priority=0 .*JobState=PENDING)"
    return eventually(lambda: re.search(ended, guest.run(f"scontrol show job {job}"))).string


def test_a_job_gets_a_linked_imex_that_others_leave_alone_and_the_epilog_stops(slurm):
    first = slurm[0]
    script = "imexd status --json >s; mv s status; until test -e done; do sleep 1; done"
    job = submit(first, f"-N2 --wrap '{script}'")
    eventually(lambda: first.succeeds("test -e /tmp/status"))
    assert is_linked(json.loads(first.run("cat /tmp/status")))
    assert "linked to" in first.run("setpriv --reuid 65534 imexd wait")
    before = on_each(slurm, lambda guest: guest.imex_state())
    for guest in slurm:
        assert guest.run(f"cat {NODES_FILE}").split() == [each.address for each in slurm]

    assert "JobState=COMPLETED" in settled(first, submit(first, "-w gpu2 --wrap true"))
    assert on_each(slurm, lambda guest: guest.imex_state()) == before

    first.run("touch /tmp/done")
    assert "JobState=COMPLETED" in settled(first, job)
    for guest in slurm:
        status = guest.status()
        assert (status["phase"], guest.imex_pids()) == ("waiting-for-peers", [])
        assert status["daemon"]["last_failure"] is None
    assert states(first) == ["idle", "idle"]


@pytest.fixture
def cuda(slurm, tmp_path):
    """The stand-in libcuda, and a name for the node at which the ranks of `imexd verify` meet."""
    library = (stand_in.build(tmp_path) / "libcuda.so.1").read_bytes()
    for guest in slurm:
        guest.run("install /dev/stdin /usr/lib/libcuda.so.1", data=library)
        guest.run(f"echo {slurm[0].address} gpu1 >>/etc/hosts")
    yield
    on_each(slurm, lambda guest: guest.run("rm /usr/lib/libcuda.so.1; sed -i /gpu1/d /etc/hosts"))


def test_in_rack_scope_the_example_runs_and_a_cut_link_drains_nobody(slurm, cuda):
    first, second = slurm
    configure(slurm, IMEX_PROLOG_SCOPE="rack")
    rack = f"{second.address}\n{first.address}\n"
    on_each(slurm, lambda guest: guest.write(NODES_FILE, rack))
    job = submit(first, "/root/current/manifests/examples/slurm-job.sh")
    record, output = settled(first, job), first.run(f"cat /tmp/slurm-{job}.out")
    assert ("JobState=COMPLETED" in record, output.count("crw-rw-rw-")) == (True, 2), output
    before = on_each(slurm, lambda guest: guest.imex_pids())

    configure(slurm, IMEX_PROLOG_TIMEOUT=1)
    second.simulate(blocked=first.address)
    try:
        eventually(lambda: not is_linked(first.status()))
        assert not first.succeeds("srun -I60 -N2 touch /tmp/ran")
        job = submit(first, "-N2 --array=3 --wrap 'touch /tmp/ran'")
        record = settled(first, job)
    finally:
        second.run("rm /knobs/blocked")

    assert all(word in record for word in ("JobState=PENDING", "Priority=0", "[peer-")), record
    assert not any(guest.succeeds("test -e /tmp/ran") for guest in slurm)
    eventually(lambda: "completing" not in states(first))
    assert states(first) == ["idle", "idle"]
    assert on_each(slurm, lambda guest: guest.imex_pids()) == before
    assert first.run(f"cat {NODES_FILE}") == rack.strip()


def test_a_broken_peer_is_drained_alone_and_the_job_does_not_start(slurm):
    first, second = slurm
    # The healthy node already runs the job's file, so it is ready however slow the machine is.
    first.write(NODES_FILE, f"{first.address}\n{second.address}\n")
    second.simulate(faults="crash")
    eventually(lambda: (now := first.status())["ready"] and now["slot"] == 0)
    configure(slurm, IMEX_PROLOG_SCOPE="job", IMEX_PROLOG_TIMEOUT=8)

    record = settled(first, submit(first, "-N2 --wrap 'touch /tmp/ran'"))

    assert all(word in record for word in ("JobState=PENDING", "Priority=0")), record
    assert not first.succeeds("test -e /tmp/ran")
    eventually(lambda: not {"completing", "draining"} & set(states(first)))
    assert states(first) == ["idle", "drained"]
    assert first.run("sinfo -hR -o %E").startswith("imexd: [")


def test_going_back_restores_the_racks_nodes_file_that_a_job_replaced(slurm):
    first, second = slurm
    second.run("rm /knobs/faults")
    assert second.run(f"cat {NODES_FILE}") == ""

    second.run(lines("Go back to NVIDIA's service"))

    assert second.run(f"cat {NODES_FILE}").split() == [second.address, first.address]
    assert second.run("ls -A /etc/nvidia-imex").split() == ["config.cfg", "nodes_config.cfg"]
    eventually(lambda: second.attempt("nvidia-imex-ctl -q").stdout.strip() == "READY")
