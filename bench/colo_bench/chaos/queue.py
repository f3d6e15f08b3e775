"""The jobs that the chaos run has submitted, and what their users do to them."""

import random
from collections.abc import Callable
from dataclasses import replace

from colo_bench.chaos.jobs import Order
from colo_bench.chaos.site import Cluster


class Queue:
    def __init__(
        self, cluster: Cluster, rng: random.Random, refused: Callable[[str], None]
    ) -> None:
        self._cluster, self._rng, self._refused = cluster, rng, refused
        self.orders: dict[str, Order] = {}  # by job id, until the job is seen to have ended
        self.spared: set[str] = set()  # jobs that no fault picks

    def submit(self, order: Order, *options: str) -> str | None:
        """Mostly past the wrapper, which costs a start of Python."""
        sbatch = "sbatch" if self._rng.random() < 0.1 else self._cluster.sbatch
        account = ["--account=lab"] * self._cluster.preempts
        if order.deadline_s and not self._cluster.release.startswith("22."):
            order = replace(order, colo="")  # it would be left to Slurm
        pool = ["--partition=colo"] * bool(order.colo)
        arguments = [*account, *pool, *options, *order.arguments()]
        done = self._cluster.run(sbatch, "--parsable", *arguments, uid=order.uid)
        if done.returncode:
            self._refused(f"{' '.join(arguments)}: {' '.join(done.stderr.split())}")
            return None
        self.orders[done.stdout.strip()] = order
        return done.stdout.strip()

    def pick(self, states: str) -> str | None:
        listed = self._cluster.ask("squeue", "-h", "-p", "colo", "-t", states, "-o", "%i").split()
        jobs = sorted((self.orders.keys() & listed) - self.spared)
        return self._rng.choice(jobs) if jobs else None

    def as_owner(self, job_id: str | None, *command: str) -> bool:
        """Whether Slurm took the command. The job may have started or ended meanwhile."""
        order = self.orders.get(job_id or "")
        return bool(order and not self._cluster.run(*command, uid=order.uid).returncode)
