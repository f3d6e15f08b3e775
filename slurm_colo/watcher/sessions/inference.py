"""An inference job: where it serves, and whether it is ready."""

import asyncio
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from slurm_colo.model import ColoError, ServiceStatus, host_and_port
from slurm_colo.watcher.apply.hold.holder import Holder
from slurm_colo.watcher.job_view import Host, JobView
from slurm_colo.watcher.observe.listeners import Listener, listeners
from slurm_colo.watcher.scrape.key import find_key
from slurm_colo.watcher.sessions.gpu_loop import GpuLoop
from slurm_colo.watcher.sessions.job_socket import Peer
from slurm_colo.watcher.sessions.session import Session

_LOOK_S, _LONGEST_LOOK_S = 1.0, 10.0
_ANSWER_S = 2.0
_PROBE = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n%b\r\n"
_NOT_YET = b"502", b"503"  # from our proxy, and from a server that still loads its model


class Inference(Session):
    """As it stands, one without an SLO: never paused, and pausing nobody."""

    def __init__(
        self, tenant: JobView, gpus: Sequence[GpuLoop], host: Host, holder: Holder
    ) -> None:
        super().__init__(tenant, gpus, host, holder)
        self.reporters: dict[Peer, int] = {}  # of requests, each with its port or 0
        self._ready: Listener | None = None
        if tenant.port:
            self.start(self._watch_port())

    def service(self) -> ServiceStatus | None:
        tenant, ready = self.tenant, self._ready
        if not tenant.port:
            return None
        if tenant.leaving:
            return ServiceStatus(tenant.options.name, tenant.port, "ending")
        if not ready:
            return ServiceStatus(tenant.options.name, tenant.port, "starting")
        host = socket.gethostname() if ready.ip in ("0.0.0.0", "::") else ready.ip
        url = f"http://{host_and_port(host, ready.port)}"
        return ServiceStatus(tenant.options.name, ready.port, "ready", url, socket.gethostname())

    def obey(self, peer: Peer, words: list[bytes]) -> None:
        match words:
            case [b"source", port]:
                if peer not in self.reporters and self._ready and int(port):
                    self._ready = None  # a proxy has come up in front of it
                self.reporters[peer] = int(port)
            case _:
                super().obey(peer, words)

    def left(self, peer: Peer) -> None:
        self.reporters.pop(peer, None)
        super().left(peer)

    async def _watch_port(self) -> None:
        lost_s = time.monotonic()
        while True:
            if self._ready and self._ready.belongs_to(self.tenant.pids):
                lost_s = time.monotonic()
            else:
                self._ready = None
                listener = self._choose(await asyncio.to_thread(listeners, self.tenant.pids))
                if listener and await _answers(listener, self.tenant.uid):
                    self._ready = listener
            wait_s = min(max((time.monotonic() - lost_s) / 30, _LOOK_S), _LONGEST_LOOK_S)
            await asyncio.sleep(wait_s - time.monotonic() % _LOOK_S)

    def _choose(self, found: list[Listener]) -> Listener | None:
        """Frameworks listen on ports of their own too, and those are never called."""
        ports = {each.port for each in found}
        wanted = [*self.reporters.values(), self.tenant.port]
        metrics = self.tenant.options.metrics
        if len(ports) == 1 and (self.reporters or (metrics and metrics.port in ports)):
            wanted += ports
        return next((each for port in wanted for each in found if each.port == port), None)


async def _answers(listener: Listener, uid: int) -> bool:
    """Any answer will do but a "not yet", even one that is not HTTP."""
    if not listener.loopback:
        return True
    key = None  # without which our proxy would refuse us, and hide the server's "not yet"
    with suppress(ColoError):
        key = await asyncio.to_thread(find_key, [listener.pid], uid)
    try:
        async with asyncio.timeout(_ANSWER_S):
            reader, writer = await asyncio.open_connection(listener.loopback, listener.port)
            try:
                writer.write(_PROBE % (f"Authorization: Bearer {key}\r\n" if key else "").encode())
                answer = await reader.read(1 << 14)
            finally:
                writer.close()
    except OSError:
        return False
    return answer[9:12] not in _NOT_YET
