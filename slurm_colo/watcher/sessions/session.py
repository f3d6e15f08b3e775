"""What the SLO control keeps for any job, and what any job may ask."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any

from slurm_colo.watcher.apply.hold.holder import Holder
from slurm_colo.watcher.job_view import Host, JobView
from slurm_colo.watcher.sessions.gpu_loop import GpuLoop
from slurm_colo.watcher.sessions.job_socket import Inbox, Peer

log = logging.getLogger(__name__)

_ENDING_S = 3.0  # `colo exec` says it again for as long as it is true
_BETWEEN_ENDINGS_S = 0.02


class Session:
    def __init__(
        self, tenant: JobView, gpus: Sequence[GpuLoop], host: Host, holder: Holder
    ) -> None:
        self.tenant = tenant
        self.job_id = tenant.job_id
        self.gpus = gpus
        self.host = host
        self.holder = holder
        self.inbox = Inbox(self)
        self.tasks: set[asyncio.Task[None]] = set()
        self._summary = ""
        self._to_end: dict[Peer, frozenset[int] | None] = {}
        self._ending_clients = False

    def update(self, tenant: JobView) -> None:
        self.tenant = tenant

    def report(self) -> None:
        """Pass on what the GPUs' latest decisions mean for this job."""
        if (summary := self.summary()) != self._summary:
            self._summary = summary
            self.host.set_summary(self.job_id, summary)

    def summary(self) -> str:
        return ""

    def heard(self, peer: Peer, words: list[bytes]) -> None:
        with suppress(ValueError):
            self.obey(peer, words)

    def obey(self, peer: Peer, words: list[bytes]) -> None:
        """May raise ValueError on a malformed message."""
        match words:
            case [b"supervise", *_]:
                peer.send("threads")
            case [b"ending"]:
                self.holder.spare(_ENDING_S)
            case [b"end-clients", caller, *pids]:
                # In a pid namespace its numbers are not ours, which leaves only the whole job.
                known = pids and int(caller) == peer.pid
                self._to_end[peer] = frozenset(map(int, pids)) if known else None
                self.holder.spare(_ENDING_S)  # MPS may hang on ending a stopped client
                if not self._ending_clients:
                    self._ending_clients = True
                    self.start(self._end_clients())

    def left(self, peer: Peer) -> None:
        self._to_end.pop(peer, None)

    def caught_up(self) -> None:
        pass

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._finished)

    def close(self) -> None:
        self.holder.close()
        self.inbox.close()
        for gpu in self.gpus:
            gpu.remove(self.job_id)
        for task in self.tasks:
            task.cancel()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("job %d: SLO control failed", self.job_id, exc_info=error)

    async def _end_clients(self) -> None:
        """One call to MPS at a time, however often the job asks."""
        try:
            while self._to_end:
                peer, pids = self._to_end.popitem()
                peer.send(f"ended {await self.host.end_clients(self.job_id, pids):d}")
                await asyncio.sleep(_BETWEEN_ENDINGS_S)
        finally:
            self._ending_clients = False
