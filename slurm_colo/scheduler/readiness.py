"""What keeps a parked job from being placed, whatever room there is."""

import grp
import pwd
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime

from slurm_colo.config import AccessSettings
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request


def _is_among(job: Job, names: Collection[str]) -> bool:
    for name in names:
        with suppress(KeyError):
            group = grp.getgrnam(name[1:]) if name.startswith("@") else None
            if group and (job.user in group.gr_mem or pwd.getpwuid(job.uid).pw_gid == group.gr_gid):
                return True
    return job.user in names


def obstacle(job: Job, request: Request, access: AccessSettings, now_s: float) -> str | None:
    allowed = access.slo_users
    if request.options.slo and allowed is not None and not _is_among(job, allowed):
        return "this site does not let its user set an SLO; resubmit it without --colo-slo"
    if job.priority == 0:
        return f"it is held ({job.reason}); see scontrol release"
    if job.dependency:
        return f"it depends on {job.dependency}"
    if request.begin > now_s:
        return f"it may begin at {datetime.fromtimestamp(request.begin):%Y-%m-%d %H:%M:%S}"
    return None
