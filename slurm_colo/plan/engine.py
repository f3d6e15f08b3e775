"""The replay loop: jobs arrive, the scheduler places them, and every job advances one step."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from slurm_colo.config import PlacementSettings, Settings, SlurmSettings, WatcherSettings
from slurm_colo.guard.loads import OVERUSE
from slurm_colo.guard.setbacks import after_requeue
from slurm_colo.guard.snapshot import share_of_slowdown
from slurm_colo.model import SLOWDOWN_BESIDE_INFERENCE, SLOWDOWN_BESIDE_TRAINING
from slurm_colo.placement.arrays import Floats, Mask
from slurm_colo.placement.profile import Digest
from slurm_colo.plan.cluster import SHARDS, Cluster
from slurm_colo.plan.history import History, Sibling
from slurm_colo.plan.inference import Inference
from slurm_colo.plan.outcome import Outcome, Standing
from slurm_colo.plan.running import Attempt, Row, Running
from slurm_colo.plan.slurm import Slurm
from slurm_colo.plan.swapping import Swapping
from slurm_colo.plan.traces import Traces
from slurm_colo.plan.verdicts import Verdicts
from slurm_colo.plan.watchers import Watchers
from slurm_colo.plan.workload import Workload
from slurm_colo.scheduler.actions import Bind

_UNEVENTFUL = Verdicts()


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


class _Replay:
    def __init__(self, workload: Workload, settings: PlacementSettings, cluster: Cluster) -> None:
        self._jobs, self._step_s, self._cluster = workload.jobs, workload.step_s, cluster
        self._min_run_s, self._settings = cluster.history.min_run_s, settings
        self._traces = Traces(workload, cluster)
        self._history = History(self._siblings, self._so_far)
        for order, (program, trace) in enumerate(workload.history, -len(workload.history)):
            self._history.record(program, self._traces.digest_of_earlier(trace, order))
        ours = settings.policy != SHARDS
        swap_mib = cluster.swap_mib * (settings.policy not in (SHARDS, "exclusive"))
        site = Settings(
            SlurmSettings(lend=cluster.lend and ours),
            watcher=WatcherSettings(preload=cluster.preload, swap_gib=swap_mib / 1024),
            placement=settings,
            fairness=cluster.fairness,
            history=cluster.history,
            access=cluster.access,
        )
        self._slurm = slurm = Slurm(
            site, self._history, cluster.gpu_mem_mib, cluster.gpus, cluster.node_gpus
        )
        self._pool = slurm.scheduler.pool
        self._running = Running()
        self._watchers = Watchers(cluster, self._running, self._step_s, guarded=ours)
        if site.watcher.swap_mib:
            self._watchers.swapping = Swapping(
                cluster, self._running, self._step_s, len(self._jobs)
            )
        self._swapping = self._watchers.swapping
        self._by_name: dict[str, dict[int, None]] = defaultdict(dict)  # the running jobs
        self._runs_so_far: dict[int, Digest] = {}  # in this step
        self._heeds_loads = settings.policy != "exclusive"
        self._inference = None
        if workload.serves:
            self._inference = Inference(
                self._jobs, self._step_s, cluster, slurm.close_to_training, slurm.measured
            )

        count, self._step = len(self._jobs), 0
        self._arrival = [math.ceil(job.request.submit_s / self._step_s) for job in self._jobs]
        self._start, self._end, self._lost_steps, self._lost_samples = np.zeros((4, count))
        self._saved = np.zeros(count)  # the position of its checkpoint, if it has a lease
        self._peak_mib = np.zeros(count)  # of its present run
        self._ran_out = Counter[Standing]()
        self._restarts = np.zeros(count, np.intp)
        self._gpus: list[list[int]] = [[]] * count
        self._shared, self._failed = np.zeros((2, count), bool)
        self._correlations: list[float] = []
        self._tenants: dict[int, int] = defaultdict(int)  # by GPU in use, how many
        self._in_use: list[tuple[int, int]] = []  # a step, and the GPUs in use from then on
        self._due: set[int] = set()  # steps at which a restarted job may begin

    def run(self, on_finish: Callable[[int], object], most_wait_s: float) -> Outcome:
        slurm, attempts, count = self._slurm, self._running.attempts, len(self._jobs)
        arrived = looked = waited = 0
        left = False
        while arrived < count or attempts or slurm.waiting or left:
            if not (attempts or slurm.waiting or left):
                self._step = self._arrival[arrived]
            step, first = self._step, arrived
            while arrived < count and self._arrival[arrived] <= step:
                request = self._jobs[arrived].request
                slurm.submit(arrived, self._cluster.as_told(arrived, request, self._settings))
                arrived += 1
            # While nothing arrives or ends, only tenants that have been observed make room.
            stale = slurm.waiting and (step - looked) * self._step_s >= self._min_run_s
            if left or arrived > first or stale or step in self._due:
                self._place()
                looked = step
            waited += slurm.waiting
            if waited * self._step_s / count > most_wait_s + 1e-6:
                raise WaitTooLongError
            left, finished = self._advance()
            if finished:
                on_finish(finished)
        return self._outcome()

    def _place(self) -> None:
        self._runs_so_far.clear()
        if self._swapping and self._slurm.waiting:
            self._slurm.report(self._swapping.reports(self._step))
        started = list(self._slurm.start_jobs(self._step * self._step_s))
        if rows := [row for bind, gpus in started for row in self._begin(bind, gpus)]:
            self._running.add(rows)
        self._in_use.append((self._step, len(self._tenants)))

    def _begin(self, bind: Bind, gpus: list[int]) -> Iterator[Row]:
        number, binding, step = bind.job.array_id, bind.binding, self._step
        request, size_mib = self._slurm.requests[number], self._cluster.gpu_mem_mib
        reserved_mib = request.options.mem_mib or binding.limit_mib or binding.mem_mib or size_mib
        slowdown = share_of_slowdown(request.options.slowdown, bind.request.node_count)
        saved = float(self._saved[number])
        self._running.attempts[number] = attempt = Attempt(
            bind.job.job_id, request, gpus, binding, step, saved, reserved_mib, slowdown
        )
        attempt.swappable = bind.request.swappable
        for decision in bind.decisions:
            for neighbour in decision.neighbours:
                other = self._pool.seats[neighbour].tenant.job.array_id
                self._shared[number] = self._shared[other] = True
            if decision.correlation is not None:
                self._correlations.append(decision.correlation)
        self._start[number], self._gpus[number], self._peak_mib[number] = step, gpus, 0
        self._by_name[request.program.name][number] = None
        if self._inference:
            self._inference.move(number, gpus, step * self._step_s)
        offset, stride, length, seen_at, seen_end = self._traces.span(number)
        samples = offset, stride, length, seen_at - step, seen_end
        fair_load = -1 if binding.limit_mib else binding.util_pct / 100 + OVERUSE
        terms = binding.limit_mib or size_mib, reserved_mib, fair_load, slowdown
        handles = self._pool.seats[bind.job.job_id].handles
        for rank, (gpu, handle) in enumerate(zip(gpus, handles, strict=True)):
            self._tenants[gpu] += 1
            yield Row(number, gpu, handle, *samples, len(gpus), rank, *terms, step, saved, saved)

    def _advance(self) -> tuple[bool, int]:
        """Run every job for one step. Returns whether any left its GPUs, and how many for good."""
        running, traces, step = self._running, self._traces, self._step
        self._step += 1
        if not running.attempts:
            return False, 0
        at = running.offset + running.stride * running.position.astype(np.intp)
        load, memory_mib = traces.loads[at], traces.memory_mib[at]
        size_mib = present_mib = memory_mib
        pace = verdicts = None
        if self._swapping:
            turn = self._swapping.step(step, load, memory_mib, self._watchers.memory_view)
            pace, load, size_mib, present_mib, verdicts = turn
        total, now_s = running.of_gpu(load), self._step * self._step_s
        slos = self._inference.look(now_s) if self._inference else {}
        recalled = self._slurm.recalled
        verdicts = self._watchers.step(step, load, total, present_mib, slos, recalled, verdicts)
        verdicts = verdicts or _UNEVENTFUL
        speed, held = self._speeds(load, total, verdicts)
        seen = load
        if self._heeds_loads:
            seen = self._watchers.seen(load, total, held)
            seen = seen if pace is None else np.where(pace > 0, seen, np.nan)
            traces.note(np.minimum(running.seen_at + step, running.seen_end), seen)
        self._pool.fleet.advance(running.handle, seen, self._step_s, size_mib)

        before_mib = self._peak_mib[running.number]
        self._peak_mib[running.number] = np.maximum(before_mib, size_mib)
        running.memory_mib[:] = present_mib
        running.position += speed if pace is None else speed * pace
        leaving = running.position >= running.length
        if verdicts.evicted or verdicts.failed:
            leaving |= np.isin(running.number, [*verdicts.evicted, *verdicts.failed])
        if not np.count_nonzero(leaving):
            return False, 0
        finished, firsts = 0, running.layout.firsts
        for row in firsts[leaving[firsts]].tolist():
            number, position = int(running.number[row]), float(running.position[row])
            if number in verdicts.room_mib or number in verdicts.ran_out:
                self._ran_out[self._standing(number, memory_mib[row])] += 1
            if number in verdicts.ran_out:  # it never had what it asked for last
                self._peak_mib[number] = before_mib[row]
            finished += self._leave(number, position, verdicts)
        running.keep((~leaving).nonzero()[0])
        return True, finished

    def _speeds(
        self, load: Floats, total: Floats, verdicts: Verdicts
    ) -> tuple[Floats, Mask | None]:
        """Each row's, against alone, and the rows that are held for a part of the step."""
        running, held = self._running, None
        speed = self._cluster.speed(total, load)
        if verdicts.duties:
            duty = np.array(
                [verdicts.duties.get(each, 1) for each in running.number.tolist()], float
            )
            held, shares = duty < 1, np.ones(running.gpu.max() + 1)
            np.minimum.at(shares, running.gpu, duty)
            meanwhile = self._cluster.speed(running.of_gpu(load * ~held), load)
            speed = shares[running.gpu] * speed + (1 - shares[running.gpu]) * meanwhile * ~held
        if self._inference:
            speed = self._inference.speeds(running.number, running.gpu, speed)
        return running.of_job(np.minimum, speed), held  # a job keeps the pace of its slowest GPU

    def _standing(self, number: int, memory_mib: float) -> Standing:
        attempt = self._running.attempts[number]
        if attempt.binding.limit_mib:
            return "borrower"
        return "outgrown" if memory_mib > attempt.reserved_mib else "owner"

    def _leave(self, number: int, position: float, verdicts: Verdicts) -> bool:
        """Returns whether the job is over, rather than queued again."""
        attempt, step = self._running.attempts.pop(number), self._step
        request, ran_s = attempt.request, (step - attempt.first_step) * self._step_s
        failed, eviction = number in verdicts.failed, verdicts.evicted.get(number)
        if position >= self._jobs[number].trace.load.size and number not in verdicts.ran_out:
            eviction = None  # it was done first
        if self._inference:
            self._inference.leave(number, attempt.gpus, step * self._step_s, eviction)
        for gpu in attempt.gpus:
            self._tenants[gpu] -= 1
            if not self._tenants[gpu]:
                del self._tenants[gpu]
        self._slurm.finish(number, attempt.job_id)
        del self._by_name[request.program.name][number]
        starved = number in verdicts.room_mib
        if (starved or ran_s >= self._min_run_s) and not request.interactive:
            digest = self._digest(number, attempt, starved, verdicts.room_mib.get(number))
            self._history.record(request.program, digest)
        if not eviction:
            self._end[number], self._failed[number] = step, failed
            return True
        self._restarts[number] += 1
        self._lost_steps[number] += step - attempt.first_step
        resumes = bool(request.options.lease_s and eviction.warn)
        if resumes:  # saving and loading its work are counted as work done again
            restart = self._cluster.fairness.restart_s / self._step_s
            self._saved[number] = max(position - restart, attempt.first_position)
        self._lost_samples[number] += position - self._saved[number]
        last = after_requeue(attempt.binding, eviction.cause, eviction.why, ran_s * resumes)
        due = step + math.ceil(self._cluster.requeue_delay_s / self._step_s)
        self._due.add(due)
        self._slurm.submit(number, request, last, due * self._step_s)
        return False

    def _digest(
        self, number: int, attempt: Attempt, starved: bool = False, room_mib: int | None = None
    ) -> Digest:
        steps, started_s = self._step - attempt.first_step, attempt.first_step * self._step_s
        load = self._traces.load_seen(number, started_s, steps) if self._heeds_loads else None
        peak_mib = int(self._peak_mib[number])
        lacked_mib = (room_mib or peak_mib) if starved else None
        return Digest(steps * self._step_s, load, peak_mib, lacked_mib, started_s)

    def _siblings(self, name: str) -> list[Sibling]:
        attempts, least_s = self._running.attempts, max(self._min_run_s, 1)
        return [
            Sibling(attempts[number].request.program, number, int(self._peak_mib[number]))
            for number in self._by_name[name]
            if (self._step - attempts[number].first_step) * self._step_s >= least_s
        ]

    def _so_far(self, number: int) -> Digest:
        if number not in self._runs_so_far:
            self._runs_so_far[number] = self._digest(number, self._running.attempts[number])
        return self._runs_so_far[number]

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
            swapped=self._swapping.swapped if self._swapping else np.zeros(alone.size, bool),
            redone_gpu_hours=float(self._lost_samples @ widths) * self._step_s / 3600,
            correlations=np.array(self._correlations),
            serving=self._inference.outcome(waited * (self._restarts > 0))
            if self._inference
            else None,
        )
