"""One step of the guard over one snapshot."""

import math
from collections import deque
from collections.abc import Iterator

from slurm_colo.guard import memory, servers, slowdown, swap
from slurm_colo.guard.actions import Action, Cancel, Evict, Hold, Notify, Probe
from slurm_colo.guard.loads import WINDOW_S, LoadGauge
from slurm_colo.guard.snapshot import GpuView, NodeSnapshot, Phase
from slurm_colo.model import SATURATED_PCT, Cause

_RECENT_S = 15.0  # from a failed allocation until its process has gone
_LOOK_AGAIN_STEPS = 15  # holds then stop for a moment, to show what the jobs want now


class Guard:
    """It remembers only what it has measured, so a new one can take over at any time."""

    def __init__(self, patience_s: float) -> None:
        """`patience_s`: how long a job may suffer before another is evicted for it."""
        self._patience_s = patience_s
        self._gpus: dict[str, _Gpu] = {}
        self._outgrown: set[int] = set()  # the jobs that have been told so

    def step(self, snapshot: NodeSnapshot) -> list[Action]:
        now_s = snapshot.now_s
        self._gpus = {gpu.uuid: self._gpus.get(gpu.uuid) or _Gpu(now_s) for gpu in snapshot.gpus}
        self._outgrown &= {job.job_id for gpu in snapshot.gpus for job in gpu.jobs}
        for gpu in snapshot.gpus:
            self._gpus[gpu.uuid].remember(gpu, now_s)
        actions = [*self._deaths(snapshot)]
        for gpu in snapshot.gpus:
            gpu = _without(gpu, actions)
            actions += self._own_reasons(gpu)
            actions += memory.keep_promises(_without(gpu, actions))
            actions += servers.part(_without(gpu, actions).jobs, self._patience_s)
            actions += self._gpus[gpu.uuid].pace(_without(gpu, actions), now_s, self._patience_s)
        if snapshot.swap_mib:
            gpus = [_without(gpu, actions) for gpu in snapshot.gpus]
            actions += swap.arrange(snapshot._replace(gpus=gpus))
        return actions

    def _deaths(self, snapshot: NodeSnapshot) -> Iterator[Action]:
        """A job of several GPUs is judged on the one where it had the least room."""
        found = [
            (self._gpus[gpu.uuid].others_mib(job.job_id), gpu.total_mib, job)
            for gpu in snapshot.gpus
            for job in gpu.jobs
            if job.ran_out and not job.phase.departs
        ]
        tightest = {each[2].job_id: each for each in sorted(found, key=lambda each: each[0])}
        for others_mib, total_mib, job in tightest.values():
            yield from memory.ran_out(job, total_mib, others_mib)

    def _own_reasons(self, gpu: GpuView) -> Iterator[Action]:
        for job in gpu.jobs:
            if job.recalled and job.evictable and job.phase is not Phase.SUSPENDED:
                yield Evict(job.job_id, Cause.LEASE, job.recalled)
            elif job.out_of_credit and job.evictable and job.holdable:
                why = "it was paused for as long as its time limit can make up for"
                yield Evict(job.job_id, Cause.TIME_CREDIT, why)
            if memory.excess_mib(job) and not job.movable_mib and job.job_id not in self._outgrown:
                self._outgrown.add(job.job_id)
                advice = "if a neighbour needs that room, this job must give way"
                yield Notify(job.job_id, f"{memory.outgrown_text(job)}; {advice}")


class _Gpu:
    def __init__(self, now_s: float) -> None:
        self._held_mib: deque[tuple[float, dict[int, float]]] = deque()  # by job, lately
        self._gauge = LoadGauge()
        self._loads: dict[int, float] = {}
        self._duties: dict[int, float] = {}  # since the last step
        self._step_s, self._estimated_s, self._held_s = now_s, now_s, -math.inf

    def remember(self, gpu: GpuView, now_s: float) -> None:
        self._held_mib.append((now_s, {job.job_id: job.memory_mib for job in gpu.jobs}))
        while self._held_mib[0][0] < now_s - _RECENT_S:
            self._held_mib.popleft()

    def others_mib(self, job_id: int) -> float:
        return max(
            (sum(held.values()) - held[job_id] for _, held in self._held_mib if job_id in held),
            default=0,
        )

    def pace(self, gpu: GpuView, now_s: float, patience_s: float) -> list[Action]:
        passed_s, self._step_s = now_s - self._step_s, now_s
        jobs = [job for job in gpu.jobs if job.phase is Phase.RUNNING and not job.swapped_mib]
        # Beside an SLO or a pipeline, their own control decides when training runs.
        if len(jobs) < 2 or any(job.slo or job.protected for job in gpu.jobs):
            self._gauge, self._loads, self._duties = LoadGauge(), {}, {}
            return []
        if self._duties:
            self._held_s = now_s
        probe = self._gauge.go_on(jobs, gpu.util_pct, now_s, passed_s)
        if now_s >= self._held_s + WINDOW_S or all(job.load is not None for job in jobs):
            saturated = (gpu.util_pct or 0) >= SATURATED_PCT or self._duties
            self._loads = self._gauge.estimate(jobs, now_s) if saturated else {}
            self._estimated_s = now_s
            probe = probe or self._gauge.begin(jobs, gpu.util_pct or 0, now_s, passed_s)
        loads = {job.job_id: self._loads.get(job.job_id, 0) for job in jobs}
        actions: list[Action] = [*slowdown.charges(loads, self._duties, passed_s)]
        if probe:
            actions.append(probe)
        elif now_s <= self._estimated_s + _LOOK_AGAIN_STEPS * passed_s:
            actions += slowdown.relieve(jobs, loads, patience_s)
        self._duties = duties(actions)
        return actions


def duties(actions: list[Action]) -> dict[int, float]:
    """For each job that these actions hold, the share of the time in which it may run."""
    found: dict[int, float] = {}
    for action in actions:
        if isinstance(action, Hold):
            found[action.job_id] = min(action.duty, found.get(action.job_id, 1))
        elif isinstance(action, Probe):
            found |= dict.fromkeys(action.held, 0)
    return found


def _without(gpu: GpuView, actions: list[Action]) -> GpuView:
    """As it is once the jobs that these actions send away are leaving."""
    gone = {action.job_id for action in actions if isinstance(action, Evict | Cancel)}
    if not gone:
        return gpu
    jobs = [job._replace(phase=Phase.LEAVING) if job.job_id in gone else job for job in gpu.jobs]
    return gpu._replace(jobs=jobs)
