"""A job's id as Slurm prints it."""

import re
from typing import NamedTuple

_FORM = re.compile(r"([0-9]{1,10})(?:_([0-9]{1,10})|\+([0-9]{1,10}))?")


class JobId(NamedTuple):
    """12 is a job, 12_3 a task of the array 12, and 12+0 a part of the heterogeneous job 12."""

    number: int
    task: int | None = None
    part: int | None = None

    @classmethod
    def read(cls, text: str) -> "JobId | None":
        """None for any other text, such as the range 12_[1-5]."""
        if not (match := _FORM.fullmatch(text)):
            return None
        task, part = (None if each is None else int(each) for each in match.groups()[1:])
        return cls(int(match[1]), task, part)

    def __str__(self) -> str:
        if self.task is not None:
            return f"{self.number}_{self.task}"
        return str(self.number) if self.part is None else f"{self.number}+{self.part}"
