"""The cap on the minutes that watchers add to a paused job's time limit."""

import asyncio
from dataclasses import dataclass
from types import SimpleNamespace

from slurm_colo.config import Settings
from slurm_colo.slurm.credit import credited_min
from slurm_colo.watcher.apply.hold.holder import HeldTime
from slurm_colo.watcher.jobs import lifecycle


@dataclass
class Listed:
    job_id: str = "7"
    time_limit_min: int = 3
    comment: str = "colo/1?mem=8G"


def test_the_nodes_of_a_job_share_one_cap(monkeypatch):
    listed = Listed()

    def extend(job_id, minutes, comment):
        listed.time_limit_min += minutes
        listed.comment = comment

    slurm = SimpleNamespace(job=lambda _: listed, extend_time_limit=extend)
    monkeypatch.setattr(lifecycle, "Cluster", lambda: slurm)
    rosters = [lifecycle.Jobs(Settings(), node, list, print, print) for node in ("n1", "n2")]
    for roster in rosters:
        record = SimpleNamespace(slurm=Listed(), time_held=HeldTime(), most_credit_min=3)
        roster.jobs[7] = SimpleNamespace(record=record, save=lambda: None)

    granted = [asyncio.run(roster.extend_time_limit(7, 1)) for roster in rosters * 3]
    assert granted == [True] * 3 + [False] * 3
    assert (listed.time_limit_min, credited_min(listed.comment)) == (6, 3)
    assert [roster.jobs[7].record.time_held.credited_min for roster in rosters] == [2, 1]
