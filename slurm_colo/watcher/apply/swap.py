"""Following jobs as they are swapped out and in: their gates, their time and their logs."""

import math
import time
from collections.abc import Callable

from slurm_colo.guard import GpuView, Notify, Phase, Spill, SwapIn, SwapOut
from slurm_colo.guard.swap import (
    PATIENCE_S,
    RESIDUE_SHARE,
    SURE_S,
    kernel_slowdown,
    may_run,
    residue_limit_mib,
)
from slurm_colo.model import format_size
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.observe.swapping import SwapState
from slurm_colo.watcher.sessions.mover import Amounts, Moved, Mover
from slurm_colo.watcher.sessions.registry import Registry

_ACTIVE_S = 2.0  # a process counts its calls about once a second
_STUCK_S = 60.0  # then a job of which nothing could be moved is asked again
_RETRY_S = 0.5
_TELL_AFTER_S = 1.0
_LONGEST_LOOK_S = 5.0  # after that its processes no longer wait for us
_CONTEXTS_MIB = 1024
_FIXED = "this job uses RDMA, graphics, video or green contexts, so it will not be swapped out"
_WAITS = "waiting for GPU memory, which another job is using"
_BARRED = (
    "this job's GPU memory cannot be swapped, so it waits until the room is truly free. "
    "Its next runs will not borrow; with --colo-swap=no, none does"
)
_SPILLED = "{} of its GPU memory is on the host, so it runs more slowly until there is room"
_FROM_HOST = (
    "no room has come on its GPU, so it runs from the host's memory, slowly, until some does"
)


class Swaps:
    def __init__(self, jobs: Jobs, preloads: Registry, tell: Callable[[Notify], None]) -> None:
        self._jobs, self._preloads, self._tell = jobs, preloads, tell
        self._looked_s = time.monotonic()

    def look(self) -> dict[int, dict[str, Amounts]]:
        """Brings each job's state up to date. Gives the amounts of those that are at rest."""
        now_s = time.monotonic()
        passed_s, self._looked_s = min(now_s - self._looked_s, _LONGEST_LOOK_S), now_s
        for job in self._jobs.jobs.values():
            if mover := self._preloads.mover(job.raw_id):
                self._read(job, mover, now_s)
                self._count(job, now_s, passed_s)
                self._keep(job, mover, now_s)
            self._judge(job, now_s)
        return {
            id_: job.swap.amounts for id_, job in self._jobs.jobs.items() if not job.swap.moving
        }

    def weigh(self, before: dict[int, dict[str, Amounts]]) -> None:
        """After a sample. What NVML shows beyond the memory that can move is the residue."""
        for raw_id, amounts in self.look().items():
            job = self._jobs.jobs[raw_id]
            if before.get(raw_id) == amounts and self._preloads.knows(raw_id, job.gpu_pids):
                job.swap.residue_mib = {
                    uuid: max((job.memory_by_gpu.get(uuid) or 0) - each.movable_mib, 0)
                    for uuid, each in amounts.items()
                }

    def move(self, job: NodeJob, action: SwapOut | SwapIn) -> None:
        state, out, now_s = job.swap, isinstance(action, SwapOut), time.monotonic()
        mover = self._preloads.mover(job.raw_id)
        if not mover or mover.moving or (not out and now_s < state.no_return_s + _RETRY_S):
            return
        state.from_host &= not out
        mover.keep(held=not state.from_host)
        mover.move(action.gpu_uuid, action.mib, out=out)
        state.moving, state.spilled = mover.moving, False

    def spill(self, job: NodeJob, action: Spill) -> None:
        if mover := self._preloads.mover(job.raw_id):
            job.swap.spill_s = min(job.swap.spill_s, time.monotonic())
            mover.allow_spill(action.gpu_uuid, action.mib)

    def show_room(self, gpu: GpuView) -> None:
        """Programs that size themselves by the free memory should count what can be moved away."""
        for job in gpu.jobs:
            others = [each for each in gpu.jobs if each is not job]
            kept_mib = gpu.stray_mib + sum(each.memory_mib - each.movable_mib for each in others)
            if mover := self._preloads.mover(job.job_id):
                mover.show_room(gpu.uuid, max(gpu.total_mib - kept_mib, 1) if others else 0)
                known = self._jobs.jobs[job.job_id]
                fixed = known.swap.fixed or not known.waits
                mover.limit_residue(gpu.uuid, residue_limit_mib(gpu, job), fixed=fixed)

    def _judge(self, job: NodeJob, now_s: float) -> None:
        """For its next runs, which borrow by swapping only if this one could have."""
        state, swap = job.swap, job.record.swap
        if not swap.host_mib or swap.able is False:
            return
        residue_mib = max(state.residue_mib.values(), default=0) - _CONTEXTS_MIB
        large = residue_mib > RESIDUE_SHARE * job.gpu.total_mib
        state.unable_s = (state.unable_s or now_s) if large else None
        lasting = now_s > (state.unable_s or now_s) + SURE_S
        if state.fixed or state.barred or lasting or not job.waits:
            swap.able = False
            job.save()
        elif any(each.movable_mib for each in state.amounts.values()):
            swap.able = True

    def _read(self, job: NodeJob, mover: Mover, now_s: float) -> None:
        state, moved = job.swap, mover.outcome()
        state.amounts, state.moving = mover.amounts(), mover.moving
        little = all(may_run(*sizes_mib) for sizes_mib in _sizes_mib(state))
        state.spilled = bool(state.swapped_mib) and little and not state.moving
        for uuid, amounts in state.amounts.items():
            if not amounts.wanted_mib:
                mover.allow_spill(uuid, 0)
        if moved:
            self._note_move(job, moved, now_s)
        if mover.fixed and not state.fixed:
            state.fixed = True
            self._tell(Notify(job.raw_id, _FIXED))
        if mover.barred and not state.barred:
            state.told_to_wait = True
            self._tell(Notify(job.raw_id, _BARRED))
        state.barred = mover.barred
        wanted = state.barred or any(each.wanted_mib for each in state.amounts.values())
        if not wanted or (state.swapped_mib and not state.spilled):
            state.spill_s = math.inf
        if (calls := mover.calls) != state.calls or mover.waits or wanted:
            state.calls, state.called_s = calls, now_s
        if wanted or (state.swapped_mib and state.idle_s < _ACTIVE_S):
            state.waits_since_s = state.waits_since_s or now_s
        if state.swapped_mib and state.out_since_s is None:
            self._went_out(job, now_s)
        elif not (state.swapped_mib or state.moving) and state.out_since_s is not None:
            self._came_back(job, now_s, state.out_since_s)
        elif state.told_to_wait and state.waits_since_s and not (wanted or state.swapped_mib):
            waited_s = now_s - state.waits_since_s
            self._tell(Notify(job.raw_id, f"its wait for GPU memory ended after {waited_s:.1f} s"))
        if not (wanted or (state.swapped_mib and state.idle_s < _ACTIVE_S)):
            state.waits_since_s, state.told_to_wait = None, False

    def _note_move(self, job: NodeJob, moved: Moved, now_s: float) -> None:
        state = job.swap
        if moved.mib:
            state.moved_s = now_s
            state.returning_s = 0 if moved.out else state.returning_s + moved.took_s
        elif moved.out:
            state.stuck_until_s = now_s + _STUCK_S
        else:
            state.no_return_s = now_s

    def _went_out(self, job: NodeJob, now_s: float) -> None:
        job.swap.out_since_s = now_s
        job.record.swap.swaps += 1
        job.save()
        why = "it is idle" if job.dormant else "another job needs the room"
        self._tell(Notify(job.raw_id, f"swapping GPU memory out to the host, since {why}"))

    def _came_back(self, job: NodeJob, now_s: float, out_since_s: float) -> None:
        state, waited_s = job.swap, now_s - (job.swap.waits_since_s or now_s)
        state.out_since_s, state.from_host, state.told_spilled = None, False, False
        state.back_s, state.move_s = now_s, state.returning_s
        job.save()
        if state.returning_s:  # otherwise its processes have ended
            text = f"back on its GPU after {now_s - out_since_s:.0f} s; it waited {waited_s:.1f} s"
            self._tell(Notify(job.raw_id, f"{text}, of which moving took {state.move_s:.1f} s"))

    def _count(self, job: NodeJob, now_s: float, passed_s: float) -> None:
        """Time spent waiting counts as held, and so is added to the time limit, beyond its cap.

        So does the time that a job loses by running with a little of its memory on the host.
        """
        state, record, swap = job.swap, job.record, job.record.swap
        if job.phase is Phase.SUSPENDED:
            return
        swap.active_s += passed_s * (state.idle_s < _ACTIVE_S)
        swap.swapped_s += passed_s * (state.out_since_s is not None)
        if state.waits_since_s is None:
            return
        runs, size = _runs(state), format_size(state.swapped_mib)
        share = max((away_mib / size_mib for away_mib, size_mib in _sizes_mib(state)), default=0)
        waited_s = min(passed_s, now_s - state.waits_since_s) * (1 - runs / kernel_slowdown(share))
        if record.delay.most_credit_min is not None:
            minutes = math.ceil((swap.wait_s + waited_s) / 60) - math.ceil(swap.wait_s / 60)
            record.delay.most_credit_min += minutes
        swap.wait_s += waited_s
        record.delay.time_held.held_s += waited_s
        record.delay.time_held.for_memory = True
        record.delay.lost_s += waited_s
        if now_s < state.waits_since_s + _TELL_AFTER_S:
            return
        if runs and not state.told_spilled:
            state.told_spilled = True
            self._tell(Notify(job.raw_id, _SPILLED.format(size)))
        elif not (runs or state.told_to_wait):
            state.told_to_wait = True
            out = f" ({size} is swapped out)" * bool(state.swapped_mib and not state.moving)
            self._tell(Notify(job.raw_id, _WAITS + out))

    def _all_wait(self, job: NodeJob) -> bool:
        """Then no room will come of waiting, as when the host's memory is full."""
        near = [each for each in self._jobs.jobs.values() if set(each.uuids) & set(job.uuids)]
        return all(each.swap.waits_since_s is not None and not _runs(each.swap) for each in near)

    def _keep(self, job: NodeJob, mover: Mover, now_s: float) -> None:
        """A job that is ending may have work to save, so it is never held."""
        state = job.swap
        since_s = max(state.waits_since_s or now_s, state.moved_s)
        hopeless = not job.borrows or state.no_return_s > now_s - _ACTIVE_S or self._all_wait(job)
        away = bool(state.swapped_mib or state.moving) and not state.spilled
        overdue = state.swapped_mib and now_s > since_s + PATIENCE_S
        if away and hopeless and overdue and not state.from_host:
            state.from_host = True
            self._tell(Notify(job.raw_id, _FROM_HOST))
        mover.keep(held=away and not (state.from_host or job.phase.departs))


def _sizes_mib(state: SwapState) -> list[tuple[float, float]]:
    """For each GPU, what is on the host, and the job's size with what it is asking for."""
    return [
        (each.swapped_mib, sum(each) + state.residue_mib.get(uuid, 0))
        for uuid, each in state.amounts.items()
        if each.swapped_mib
    ]


def _runs(state: SwapState) -> bool:
    return state.spilled and not any(each.wanted_mib for each in state.amounts.values())
