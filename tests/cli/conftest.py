import pytest

from slurm_colo.model import SloStatus
from slurm_colo.rpc.messages import GpuStatus, JobStatus, Status, Totals, Waiting


def gpu(node, index, **fields):
    usual = {"memory_mib": 0, "util_pct": 0, "pool": True, "total_mib": 81920, "model": "A100"}
    return GpuStatus(node=node, index=index, uuid=f"GPU-{node}-{index}", **usual | fields)


@pytest.fixture
def status():
    """A server beside a trainer, a job on two whole GPUs, a lost GPU and a queue, at time 1000."""
    ann, bob = {"uid": 1001, "user": "ann"}, {"uid": 1002, "user": "bob"}
    server = JobStatus(
        job_id="7",
        name="chat",
        role="infer",
        mps=True,
        reserved_mib=20480,
        memory_mib=18432,
        slo=SloStatus("p99:200ms", 200, "met", 150),
        **ann,
    )
    trainer = JobStatus(
        job_id="8_0",
        name="a-sweep-over-learning-rates-and-seeds",
        role="train",
        threads_pct=50,
        mps=True,
        reserved_mib=8192,
        memory_mib=4608,
        paused_pct=37.5,
        placement="shares n1 GPU 0 with job 7 (correlation n/a, 8 GiB, 50% of threads): it fits",
        **bob,
    )
    whole = JobStatus(job_id="9", name="big", memory_mib=40960, util_pct=99, **ann)
    busy = {"memory_mib": 23040, "util_pct": 87, "recent_util_pct": [0, None, 50, 100]}
    full = "no GPU in use has 70 GiB free, and no GPU that the job may use is empty"
    return Status(
        gpus=[
            gpu("n1", 0, sharing="mps", jobs=[server, trainer], **busy),
            gpu("n1", 1, memory_mib=None, util_pct=None, problem="the GPU is lost"),
            *(gpu("n1", index) for index in (2, 3)),
            *(
                gpu("n2", i, pool=False, jobs=[whole], memory_mib=40960, util_pct=99)
                for i in (0, 1)
            ),
        ],
        waiting=[
            *(Waiting(f"8_{task}", 1002, "bob", "sweep", full, 700) for task in (1, 2, 3, 7)),
            Waiting("10", 1001, "ann", "later", "it is held", 990),
        ],
        problems=["n3 has no watcher reporting"],
        totals=Totals(pool_gpus=4, used_gpus=1, running_jobs=2, saved_gpus=1, waiting_jobs=5),
    )
