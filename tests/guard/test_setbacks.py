import pytest

from slurm_colo.guard import setbacks
from slurm_colo.model import Cause, Options
from slurm_colo.slurm.request import Binding, Request


@pytest.mark.parametrize(
    "submitit, limit_min, ran_s, warned",
    [(False, 10, 5, True), (True, 10, 5, False), (True, 600, 5, True), (True, 600, 29000, False)],
)
def test_submitit_gets_no_signal_that_it_would_take_for_a_time_out(
    submitit, limit_min, ran_s, warned
):
    request = Request(Options(), signal="USR2@90", submitit=submitit)
    assert setbacks.is_warned(request, limit_min, ran_s) == warned


@pytest.mark.parametrize("cause", Cause)
def test_only_the_end_of_a_lease_is_no_setback(cause):
    after = setbacks.after_requeue(Binding("n1", (0,), 1, 0, ""), cause, "why", kept_s=7)
    assert (after.restarts, after.setbacks, after.ran_s) == (1, cause is not Cause.LEASE, 7)
