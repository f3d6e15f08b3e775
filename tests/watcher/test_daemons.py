"""An emulated MPS daemon fails at the moments that a test on the sandbox cannot choose."""

import asyncio
import os
import sys
import time
from types import SimpleNamespace

import pytest
from sandbox.emulator.rig import CONTROL, UUIDS, Rig

from slurm_colo.gpu.nvml import Device
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.mps_daemons import Daemons
from slurm_colo.watcher.jobs.record import Record, Usage
from slurm_colo.watcher.observe.recording import Recording

GPU = Device(0, UUIDS[0], "a100", 81920)
TOLD = (
    "colo: the MPS daemon has crashed or hangs. "
    "GPU work of this job may have failed; if so, submit it again\n"
)
# Sends the signal in the file `before-COMMAND` to the daemon, once, before passing COMMAND on.
TOOL = """#!/bin/sh
commands=$(cat)
command=$(echo "$commands" | head -1)
if mv "{folder}/before-$command" {folder}/signal 2>/dev/null; then
    kill -"$(cat {folder}/signal)" "$(cat "$CUDA_MPS_PIPE_DIRECTORY"/*.pid)"
fi
export COLO_EMULATOR={folder} SLURMD_NODENAME=n1
exec {control} "$@" <<END
$commands
END
"""


class Node:
    def __init__(self, folder):
        self.folder, self.jobs = folder, []
        tool = folder / "tool"
        tool.write_text(TOOL.format(folder=folder, control=" ".join([sys.executable, *CONTROL])))
        tool.chmod(0o755)
        self.daemons = Daemons(str(tool), folder)

    def start_job(self):
        """Returns the job's log."""
        log = self.folder / f"{len(self.jobs)}.out"
        log.touch()
        listed = SimpleNamespace(raw_id=len(self.jobs), uid=os.geteuid())
        record = Record(listed, None, [GPU], Usage(time.time(), time.monotonic(), Recording(1)))
        folder = self.folder / f"job-{len(self.jobs)}"
        folder.mkdir()
        (folder / "script").write_text(f"1\0{0}\0{log}\0{0}\0{log}\0")
        self.jobs.append(NodeJob(folder, record))
        asyncio.run(self.daemons.acquire(self.jobs[-1]))
        return log

    def fail(self, signal, before):
        (self.folder / f"before-{before}").write_text(signal)

    def works(self):
        return self.daemons.of(self.jobs[-1]).answers() and not self.daemons.broken(GPU.uuid)


@pytest.fixture
def node():
    with Rig() as rig:
        node = Node(rig.folder)
        yield node
        node.daemons.of(node.jobs[0]).stop()


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_daemon_that_fails_in_the_middle_of_a_check_is_reported_like_any_other(node, signal):
    log = node.start_job()
    node.fail(signal, before="get_server_list")
    asyncio.run(node.daemons.check(only_broken=False))
    assert log.read_text() == TOLD
    assert node.works()


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_job_that_is_first_to_meet_a_failed_daemon_gets_a_new_one(node, signal):
    neighbour = node.start_job()
    node.fail(signal, before="get_server_list")
    newcomer = node.start_job()
    assert (neighbour.read_text(), newcomer.read_text()) == (TOLD, "")
    assert node.works()
