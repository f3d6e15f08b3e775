"""The cap on the minutes that watchers add to a paused job's time limit."""

from dataclasses import dataclass
from types import SimpleNamespace

from slurm_colo.slurm.credit import credited_min
from slurm_colo.watcher.apply import time_credit
from slurm_colo.watcher.jobs.record import Delay


@dataclass
class Listed:
    raw_id: int = 7
    job_id: str = "7"
    time_limit_min: int = 3
    comment: str = "colo/1?mem=8G"


def test_the_nodes_of_a_job_share_one_cap():
    listed = Listed()

    def extend(job_id, minutes, comment):
        listed.time_limit_min += minutes
        listed.comment = comment

    slurm = SimpleNamespace(job=lambda _: listed, extend_time_limit=extend)
    records = [SimpleNamespace(slurm=Listed(), delay=Delay(most_credit_min=3)) for _ in "12"]
    granted = [time_credit.extend(record, 1, slurm) for record in records * 3]
    assert granted == [True] * 3 + [False] * 3
    assert (listed.time_limit_min, credited_min(listed.comment)) == (6, 3)
    assert [record.delay.time_held.credited_min for record in records] == [2, 1]
