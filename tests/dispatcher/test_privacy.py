"""Under each PrivateData setting, a user learns from us only what Slurm would tell them."""

import msgspec
import pytest
from scheduler.queueing import NOW_S, gpu, job, node

from slurm_colo.dispatcher.status import Outcome
from slurm_colo.rpc.messages import JobStatus
from slurm_colo.scheduler.actions import Wait, WaitCause
from slurm_colo.scheduler.snapshot import NodeState, PoolJob, Snapshot

SECRETS = {
    "jobs": {"thesis"},
    "nodes": {"n2", "n3"},
    "usage": {"has used 4"},
    "accounts": {"has used 4"},
    "users": {"has used 4"},
}


@pytest.mark.parametrize(
    "private", [[], ["jobs"], ["jobs", "nodes"], ["usage"], ["accounts"], ["users"]]
)
def test_what_a_user_is_shown(private):
    states = {
        "n1": NodeState([gpu("n1", 0, jobs=[JobStatus(job_id="1", uid=1000)])]),
        "n2": NodeState([gpu("n2", 0, jobs=[JobStatus(job_id="2", uid=7, name="thesis")])]),
    }
    waits = [
        Wait(job(3), WaitCause.NO_ROOM, "n3: drained or down"),
        Wait(job(4), WaitCause.LIMIT, "account physics has used 4 of 4 GPUs"),
    ]
    nodes = [node(name, 1) for name in ("n1", "n2", "n3")]
    snapshot = Snapshot(NOW_S, 0, [PoolJob.of(each.job) for each in waits], nodes, states)
    outcome = Outcome.of(snapshot, waits, [], {})

    def visible(uid):
        return uid == 1000 or "jobs" not in private

    shown = msgspec.json.encode(outcome.status(states, [], visible, private)).decode()
    shown += outcome.line(3, visible, private) + outcome.line(4, visible, private)
    hidden = {word for words in SECRETS.values() for word in words if word not in shown}
    assert hidden == {word for name in private for word in SECRETS[name]}
    assert '"node":"n1"' in shown
