"""The replay's stand-in for the watchers. It shows the guard what they would see.

It has no rules of its own, only a model of the hardware: an allocation fails at once on a full
GPU, and the jobs of a saturated one get parts of it in proportion to their loads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from slurm_colo.guard import (
    Action,
    Cancel,
    Evict,
    GpuView,
    Guard,
    Hold,
    JobView,
    NodeSnapshot,
    Phase,
    SloView,
    Starved,
)
from slurm_colo.guard.loads import own_load_pct
from slurm_colo.guard.memory import make_room
from slurm_colo.model import SATURATED_PCT, Role
from slurm_colo.placement.arrays import Floats, Mask
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.running import Running

# The guard is asked only about GPUs on which it could act: those that are this full, or on which
# one job may be to blame and one has lost this part of the time that it accepts to lose.
_NEARLY_FULL, _WELL_SPENT = 0.9, 0.6


@dataclass(slots=True)
class Verdicts:
    """Of one step, by job."""

    duties: dict[int, float] = field(default_factory=dict)  # the share of it in which it may run
    evicted: dict[int, Evict] = field(default_factory=dict)
    failed: set[int] = field(default_factory=set)
    ran_out: set[int] = field(default_factory=set)  # it never got its last allocation
    room_mib: dict[int, int | None] = field(default_factory=dict)  # too little; None: its peak

    def take(self, actions: Sequence[Action]) -> None:
        for action in actions:
            job = action.job_id
            if isinstance(action, Hold):
                self.duties[job] = min(action.duty, self.duties.get(job, 1))
            elif isinstance(action, Evict):
                self.evicted.setdefault(job, action)
            elif isinstance(action, Cancel):
                self.failed.add(job)
                self.room_mib[job] = None
            elif isinstance(action, Starved):
                self.room_mib[job] = action.room_mib

    def leaves(self, job: int) -> bool:
        return job in self.evicted or job in self.failed or job in self.ran_out


class Watchers:
    def __init__(self, cluster: Cluster, running: Running, step_s: float, guarded: bool) -> None:
        """Without `guarded`, nobody looks after the GPUs."""
        self._cluster, self._running, self._step_s, self._guarded = (
            cluster,
            running,
            step_s,
            guarded,
        )

    def step(
        self,
        step: int,
        load: Floats,
        total: Floats,
        memory_mib: Floats,
        slos: Mapping[int, SloView],
        recalled: Mapping[int, str],
    ) -> Verdicts | None:
        """For each row: its load, its GPU's summed load, and the memory that it asks for."""
        running, size_mib = self._running, self._cluster.gpu_mem_mib
        grown = memory_mib > running.memory_mib
        wanted = np.zeros(load.size, bool)
        if np.count_nonzero(grown):
            full = (
                running.of_gpu(np.maximum(memory_mib, running.reserved_mib))
                > _NEARLY_FULL * size_mib
            )
            wanted = grown & ((running.shared & full) | (memory_mib > running.limit_mib))
        done = running.position - running.first_position
        lost = step - running.first_step - done
        if self._guarded:
            blamed = running.shared & (100 * total >= SATURATED_PCT) & (load > running.fair_load)
            if np.count_nonzero(blamed):
                pressed = lost >= _WELL_SPENT * (running.slowdown - 1) * done
                wanted |= blamed & (running.of_gpu(pressed) > 0)
            if slos or recalled:
                wanted |= np.isin(running.number, [*slos, *recalled])
        if not np.count_nonzero(wanted):
            return None

        rows = running.of_gpu(wanted).nonzero()[0]
        columns = (
            running.number,
            running.gpu,
            load,
            total,
            memory_mib,
            running.memory_mib,
            done,
            lost,
        )
        facts = zip(*(column[rows].tolist() for column in columns), strict=True)
        jobs: dict[int, list[JobView]] = {}
        totals, before_mib = {}, {}
        for number, gpu, own, totals[gpu], asked_mib, before_mib[number], worked, behind in facts:
            view = self._view(
                number,
                own,
                totals[gpu],
                asked_mib,
                worked,
                behind,
                slos.get(number),
                recalled.get(number),
            )
            jobs.setdefault(gpu, []).append(view)
        gpus = [GpuView(str(n), size_mib, 100 * min(totals[n], 1), jobs[n]) for n in sorted(jobs)]

        verdicts = Verdicts()
        for gpu in gpus:
            self._allocate(gpu, before_mib, verdicts)
        if verdicts.ran_out or verdicts.evicted or verdicts.failed:
            gpus = [
                gpu._replace(jobs=[_after(j, before_mib, verdicts) for j in gpu.jobs])
                for gpu in gpus
            ]
        if self._guarded:
            # A guard that has just taken over makes no probe, which would take a whole step here.
            guard = Guard(self._cluster.control.evict_after_s)
            verdicts.take(guard.step(NodeSnapshot(step * self._step_s, gpus)))
        verdicts.failed |= verdicts.ran_out - verdicts.evicted.keys()
        return verdicts

    def seen(self, load: Floats, total: Floats, held: Mask | None) -> Floats:
        """What the history may learn of each row's load. NaN is unknown."""
        running = self._running
        if self._cluster.preload:
            return load
        share = running.of_job(np.add, load / np.maximum(total, 1)) / running.width
        busiest = np.minimum(running.of_job(np.maximum, total), 1)
        known = _known()[(100 * share + 0.5).astype(np.intp), (100 * busiest + 0.5).astype(np.intp)]
        known |= running.alone
        return np.where(known if held is None else known & ~held, share, np.nan)

    def _view(
        self,
        number: int,
        load: float,
        total: float,
        memory_mib: float,
        done: float,
        lost: float,
        slo: SloView | None,
        recalled: str | None,
    ) -> JobView:
        attempt, preload = self._running.attempts[number], self._cluster.preload
        request, binding = attempt.request, attempt.binding
        serves = request.options.role is Role.INFER or request.options.slo is not None
        return JobView(
            number,
            attempt.first_step * self._step_s,
            Phase.RUNNING if load or memory_mib else Phase.STARTING,
            restartable=request.restartable,
            pausable=not serves and (preload or not request.interactive),
            setbacks=binding.setbacks,
            memory_mib=memory_mib,
            reserved_mib=attempt.reserved_mib,
            declared=request.options.mem_mib is not None,
            borrows=binding.limit_mib > 0,
            waits=preload,
            placed_load=binding.util_pct / 100,
            share=load / max(total, 1),
            load=load if preload else None,
            slowdown=attempt.slowdown,
            done_s=done * self._step_s,
            lost_s=lost * self._step_s,
            serves=serves,
            slo=slo or (SloView() if request.options.slo else None),
            recalled=recalled,
        )

    def _allocate(self, gpu: GpuView, before_mib: Mapping[int, float], verdicts: Verdicts) -> None:
        """The job that grows the most is the last to allocate."""
        for job in gpu.jobs:
            if job.borrows and job.memory_mib > job.reserved_mib:
                verdicts.ran_out.add(job.job_id)
        while True:
            present = [job for job in gpu.jobs if not verdicts.leaves(job.job_id)]
            if (short_mib := sum(job.memory_mib for job in present) - gpu.total_mib) <= 0:
                return
            asker = max(
                present, key=lambda job: (job.memory_mib - before_mib[job.job_id], job.began_s)
            )
            actions, wanted_mib = None, asker.memory_mib - before_mib[asker.job_id]
            if asker.waits and self._guarded:
                waiting = asker._replace(memory_mib=before_mib[asker.job_id])
                now = gpu._replace(jobs=[waiting if job is asker else job for job in present])
                actions = make_room(now, asker.job_id, wanted_mib, wanted_mib - short_mib)
            if actions:
                verdicts.take(actions)
            else:
                verdicts.ran_out.add(asker.job_id)


def _after(job: JobView, before_mib: Mapping[int, float], verdicts: Verdicts) -> JobView:
    """As the watcher finds it once the allocations are over."""
    if job.job_id in verdicts.ran_out:
        return job._replace(ran_out=True, memory_mib=before_mib[job.job_id])
    return job._replace(phase=Phase.LEAVING) if verdicts.leaves(job.job_id) else job


@cache
def _known() -> Mask:
    """By a job's share and its GPU's load, in whole percents as NVML gives them."""
    pcts = range(101)
    return np.array(
        [[own_load_pct(own, gpu, alone=False) is not None for gpu in pcts] for own in pcts]
    )
