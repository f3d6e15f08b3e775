"""The replay's stand-in for the preload on nodes that swap. The guard says whose memory moves.

A job wants its GPUs in each step in which it has a load or changes its size. It then waits while
much of its memory is on the host, or while an allocation of its finds no room.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np

from slurm_colo.guard import GpuView, JobView, NodeSnapshot, Spill, SwapIn, SwapOut, SwapView, swap
from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.running import Running
from slurm_colo.plan.verdicts import Verdicts
from slurm_colo.rpc.messages import JobStatus

MIB_PER_S, RESIDUE_MIB = 5 * 1024, 1536

_MOST_ROUNDS = 64  # of moves in one step; the rest are made in the next
_JUST_NOW_S = 1e-3

# They are plain arithmetic, so they take arrays too.
_may_run = cast(Callable[[Floats, Floats], Mask], swap.may_run)
_kernel_slowdown = cast(Callable[[Floats], Floats], swap.kernel_slowdown)

Viewer = Callable[[int, int, float], JobView]  # of a row, at a step, with this much on its GPU


class Turn(NamedTuple):
    """One step. The arrays are by row."""

    pace: Floats  # the job's speed, as far as its memory decides
    load: Floats
    size_mib: Floats
    present_mib: Floats  # the part of that on the GPU
    verdicts: Verdicts | None


class Swapping:
    def __init__(self, cluster: Cluster, running: Running, step_s: float, jobs: int) -> None:
        self._cluster, self._running, self._step_s = cluster, running, step_s
        self._size_mib, self._swapped_mib, self._wanted_mib = np.zeros((3, 0))  # by handle
        self._clocks = np.zeros((6, jobs))  # by job, like the next
        self._idle_s, self._active_s, self._waited_s = self._clocks[:3]
        self._move_s, self._back_at_s, self._owed_s = self._clocks[3:]  # owed: for copying
        self._waits, self.swapped = np.zeros((2, jobs), bool)  # swapped: at any time
        self._now_s = 0.0

    def step(self, step: int, load: Floats, asked_mib: Floats, viewer: Viewer) -> Turn:
        running, step_s = self._running, self._step_s
        handle, number, self._now_s = running.handle, running.number, step * step_s
        self._admit(running.first_step == step)
        had_mib, away = self._size_mib[handle], self._away()
        active = (load > 0) | (asked_mib != had_mib)
        self._idle_s[number[active]] = 0
        held_mib = np.maximum(asked_mib, had_mib) - self._swapped_mib[handle]
        full = running.of_gpu(held_mib) > self._cluster.gpu_mem_mib
        beyond = asked_mib > running.limit_mib
        short = (active & away) | (full & (asked_mib > had_mib)) | beyond
        self._waits[number] = short = self._any_rank(short)
        self._size_mib[handle] = np.where(short, had_mib, asked_mib)
        self._wanted_mib[handle[~short]] = 0
        verdicts, pace = None, np.ones(load.size)
        if np.count_nonzero(short):
            # A job's place in the order depends on all its GPUs.
            near = running.of_gpu(self._any_rank(running.of_gpu(short) > 0)).nonzero()[0]
            verdicts = self._settle(step, near, active, asked_mib, viewer)
            pace, load = self._pace_of_waiting(load)
        paid_s = np.minimum(self._owed_s[number], step_s)
        self._owed_s[number] -= paid_s
        self._waited_s[number] = (self._waited_s[number] + step_s) * self._waits[number]
        self._active_s[number] += step_s * active
        self._idle_s[number] += step_s * ~active
        size_mib = self._size_mib[handle]
        present_mib = size_mib - self._swapped_mib[handle]
        return Turn(pace * (1 - paid_s / step_s), load, size_mib, present_mib, verdicts)

    def view(self, row: int) -> SwapView:
        number, handle = int(self._running.number[row]), self._running.handle[row]
        attempt, after_s = self._running.attempts[number], self._cluster.swap_after_s
        swapped_mib = float(self._swapped_mib[handle])
        movable_mib = max(float(self._size_mib[handle]) - swapped_mib - RESIDUE_MIB, 0)
        ran_s = self._now_s - attempt.first_step * self._step_s
        rests = swap.rests(ran_s, float(self._active_s[number]), after_s)
        return SwapView(
            swapped_mib=swapped_mib,
            movable_mib=movable_mib * attempt.swappable,
            wanted_mib=float(self._wanted_mib[handle]),
            waiting_s=max(float(self._waited_s[number]), _JUST_NOW_S) * bool(self._waits[number]),
            idle_s=float(self._idle_s[number]),
            after_s=after_s,
            bursty=attempt.swappable and (rests or attempt.request.interactive),
            spills=attempt.swappable,
            move_s=float(self._move_s[number]),
            back_s=max(self._now_s - float(self._back_at_s[number]), 0),
        )

    def reports(self, step: int) -> Iterator[tuple[int, JobStatus]]:
        """What the watchers tell the dispatcher of each job that has run, with its GPU."""
        running = self._running
        rows = (running.first_step < step).nonzero()[0]
        numbers, handles = running.number[rows], running.handle[rows]
        present_mib = (self._size_mib[handles] - self._swapped_mib[handles]).astype(np.intp)
        dormant = self._idle_s[numbers] >= self._cluster.swap_after_s
        columns = (each.tolist() for each in (numbers, running.gpu[rows], present_mib, dormant))
        for number, gpu, memory_mib, idle in zip(*columns, strict=True):
            attempt = running.attempts[number]
            status = JobStatus(job_id=attempt.job_id, uid=0, memory_mib=memory_mib)
            status.swappable = attempt.swappable and memory_mib > 0
            status.residue_mib, status.dormant = min(memory_mib, RESIDUE_MIB), idle
            yield gpu, status

    def _admit(self, new: Mask) -> None:
        if np.count_nonzero(new):
            handles = self._running.handle[new]
            more = np.zeros(max(int(handles.max()) + 1 - self._size_mib.size, 0))
            self._size_mib = np.append(self._size_mib, more)
            self._swapped_mib = np.append(self._swapped_mib, more)
            self._wanted_mib = np.append(self._wanted_mib, more)
            self._size_mib[handles] = self._swapped_mib[handles] = self._wanted_mib[handles] = 0
            self._clocks[:, self._running.number[new]] = 0

    def _any_rank(self, rows: Mask) -> Mask:
        return self._running.of_job(np.add, rows.astype(float)) > 0

    def _away(self) -> Mask:
        return self._any_rank(self._swapped_mib[self._running.handle] > 0)

    def _held(self) -> Mask:
        handle = self._running.handle
        size_mib = self._size_mib[handle] + self._wanted_mib[handle]
        return self._any_rank(~_may_run(self._swapped_mib[handle], size_mib))

    def _allocating(self) -> Mask:
        return self._any_rank(self._wanted_mib[self._running.handle] > 0)

    def _settle(
        self, step: int, rows: Ints, active: Mask, asked_mib: Floats, viewer: Viewer
    ) -> Verdicts:
        """Make the guard's moves until it asks for no more."""
        running, verdicts, host_mib = self._running, Verdicts(), self._cluster.swap_mib
        on: dict[int, dict[int, int]] = defaultdict(dict)  # by GPU and job, the row
        for row in rows.tolist():
            on[int(running.gpu[row])][int(running.number[row])] = row
        copying_s = np.zeros(running.gpu.max() + 1)  # by GPU
        returning_s = np.zeros(active.size)  # by row
        seen = NodeSnapshot(self._now_s, [], host_mib)
        for _ in range(_MOST_ROUNDS):
            self._allocate(on, asked_mib, verdicts)
            waited = self._waits[running.number]
            waits = active & (self._allocating() | self._away())
            self._waits[running.number] = waits
            for row in (waited & ~waits).nonzero()[0].tolist():
                self._resume(row, copying_s[running.gpu[row]], returning_s[row])
            if not np.count_nonzero(waits):
                return verdicts
            seen = seen._replace(gpus=[self._gpu(step, n, on[n], viewer, verdicts) for n in on])
            actions = list(swap.arrange(seen))
            verdicts.take(actions)
            if not (moves := [e for e in actions if isinstance(e, SwapOut | SwapIn | Spill)]):
                break
            for move in moves:
                row, out = on[int(move.gpu_uuid)][move.job_id], not isinstance(move, SwapIn)
                if isinstance(move, Spill):
                    self._size_mib[running.handle[row]] = asked_mib[row]
                    self._wanted_mib[running.handle[row]] = 0
                self._swapped_mib[running.handle[row]] += move.mib if out else -move.mib
                self.swapped[move.job_id] = True
                copying_s[int(move.gpu_uuid)] += move.mib / MIB_PER_S
                returning_s[row] += move.mib / MIB_PER_S * (not out)
        # Jobs can wait for each other's end only on GPUs where all wait for an allocation.
        going_on = (self._size_mib[running.handle] > 0) & ~self._allocating()
        moving = {str(gpu) for gpu in running.gpu[going_on].tolist()}
        jammed = seen._replace(gpus=[gpu for gpu in seen.gpus if gpu.uuid not in moving])
        for gpu in seen.gpus:
            for job in gpu.jobs:
                if job.swap and (mib := job.swap.wanted_mib) and not verdicts.leaves(job.job_id):
                    if swap.can_get(jammed, gpu, job, mib):
                        verdicts.take(swap.evictions(gpu, job.job_id, mib))
                    else:
                        verdicts.ran_out.add(job.job_id)
        return verdicts

    def _allocate(
        self, on: dict[int, dict[int, int]], asked_mib: Floats, verdicts: Verdicts
    ) -> None:
        """Jobs that may run take what they ask for, if it is there.

        An allocation that waits goes on waiting while its job is swapped out.
        """
        running, away = self._running, self._held()
        sizes_mib = self._size_mib
        for rows in on.values():
            handles = running.handle[list(rows.values())]
            free_mib = self._cluster.gpu_mem_mib - (sizes_mib - self._swapped_mib)[handles].sum()
            more_mib = asked_mib[list(rows.values())] - sizes_mib[handles]
            for mib, (number, row) in sorted(zip(more_mib.tolist(), rows.items(), strict=True)):
                handle = running.handle[row]
                here = swap.may_run(self._swapped_mib[handle], asked_mib[row])
                retries = self._wanted_mib[handle] and here
                if not mib or (away[row] and not retries):
                    continue
                self._wanted_mib[handle] = 0
                if asked_mib[row] > running.limit_mib[row]:
                    verdicts.ran_out.add(number)
                elif mib <= free_mib:
                    sizes_mib[handle], free_mib = asked_mib[row], free_mib - mib
                    self._swapped_mib[handle] = min(self._swapped_mib[handle], asked_mib[row])
                else:
                    self._wanted_mib[handle] = mib

    def _resume(self, row: int, waited_s: float, move_s: float) -> None:
        number = self._running.number[row]
        self._owed_s[number] = max(self._owed_s[number], waited_s)
        if move_s:
            self._move_s[number], self._back_at_s[number] = move_s, self._now_s + waited_s

    def _gpu(
        self, step: int, gpu: int, rows: dict[int, int], viewer: Viewer, verdicts: Verdicts
    ) -> GpuView:
        present_mib = (self._size_mib - self._swapped_mib)[self._running.handle]
        jobs = [verdicts.mark(viewer(row, step, float(present_mib[row]))) for row in rows.values()]
        return GpuView(str(gpu), self._cluster.gpu_mem_mib, None, jobs)

    def _pace_of_waiting(self, load: Floats) -> tuple[Floats, Floats]:
        """With the loads that follow, since kernels that read the host's memory take longer.

        An owner that gets no room runs from there in the end, as do jobs that all wait.
        """
        running = self._running
        waits, handle = self._waits[running.number], running.handle
        able = ~self._allocating()
        runs = ~waits | (able & ~self._held())
        hopeless = (running.fair_load >= 0) | (running.of_gpu(runs) == 0)
        crawls = hopeless & (self._waited_s[running.number] >= swap.PATIENCE_S)
        runs |= able & self._any_rank(crawls)
        share = self._swapped_mib[handle] / np.maximum(self._size_mib[handle], 1)
        kernels = load * _kernel_slowdown(share)
        pace = running.of_job(np.minimum, runs / (1 - load + kernels))
        return pace, kernels * pace
