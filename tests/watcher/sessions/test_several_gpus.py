"""Jobs that span GPUs."""

import importlib.util
import os
import subprocess
import sys
import time

import pytest
from watcher.sessions.rig import family, stopped, until

from slurm_colo import client
from slurm_colo.config.control import ControlSettings
from slurm_colo.slo import Decision

DDP = """
import hashlib, os, torch
torch.distributed.init_process_group(
    "gloo", f"file://{__file__}.{os.getppid()}", rank=int(os.environ["RANK"]), world_size=2
)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + torch.distributed.get_rank())
os.write(1, b"ready\\n")
for _ in range(600):
    optimizer.zero_grad()
    (model(torch.randn(64, 256)) - 1).square().mean().backward()
    optimizer.step()
weights = repr(model.module.weight.tolist()).encode()
os.write(1, hashlib.sha256(weights).hexdigest().encode() + b"\\n")
torch.distributed.destroy_process_group()
"""


def two_ranks(rig):
    launcher = rig.spawn("sh", "-c", "sleep 600 & sleep 600 & wait")
    until(lambda: len(family(launcher.pid)) == 3)
    rig.add(2, launcher.pid, gpu="A B")
    return family(launcher.pid) - {launcher.pid}


def start_control(rig, gpu):
    rig.add(1, os.getpid(), slo="p99:20ms", gpu=gpu)
    with client.request():
        time.sleep(0.03)


def test_one_gpus_slo_pauses_every_rank(rig):
    ranks = two_ranks(rig)
    start_control(rig, "B")
    with client.request():
        until(lambda: all(map(stopped, ranks)))
    until(lambda: not any(map(stopped, ranks)))


def test_a_server_holds_back_the_trainers_on_each_of_its_gpus(rig):
    trainers = rig.trainer(2, gpu="A"), rig.trainer(3, gpu="B")
    start_control(rig, "A B")
    with client.request():
        until(lambda: all(map(stopped, trainers)))
    rig.sync_until(lambda: "of 2 requests" in rig.summaries[1])


@pytest.mark.parametrize(
    "limit", [{"max_pause_s": 0.2}, {"max_pause_s": 3600, "min_share_window_s": 1}]
)
def test_the_limits_hold_for_the_job_as_a_whole(rig, script, limit):
    rig.stop_keeper()
    rig.settings = ControlSettings(**limit)
    rig.start_keeper()
    ranks = two_ranks(rig)
    script.paused = True  # as if the two GPUs' pauses always overlapped
    rig.sync()
    for expected in (True, False, True):
        until(lambda expected=expected: all(stopped(rank) == expected for rank in ranks))


@pytest.mark.timeout(400)
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch, for torchrun")
def test_torchrun_learns_the_same_weights_with_pauses(rig, script, tmp_path):
    (tmp_path / "ddp.py").write_text(DDP)
    rig.env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    rig.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # it would listen on every interface
    script.decide = lambda self, now_s: Decision(
        self.paused and now_s % 0.1 < 0.05, None, now_s + 0.005
    )
    rig.add(1, os.getpid(), slo="p99:1s", gpu="A")

    def train(job_id, paused):
        script.paused = paused
        torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
        meeting = "--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"
        meeting += (f"--rdzv-endpoint={tmp_path}/{job_id}",)
        job = rig.spawn(*torchrun, *meeting, tmp_path / "ddp.py", stdout=subprocess.PIPE)
        assert job.stdout.readline() == b"ready\n"
        rig.add(job_id, job.pid, gpu="A B")
        digests = set(job.communicate()[0].split()) - {b"ready"}
        assert job.returncode == 0
        return digests, rig.call(rig.keeper.paused_s, job_id)

    (plain, unpaused_s), (interrupted, paused_s) = train(2, False), train(3, True)
    assert len(plain) == 1
    assert interrupted == plain
    assert unpaused_s == 0 < paused_s
