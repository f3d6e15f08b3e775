"""`python -m slurm_colo.sandbox.emulator.server`: one node's emulated GPUs, in the foreground."""

import asyncio
import contextlib
import selectors
import signal
from pathlib import Path

import click

from slurm_colo.sandbox.emulator import wire
from slurm_colo.sandbox.emulator.node import Node, Session


@click.command()
@click.option("--socket", "path", type=click.Path(dir_okay=False, path_type=Path), required=True)
@click.option("--node", required=True, help="The node's name, from which its UUIDs follow.")
@click.option("--gpus", type=click.IntRange(1, 64), required=True)
def main(path: Path, node: str, gpus: int) -> None:
    """Serve one node's emulated GPUs until SIGTERM."""
    with contextlib.suppress(OSError):
        wire.Channel.connect(path).close()
        raise click.ClickException(f"an emulator already serves {path}; stop it first")
    if path.exists() and not path.is_socket():
        raise click.ClickException(f"{path} is not a socket; choose another --socket")
    # epoll rounds every sleep up to a whole millisecond; select doesn't.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    with contextlib.closing(loop):
        loop.run_until_complete(_serve(path, node, gpus))


async def _serve(path: Path, name: str, gpus: int) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, stop.set)
    try:
        listener = wire.listen(path)
    except OSError as error:
        raise click.ClickException(
            f"can't listen at {path} ({error}); choose a short path in a folder you can write"
        ) from error
    node = Node(name, gpus, path)
    server = await loop.create_unix_server(lambda: Session(node), sock=listener)
    await stop.wait()
    server.close()
    path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
