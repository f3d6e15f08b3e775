"""The replay's stand-in for the watchers. It shows the guard what they would see.

It has no rules of its own, only a model of the hardware: an allocation fails at once on a full
GPU, and the jobs of a saturated one get parts of it in proportion to their loads.
"""

from collections.abc import Mapping
from functools import cache

import numpy as np

from slurm_colo.guard import GpuView, Guard, JobView, NodeSnapshot, Phase, SloView
from slurm_colo.guard.loads import own_load_pct
from slurm_colo.guard.memory import make_room
from slurm_colo.model import SATURATED_PCT, Role
from slurm_colo.placement.arrays import Floats, Mask
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.running import Running
from slurm_colo.plan.swapping import Swapping
from slurm_colo.plan.verdicts import Verdicts

# The guard is asked only about GPUs on which it could act: those that are this full, or on which
# one job may be to blame and one has lost this part of the time that it accepts to lose.
_NEARLY_FULL, _WELL_SPENT = 0.9, 0.6


class Watchers:
    def __init__(self, cluster: Cluster, running: Running, step_s: float, guarded: bool) -> None:
        """Without `guarded`, nobody looks after the GPUs."""
        self._cluster, self._running, self._step_s, self._guarded = (
            cluster,
            running,
            step_s,
            guarded,
        )
        self.swapping: Swapping | None = None

    def step(
        self,
        step: int,
        load: Floats,
        total: Floats,
        memory_mib: Floats,
        slos: Mapping[int, SloView],
        recalled: Mapping[int, str],
        so_far: Verdicts | None = None,
    ) -> Verdicts | None:
        """For each row: its load, its GPU's summed load, and the memory that it asks for there."""
        running, size_mib = self._running, self._cluster.gpu_mem_mib
        shared, wanted = running.layout.shared, memory_mib > running.memory_mib
        if np.count_nonzero(wanted):  # some have grown
            taken_mib = running.of_gpu(np.maximum(memory_mib, running.reserved_mib))
            full = taken_mib > _NEARLY_FULL * size_mib
            wanted &= (shared & full) | (memory_mib > running.limit_mib)
        done = running.position - running.first_position
        lost = step - running.first_step - done
        if self._guarded:
            blamed = shared & (100 * total >= SATURATED_PCT) & (load > running.fair_load)
            if np.count_nonzero(blamed):
                pressed = lost >= _WELL_SPENT * (running.slowdown - 1) * done
                wanted |= blamed & (running.of_gpu(pressed) > 0)
            if slos or recalled:
                wanted |= np.isin(running.number, [*slos, *recalled])
        if so_far and so_far.ran_out:
            wanted |= np.isin(running.number, [*so_far.ran_out])
        if not np.count_nonzero(wanted):
            return so_far

        rows = running.of_gpu(wanted).nonzero()[0]
        columns = (
            np.arange(load.size),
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
        for row, number, gpu, own, totals[gpu], asked_mib, had_mib, worked, behind in facts:
            before_mib[number] = had_mib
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
            if self.swapping:
                view = view._replace(swap=self.swapping.view(row))
            jobs.setdefault(gpu, []).append(view)
        gpus = [GpuView(str(n), size_mib, 100 * min(totals[n], 1), jobs[n]) for n in sorted(jobs)]

        verdicts = so_far or Verdicts()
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

    def memory_view(self, row: int, step: int, memory_mib: float) -> JobView:
        """For decisions on swapping, which do not depend on loads."""
        running = self._running
        done = float(running.position[row] - running.first_position[row])
        lost = step - float(running.first_step[row]) - done
        view = self._view(int(running.number[row]), 0, 0, memory_mib, done, lost, None, None)
        return view._replace(swap=self.swapping.view(row)) if self.swapping else view

    def seen(self, load: Floats, total: Floats, held: Mask | None) -> Floats:
        """What the history may learn of each row's load. NaN is unknown."""
        running = self._running
        if self._cluster.preload:
            return load
        share = running.of_job(np.add, load / np.maximum(total, 1)) / running.width
        busiest = np.minimum(running.of_job(np.maximum, total), 1)
        known = _known()[(100 * share + 0.5).astype(np.intp), (100 * busiest + 0.5).astype(np.intp)]
        known |= running.layout.alone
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
    return verdicts.mark(job)


@cache
def _known() -> Mask:
    """By a job's share and its GPU's load, in whole percents as NVML gives them."""
    pcts = range(101)
    return np.array(
        [[own_load_pct(own, gpu, alone=False) is not None for gpu in pcts] for own in pcts]
    )
