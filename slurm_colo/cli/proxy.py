"""`colo proxy`."""

import asyncio
import os

import click

from slurm_colo.cli.common import raise_file_limit
from slurm_colo.client._link import SOCKET_VARIABLE
from slurm_colo.client._proxy import Address, serve
from slurm_colo.model import ColoError, printable

_THIS_HOST = ("127.0.0.1", "localhost", "0.0.0.0", "::", "::1")


def _address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 65536) or "/" in host:
        raise click.BadParameter(f"{text!r} is not an address; write 8000 or HOST:8000")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


@click.command("proxy")
@click.option(
    "--listen",
    required=True,
    type=_address,
    metavar="[HOST:]PORT",
    help="Where clients connect. HOST is 127.0.0.1 unless given; 0.0.0.0 admits other machines.",
)
@click.option("--to", required=True, type=_address, metavar="[HOST:]PORT", help="The server.")
@click.option("--ignore", multiple=True, metavar="PATH", help="A path not to count. Repeatable.")
def command(listen: Address, to: Address, ignore: tuple[str, ...]) -> None:
    """Relay HTTP to your server, so that training can pause for each request.

    Run it inside the job that has --colo-slo. Scrapes and health checks are not counted.
    """
    if listen == to or (listen.port == to.port and {listen.host, to.host} <= set(_THIS_HOST)):
        raise ColoError(f"--listen and --to are both port {to.port}; give the proxy its own")

    def announce(bound: Address) -> None:
        aside = "" if SOCKET_VARIABLE in os.environ else " (not in a --colo job: nothing reported)"
        click.echo(printable(f"colo: relaying {bound} to {to}{aside}"), err=True)

    raise_file_limit()  # each client takes two descriptors
    try:
        asyncio.run(serve(listen, to, ignore, announce))
    except (OSError, UnicodeError) as error:
        raise ColoError(
            printable(f"cannot listen on {listen} ({error}); give --listen another address")
        ) from error
