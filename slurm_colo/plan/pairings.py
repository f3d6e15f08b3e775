"""What becomes of inference and training on one GPU: the real controller, run on the emulator."""

import math
from functools import lru_cache
from typing import NamedTuple

from slurm_colo.admin.selftest.load import poisson
from slurm_colo.config import ControlSettings
from slurm_colo.model import SLOWDOWN_BESIDE_INFERENCE, Slo
from slurm_colo.plan.serving import Server, Trainer, simulate
from slurm_colo.plan.serving.arrivals import window
from slurm_colo.plan.workload import Job, Service

_REQUESTS = 2000
_SHORTEST_S, _LONGEST_S = 120.0, 600.0
_UTIL_STEP_PCT = 20


class Pairing(NamedTuple):
    """A GPU's tenants, described coarsely enough that a long replay has few kinds."""

    servers: tuple[tuple[Service, Slo | None], ...]
    trainers_pct: tuple[int, ...]


class Result(NamedTuple):
    violated: tuple[bool, ...]  # for each server: it misses an SLO that it meets alone
    training_speed: float
    unattainable: bool  # as the controller reports it
    latencies_ms: tuple[float, ...]  # for each server, its SLO's statistic
    ever_on_time: tuple[bool, ...]
    duration_s: float  # that it took to measure them


def pairing_of(servers: list[Job], trainers: list[Job]) -> Pairing:
    steps = (math.ceil(100 * job.trace.load.mean() / _UTIL_STEP_PCT) for job in trainers)
    return Pairing(
        tuple((job.service, job.request.options.slo) for job in servers if job.service),
        tuple(sorted(_UTIL_STEP_PCT * max(1, step) for step in steps)),
    )


def within_slowdowns(result: Result, servers: list[Job], trainers: list[Job]) -> Result:
    """Another user's SLO may cost a trainer only what it accepts, and past that it is missed."""
    users = {job.request.user for job in servers if job.request.options.slo}
    slowdowns = [
        job.request.options.slowdown or SLOWDOWN_BESIDE_INFERENCE
        for job in trainers
        if users - {job.request.user}
    ]
    if result.training_speed >= (least := 1 / min(slowdowns, default=math.inf)):
        return result
    violated = tuple(
        bool(job.service and (slo := job.request.options.slo) and meets_alone(job.service, slo))
        for job in servers
    )
    return result._replace(violated=violated, training_speed=least)


def _duration_s(service: Service) -> float:
    return min(max(_REQUESTS / service.rate_per_s, _SHORTEST_S), _LONGEST_S)


def _server(service: Service, slo: Slo | None, place: int, duration_s: float, user: int) -> Server:
    """Its place on the GPU seeds its requests, so that twins do not get theirs in step."""
    if service.trace:
        arrivals_s = window(service.trace.times_s, duration_s, place)[1]
    else:
        arrivals_s = poisson(service.rate_per_s, duration_s, place)
    return Server(slo, service.service_ms, arrivals_s or [0.0], user=user)


@lru_cache(maxsize=1024)
def meets_alone(service: Service, slo: Slo, place: int = 0, duration_s: float = 0) -> bool:
    duration_s = duration_s or _duration_s(service)
    return simulate([_server(service, None, place, duration_s, 0)], [], duration_s)[0].meets(slo)


@lru_cache(maxsize=65536)
def run(pairing: Pairing, settings: ControlSettings) -> Result:
    duration_s = max(_duration_s(service) for service, _ in pairing.servers)
    # Each job has an MPS server of its own, and so takes turns as another user's would.
    servers = [
        _server(service, slo, place, duration_s, place)
        for place, (service, slo) in enumerate(pairing.servers)
    ]
    trainers = [
        Trainer(util_pct, user=place)
        for place, util_pct in enumerate(pairing.trainers_pct, len(servers))
    ]
    outcomes = simulate(servers, trainers, duration_s, settings)
    violated = tuple(
        bool(slo and not outcome.meets(slo) and meets_alone(service, slo, place, duration_s))
        for place, ((service, slo), outcome) in enumerate(
            zip(pairing.servers, outcomes, strict=True)
        )
    )
    # Training never stands still for good: it has its least share.
    speed = max(outcomes[0].mean_training_speed, 0.01)
    judged = [
        (slo or Slo(math.inf), o) for (_, slo), o in zip(pairing.servers, outcomes, strict=True)
    ]
    return Result(
        violated,
        min(speed, 1),
        any(each.state == "unattainable" for each in outcomes),
        tuple(outcome.latency_ms(slo.percentile) for slo, outcome in judged),
        tuple(outcome.late_pct(slo) < 100 for slo, outcome in judged),
        duration_s,
    )
