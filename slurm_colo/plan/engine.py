"""The replay loop: jobs arrive, the scheduler places them, and every job advances one step."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from slurm_colo.config import PlacementSettings, Settings, SlurmSettings
from slurm_colo.guard.giving_way import Occupant, share_of_slowdown
from slurm_colo.model import QUIET_PCT, SLOWDOWN_BESIDE_INFERENCE, SLOWDOWN_BESIDE_TRAINING
from slurm_colo.placement.arrays import Floats, Ints, Mask
from slurm_colo.placement.profile import Digest
from slurm_colo.plan import crowding
from slurm_colo.plan.cluster import SHARDS, Cluster
from slurm_colo.plan.history import History
from slurm_colo.plan.inference import Inference
from slurm_colo.plan.outcome import Outcome, Standing
from slurm_colo.plan.slurm import Slurm
from slurm_colo.plan.traces import Traces
from slurm_colo.plan.workload import Program, Workload
from slurm_colo.scheduler.actions import Bind
from slurm_colo.slurm.records import SHARDS_PER_GPU
from slurm_colo.slurm.request import Binding


class WaitTooLongError(Exception):
    pass


def replay(
    workload: Workload,
    settings: PlacementSettings,
    cluster: Cluster,
    on_finish: Callable[[int], object] = lambda jobs: None,
    most_wait_s: float = math.inf,
) -> Outcome:
    """`on_finish` is told how many jobs have just ended.

    It raises WaitTooLongError as soon as the mean wait is sure to pass `most_wait_s`.
    """
    cluster.check(workload)
    return _Replay(workload, settings, cluster).run(on_finish, most_wait_s)


class _Running:
    """A row for each running job on each of its GPUs."""

    def __init__(self) -> None:
        self.columns: Ints = np.zeros((7, 0), np.intp)
        self.position: Floats = np.zeros(0)  # in samples

    def add(self, rows: list[tuple[int, ...]], saved: Floats) -> None:
        """`saved`: by job, the position from which it starts."""
        self.columns = np.concatenate([self.columns, added := np.array(rows).T], axis=1)
        self.position = np.concatenate([self.position, saved[added[0]]])

    def keep(self, rows: Ints) -> None:
        self.columns, self.position = self.columns.take(rows, axis=1), self.position[rows]


@dataclass(slots=True)
class _Attempt:
    """One run of a job."""

    job_id: str
    gpus: list[int]
    binding: Binding


class _Replay:
    def __init__(self, workload: Workload, settings: PlacementSettings, cluster: Cluster) -> None:
        self._jobs, self._step_s, self._cluster = workload.jobs, workload.step_s, cluster
        self._min_run_s = cluster.history.min_run_s
        self._requests = [
            cluster.as_told(n, job.request, settings) for n, job in enumerate(self._jobs)
        ]
        self._guarded = settings.policy != SHARDS
        self._traces = Traces(workload, cluster)
        self._history = History(self._so_far)
        for program, trace in workload.history:
            self._history.record(program, -math.inf, self._traces.digest_of_earlier(trace))
        site = Settings(
            SlurmSettings(lend=cluster.lend and self._guarded),
            placement=settings,
            fairness=cluster.fairness,
            history=cluster.history,
            access=cluster.access,
        )
        self._slurm = Slurm(
            site, self._history, cluster.gpu_mem_mib, cluster.gpus, cluster.node_gpus
        )
        self._pool = self._slurm.scheduler.pool
        self._running = _Running()
        self._attempts: dict[int, _Attempt] = {}
        self._by_name: dict[str, dict[int, None]] = defaultdict(dict)  # the running jobs
        self._siblings: dict[str, list[tuple[Program, Digest]]] = {}
        self._inference = None
        if workload.serves:
            slurm = self._slurm
            self._inference = Inference(
                self._jobs, self._step_s, cluster, slurm.close_to_training, slurm.measured
            )

        count = len(self._jobs)
        self._arrival = [math.ceil(job.request.submit_s / self._step_s) for job in self._jobs]
        self._start, self._end, self._lost_steps, self._lost_samples = np.zeros((4, count))
        self._saved = np.zeros(count)  # the position of its checkpoint, if it has a lease
        self._ran_out = Counter[Standing]()
        self._restarts = np.zeros(count, np.intp)
        self._gpus: list[list[int]] = [[] for _ in range(count)]
        self._shared, self._failed = np.zeros((2, count), bool)
        self._correlations: list[float] = []
        self._tenants: dict[int, int] = defaultdict(int)  # by GPU in use, how many
        self._in_use: list[tuple[int, int]] = []  # a step, and the GPUs in use from then on
        self._due: set[int] = set()  # steps at which a restarted job may begin

    def run(self, on_finish: Callable[[int], object], most_wait_s: float) -> Outcome:
        arrived = step = looked = waited = 0
        left = False
        while arrived < len(self._jobs) or self._attempts or self._slurm.waiting or left:
            if not (self._attempts or self._slurm.waiting or left):
                step = self._arrival[arrived]
            first = arrived
            while arrived < len(self._jobs) and self._arrival[arrived] <= step:
                self._slurm.submit(arrived, self._requests[arrived])
                arrived += 1
            # While nothing arrives or ends, only tenants that have been observed make room.
            stale = self._slurm.waiting and (step - looked) * self._step_s >= self._min_run_s
            if left or arrived > first or stale or step in self._due:
                self._place(step)
                looked = step
            step += 1
            if (waited := waited + self._slurm.waiting) * self._step_s > most_wait_s * len(
                self._jobs
            ) + 1e-6:
                raise WaitTooLongError
            left, finished = self._advance(step)
            if finished:
                on_finish(finished)
        return self._outcome()

    def _place(self, step: int) -> None:
        self._siblings.clear()
        started = list(self._slurm.start_jobs(step * self._step_s))
        if rows := [row for bind, gpus in started for row in self._begin(bind, gpus, step)]:
            self._running.add(rows, self._saved)
        self._in_use.append((step, len(self._tenants)))

    def _begin(self, bind: Bind, gpus: list[int], step: int) -> list[tuple[int, ...]]:
        number = bind.job.array_id
        request = self._requests[number]
        attempt = self._attempts[number] = _Attempt(bind.job.job_id, gpus, bind.binding)
        for gpu in gpus:
            self._tenants[gpu] += 1
        for decision in bind.decisions:
            for neighbour in decision.neighbours:
                self._shared[number] = self._shared[
                    self._pool.seats[neighbour].tenant.job.array_id
                ] = True
            if decision.correlation is not None:
                self._correlations.append(decision.correlation)
        self._start[number], self._gpus[number] = step, attempt.gpus
        self._by_name[request.program.name][number] = None
        if self._inference:
            self._inference.move(number, attempt.gpus, step * self._step_s)
        handles = self._pool.seats[attempt.job_id].handles
        span = self._traces.begin(number, self._saved[number])
        limit_mib = bind.binding.limit_mib or self._cluster.gpu_mem_mib
        return [
            (number, *pair, *span, limit_mib) for pair in zip(attempt.gpus, handles, strict=True)
        ]

    def _advance(self, step: int) -> tuple[bool, int]:
        """Run every job for one step. Returns whether any left its GPUs, and how many for good."""
        running, traces = self._running, self._traces
        number, gpu, handle, offset, stride, length, limit_mib = running.columns
        if not number.size:
            return False, 0
        at = offset + stride * running.position.astype(np.intp)
        load, firsts = traces.loads[at], np.diff(number, prepend=-1) != 0
        total = np.bincount(gpu, load)[gpu]
        memory_mib = traces.memory_mib[at] if self._cluster.learns_memory else None
        losers: dict[int, bool] = {}  # by job: True if it ran out of memory, False if evicted
        speed = self._cluster.speed(total, load)
        if memory_mib is not None:

            def occupant(row: int) -> Occupant:
                return self._occupant(row, step, float(load[row]), float(memory_mib[row]))

            growth_mib = memory_mib - traces.memory_mib[at - stride] * (
                running.position > self._saved[number]
            )
            losers = dict.fromkeys(number[memory_mib > limit_mib].tolist(), True)
            size_mib, patience_s = self._cluster.gpu_mem_mib, self._cluster.control.evict_after_s
            reserved_mib = self._reserved_mib if self._cluster.preload and self._guarded else None
            losers |= crowding.for_memory(
                gpu, memory_mib, growth_mib, size_mib, occupant, losers, reserved_mib
            )
            for each in [each for each, ran_out in losers.items() if ran_out]:
                self._ran_out[self._standing(each, memory_mib[number == each].max())] += 1
            duty = None
            if self._guarded:
                duty, evicted = crowding.for_load(gpu, total, patience_s, occupant)
                losers = dict.fromkeys(evicted, False) | losers
            if duty is not None:
                free, shares = duty == 1, np.ones(gpu.max() + 1)
                np.minimum.at(shares, gpu, duty)
                meanwhile = self._cluster.speed(np.bincount(gpu, load * free)[gpu], load)
                speed = shares[gpu] * speed + (1 - shares[gpu]) * meanwhile * free
        if self._inference:
            speed = self._inference.step(number, gpu, speed, step * self._step_s)
            if self._guarded:
                moved = self._inference.to_move(step * self._step_s)
                movable = (each for each in moved if self._requests[each].restartable)
                losers = dict.fromkeys(movable, False) | losers
        speed = _of_job(np.minimum, speed, firsts)  # a job keeps the pace of its slowest GPU
        if self._cluster.hides_load:
            # NVML tells a GPU's load, which is a job's own if it is alone, or else a bound on it.
            seen = (np.bincount(gpu)[gpu] == 1) | (total <= QUIET_PCT / 100)
            load = np.where(seen, load, np.nan)
            if memory_mib is not None:
                load[memory_mib == 0] = 0
            load = _of_job(np.maximum, load, firsts)
            if (misread := firsts & (load != traces.loads[at])).any():
                positions = running.position[misread].astype(np.intp)
                traces.note(number[misread], positions, load[misread])
        self._pool.fleet.advance(handle, load, self._step_s, memory_mib)

        running.position += speed
        done = running.position >= length
        recalled = self._slurm.recalled - losers.keys()
        losers |= dict.fromkeys(recalled, False)
        if not (losers or done.any()):
            return False, 0
        finished = 0
        leaving = done | np.isin(number, list(losers)) if losers else done
        for row in (leaving & firsts).nonzero()[0].tolist():
            each, position = int(number[row]), float(running.position[row])
            out_of_memory = losers.get(each, False)
            complete = bool(done[row]) and not out_of_memory
            finished += self._leave(each, step, position, complete, out_of_memory, each in recalled)
        running.keep((~leaving).nonzero()[0])
        return True, finished

    def _reserved_mib(self, number: int) -> float:
        binding = self._attempts[number].binding
        assert binding
        return binding.mem_mib or self._cluster.gpu_mem_mib * binding.shards / SHARDS_PER_GPU

    def _standing(self, number: int, memory_mib: float) -> Standing:
        if (binding := self._attempts[number].binding) and binding.limit_mib:
            return "borrower"
        return "outgrown" if memory_mib > self._reserved_mib(number) else "owner"

    def _occupant(self, row: int, step: int, load: float, memory_mib: float) -> Occupant:
        number = int(self._running.columns[0, row])
        binding, request = self._attempts[number].binding, self._requests[number]
        began_s = self._start[number] * self._step_s
        done_s = (self._running.position[row] - self._saved[number]) * self._step_s
        return Occupant(
            number,
            began_s,
            borrows=binding.limit_mib > 0,
            evictable=request.restartable,
            memory_mib=memory_mib,
            load=load,
            placed_load=binding.util_pct / 100,
            slowdown=share_of_slowdown(request.options.slowdown, len(binding.nodes)),
            done_s=done_s,
            lost_s=(step - 1) * self._step_s - began_s - done_s,
        )

    def _leave(
        self,
        number: int,
        step: int,
        position: float,
        complete: bool,
        out_of_memory: bool,
        recalled: bool,
    ) -> bool:
        """Returns whether the job is over, rather than queued again."""
        request, binding = self._requests[number], self._attempts[number].binding
        attempt, ran_s = self._attempts.pop(number), (step - self._start[number]) * self._step_s
        if self._inference:
            self._inference.move(number, attempt.gpus, step * self._step_s)
        for gpu in attempt.gpus:
            self._tenants[gpu] -= 1
            if not self._tenants[gpu]:
                del self._tenants[gpu]
        self._slurm.finish(number, attempt.job_id)
        del self._by_name[request.program.name][number]
        if (out_of_memory or ran_s >= self._min_run_s) and not request.interactive:
            started_s = self._start[number] * self._step_s
            room_mib = (binding.limit_mib or binding.mem_mib) if out_of_memory else None
            digest = self._traces.digest(
                number, self._saved[number], position, started_s, ran_s, room_mib
            )
            self._history.record(request.program, started_s, digest)
        if complete or not request.restartable:
            self._end[number], self._failed[number] = step, not complete
            return True
        self._restarts[number] += 1
        self._lost_steps[number] += step - self._start[number]
        saved, leased = self._saved[number], bool(request.options.lease_s and not out_of_memory)
        if leased:  # saving and loading its work are counted as work done again
            restart = self._cluster.fairness.restart_s / self._step_s
            self._saved[number] = max(position - restart, saved)
        self._lost_samples[number] += position - self._saved[number]
        last = replace(
            binding,
            setbacks=binding.setbacks + (not recalled),
            recalls=binding.recalls + recalled,
            ran_s=binding.ran_s + int(ran_s) * leased,
        )
        due = step + math.ceil(self._cluster.requeue_delay_s / self._step_s)
        self._due.add(due)
        self._slurm.submit(number, request, last, due * self._step_s)
        return False

    def _so_far(self, name: str) -> list[tuple[Program, Digest]]:
        """The runs of this name that have gone on long enough to count, newest first."""
        if name not in self._siblings:
            self._siblings[name] = found = []
            for number in reversed(self._by_name[name]):
                rows = (self._running.columns[0] == number).nonzero()[0]
                seat = self._pool.seats[self._attempts[number].job_id]
                ran_s = self._pool.fleet.elapsed_s(seat.handles[0])
                if rows.size and ran_s >= self._min_run_s:
                    position, started_s = self._running.position[rows[0]], self._start[number]
                    digest = self._traces.digest(
                        number, self._saved[number], position, started_s * self._step_s, ran_s
                    )
                    found.append((self._requests[number].program, digest))
        return self._siblings[name]

    def _outcome(self) -> Outcome:
        steps, in_use = np.array(self._in_use).T
        arrival = np.array(self._arrival)
        alone = np.array([job.trace.load.size for job in self._jobs])
        widths = np.array([job.request.gpus for job in self._jobs])
        beside = self._inference.beside if self._inference else False
        usual = np.where(beside, SLOWDOWN_BESIDE_INFERENCE, SLOWDOWN_BESIDE_TRAINING)
        own = np.array([job.request.options.slowdown or 0 for job in self._jobs])
        budget, slowdown = np.where(own, own, usual), (self._end - arrival) / alone
        waited = self._start - arrival - self._lost_steps
        return Outcome(
            times_s=steps * self._step_s,
            in_use=in_use,
            peak_gpus=int(in_use.max()),
            placed=np.array([gpu for gpus in self._gpus for gpu in gpus]),
            widths=np.array([len(gpus) for gpus in self._gpus]),
            arrival_s=arrival * self._step_s,
            start_s=self._start * self._step_s,
            wait_s=waited * self._step_s,
            slowdown=slowdown,
            late=slowdown > budget,
            slowed=self._end - self._start > budget * (alone - self._saved) + 1,
            shared=self._shared,
            failed=self._failed,
            ran_out=self._ran_out,
            restarted=self._restarts > 0,
            redone_gpu_hours=float(self._lost_samples @ widths) * self._step_s / 3600,
            correlations=np.array(self._correlations),
            serving=self._inference.outcome(waited * (self._restarts > 0))
            if self._inference
            else None,
        )


def _of_job(operation: np.ufunc, values: Floats, firsts: Mask) -> Floats:
    """For each row, the least or the most over its job's rows. `firsts` marks where jobs begin."""
    if firsts.all():
        return values
    folded: Floats = operation.reduceat(values, firsts.nonzero()[0])[firsts.cumsum() - 1]
    return folded
