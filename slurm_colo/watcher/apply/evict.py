"""Taking a job off its GPU as cleanly as `scontrol requeue` does.

Slurm must count the job as running until it is requeued, or its dependants would see it end. So
the plugin holds the end of a batch script until `script_ended` returns. Slurm's own SIGTERM is the
cut, so no program sees its GPU fail.
"""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from slurm_colo.guard import Cancel, Evict, Phase, setbacks
from slurm_colo.model import Cause, ColoError
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import with_binding
from slurm_colo.watcher.apply.hold.script import FrozenScript
from slurm_colo.watcher.jobs import joblog
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.jobs.record import Departure

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_S, _RETRY_S = 0.1, 1.0
_PATIENCE_S = 600
_FAILED_BY_ITSELF = ("NonZeroExitCode", "RaisedSignal", "JobLaunchFailure")
_NOT_A_SUCCESS = "its script went on without that work, so the job is cancelled, not completed"


class Evictions:
    def __init__(self, jobs: Jobs, start: Callable[[Awaitable[None]], Awaitable[object]]) -> None:
        self._jobs, self._start, self._cluster = jobs, start, Cluster()

    def begin(self, job: NodeJob, action: Evict | Cancel) -> None:
        if not job.leaving:
            work = (
                self._evict(job, action) if isinstance(action, Evict) else self._cancel(job, action)
            )
            job.leaving = self._start(self._alone(job, work))

    def resume(self) -> None:
        """Those that the watcher before this one began."""
        for job in self._jobs.jobs.values():
            if job.phase is Phase.LEAVING and not job.leaving:
                work = self._finish(job) if job.record.ending.departure else self._end(job)
                job.leaving = self._start(self._alone(job, work))

    async def script_ended(self, job: NodeJob, *, succeeded: bool) -> None:
        """Call it while the plugin holds the script's end, after the guard's step."""
        job.script_ended, record = True, job.record
        if job.leaving:
            await job.leaving
        if not record.ending.departure and record.request and record.request.node_count > 1:
            with suppress(ColoError):
                self._follow_other_node(job, await self._read(job))
        if record.ending.departure:
            await self._finish(job)
        elif record.ending.starved and succeeded:
            await self._cancel(job, None)

    async def after_its_end(self, job: NodeJob, action: Evict | None) -> None:
        """For a job whose end could not be held, as the watcher or slurmctld was long away."""
        record = job.record
        if record.ending.departure.done if record.ending.departure else not action:
            return
        # Until its epilog has run, Slurm does not tell a job that has exited from a cancelled one.
        listed = None
        for _ in range(_PATIENCE_S):
            with suppress(ColoError):
                listed = await self._read(job)
                if not listed or listed.state != "COMPLETING":
                    break
            await asyncio.sleep(_RETRY_S)
        if listed and (listed.state == "COMPLETED" or listed.reason.startswith(_FAILED_BY_ITSELF)):
            if not record.ending.departure and action and listed.restartable:
                await self._announce(job, listed, action)
            if record.ending.departure:
                await self._requeue(job, ended=True)

    async def _alone(self, job: NodeJob, work: Awaitable[None]) -> None:
        try:
            await work
        finally:
            job.leaving = None

    async def _evict(self, job: NodeJob, action: Evict) -> None:
        """Consent is read again now. From the warning on, it can no longer be withdrawn."""
        listed = await self._persist(job, lambda: self._read(job))
        if not listed or job.phase is Phase.ENDING or self._follow_other_node(job, listed):
            return None
        if not listed.restartable:
            if not action.warn:
                await asyncio.to_thread(joblog.append, job, action.why)
            return None
        await self._announce(job, listed, action)
        request, credited_min = job.record.request, job.record.delay.time_held.credited_min
        assert request
        limit_min = listed.time_limit_min and listed.time_limit_min - credited_min
        warning, ran_s = request.warning, time.monotonic() - job.record.usage.began_s
        running = listed.state == "RUNNING" and not job.script_ended
        if not (
            warning and action.warn and running and setbacks.is_warned(request, limit_min, ran_s)
        ):
            return await self._finish(job)
        script = joblog.Script.of(job)
        # A signal for its steps alone is no news to the script, which would go on to its next line.
        with FrozenScript(job, script if not warning.shell_only else None) as frozen:
            if frozen.has_steps():
                assert job.record.ending.departure
                lead_s = setbacks.lead_s(warning, action.cause)
                job.record.ending.departure.until_s = time.monotonic() + lead_s
                job.save()
                with suppress(ColoError):
                    await asyncio.to_thread(self._cluster.signal, listed, warning)
            await self._finish(job, frozen)
        return None

    async def _announce(self, job: NodeJob, listed: Job, action: Evict) -> None:
        """In its binding, where the dispatcher and the watchers of its other nodes see it."""
        record, binding = job.record, listed.binding
        assert binding
        kept_s = job.ran_s(time.monotonic()) if job.lease_s and action.warn else 0
        binding = setbacks.after_requeue(binding, action.cause, action.why, kept_s)
        comment = with_binding(listed.comment, replace(binding, bound_s=int(time.time())))
        record.ending.departure = Departure(action.cause, action.why, comment, resumes=kept_s > 0)
        job.save()
        job.expose()
        self._jobs.on_change()
        log.info("job %d must give way: %s", job.raw_id, action.why)
        await asyncio.to_thread(joblog.append, job, f"{action.why}, so it is requeued")
        with suppress(ColoError):  # it is written again with the requeue
            await asyncio.to_thread(self._cluster.set_comment, listed, comment)

    def _follow_other_node(self, job: NodeJob, listed: Job | None) -> bool:
        mine, now = job.record.slurm.binding, listed and listed.binding
        if not (listed and mine and now and now.restarts > mine.restarts):
            return False
        cause = Cause.LEASE if now.recalls > mine.recalls else None  # the other node records it
        warning = job.record.request and job.record.request.warning
        until_s = time.monotonic() + (setbacks.lead_s(warning, cause) if warning else 0)
        resumes = now.ran_s > mine.ran_s
        job.record.ending.departure = Departure(cause, now.why, listed.comment, resumes, until_s)
        job.save()
        return True

    async def _finish(self, job: NodeJob, frozen: FrozenScript | None = None) -> None:
        departure = job.record.ending.departure
        assert departure
        while time.monotonic() < departure.until_s and not job.script_ended:
            if not self._present(job) or job.phase is Phase.ENDING:
                break
            if frozen and not frozen.has_steps():
                break
            await asyncio.sleep(_POLL_S)
        # Slurm ends a job's `srun` before it signals the script, which would go on meanwhile.
        with (
            frozen if frozen and frozen.holds else FrozenScript(job, joblog.Script.of(job)) as last
        ):
            last.doom()
            await self._persist(job, lambda: self._requeue(job, ended=False))

    async def _requeue(self, job: NodeJob, *, ended: bool) -> None:
        """A job that its user has cancelled meanwhile stays so."""
        departure = job.record.ending.departure
        assert departure
        if not departure.done:
            listed = dataclasses.replace(job.record.slurm, comment=departure.comment)
            departure.done = await asyncio.to_thread(self._cluster.requeue, listed, ended=ended)
            job.state = "COMPLETING"
            job.save()

    async def _cancel(self, job: NodeJob, action: Cancel | None) -> None:
        record, text = job.record, _NOT_A_SUCCESS
        if action:
            text = f"{action.why}, so it is cancelled; ask for enough with --colo-mem"
            record.ending.out_of_memory_mib = record.usage.recording.peak_mem_mib
        record.ending.cancelled = True
        log.info("job %d: %s", job.raw_id, text)
        await asyncio.to_thread(joblog.append, job, text)
        await self._end(job)

    async def _end(self, job: NodeJob) -> None:
        listed = job.record.slurm
        await self._persist(job, lambda: asyncio.to_thread(self._cluster.cancel, [listed]))
        job.state = "COMPLETING"
        job.save()

    async def _read(self, job: NodeJob) -> Job | None:
        listed = await asyncio.to_thread(self._cluster.job, job.raw_id)
        job.update(listed)
        return listed

    async def _persist(self, job: NodeJob, call: Callable[[], Awaitable[T]]) -> T | None:
        """While slurmctld is away. Once this run is over, the job's id may mean its next one."""
        while self._present(job):
            try:
                return await call()
            except ColoError as error:
                log.warning("job %d has not left yet: %s", job.raw_id, error)
                await asyncio.sleep(_RETRY_S)
        return None

    def _present(self, job: NodeJob) -> bool:
        return self._jobs.jobs.get(job.raw_id) is job and job.folder.exists()
