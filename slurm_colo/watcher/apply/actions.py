"""Carries out the guard's actions."""

import asyncio
from collections.abc import Awaitable, Callable

from slurm_colo.guard import Action, Cancel, Charge, Evict, Notify, Spill, Starved, SwapIn, SwapOut
from slurm_colo.guard.cycle import duties
from slurm_colo.watcher.apply.evict import Evictions
from slurm_colo.watcher.apply.hold.holder import Holder
from slurm_colo.watcher.apply.swap import Swaps
from slurm_colo.watcher.jobs import joblog
from slurm_colo.watcher.jobs.job import NodeJob
from slurm_colo.watcher.jobs.lifecycle import Jobs
from slurm_colo.watcher.sessions.manager import Sessions

_REASON = "slowdown"


class Applier:
    def __init__(
        self,
        jobs: Jobs,
        sessions: Sessions,
        start: Callable[[Awaitable[None]], Awaitable[object]],
        step_s: float,
    ) -> None:
        self.evictions = Evictions(jobs, start)
        self._jobs, self._sessions, self._start, self._step_s = jobs, sessions, start, step_s
        preloads = sessions.preloads
        self.swaps = Swaps(jobs, preloads, lambda note: self.apply([note])) if preloads else None
        self._held: dict[Holder, asyncio.TimerHandle | None] = {}

    def step(self, actions: list[Action]) -> None:
        """Those of a whole step, whose holds replace the last step's."""
        self._hold(duties(actions))
        self.apply(actions)
        self.evictions.resume()

    def apply(self, actions: list[Action]) -> None:
        charged: set[int] = set()  # a job of several GPUs loses what its slowest one does
        for action in sorted(actions, key=lambda each: -getattr(each, "lost_s", 0)):
            if not (job := self._jobs.jobs.get(action.job_id)):
                continue
            match action:
                case Evict() | Cancel():
                    self.evictions.begin(job, action)
                case Charge() if job.raw_id not in charged:
                    charged.add(job.raw_id)
                    job.record.delay.lost_s += action.lost_s
                    job.record.usage.company.slowed_s += 0 if job.paced else action.slowed_s
                case SwapOut() | SwapIn() if self.swaps:
                    self.swaps.move(job, action)
                case Spill() if self.swaps:
                    self.swaps.spill(job, action)
                case Starved():
                    job.starve(action)
                case Notify():
                    job.notices.append(self._start(_tell(job, action.text)))

    def _hold(self, duty_of: dict[int, float]) -> None:
        holders = {h: duty for id_, duty in duty_of.items() if (h := self._sessions.holder(id_))}
        for holder, timer in self._held.items():
            if timer:
                timer.cancel()
            if holder not in holders:
                holder.release(_REASON)
        self._held = dict.fromkeys(holders)
        for holder, duty in holders.items():
            holder.hold(_REASON)
            if duty:
                later = asyncio.get_running_loop().call_later
                self._held[holder] = later((1 - duty) * self._step_s, holder.release, _REASON)


async def _tell(job: NodeJob, text: str) -> None:
    await asyncio.to_thread(joblog.append, job, text)
