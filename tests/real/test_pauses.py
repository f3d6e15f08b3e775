"""Real PyTorch ranks, paused together."""

import os
import subprocess

from watcher.sessions.conftest import rig, script  # noqa: F401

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


def test_torchrun_learns_the_same_weights_with_pauses(rig, script, tmp_path, programs):  # noqa: F811
    (tmp_path / "ddp.py").write_text(DDP)
    rig.env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    rig.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # it would listen on every interface
    script.decide = lambda self, now_s: Decision(
        self.paused and now_s % 0.1 < 0.05, None, now_s + 0.005
    )
    rig.add(1, os.getpid(), slo="p99:1s", gpu="A")

    def train(job_id, paused):
        script.paused = paused
        torchrun = programs / "python", "-m", "torch.distributed.run", "--nproc-per-node=2"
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
