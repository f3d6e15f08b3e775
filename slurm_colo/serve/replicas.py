"""A user's replicas, as Slurm and the dispatcher know them."""

import math
import re
import subprocess
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from slurm_colo.model import ColoError, printable
from slurm_colo.rpc.messages import JobStatus, Status
from slurm_colo.slurm.commands import listing, own_sbatch, run
from slurm_colo.slurm.request import read_request

_FIELDS = "JobArrayID", "State", "SubmitTime", "StartTime", "EndTime", "admin_comment"
_LAST_LINES = 8


class Replica(NamedTuple):
    job_id: str
    name: str
    state: str  # Slurm's
    submitted_s: float
    limit_s: float
    left_s: float  # infinite unless it runs, and has a time limit

    @property
    def live(self) -> bool:
        return self.state in ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED")


def find(uids: Collection[int]) -> list[Replica]:
    """All jobs that have a --colo-name, with those that have lately ended."""
    found, users = [], ",".join(map(str, uids))
    for row in listing(_FIELDS, "squeue", "--all", "--array", "--states=all", f"--user={users}"):
        with suppress(ColoError):
            if (request := read_request(row["admin_comment"])) and request.options.name:
                timed = row["State"] == "RUNNING" and row["EndTime"].isdecimal()
                end_s = int(row["EndTime"]) if timed else math.inf
                times_s = end_s - int(row["StartTime"]) if timed else end_s, end_s - time.time()
                what = row["JobArrayID"], request.options.name, row["State"]
                found.append(Replica(*what, int(row["SubmitTime"]), *times_s))
    return found


def statuses(status: Status) -> dict[str, JobStatus]:
    return {job.job_id: job for gpu in status.gpus for job in gpu.jobs if job.service}


def submit(name: str, script: Sequence[str]) -> str:
    """It inherits our environment, and so the key."""
    options = "--parsable", "--colo=infer", f"--colo-name={name}"
    done = subprocess.run(
        [own_sbatch(), *options, "--", *script],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        raise ColoError(printable(f"sbatch refused {script[0]}: {' '.join(done.stderr.split())}"))
    return done.stdout.strip().partition(";")[0]


def cancel(job_id: str) -> None:
    run("scancel", "--quiet", job_id)


def last_lines(job_id: str) -> list[str]:
    with suppress(ColoError):
        for path in re.findall(r"(?m)^\s*StdErr=(.+)$", run("scontrol", "show", "job", job_id)):
            lines = run("tail", "-c", "2000", "--", path).splitlines()[-_LAST_LINES:]
            return [printable(line) for line in (f"its log, {path}, ends:", *lines)]
    return []
