"""Giving parked jobs whole GPUs, with no help from the dispatcher or the watchers."""

import itertools
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from slurm_colo.config import Settings
from slurm_colo.model import ColoError
from slurm_colo.protocol import Dispatcher
from slurm_colo.slurm import tickets
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.request import read_request


@dataclass
class Restoration:
    restored: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # by job id, the reason


def restore(settings: Settings) -> Restoration:
    cluster, partition, result = Cluster(), settings.slurm.partition, Restoration()
    if not partition:
        return result
    numbers = sorted({gpu for node in cluster.nodes(partition) for gpu in node.pool_gpus})
    turns = itertools.cycle(numbers)
    jobs = cluster.jobs(partition)
    with suppress(ColoError):  # they end by themselves too
        tickets.cancel([job for job in jobs if tickets.is_ticket(job)])
    for job in jobs:
        if not job.parked(time.time()):
            continue
        try:
            request = read_request(job.comment)
            if request is None:
                raise ColoError("its --colo request is gone from AdminComment")
            tickets.demote(job)
            # A request that names no GPU cannot span several.
            spanning = itertools.islice(turns, request.gpus if request.gpus > 1 else 0)
            cluster.restore(job, request, job.pinned_gpus or set(spanning))
            result.restored.append(job.job_id)
        except ColoError as error:
            result.failed[job.job_id] = str(error)
    return result


def dispatcher_down_s(settings: Settings) -> float | None:
    """For how long calls to this have found no dispatcher at work. None if there is one."""
    note = Path(settings.watcher.run_dir, "dispatcher-down")  # gone at a reboot, as its clock is
    with suppress(ColoError):
        Dispatcher(settings).call("ping", None, type(None))
        note.unlink(missing_ok=True)
        return None
    try:
        with suppress(FileNotFoundError, ValueError):
            return time.monotonic() - float(note.read_text())
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(str(time.monotonic()))
    except OSError as error:
        raise ColoError(f"cannot keep {note} ({error.strerror}); run this as root") from error
    return 0.0
