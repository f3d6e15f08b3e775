"""What keeps a parked job from being placed, whatever room there is."""

from datetime import datetime

from slurm_colo.scheduler.waiter import Waiter


def obstacle(waiter: Waiter, now_s: float) -> str | None:
    job, request = waiter.job, waiter.request
    if job.priority == 0:
        return f"it is held ({job.reason}); see scontrol release"
    if job.dependency:
        return f"it depends on {job.dependency}"
    if request.begin > now_s:
        return f"it may begin at {datetime.fromtimestamp(request.begin):%Y-%m-%d %H:%M:%S}"
    return None
