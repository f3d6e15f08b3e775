"""Keeps a service's replicas running, and tells the gateway which may take requests."""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
from yarl import URL

from slurm_colo.model import ColoError
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import JobStatus, Status
from slurm_colo.serve import replicas
from slurm_colo.serve.backends import Backend, Backends
from slurm_colo.serve.policy import Policy, Seen
from slurm_colo.serve.replicas import Replica

_BUSY_LOOK_S, _LOOK_S, _CHECK_S = 1.0, 5.0, 1.0
_HEALTH_S = 5.0
_DEAF_S, _MUTE_S = 30.0, 600.0  # with no answer to a health check; to requests
_LAST_S = 15.0  # before its time limit
_PROVEN_S = 60.0  # ready for this long, a replica's end is no sign of a faulty script
_LONGEST_DRAIN_S = 600.0


@dataclass
class _Kept:
    replica: Replica
    adopted: bool
    status: JobStatus | None = None
    ready_s: float | None = None
    drain_s: float | None = None  # since when it gets no new request
    cancelled: bool = False
    deaf_s: float = 0.0
    mute_s: float = 0.0
    told: set[str] = field(default_factory=set)


class Keeper:
    def __init__(
        self,
        name: str,
        script: Sequence[str],
        policy: Policy,
        backends: Backends,
        dispatcher: Dispatcher,
        say: Callable[[str], None],
    ) -> None:
        self._name, self._script, self._policy = name, script, policy
        self._backends, self._dispatcher, self._say = backends, dispatcher, say
        self._kept: dict[str, _Kept] = {}
        self._fault: str | None = None
        self._wake = asyncio.Event()
        backends.on_trouble = self._wake.set

    @property
    def job_ids(self) -> list[str]:
        return [job_id for job_id, each in self._kept.items() if not each.cancelled]

    async def start(self) -> None:
        """Raises if there is nothing to adopt and Slurm refuses the script."""
        await self._observe(adopting=True)
        self._policy.adopt(self._seen())
        if self._kept:
            self._say(f"adopting job {', '.join(self._kept)}")
        else:
            await self._submit()

    async def run(self, key: str) -> None:
        headers, timeout = {"Authorization": f"Bearer {key}"}, aiohttp.ClientTimeout(_HEALTH_S)
        connector = aiohttp.TCPConnector(force_close=True)
        async with (
            aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as client,
            asyncio.TaskGroup() as self._tasks,
        ):
            self._client = client
            for job_id in self._backends.by_job:
                self._tasks.create_task(self._check(job_id))
            while True:
                await self._step()
                settled = all(e.ready_s and not e.drain_s for e in self._kept.values())
                await asyncio.sleep(_BUSY_LOOK_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), settled * (_LOOK_S - _BUSY_LOOK_S))
                self._wake.clear()

    async def _step(self) -> None:
        """While Slurm or the dispatcher is away, the replicas that are known go on serving."""
        try:
            for job_id in await self._observe(adopting=False):
                self._tasks.create_task(self._check(job_id))
            now_s, backends, wanted = time.monotonic(), self._backends, self._policy.wanted
            plan = self._policy.plan(
                self._seen(), backends.waiting, now_s - backends.asked_s, now_s
            )
            if self._policy.wanted != wanted:
                self._say(f"the load now needs {self._policy.wanted} replicas")
            for job_id in plan.drain:
                self._kept[job_id].drain_s = now_s
            await self._retire(now_s)
            for _ in range(plan.submit):
                await self._submit()
        except ColoError as error:
            if str(error) != self._fault:
                self._say(str(error))
            self._fault = str(error)

    async def _observe(self, *, adopting: bool) -> list[str]:
        """Returns the jobs that have become backends."""
        listed = await asyncio.to_thread(replicas.find, [os.getuid()])
        found = {each.job_id: each for each in listed if each.name == self._name}
        for job_id in list(self._kept):
            if job_id not in found or not found[job_id].live:
                await self._bury(job_id, found[job_id].state if job_id in found else None)
        for job_id, replica in found.items():
            if replica.live:
                self._kept.setdefault(job_id, _Kept(replica, adopting)).replica = replica
        with suppress(ColoError):
            status = await asyncio.to_thread(self._dispatcher.call, "status", None, Status)
            for job_id, job in replicas.statuses(status).items():
                if job_id in self._kept:
                    self._kept[job_id].status = job
        fresh = [job_id for job_id, kept in self._kept.items() if self._route(job_id, kept)]
        self._backends.changed()
        return fresh

    def _route(self, job_id: str, kept: _Kept) -> bool:
        backends, service = self._backends.by_job, kept.status and kept.status.service
        if kept.replica.state != "RUNNING":  # its port may be another job's by its next run
            backends.pop(job_id, None)
            kept.status = kept.ready_s = None
        elif backend := backends.get(job_id):
            backend.closed = bool(kept.drain_s or (service and service.state == "ending"))
            backend.asleep = bool(kept.status and kept.status.swapped_out)
            backend.url = (service and self._url(kept)) or backend.url
        elif service and (url := self._url(kept)) and not kept.drain_s:
            backends[job_id], kept.ready_s = Backend(url), time.monotonic()
            if not kept.adopted:
                self._policy.started(time.time() - kept.replica.submitted_s)
            self._say(f"job {job_id} is ready at {url}")
            return True
        return False

    def _url(self, kept: _Kept) -> str | None:
        service = kept.status and kept.status.service
        if not (service and service.url):
            return None
        if (
            URL(service.url).host not in ("127.0.0.1", "::1")
            or service.host == socket.gethostname()
        ):
            return service.url
        if "loopback" not in kept.told:
            kept.told.add("loopback")
            self._say(
                f"job {kept.replica.job_id} listens only on the loopback of {service.host}; "
                "start its server with `colo proxy --`, or have it listen on 0.0.0.0"
            )
        return None

    def _seen(self) -> list[Seen]:
        seen = []
        for job_id, kept in self._kept.items():
            backend, slo = self._backends.by_job.get(job_id), kept.status and kept.status.slo
            missing = bool(slo and slo.state in ("missed", "unattainable"))
            times_s = kept.replica.left_s, kept.replica.limit_s
            if not kept.drain_s:
                seen.append(
                    Seen(job_id, bool(backend), *times_s, backend.open if backend else 0, missing)
                )
        return seen

    async def _submit(self) -> None:
        try:
            job_id = await asyncio.to_thread(replicas.submit, self._name, self._script)
        except ColoError:
            self._policy.ended(time.monotonic(), failed=True)
            raise
        listed = await asyncio.to_thread(replicas.find, [os.getuid()])
        if not (found := [each for each in listed if each.job_id.partition("_")[0] == job_id]):
            await asyncio.to_thread(replicas.cancel, job_id)
            self._policy.ended(time.monotonic(), failed=True)
            raise ColoError(
                f"job {job_id} would not share its GPU, so it gets no COLO_PORT, and is cancelled; "
                f"`sbatch --colo=infer {self._script[0]}` says why"
            )
        self._kept |= {each.job_id: _Kept(each, adopted=False) for each in found}
        self._fault = None
        self._say(f"submitted job {job_id}")

    async def _retire(self, now_s: float) -> None:
        for job_id, kept in self._kept.items():
            if kept.drain_s and not kept.cancelled:
                if backend := self._backends.by_job.get(job_id):
                    backend.closed = True
                if not (backend and backend.open) or now_s > kept.drain_s + _LONGEST_DRAIN_S:
                    await asyncio.to_thread(replicas.cancel, job_id)
                    kept.cancelled = True
                    self._say(f"job {job_id} is no longer needed, and is cancelled")

    async def _bury(self, job_id: str, state: str | None) -> None:
        kept, now_s = self._kept.pop(job_id), time.monotonic()
        self._backends.by_job.pop(job_id, None)
        proven = kept.ready_s is not None and now_s >= kept.ready_s + _PROVEN_S
        if kept.cancelled:
            if proven:
                self._policy.ended(now_s, failed=False)
            return
        self._policy.ended(now_s, failed=not proven)
        delay_s = self._policy.retry_s - now_s
        self._say(f"job {job_id} has ended" + f"; the next in {delay_s:.0f} s" * (delay_s > 0))
        if state and not (proven and state in ("TIMEOUT", "CANCELLED")):
            for line in await asyncio.to_thread(replicas.last_lines, job_id):
                self._say(f"  {line}")

    async def _check(self, job_id: str) -> None:
        """A replica hangs if it answers nothing at all, or for long only health checks."""
        backend, kept = self._backends.by_job[job_id], self._kept[job_id]
        while self._backends.by_job.get(job_id) is backend:
            began_s, answers = time.monotonic(), backend.answers
            healthy = False
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._client.get(f"{backend.url}/health") as answer:
                    healthy = answer.status < 500 or answer.status == 501
            if healthy and backend.refused:
                backend.refused = False
                self._backends.changed()
            backend.doubted = not healthy or kept.replica.left_s < _LAST_S
            await asyncio.sleep(_CHECK_S if backend.doubted or backend.refused else _LOOK_S)
            passed_s, silent = time.monotonic() - began_s, backend.answers == answers
            kept.deaf_s = (kept.deaf_s + passed_s) * (silent and not healthy)
            kept.mute_s = (kept.mute_s + passed_s * bool(backend.unanswered)) * silent
            if kept.deaf_s > _DEAF_S or kept.mute_s > _MUTE_S:
                self._say(f"job {job_id} does not answer, and is replaced")
                kept.drain_s, backend.closed = time.monotonic() - kept.mute_s, True
                self._wake.set()
                return
