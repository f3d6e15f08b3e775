"""`colo bench history`."""

import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import click
import psutil

from slurm_colo.history.export import save_export
from slurm_colo.model import ColoError, ProfileKey, Run, Sharing
from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import Sandbox, temporary_sandbox, wait_for

_USERS = 500


@click.command("history")
@click.option("--runs", type=click.IntRange(1, 10**7), default=100_000)
def command(runs: int) -> None:
    """Time the restore of a backup and the commands that read all of it, on a sandbox."""
    with temporary_sandbox(1, 1) as sandbox:
        save_export(_runs(runs), backup := sandbox.folder / "backup.jsonl")
        dispatcher = wait_for(lambda: supervisor.running(sandbox.folder, "dispatcher"), "it")
        for words in (
            ["history", "import", str(backup)],
            ["report", "--since", "2020-01-01", "--all-users"],
            ["history", "list", "--all-users"],
        ):
            click.echo(f"{' '.join(words[:2])}: {_measure(sandbox, dispatcher, words)}")


def _runs(count: int) -> Iterator[Run]:
    for number in range(count):
        key = ProfileKey(3000 + number % _USERS, f"/home/a/train{number % 7}.sh", "", "A100")
        started_s = 1_760_000_000 + 5 * number
        sharing = Sharing(placed_s=started_s, shared_s=300, used_gpu_s=450, slowdown=1.25)
        samples: list[float | None] = [(number + step) % 100 for step in range(40)]
        yield Run(
            str(number), key, started_s, 600, 15, samples, 4096, job_id=str(number), sharing=sharing
        )


def _measure(sandbox: Sandbox, dispatcher: psutil.Process, words: list[str]) -> str:
    began_s, cpu_s = time.monotonic(), sum(dispatcher.cpu_times()[:2])
    process = subprocess.Popen(sandbox.command("colo", *words), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise ColoError(f"colo {words[0]} failed; see its message above")
    cpu_s = sum(dispatcher.cpu_times()[:2]) - cpu_s
    status_text = Path(f"/proc/{dispatcher.pid}/status").read_text()
    peak_kib = int(status_text.partition("VmHWM:")[2].split()[0])
    return (
        f"{time.monotonic() - began_s:.1f} s; the command took "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU and {usage.ru_maxrss // 1024} MiB, "
        f"and the dispatcher {cpu_s:.1f} s and at most {peak_kib // 1024} MiB"
    )
