"""Which waiting jobs a tick tries to place, so that a long queue costs it little."""

import math
import time
from collections.abc import Collection, Container

from slurm_colo.slurm.records import Job

# A tick spends this long on jobs that turn out not to fit, in their order, and as long again on
# later ones that it has not tried lately.
_SEARCH_S = 0.05
_LATELY_S = 30


class Search:
    def __init__(self) -> None:
        self._refusals: dict[str, tuple[float, str]] = {}  # by job id: a monotonic time, and why
        self.begin(())

    def begin(self, asked: Collection[int]) -> None:
        """`asked`: the jobs whose submitters wait for a decision, however long the queue is."""
        self._asked, self._spent_s = asked, 0.0
        self._alike: dict[object, str] = {}

    def known_refusal(self, job: Job, kind: object) -> str | None:
        """What to tell a job in place of trying it. Jobs of one kind fit or fail together."""
        if kind in self._alike:
            return self._alike[kind]
        tried_s, reason = self._refusals.get(job.job_id, (-math.inf, "others come first"))
        allowance_s = _SEARCH_S * (2 if time.monotonic() > tried_s + _LATELY_S else 1)
        return None if self._spent_s < allowance_s or job.array_id in self._asked else reason

    def refuse(self, job: Job, kind: object, reason: str, began_s: float) -> None:
        self._alike[kind] = reason
        self._refusals[job.job_id] = began_s, reason
        self._spent_s += time.monotonic() - began_s

    def keep_only(self, job_ids: Container[str]) -> None:
        self._refusals = {key: value for key, value in self._refusals.items() if key in job_ids}
