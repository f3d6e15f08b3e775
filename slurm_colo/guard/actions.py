"""What the guard asks for."""

from typing import NamedTuple

from slurm_colo.model import Cause


class Hold(NamedTuple):
    """Until the next step, let the job run for only this share of the time."""

    job_id: int
    duty: float


class Probe(NamedTuple):
    """Hold these jobs until the next step, so that the GPU's reading is the remaining job's."""

    job_id: int
    held: tuple[int, ...]


class SwapOut(NamedTuple):
    """Close the job's gate, and move this much of its memory from the GPU to the host."""

    job_id: int
    gpu_uuid: str
    mib: float
    idle: bool  # otherwise it yields in the middle of its work


class SwapIn(NamedTuple):
    """Move this much back. The job's gate opens once little of it is left on the host."""

    job_id: int
    gpu_uuid: str
    mib: float


class Spill(NamedTuple):
    """Let this much of the job's waiting allocation be made in the host's memory."""

    job_id: int
    gpu_uuid: str
    mib: float


class Charge(NamedTuple):
    """What the job has lost to its neighbours' load since the last step."""

    job_id: int
    lost_s: float
    slowed_s: float  # the part of that in which it was not held


class Evict(NamedTuple):
    """Requeue a restartable job."""

    job_id: int
    cause: Cause
    why: str
    warn: bool = True  # it has work that it could still save


class Cancel(NamedTuple):
    """End a job that is not restartable, and has taken memory that is reserved for another."""

    job_id: int
    why: str


class Starved(NamedTuple):
    """The job has run out of GPU memory, so that its next run needs more than this."""

    job_id: int
    room_mib: int
    by_sharing: bool  # without --colo it would have had more, so it must not end as a success


class Notify(NamedTuple):
    """Add a line to the job's log."""

    job_id: int
    text: str


Action = Hold | Probe | SwapOut | SwapIn | Spill | Charge | Evict | Cancel | Starved | Notify
