"""`auto` against the best fixed setting, over queued work, load and kind of sharing."""

import math
import random
from dataclasses import replace
from itertools import product

from msgspec import Struct

from colo_bench.slo.fixed import Search
from slurm_colo.admin.selftest.load import poisson
from slurm_colo.model import Slo
from slurm_colo.plan.serving import Server, Trainer, simulate

_SERVICE_MS = 40
_TOKEN_MS = 25
_LLM_RATE_PER_S = 8
_MEDIAN_TOKENS = 40


class Case(Struct, frozen=True):
    load_pct: int | None  # None: an LLM-like server, which is never idle
    queue_ms: int
    same_user: bool

    def __str__(self) -> str:
        load = f"{self.load_pct}% load" if self.load_pct else "LLM"
        return f"{load}, {self.queue_ms} ms queued, {'one user' if self.same_user else 'two users'}"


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
    of_fixed_pct: float | None
    relief_ms: float | None
    verdict: str  # "met"; else "unattainable" if the controller said so; else "missed"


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
    failure = "unattainable" if auto.state == "unattainable" else "missed"
    return Row(
        case,
        server.slo.target_ms,
        str(best[0]) if best else None,
        100 * best[1].mean_training_speed if best else None,
        auto.latency_ms(99),
        100 * auto.mean_training_speed,
        100 * auto.mean_training_speed / best[1].mean_training_speed if best else None,
        auto.relief_ms,
        "met" if auto.meets(server.slo) else failure,
    )
