"""Learns each service's latency by the company it is in."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from statistics import fmean

from slurm_colo.guard import SloView
from slurm_colo.model import MOST_LATENCIES, Latency, Slo
from slurm_colo.slo.latency import Tally
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.sampler import Sampler
from slurm_colo.watcher.sessions.manager import Sessions

_NOTE_S = 5.0
_READINGS = 3600
_LEAST_PCT = 0.1
_OBSERVED_S = 30.0
_FEWEST = 20  # requests, for an SLO that is plainly missed


@dataclass
class _Period:
    """One service's time among the same neighbours."""

    servers: frozenset[int]  # the other ones
    trained: bool
    tally: Tally
    place: int | None = None  # in the record's latencies
    missed_s: float = 0.0
    gpu_pct: deque[float] = field(default_factory=lambda: deque(maxlen=_READINGS))


class LatencyLog:
    def __init__(self, node_jobs: Jobs, sampler: Sampler, sessions: Sessions) -> None:
        self._jobs, self._sampler, self._sessions = node_jobs, sampler, sessions
        self._periods: dict[int, _Period] = {}
        self._checked_s = self._noted_s = time.monotonic()

    def check(self) -> None:
        """Call it after each sample."""
        now_s, jobs = time.monotonic(), self._jobs.jobs
        passed_s, self._checked_s = now_s - self._checked_s, now_s
        if due := now_s >= self._noted_s + _NOTE_S:
            self._noted_s = now_s
        self._periods = {raw_id: each for raw_id, each in self._periods.items() if raw_id in jobs}
        for job in jobs.values():
            if (slo := _slo(job)) and (fresh := self._sessions.take_latencies(job.raw_id)):
                self._follow(job, slo, fresh, passed_s)
                if due:
                    self._note(job, slo)

    def _follow(self, job: NodeJob, slo: Slo, fresh: Tally, passed_s: float) -> None:
        mates = [each for each in self._mates(job) if each.gpu_pids]
        servers = frozenset(each.raw_id for each in mates if each.serves)
        trained, period = len(servers) < len(mates), self._periods.get(job.raw_id)
        if not period or (period.servers, period.trained) != (servers, trained):
            self._periods[job.raw_id] = _Period(servers, trained, Tally(slo))
            return  # these requests may have met either company
        period.tally.merge(fresh)
        reading = self._sampler.readings.get(job.gpu.uuid)
        if reading and reading.util_pct is not None:
            period.gpu_pct.append(reading.util_pct)
        # Unattainable: holding back training, if there is any, has not been enough.
        status = self._sessions.slo(job.raw_id) if servers else None
        late = status and status.state == "unattainable" and period.tally.met() is False
        missed = late and status and (status.latency_ms or 0) > slo.target_ms
        period.missed_s = period.missed_s + passed_s if missed else 0.0

    def _note(self, job: NodeJob, slo: Slo) -> None:
        period, latencies = self._periods[job.raw_id], job.record.usage.latencies
        tally, jobs = period.tally, self._jobs.jobs
        plainly_missed = tally.late >= _FEWEST
        if (tally.count < tally.enough and not plainly_missed) or tally.met() is None:
            return
        own_pct, others_pct = _load_pct(job), 0.0
        if period.servers:
            if period.gpu_pct and not period.trained:  # a neighbour may differ from what it said
                others_pct = min(fmean(period.gpu_pct), 99) - own_pct
            else:
                others_pct = sum(_load_pct(jobs[each]) for each in period.servers if each in jobs)
            others_pct = max(others_pct, _LEAST_PCT)  # none would mean that it was alone
            if own_pct + others_pct >= 100:  # a load is not known
                return
        latency_ms = tally.statistic_ms() or 0.0
        seen = Latency(slo.statistic, latency_ms, own_pct, others_pct, period.trained)
        if period.place is None:
            del latencies[
                1 : max(1, len(latencies) - MOST_LATENCIES + 2)
            ]  # the first is often alone
            period.place = len(latencies)
        latencies[period.place : period.place + 1] = [seen]

    def _mates(self, job: NodeJob) -> Sequence[NodeJob]:
        jobs = self._jobs.jobs.values()
        return [each for each in jobs if each is not job and set(each.uuids) & set(job.uuids)]

    def view(self, job: NodeJob) -> SloView | None:
        if not (slo := _slo(job)):
            return None
        period, meets_alone = self._periods.get(job.raw_id), None
        for each in job.record.usage.latencies:
            met = each.latency_ms <= slo.target_ms
            if not each.others_pct and (met or not each.beside_training):
                meets_alone = met
        missed_s = period.missed_s if period else 0.0
        return SloView(
            missed_s, meets_alone, missed_s > 0 and self._sessions.ever_on_time(job.raw_id)
        )


def _slo(job: NodeJob) -> Slo | None:
    return job.record.request.options.slo if job.record.request else None


def _load_pct(job: NodeJob) -> float:
    """Its own, if it was seen long enough. Under MPS, all that is seen may be its idle start."""
    recording = job.record.usage.recording
    known = list(dropwhile(lambda pct: not pct, (e for e in recording.util_pct if e is not None)))
    return (
        fmean(known) if len(known) * recording.interval_s >= _OBSERVED_S else 100 * job.placed_load
    )
