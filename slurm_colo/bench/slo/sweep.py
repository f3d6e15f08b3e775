"""`auto` against the best fixed setting, over queued work, load and kind of sharing."""

import math
import random
from dataclasses import replace
from itertools import product

from msgspec import Struct

from slurm_colo.bench.slo.fixed import Search
from slurm_colo.model import Slo
from slurm_colo.replay.serving import Server, Trainer, poisson, simulate

_SERVICE_MS = 40
_TOKEN_MS = 25
_LLM_RATE_PER_S = 8
_MEDIAN_TOKENS = 40


class Case(Struct, frozen=True):
    load_pct: int | None  # None: an LLM-like server, which is never idle
    queue_ms: int
    same_user: bool


CASES = [
    Case(load_pct, queue_ms, same_user)
    for load_pct, same_user, queue_ms in product(
        (20, 45, 70, 90, None), (True, False), (0, 10, 100, 500)
    )
]


class Row(Struct, frozen=True):
    case: Case
    target_ms: float
    fixed: str | None  # the best fixed setting that meets the SLO
    fixed_training_pct: float | None
    p99_ms: float
    training_pct: float
    relief_ms: float | None
    state: str | None

    @property
    def met(self) -> bool:
        return self.p99_ms <= self.target_ms

    @property
    def of_fixed_pct(self) -> float | None:
        if not self.fixed_training_pct:
            return None
        return 100 * self.training_pct / self.fixed_training_pct


def pairing(case: Case, requests: int, seed: int) -> tuple[Server, Trainer, float]:
    """The case's jobs, with an SLO of p99 at 1.5 times alone, and how long they run."""
    rate_per_s = case.load_pct * 10 / _SERVICE_MS if case.load_pct else _LLM_RATE_PER_S
    duration_s = requests / rate_per_s
    server = Server(None, _SERVICE_MS, poisson(rate_per_s, duration_s, seed))
    if case.load_pct is None:
        rng = random.Random(f"tokens {seed}")
        tokens = [math.ceil(_MEDIAN_TOKENS * rng.lognormvariate(0, 0.5)) for _ in server.arrivals_s]
        server = replace(server, service_ms=_TOKEN_MS, tokens=tokens)
    [alone] = simulate([server], [], duration_s)
    trainer = Trainer(queue_ms=case.queue_ms, can_restart=True, user=0 if case.same_user else 1)
    return replace(server, slo=Slo(1.5 * alone.latency_ms(99), 99)), trainer, duration_s


def run_case(case: Case, requests: int, seed: int) -> Row:
    server, trainer, duration_s = pairing(case, requests, seed)
    assert server.slo is not None
    best = Search(server, trainer, duration_s).everything().best
    [auto] = simulate([server], [trainer], duration_s)
    return Row(
        case,
        server.slo.target_ms,
        str(best[0]) if best else None,
        100 * best[1].mean_training_speed if best else None,
        auto.latency_ms(99),
        100 * auto.mean_training_speed,
        auto.relief_ms,
        auto.state,
    )
