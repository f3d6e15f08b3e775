"""The minutes that we have added to a job's time limit, as a word in its AdminComment.

Slurm keeps a raised limit when a job is requeued, so the next run must know what is ours of it.
"""

import re

from slurm_colo.slurm.request import with_reason

_WORD = re.compile(r" colo-credit/1\?min=(\d{1,9})(?!\S)")


def credited_min(comment: str) -> int:
    return int(match[1]) if (match := _WORD.search(with_reason(comment, ""))) else 0


def with_credit(comment: str, minutes: int) -> str:
    return f"{_WORD.sub('', with_reason(comment, ''))} colo-credit/1?min={minutes}"
