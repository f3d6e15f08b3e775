"""The process that holds pyslurm for native.py, and turns its jobs into ours."""

import importlib
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from slurm_colo.slurm.ordinary_jobs import task_numbers
from slurm_colo.slurm.records import PARKED, Job, is_ours
from slurm_colo.slurm.tickets import is_ticket

# What squeue leaves out. A job that is still letting go of its nodes reads COMPLETING.
_ENDED = {
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("BOOT_FAIL", "DEADLINE", "OUT_OF_MEMORY", "REVOKED"),
}


class _BeyondPyslurmError(Exception):
    pass


def _dependency(kinds: Mapping[str, Any] | None) -> str:
    if not kinds:
        return ""
    items = [f"{kind}:{job}" for kind, v in kinds.items() if isinstance(v, list) for job in v]
    # pyslurm 22.5 drops the kind that Slurm writes as singleton(unfulfilled).
    return ("?" if kinds["satisfy"] == "any" else ",").join(items) or "another job"


def _read(job: Any) -> Iterator[Job]:
    """One record stands for all of an array's tasks that have not been split off."""
    mem_mib = job.cpus * (job.memory_per_cpu or 0) or job.memory_per_node
    # --mem=0 is a whole node's, and only squeue says how much that is, or a job has of several.
    if not mem_mib or (job.num_nodes or 1) > 1:
        raise _BeyondPyslurmError
    task = job.array_task_id or 0  # pyslurm reads task 0 as None
    whole = Job(
        raw_id=job.id,
        job_id=f"{job.array_id}_{task}" if job.array_id else str(job.id),
        array_id=job.array_id or job.id,
        uid=job.user_id,
        user=job.user_name or str(job.user_id),
        name=job.name or "",
        state=job.state,
        reason=job.state_reason or "None",
        priority=job.priority or 0,
        cpus=job.cpus,
        mem_mib=mem_mib,
        eligible_s=job.eligible_time or PARKED * (job.state == "PENDING"),  # it reads that as None
        submit_s=job.submit_time or 0,
        time_limit_min=job.time_limit if isinstance(job.time_limit, int) else None,
        dependency=_dependency(job.dependencies),
        constraint=",".join(job.constraints),
        batch=job.is_batch_job,
        command=job.command or "",
        work_dir=job.working_directory or "",
        comment=job.admin_comment or "",
        nice=job.nice or 0,
        account=job.account or "",
        qos=job.qos or "",
        gres=",".join(f"{name}:{count}" for name, count in job.gres_per_node.items()),
        requeue=bool(job.is_requeueable),
        partition=job.partition or "",
        start_s=job.start_time or 0,
        restarts=job.requeue_count or 0,
        node=job.allocated_nodes or "",
        reservation=job.reservation or "",
        licenses=",".join(job.licenses or ()),
        time_min_min=job.time_limit_min if isinstance(job.time_limit_min, int) else None,
    )
    if not (waiting := job.array_tasks_waiting):
        yield whole
        return
    for number in task_numbers(waiting):
        yield replace(whole, job_id=f"{whole.array_id}_{number}")


def _answer(question: tuple[Any, ...]) -> object:
    pyslurm = importlib.import_module("pyslurm")
    # One user's odd job is no failure. It only leaves this question to the commands.
    with suppress(UnicodeDecodeError, _BeyondPyslurmError):
        match question:
            case ["version"]:
                return str(pyslurm.__version__)
            case ["script", raw_id]:
                return pyslurm.Job(raw_id).get_batch_script()
            case ["jobs"]:
                return [
                    task
                    for job in pyslurm.Jobs.load().values()
                    if "colo" in (job.admin_comment or "") and job.state not in _ENDED
                    for task in _read(job)
                    if is_ours(task) or is_ticket(task)
                ]
    return None


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when its parent does
    with suppress(EOFError, ConnectionError):
        while True:
            question = pipe.recv()
            try:
                pipe.send((_answer(question), None))
            except Exception as error:
                pipe.send((None, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
