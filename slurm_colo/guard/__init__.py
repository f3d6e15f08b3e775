"""What is done to running jobs: `Guard.step` takes a snapshot of a node and returns actions.

There is no I/O here and no clock. The watcher calls it after each sample, and so does the replay.
"""

from slurm_colo.guard.actions import (
    Action,
    Cancel,
    Charge,
    Evict,
    Hold,
    Notify,
    Probe,
    Spill,
    Starved,
    SwapIn,
    SwapOut,
)
from slurm_colo.guard.cycle import Guard
from slurm_colo.guard.snapshot import GpuView, JobView, NodeSnapshot, Phase, SloView, SwapView

__all__ = [
    "Action",
    "Cancel",
    "Charge",
    "Evict",
    "GpuView",
    "Guard",
    "Hold",
    "JobView",
    "NodeSnapshot",
    "Notify",
    "Phase",
    "Probe",
    "SloView",
    "Spill",
    "Starved",
    "SwapIn",
    "SwapOut",
    "SwapView",
]
