"""Learns each service's latency by the company it is in, and parts servers that harm an SLO."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, dropwhile
from statistics import fmean

from slurm_colo.guard.giving_way import Serving, server_to_move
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
    def __init__(self, roster: Jobs, sampler: Sampler, keeper: Sessions) -> None:
        self._roster, self._sampler, self._keeper = roster, sampler, keeper
        self._spells: dict[int, _Period] = {}
        self._checked_s = self._noted_s = time.monotonic()

    def check(self) -> None:
        """Call it after each sample."""
        now_s, jobs = time.monotonic(), self._roster.jobs
        passed_s, self._checked_s = now_s - self._checked_s, now_s
        if due := now_s >= self._noted_s + _NOTE_S:
            self._noted_s = now_s
        self._spells = {raw_id: each for raw_id, each in self._spells.items() if raw_id in jobs}
        for job in jobs.values():
            if (slo := _slo(job)) and (fresh := self._keeper.take_latencies(job.raw_id)):
                self._follow(job, slo, fresh, passed_s)
                if due:
                    self._note(job, slo)

    def to_move(self, patience_s: float) -> Iterator[int]:
        suffering = [raw_id for raw_id, each in self._spells.items() if each.missed_s >= patience_s]
        jobs = self._roster.jobs
        for uuid in set(chain.from_iterable(jobs[each].uuids for each in suffering)):
            servers = [job for job in jobs.values() if uuid in job.uuids and job.serves]
            if not any(job.record.evicted for job in servers):
                raw_id = server_to_move([self._serving(job) for job in servers], patience_s)
                if raw_id is not None:
                    yield raw_id

    def _follow(self, job: NodeJob, slo: Slo, fresh: Tally, passed_s: float) -> None:
        mates = [each for each in self._mates(job) if each.gpu_pids]
        servers = frozenset(each.raw_id for each in mates if each.serves)
        trained, spell = len(servers) < len(mates), self._spells.get(job.raw_id)
        if not spell or (spell.servers, spell.trained) != (servers, trained):
            self._spells[job.raw_id] = _Period(servers, trained, Tally(slo))
            return  # these requests may have met either company
        spell.tally.merge(fresh)
        reading = self._sampler.readings.get(job.gpu.uuid)
        if reading and reading.util_pct is not None:
            spell.gpu_pct.append(reading.util_pct)
        # Unattainable: holding back training, if there is any, has not been enough.
        status = self._keeper.slo(job.raw_id) if servers else None
        late = status and status.state == "unattainable" and spell.tally.met() is False
        missed = late and status and (status.latency_ms or 0) > slo.target_ms
        spell.missed_s = spell.missed_s + passed_s if missed else 0.0

    def _note(self, job: NodeJob, slo: Slo) -> None:
        spell, latencies = self._spells[job.raw_id], job.record.latencies
        tally, jobs = spell.tally, self._roster.jobs
        plainly_missed = tally.late >= _FEWEST
        if (tally.count < tally.enough and not plainly_missed) or tally.met() is None:
            return
        own_pct, others_pct = _load_pct(job), 0.0
        if spell.servers:
            if spell.gpu_pct and not spell.trained:  # a neighbour may differ from what it said
                others_pct = min(fmean(spell.gpu_pct), 99) - own_pct
            else:
                others_pct = sum(_load_pct(jobs[each]) for each in spell.servers if each in jobs)
            others_pct = max(others_pct, _LEAST_PCT)  # none would mean that it was alone
            if own_pct + others_pct >= 100:  # a load is not known
                return
        latency_ms = tally.statistic_ms() or 0.0
        seen = Latency(slo.statistic, latency_ms, own_pct, others_pct, spell.trained)
        if spell.place is None:
            del latencies[
                1 : max(1, len(latencies) - MOST_LATENCIES + 2)
            ]  # the first is often alone
            spell.place = len(latencies)
        latencies[spell.place : spell.place + 1] = [seen]

    def _mates(self, job: NodeJob) -> Sequence[NodeJob]:
        jobs = self._roster.jobs.values()
        return [each for each in jobs if each is not job and set(each.uuids) & set(job.uuids)]

    def _serving(self, job: NodeJob) -> Serving:
        record, spell, slo = job.record, self._spells.get(job.raw_id), _slo(job)
        listed, meets_alone = record.slurm, None
        for each in record.latencies if slo else ():
            met = slo is not None and each.latency_ms <= slo.target_ms
            if not each.others_pct and (met or not each.beside_training):
                meets_alone = met
        return Serving(
            job.raw_id,
            record.began_s,
            evictable=job.evictable,
            setbacks=listed.binding.setbacks if listed.binding else 0,
            missed_s=spell.missed_s if spell else 0.0,
            meets_alone=meets_alone,
            ever_on_time=self._keeper.ever_on_time(job.raw_id),
        )


def _slo(job: NodeJob) -> Slo | None:
    return job.record.request.options.slo if job.record.request else None


def _load_pct(job: NodeJob) -> float:
    """Its own, if it was seen long enough. Under MPS, all that is seen may be its idle start."""
    recording = job.record.recording
    known = list(dropwhile(lambda pct: not pct, (e for e in recording.util_pct if e is not None)))
    return (
        fmean(known) if len(known) * recording.interval_s >= _OBSERVED_S else 100 * job.placed_load
    )
