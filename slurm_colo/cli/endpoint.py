"""`colo endpoint`."""

import os
import time

import click

from slurm_colo.cli.status.filter import uids
from slurm_colo.config import load_settings
from slurm_colo.model import ColoError, ServiceStatus, printable
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import Status

_TIMEOUT_S = 10
_POLL_S = 1.0


@click.command("endpoint")
@click.argument("name")
@click.option("-u", "--user", type=uids, metavar="USER", help="That user's service, not yours.")
@click.option(
    "--wait",
    "wait_s",
    type=click.FloatRange(0),
    default=0,
    metavar="SECONDS",
    help="Wait so long for a replica to be ready.",
)
def command(name: str, user: frozenset[int] | None, wait_s: float) -> None:
    """Print the address of each ready job that has --colo-name=NAME."""
    dispatcher, until_s = Dispatcher(load_settings(), _TIMEOUT_S), time.monotonic() + wait_s
    while True:
        try:
            status = dispatcher.call("status", None, Status)
            click.echo("\n".join(map(printable, _urls(status, name, user or {os.getuid()}))))
            return
        except ColoError:
            if time.monotonic() + _POLL_S > until_s:
                raise
        time.sleep(_POLL_S)


def _urls(status: Status, name: str, owners: frozenset[int] | set[int]) -> list[str]:
    services: dict[str, ServiceStatus] = {
        job.job_id: job.service
        for gpu in status.gpus
        for job in gpu.jobs
        if job.service and job.uid in owners
    }
    replicas = {job_id: each for job_id, each in services.items() if each.name == name}
    if urls := [each.url for each in replicas.values() if each.url]:
        return urls
    if replicas:
        job_id, first = next(iter(replicas.items()))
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
