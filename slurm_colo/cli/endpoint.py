"""`colo endpoint`."""

import math
import os
import time
from datetime import timedelta

import click

from slurm_colo.cli.columns import format_table
from slurm_colo.cli.status.filter import uids
from slurm_colo.config import load_settings
from slurm_colo.model import ColoError, ServiceStatus, printable
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import Status
from slurm_colo.serve import replicas

_TIMEOUT_S = 10
_POLL_S = 1.0


@click.command("endpoint")
@click.argument("name", required=False)
@click.option("-u", "--user", type=uids, metavar="USER", help="That user's service, not yours.")
@click.option(
    "--wait",
    "wait_s",
    type=click.FloatRange(0),
    default=0,
    metavar="SECONDS",
    help="Wait so long for a replica to be ready.",
)
def command(name: str | None, user: frozenset[int] | None, wait_s: float) -> None:
    """Print the address of each ready job that has --colo-name=NAME.

    Without NAME, list your services and their replicas.
    """
    dispatcher, until_s = Dispatcher(load_settings(), _TIMEOUT_S), time.monotonic() + wait_s
    if name is None:
        click.echo(_listing(dispatcher.call("status", None, Status), user or {os.getuid()}))
        return
    while True:
        try:
            status = dispatcher.call("status", None, Status)
            click.echo("\n".join(map(printable, _urls(status, name, user or {os.getuid()}))))
            return
        except ColoError:
            if time.monotonic() + _POLL_S > until_s:
                raise
        time.sleep(_POLL_S)


def _listing(status: Status, owners: frozenset[int] | set[int]) -> str:
    running, rows = replicas.statuses(status), []
    for each in sorted(replicas.find(owners), key=lambda each: (each.name, each.submitted_s)):
        job = running.get(each.job_id)
        service, slo = (job.service, job.slo) if job else (None, None)
        state = "swapped out" if job and job.swapped_out else service and service.state
        latency = slo and slo.latency_ms is not None and f"{slo.latency_ms:.0f} ms"
        left = each.left_s < math.inf and str(timedelta(seconds=max(int(each.left_s), 0)))
        cells = service and service.url, latency, slo and f"{slo.target} {slo.state}", left
        if each.live:
            rows.append([each.name, each.job_id, state or each.state.lower()])
            rows[-1] += [cell or "-" for cell in cells]
    head = "SERVICE", "JOB", "STATE", "ADDRESS", "LATENCY", "SLO", "TIME LEFT"
    if not rows:
        return "No service is running. Start one with `colo serve`."
    return format_table([head, *rows], figures=False)


def _urls(status: Status, name: str, owners: frozenset[int] | set[int]) -> list[str]:
    services: dict[str, ServiceStatus] = {
        job.job_id: job.service
        for gpu in status.gpus
        for job in gpu.jobs
        if job.service and job.uid in owners
    }
    named = {job_id: each for job_id, each in services.items() if each.name == name}
    if urls := [each.url for each in named.values() if each.url]:
        return urls
    if named:
        job_id, first = next(iter(named.items()))
        raise ColoError(
            printable(f"{name} is not ready: job {job_id} is {first.state}; ")
            + "add --wait SECONDS, and see that the server listens on $COLO_PORT"
        )
    others = ", ".join(sorted({each.name for each in services.values() if each.name}))
    raise ColoError(
        printable(
            f"no running job that you may see is named {name}; submit one with --colo-name, "
            f"or add --wait SECONDS{f' (running: {others})' if others else ''}"
        )
    )
