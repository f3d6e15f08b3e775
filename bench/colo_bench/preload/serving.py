"""A server beside a trainer that is held by SIGSTOP or by the gate, on the emulated GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from colo_bench.slo import sweep
from slurm_colo.model import Slo
from slurm_colo.plan.serving import Trainer, simulate
from slurm_colo.sandbox.emulator.device import Run

_SWEEP_FACTOR, _FACTOR = 1.5, 1.1


class Gating(NamedTuple):
    """The gate as `queueing.py` measured it, at its worst over the models."""

    queued_ms: float
    cost_pct: float
    step: Sequence[Run]

    def trainer(self, trainer: Trainer, *, gated: bool) -> Trainer:
        queue_ms = min(trainer.queue_ms, self.queued_ms) if gated else trainer.queue_ms
        return replace(trainer, queue_ms=queue_ms, gated=gated, step=self.step)


class Served(NamedTuple):
    load_pct: int
    users: int
    method: str
    p99_ratio: float  # to the server alone
    idle_used_pct: float  # training, as a share of the time that the server leaves


class Verdicts(NamedTuple):
    method: str
    met: int
    missed: list[str]
    unattainable: list[str]


def tight_slo(gating: Gating, requests: int) -> Iterator[Served]:
    """A 40 ms server with an SLO of 1.1 times its p99 alone, and a trainer that queues 500 ms."""
    methods = {
        "SIGSTOP, proxy": (False, True),
        "gate, proxy": (True, True),
        "gate, busy signal": (True, False),
    }
    for load_pct, users in product((20, 45, 70), (1, 2)):
        server, trainer, duration_s = sweep.pairing(
            sweep.Case(load_pct, 500, users == 1), requests, seed=1
        )
        assert server.slo
        alone_ms = server.slo.target_ms / _SWEEP_FACTOR
        idle = 1 - len(server.arrivals_s) * server.service_ms / 1000 / duration_s
        for method, (gated, events) in methods.items():
            heard = replace(
                server, slo=Slo(_FACTOR * alone_ms, 99), events=events, signals_busy=not events
            )
            [outcome] = simulate([heard], [gating.trainer(trainer, gated=gated)], duration_s)
            speed = outcome.mean_training_speed / (1 + gated * gating.cost_pct / 100)
            ratio = outcome.latency_ms(99) / alone_ms
            yield Served(load_pct, users, method, ratio, 100 * speed / idle)


def sweep_verdicts(gating: Gating, requests: int) -> list[Verdicts]:
    """What `auto` makes of each case of `colo bench slo sweep`."""
    found: dict[bool, dict[str, list[str]]] = {
        gated: {"met": [], "missed": [], "unattainable": []} for gated in (False, True)
    }
    for case in sweep.CASES:
        server, trainer, duration_s = sweep.pairing(case, requests, seed=1)
        assert server.slo
        for gated, cases in found.items():
            [outcome] = simulate([server], [gating.trainer(trainer, gated=gated)], duration_s)
            failure = "unattainable" if outcome.state == "unattainable" else "missed"
            cases["met" if outcome.meets(server.slo) else failure].append(str(case))
    return [
        Verdicts("gate" if gated else "SIGSTOP", len(c["met"]), c["missed"], c["unattainable"])
        for gated, c in found.items()
    ]
