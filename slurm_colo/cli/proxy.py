"""`colo proxy`."""

import asyncio
import os
import re
import socket
import sys
from collections.abc import Coroutine
from functools import partial
from typing import Any

import click

from slurm_colo.cli.common import Value, raise_file_limit
from slurm_colo.client._key import KEY_VARIABLE
from slurm_colo.client._link import SOCKET_VARIABLE
from slurm_colo.client._proxy import Address, serve
from slurm_colo.model import ColoError, printable

_PLACEHOLDER = "{port}"
_THIS_HOST = ("127.0.0.1", "localhost", "0.0.0.0", "::", "::1")


def address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
        raise click.BadParameter(f"{text!r} is not an address; write 8000 or HOST:8000")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def given_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise ColoError(f"{KEY_VARIABLE} must be one word of plain ASCII; correct it, or unset it")
    return key


def run_server(server: Coroutine[Any, Any, Value], listen: Address) -> Value:
    raise_file_limit()  # each client takes two descriptors
    try:
        return asyncio.run(server)
    except (OSError, UnicodeError) as error:
        raise ColoError(
            printable(f"cannot listen on {listen} ({error}); give --listen another address")
        ) from error


def _job_address(key: str | None) -> Address:
    if "COLO_PORT" not in os.environ:
        raise click.UsageError("give --listen, since only a --colo=infer job has a COLO_PORT")
    return address(f"{'0.0.0.0' if key else '127.0.0.1'}:{os.environ['COLO_PORT']}")


def _unused(wanted: Address) -> Address:
    """Were another job's server there, we would relay to its model."""
    family = socket.AF_INET6 if ":" in wanted.host else socket.AF_INET
    try:
        with socket.create_server(wanted, family=family) as probe:
            return Address(wanted.host, probe.getsockname()[1])
    except (OSError, UnicodeError) as error:
        raise ColoError(
            printable(f"the server cannot have {wanted} ({error}); drop --to and write {{port}}")
        ) from error


async def _start(server: tuple[str, ...], port: int) -> asyncio.subprocess.Process:
    argv = [word.replace(_PLACEHOLDER, str(port)) for word in server]
    try:
        return await asyncio.create_subprocess_exec(
            *argv, env=os.environ | {"COLO_PORT": str(port)}
        )
    except OSError as error:
        raise ColoError(
            printable(f"cannot run {argv[0]} ({error.strerror}); check its name and PATH")
        ) from error


@click.command("proxy", context_settings={"allow_interspersed_args": False})
@click.option(
    "--listen",
    type=address,
    metavar="[HOST:]PORT",
    help="Where clients connect. HOST is 127.0.0.1 unless given. Without this option it is "
    "$COLO_PORT, which other machines can reach only if COLO_API_KEY is set.",
)
@click.option(
    "--to", type=address, metavar="[HOST:]PORT", help="The server. Not needed with a command."
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="PATH",
    help="A path not to count, in which * stands for any text. Repeatable.",
)
@click.argument("server", nargs=-1, metavar="[-- COMMAND...]")
def command(
    listen: Address | None, to: Address | None, ignore: tuple[str, ...], server: tuple[str, ...]
) -> None:
    """Relay HTTP to your server, so that training can pause for each request.

    Run it inside the job that has --colo-slo. Scrapes and health checks are not counted.

    Given the server's COMMAND, the proxy runs it and ends with it. The server gets a free port of
    its own: in place of {port} in COMMAND, and in COLO_PORT.

    If COLO_API_KEY is set, every request must carry `Authorization: Bearer` and that key.
    """
    key = given_key()
    listen = listen or _job_address(key)
    if server:
        if listen.port and any(re.search(rf"(^|[=: ]){listen.port}( |$)", w) for w in server):
            raise ColoError(f"port {listen.port} is the proxy's; give the server {_PLACEHOLDER}")
        to = _unused(to or Address("127.0.0.1", 0))
    if not to:
        raise click.UsageError("give the server's command after --, or its port with --to")
    if listen == to or (listen.port == to.port and {listen.host, to.host} <= set(_THIS_HOST)):
        raise ColoError(f"--listen and --to are both port {to.port}; give the proxy its own")

    def announce(bound: Address) -> None:
        aside = "" if SOCKET_VARIABLE in os.environ else " (not in a --colo job: nothing reported)"
        click.echo(printable(f"colo: relaying {bound} to {to}{aside}"), err=True)

    start = partial(_start, server, to.port) if server else None
    sys.exit(run_server(serve(listen, to, ignore, announce, start, key), listen))
