"""`colo emulate`."""

import contextlib
import math
import signal
import socket
from collections.abc import Iterator

import click

from slurm_colo.cli.common import size_mib
from slurm_colo.model import ColoError
from slurm_colo.sandbox.emulator.cuda import AnyContext, open_context
from slurm_colo.sandbox.emulator.train import Trainer
from slurm_colo.sandbox.emulator.wire import EmulatorError


def _number(text: str, least: float, most: float) -> float:
    """Unlike click.FloatRange, this refuses nan."""
    with contextlib.suppress(ValueError):
        if least <= float(text) <= most:
            return float(text)
    raise click.BadParameter(f"{text!r} is not a number from {least:g} to {most:g}")


def _duration(text: str) -> float:
    return _number(text, 0.001, 1e9)


def _queue_ms(text: str) -> float:
    return _number(text, 0, 60_000)


def _percentages(text: str) -> list[float]:
    return [_number(part, 0, 100) for part in text.split(",")]


@contextlib.contextmanager
def _gpu() -> Iterator[AnyContext]:
    try:
        with contextlib.closing(open_context()) as context:
            yield context
    except EmulatorError as error:
        raise ColoError(str(error)) from error


@click.group("emulate")
def command() -> None:
    """Jobs for a sandbox's emulated GPUs."""


@command.command()
@click.option(
    "--util",
    type=_percentages,
    default="100",
    metavar="PCT[,PCT...]",
    help="Utilization when alone. A list such as 70,10 repeats.",
)
@click.option("--phase-seconds", type=_duration, default="5", metavar="S", help="Time per --util.")
@click.option("--mem", type=size_mib, default="4G", metavar="SIZE", help="GPU memory to allocate.")
@click.option("--seconds", type=_duration, metavar="S", help="Wall time; 60 without --steps.")
@click.option("--steps", type=click.IntRange(1), help="Stop after this many steps of 10 ms.")
@click.option("--queue-ms", type=_queue_ms, default="20", metavar="MS", help="Work kept queued.")
def train(
    util: list[float],
    phase_seconds: float,
    mem: int,
    seconds: float | None,
    steps: int | None,
    queue_ms: float,
) -> None:
    """Train on an emulated GPU, then print steps=N."""
    if steps and not seconds and not any(util):
        raise ColoError("at --util 0 no step is ever made; raise it, or give --seconds")
    with _gpu() as context:
        trainer = Trainer(context, util, phase_seconds, queue_ms / 1000)
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: trainer.stop())
        click.echo(f"training on {context}", err=True)
        context.allocate(mem)
        try:
            trainer.run(seconds or (math.inf if steps else 60), steps or math.inf)
        finally:
            click.echo(f"steps={trainer.steps}")


@command.command()
@click.option("--port", type=click.IntRange(0, 65535), required=True, help="0 picks a free one.")
@click.option("--service-ms", type=_duration, default="40", metavar="MS", help="A request, alone.")
@click.option("--mem", type=size_mib, default="2G", metavar="SIZE", help="GPU memory to allocate.")
@click.option("--seconds", type=_duration, metavar="S", help="Wall time; by default until SIGTERM.")
def serve(port: int, service_ms: float, mem: int, seconds: float | None) -> None:
    """Answer POST /infer from an emulated GPU, and GET /metrics, on loopback."""
    import asyncio  # with aiohttp, most of the start-up time, which `train` need not pay

    from slurm_colo.sandbox.emulator.serve import Server

    with _gpu() as context:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise ColoError(f"can't listen on port {port} ({error}); choose another") from error
        click.echo(
            f"serving at http://127.0.0.1:{listener.getsockname()[1]} on {context}", err=True
        )
        context.allocate(mem)
        asyncio.run(Server(context, service_ms / 1000).run(listener, seconds))
