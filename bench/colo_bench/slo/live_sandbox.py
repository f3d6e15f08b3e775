"""Benchmarks' jobs on a sandbox, submitted as a user would, and the one that tries every part."""

import asyncio
import re
from typing import NamedTuple

from slurm_colo.admin.selftest.load import offer, poisson, statistic, warm_up
from slurm_colo.model import ColoError
from slurm_colo.sandbox.lifecycle import Sandbox, temporary_sandbox, wait_for

SERVICE_MS = 40
_LOAD = 0.3
_SLO_FACTOR = 1.5
_BEHIND_PROXY = f"""
colo emulate serve --port 0 --service-ms {SERVICE_MS} 2>serve-$SLURM_JOB_ID &
until port=$(grep -o '127.0.0.1:[0-9]*' serve-$SLURM_JOB_ID); do sleep 0.1; done
exec colo proxy --listen 0 --to $port
"""


class Job:
    def __init__(self, sandbox: Sandbox, options: str, script: str) -> None:
        sbatch = "sbatch", "--parsable", "--gres=gpu:1", *options.split()
        done = sandbox.must_run(*sbatch, "--wrap", script)
        self.job_id = done.stdout.strip()
        self.decision = done.stderr.strip()
        self._sandbox = sandbox

    def wait_log(self, pattern: str, timeout_s: float = 120) -> re.Match[str]:
        return wait_for(
            lambda: re.search(pattern, self._sandbox.job_log(self.job_id)),
            f"{pattern!r} in the log of job {self.job_id}",
            timeout_s,
        )

    def port(self) -> int:
        return int(self.wait_log(r"127\.0\.0\.1:([0-9]+)")[1])

    def cancel(self) -> None:
        self._sandbox.run("scancel", self.job_id)


class StackResult(NamedTuple):
    requests: int
    alone_p99_ms: float
    target_ms: float
    p99_ms: float
    met: bool
    training_pct: float  # of its steps alone
    summaries: list[str]  # from the two jobs' logs


def whole_stack(duration_s: float, seed: int) -> StackResult:
    """A server behind the proxy and a trainer: first on a GPU each, then on one, under an SLO."""
    arrivals_s = poisson(_LOAD * 1000 / SERVICE_MS, duration_s, seed)
    train = f"colo emulate train --util 100 --mem 4G --seconds {duration_s}"

    def run(server_options: str, trainer_options: str) -> tuple[Job, Job, float, int]:
        server = Job(sandbox, server_options, _BEHIND_PROXY)
        port = server.port()
        asyncio.run(warm_up(port))
        trainer = Job(sandbox, trainer_options, train)
        trainer.wait_log("training on")
        p99_ms = statistic(asyncio.run(offer(port, arrivals_s)), 99)
        steps = int(trainer.wait_log("steps=([0-9]+)")[1])
        server.cancel()
        return server, trainer, p99_ms, steps

    with temporary_sandbox() as sandbox:
        _, _, alone_ms, alone_steps = run("", "")
        target_ms = round(_SLO_FACTOR * alone_ms, 1)
        server, trainer, p99_ms, steps = run(
            f"--colo=infer --colo-mem=4G --colo-util={_LOAD * 100:g} --colo-slo=p99:{target_ms}ms",
            "--colo --colo-mem=5G --colo-util=100",
        )
        if f"with job {server.job_id}" not in trainer.decision:
            raise ColoError(f"the jobs did not share a GPU ({trainer.decision}); report this")
        summaries = [job.wait_log("colo: ((?:SLO|paused) .*)")[1] for job in (server, trainer)]
    met, training_pct = p99_ms <= target_ms, 100 * steps / alone_steps
    return StackResult(len(arrivals_s), alone_ms, target_ms, p99_ms, met, training_pct, summaries)
