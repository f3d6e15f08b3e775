import pytest
from guard.node import Node, job, leaving, only

from slurm_colo.guard import Evict, Phase, SloView
from slurm_colo.model import Cause

FIRST, SECOND, THIRD = (job(number, serves=True, restartable=True) for number in (1, 2, 3))
HURT = FIRST._replace(slo=SloView(120, meets_alone=True))
SUSPICION = SloView(120, ever_on_time=True)


@pytest.mark.parametrize(
    "servers, moved",
    [
        ([HURT, SECOND, THIRD], [3]),
        ([HURT, SECOND, THIRD._replace(restartable=False)], [2]),
        ([HURT, SECOND, THIRD._replace(phase=Phase.LEAVING)], []),
        ([HURT, SECOND._replace(restartable=False)], []),
        ([FIRST._replace(slo=SloView(119, meets_alone=True)), SECOND], []),
        ([HURT], []),
        ([FIRST._replace(slo=SloView(120, False, True)), SECOND], []),
        ([FIRST._replace(slo=SUSPICION), SECOND], [2]),
        ([FIRST._replace(slo=SUSPICION), SECOND._replace(setbacks=1)], []),
        ([FIRST._replace(slo=SloView(120)), SECOND], []),
        ([FIRST, SECOND._replace(slo=SUSPICION)], [2]),
    ],
)
def test_the_latest_server_moves_if_sharing_is_to_blame(servers, moved):
    assert list(leaving(Node().step(*servers))) == moved


@pytest.mark.parametrize(
    "facts, cause",
    [
        ({"recalled": "its lease has run out"}, Cause.LEASE),
        ({"out_of_credit": True}, Cause.TIME_CREDIT),
        ({"recalled": "its lease has run out", "phase": Phase.SUSPENDED}, None),
        ({"out_of_credit": True, "restartable": False}, None),
        ({"out_of_credit": True, "phase": Phase.ENDING}, None),
    ],
)
def test_a_job_also_leaves_for_reasons_of_its_own(facts, cause):
    actions = Node().step(job(1, restartable=True)._replace(**facts))
    assert [action.cause for action in only(Evict, actions)] == [cause] * bool(cause)
