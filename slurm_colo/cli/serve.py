"""`colo serve`."""

import asyncio
import os
import re
import secrets
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import click

from slurm_colo.cli.proxy import address, given_key, run_server
from slurm_colo.client._key import KEY_VARIABLE
from slurm_colo.client._proxy import Address
from slurm_colo.config import load_settings
from slurm_colo.model import ColoError, printable
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.serve.backends import Backends
from slurm_colo.serve.gateway import Gateway
from slurm_colo.serve.keeper import Keeper
from slurm_colo.serve.policy import Policy
from slurm_colo.slurm.request import SERVICE_NAME

_MOST_REPLICAS = 64


def _name(text: str) -> str:
    if not SERVICE_NAME.fullmatch(text):
        raise click.BadParameter("write up to 63 letters, digits, dots, dashes and underscores")
    return text


def _replicas(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", text):
        least, most = int(match[1]), int(match[2] or match[1])
        if least <= most and 1 <= most <= _MOST_REPLICAS:
            return least, most
    raise click.BadParameter(
        f"write a count such as 2, or a range such as 0-4, up to {_MOST_REPLICAS}"
    )


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal may have gone
        click.echo(printable(f"{time.strftime('%F %T')} colo: {text}"), err=True)


def _kept_key(name: str) -> str:
    path = Path(click.get_app_dir("slurm-colo"), f"{name}.key")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.chmod(0o600)
        if not (key := path.read_text(encoding="utf-8-sig").strip()):
            path.write_text(f"{(key := secrets.token_urlsafe(24))}\n")
    except (OSError, ValueError) as error:
        raise ColoError(f"cannot keep a key in {path} ({error}); set {KEY_VARIABLE}") from error
    _say(f"the key is in {path}")
    return key


@click.command("serve", context_settings={"allow_interspersed_args": False})
@click.option(
    "--name", type=_name, required=True, metavar="NAME", help="The replicas' --colo-name."
)
@click.option(
    "--listen",
    type=address,
    required=True,
    metavar="[HOST:]PORT",
    help="Where clients connect. HOST is 127.0.0.1 unless given; 0.0.0.0 lets other machines in.",
)
@click.option(
    "--replicas",
    type=_replicas,
    default="1",
    metavar="N|MIN-MAX",
    help="With a range, it follows the script's --colo-slo. MIN may be 0.",
)
@click.option(
    "--wait",
    "wait_s",
    type=click.FloatRange(0, 86400),
    default=300,
    metavar="SECONDS",
    help="How long a request waits while no replica is ready.",
)
@click.option("--max-waiting", type=click.IntRange(1), default=256, help="How many may wait.")
@click.option("--max-open", type=click.IntRange(1), default=2048, help="Requests at once.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, metavar="[ARG]...")
def command(
    name: str,
    listen: Address,
    replicas: tuple[int, int],
    wait_s: float,
    max_waiting: int,
    max_open: int,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Keep a server running as Slurm jobs, behind one address.

    SCRIPT is a batch script whose server listens on $COLO_PORT. Its jobs are replaced before their
    time limits, and when they die or hang.

    Every request must carry `Authorization: Bearer` and the key in COLO_API_KEY. If that is not
    set, a key is made and kept in a file that only you can read.
    """
    dispatcher = Dispatcher(load_settings(), 10)
    if KEY_VARIABLE not in os.environ:
        os.environ[KEY_VARIABLE] = _kept_key(name)
    key = given_key() or ""

    async def serve() -> None:
        backends, policy = Backends(max_waiting, wait_s), Policy(*replicas, time.monotonic())
        keeper = Keeper(name, [script, *arguments], policy, backends, dispatcher, _say)
        async with Gateway(backends, key, max_open).listening(*listen) as port:
            await keeper.start()
            host = socket.gethostname() if listen.host in ("0.0.0.0", "::") else listen.host
            _say(f"{name} is at http://{Address(host, port)}")
            keeping = asyncio.create_task(keeper.run(key))
            for number in signal.SIGINT, signal.SIGTERM:
                asyncio.get_running_loop().add_signal_handler(number, keeping.cancel)
            with suppress(asyncio.CancelledError):
                await keeping
        if jobs := " ".join(keeper.job_ids):
            _say(f"its replicas go on, for `colo serve` to adopt. To end them: scancel {jobs}")

    run_server(serve(), listen)
