"""Keeps a site's jobstats summaries, which it stores in the AdminComment of the accounts.

Its epilog overwrites our words there. But where that fails or writes elsewhere, jobstats takes a
comment that is not empty for a summary, and never makes one.
"""

import logging
import shutil
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from slurm_colo.model import ColoError
from slurm_colo.slurm.commands import run
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.release import read_release

log = logging.getLogger(__name__)

_EPILOG_S = 30  # the site's own goes first


class Jobstats:
    def __init__(self) -> None:
        self._program = shutil.which("jobstats")
        self._running: dict[int, Job] = {}
        self._ended: deque[tuple[float, Job]] = deque()
        self._worker = ThreadPoolExecutor(1)

    def note(self, jobs: Iterable[Job], now_s: float) -> None:
        if not self._program:
            return
        before, listed = self._running, {job.raw_id: job for job in jobs}
        self._running = {key: job for key, job in listed.items() if not job.parked(now_s)}
        self._ended += ((now_s, job) for key, job in before.items() if key not in listed)
        while self._ended and now_s > self._ended[0][0] + _EPILOG_S:
            self._worker.submit(summarize, self._program, self._ended.popleft()[1])


def summarize(program: str, job: Job) -> None:
    try:
        if read_release(run("sacctmgr", "--version")) < (23, 2):
            return  # it would store the summary in lower case, which spoils it
        comment = run("sacct", "-nPX", f"--jobs={job.job_id}", "--format=AdminComment")
        if "colo/" in comment and "JS1:" not in comment:
            summary = run(program, "-f", "-b", str(job.raw_id), timeout_s=60).strip()
            if summary.startswith(("Short", "None", "H4s")):  # as jobstats' own scripts check
                where = "job", "where", f"jobid={job.job_id}"
                run("sacctmgr", "-i", "update", *where, "set", f"AdminComment=JS1:{summary}")
    except ColoError as error:
        log.warning("job %s has no jobstats summary: %s", job.job_id, error)
