"""`colo bench swap`."""

import re
import statistics
import time

import click

from slurm_colo.model import ColoError
from slurm_colo.rpc.messages import JobStatus
from slurm_colo.sandbox.lifecycle import Sandbox, temporary_sandbox, wait_for
from slurm_colo.sandbox.traffic import free_ports, infer_ms

_COPY_MIB_S = 5 * 1024  # as in the emulator's virtual.h
_STEPS = 1000


def _submit(sandbox: Sandbox, options: str, command: str) -> str:
    words = "sbatch", "--parsable", "--gres=gpu:1", "-w", "n1", *options.split(), "--wrap", command
    return sandbox.must_run(*words).stdout.strip()


def _status(sandbox: Sandbox, job_id: str) -> JobStatus | None:
    gpus = status.gpus if (status := sandbox.status()) else []
    return next((job for gpu in gpus for job in gpu.jobs if job.job_id == job_id), None)


def _train(sandbox: Sandbox, options: str) -> tuple[float, int]:
    """Its seconds and its MiB."""
    command = f"colo emulate train --util 100 --mem 16001M --steps {_STEPS}"
    stamped = f"{command} 2>&1 | while read line; do date +at=%s.%N; done; echo ended"
    job_id = _submit(sandbox, options, stamped)

    def memory_mib() -> int | None:
        return job.memory_mib if (job := _status(sandbox, job_id)) and job.util_pct else None

    mib = wait_for(memory_mib, "the trainer to begin")
    wait_for(lambda: "ended" in sandbox.job_log(job_id), "the trainer to end")
    first, *_, last = map(float, re.findall(r"at=(\S+)", sandbox.job_log(job_id)))
    return last - first, mib


def _first_answers(sandbox: Sandbox, rounds: int) -> list[tuple[float, float]]:
    """The seconds that each took, and that its copies did."""
    port, found = next(free_ports()), []
    options = "--colo=infer --colo-mem=18G --colo-swap=2s"
    server = _submit(sandbox, options, f"exec colo emulate serve --port {port} --mem 16G")
    wait_for(lambda: infer_ms(port), "the server")
    trainer = _submit(
        sandbox, "--colo", "exec colo emulate train --util 90 --mem 78G --seconds 999"
    )
    wait_for(lambda: "training on" in sandbox.job_log(trainer), "the trainer")

    def swapped_mib(job_id: str, other: str) -> int:
        job, running = _status(sandbox, job_id), _status(sandbox, other)
        return job.swapped_mib if job and running and not running.swapped_out else 0

    for _ in range(rounds):
        time.sleep(3)
        back_mib = wait_for(lambda: swapped_mib(server, trainer), "the server to be swapped out")
        if (took_ms := infer_ms(port)) is None:
            raise ColoError(f"the server did not answer; see {sandbox.folder}")
        out_mib = wait_for(lambda: swapped_mib(trainer, server), "the trainer to be swapped out")
        found.append((took_ms / 1000, (back_mib + out_mib) / _COPY_MIB_S))
    return found


@click.command("swap")
@click.option("--rounds", type=click.IntRange(1), default=3)
def command(rounds: int) -> None:
    """On a sandbox: how soon a swapped-out model answers, and what swapping costs other jobs."""
    with temporary_sandbox(1, 1, swap_mib=80 * 1024) as sandbox:
        (plain_s, plain_mib), (ours_s, ours_mib) = (
            _train(sandbox, options) for options in ("--colo --colo-swap=no", "--colo")
        )
        click.echo(
            f"Emulated. A job that is never swapped takes {ours_s / plain_s - 1:+.1%} time and "
            f"{ours_mib / plain_mib - 1:+.2%} memory, against --colo-swap=no."
        )
        answers = _first_answers(sandbox, rounds)
        took_s, copies_s = map(statistics.median, zip(*answers, strict=True))
        click.echo(
            f"A 16 GiB model's first answer takes {took_s:.1f} s, with {copies_s:.1f} s of copies."
        )
