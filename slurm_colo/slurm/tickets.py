"""Tickets: jobs of ours that queue for whole GPUs on behalf of parked jobs, on mixed nodes."""

import os
import re
from collections.abc import Collection

from slurm_colo.slurm.cluster import gres_with
from slurm_colo.slurm.commands import own_sbatch, run
from slurm_colo.slurm.records import TOP_PRIORITY, Job, whole_gpus
from slurm_colo.slurm.request import Request

PREFIX = "colo-ticket:"  # of their names, as in colo_mixed.lua


def is_ticket(job: Job) -> bool:
    """Of the pool's jobs, whatever their names, those of users have a request in AdminComment."""
    return job.name.startswith(PREFIX) and "colo/" not in job.comment


def submit(
    name: str,
    job: Job,
    request: Request,
    *,
    partition: str,
    exclude: Collection[str],
    priority: int,
    lasts_s: int,
) -> None:
    """It asks for all that the job will hold, and for as long, or backfill would favour it."""
    options = {
        "job-name": name,
        "partition": partition,
        "priority": priority,
        "nodes": 1,
        "gres": gres_with(request, [f"gpu:{request.gpus}"]),
        "cpus-per-task": job.cpus,
        "mem": job.mem_mib or None,
        "time": job.time_limit_min or "UNLIMITED",
        "exclude": ",".join(sorted(exclude)) or None,
        "chdir": "/",
        "output": os.devnull,
        "export": "NIL",
        "wrap": f"exec sleep {lasts_s}",
    }
    flags = [f"--{key}={value}" for key, value in options.items() if value is not None]
    run(own_sbatch(), "--no-requeue", *flags)


def won(ticket: Job) -> tuple[str, frozenset[int]]:
    """The node and the GPU numbers of a running ticket."""
    text = run("scontrol", "--details", "--oneliner", "show", "job", ticket.job_id)
    match = re.search(r" Nodes=(\S+) CPU_IDs=.* GRES=(\S+)", text)
    return (match[1], whole_gpus(match[2])) if match else ("", frozenset())


def set_priority(ticket: Job, priority: int) -> None:
    run("scontrol", "update", f"JobId={ticket.job_id}", f"Priority={priority}")


def cancel(tickets: Collection[Job]) -> None:
    if tickets:
        run("scancel", "--quiet", *(ticket.job_id for ticket in tickets))


def demote(job: Job) -> None:
    """Undo the top priority of a job's bind, which a requeue would keep, and which wiped --nice."""
    if job.priority == TOP_PRIORITY and job.binding:
        run("scontrol", "release", job.job_id)
        if job.binding.nice:
            run("scontrol", "update", f"JobId={job.job_id}", f"Nice={job.binding.nice}")
