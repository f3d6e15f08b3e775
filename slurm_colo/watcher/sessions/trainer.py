"""A training job: paused, advised on its threads, and credited for the time."""

import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from slurm_colo.model import SLOWDOWN_BESIDE_INFERENCE
from slurm_colo.watcher.apply.hold.holder import Holder
from slurm_colo.watcher.job_view import Host, JobView
from slurm_colo.watcher.sessions.gpu_loop import GpuLoop
from slurm_colo.watcher.sessions.job_socket import Peer
from slurm_colo.watcher.sessions.pipeline import Pipeline
from slurm_colo.watcher.sessions.session import Session

log = logging.getLogger(__name__)

_UNCREDITED_S = 2.0  # beyond this a whole minute is credited ahead, as Slurm counts in minutes
_CREDIT_RETRY_S = 30.0
_MOST_OWED_S = 60.0  # while Slurm does not take the credit
_SPARED_S, _SPARED_A_MOMENT_S = 10.0, 1.0
_FIRST_BURST_S = 10.0  # of being held, which a job that has only just started cannot have earned


class _Supervised(NamedTuple):
    threads_pct: int
    can_restart: bool


class Trainer(Session):
    def __init__(
        self, tenant: JobView, gpus: Sequence[GpuLoop], host: Host, holder: Holder
    ) -> None:
        super().__init__(tenant, gpus, host, holder)
        for gpu in gpus:
            gpu.trainers[self.job_id] = self._follow
        self.pipeline = Pipeline(tenant, gpus)
        self._launched_pct = tenant.threads_pct  # what its GPU processes were started with
        self._told: dict[GpuLoop, tuple[_Supervised, bool, bool]] = {}
        self._advised_pct: int | None = None
        self._supervisors: dict[Peer, _Supervised] = {}
        self._steppers: set[Peer] = set()
        self._beside_slo = self._met_slo = False
        self._credit_at_s = -math.inf
        self._credit_retry_s = _CREDIT_RETRY_S

    def update(self, tenant: JobView) -> None:
        if tenant.gpu_pids.isdisjoint(self.tenant.gpu_pids):
            self._launched_pct = tenant.threads_pct
        super().update(tenant)
        self.holder.track(tenant.gpu_pids if tenant.holdable else frozenset())
        self._tell_controllers()

    def report(self) -> None:
        self._pass_on_threads()
        if self._beside_slo != any(gpu.slo_servers for gpu in self.gpus):
            self._beside_slo, self._met_slo = not self._beside_slo, True
            for peer in self._steppers:
                peer.send(f"beside {self._beside_slo:d}")
        owed_s = self.holder.held_s - 60 * self.tenant.time_held.credited_min
        if owed_s > _UNCREDITED_S and time.monotonic() >= self._credit_at_s:
            self._credit_at_s = math.inf
            self.start(self._credit_a_minute())
        if self.out_of_credit or (self.tenant.most_credit_min and owed_s > _MOST_OWED_S):
            self.holder.spare(_SPARED_S)  # being held must never make it time out
        elif self._has_paid_enough():
            self.holder.spare(_SPARED_A_MOMENT_S)
        super().report()

    def _has_paid_enough(self) -> bool:
        """Another user's SLO may cost it only the slowdown that it accepts."""
        tenant = self.tenant
        if all(uid == tenant.uid for gpu in self.gpus for uid in gpu.slo_users.values()):
            return False
        slowdown = tenant.options.slowdown or SLOWDOWN_BESIDE_INFERENCE
        ran_s = time.monotonic() - tenant.began_s - self.holder.held_s
        return self.holder.held_s > (slowdown - 1) * ran_s + _FIRST_BURST_S

    @property
    def out_of_credit(self) -> bool:
        most_min = self.tenant.most_credit_min
        if most_min is None:
            return False
        return self.holder.held_s > max(60 * most_min - _UNCREDITED_S, _UNCREDITED_S)

    def summary(self) -> str:
        if not (paused_s := self.holder.held_s):
            return ""
        paused_pct = 100 * paused_s / (time.monotonic() - self.tenant.began_s)
        cause = "to hold an SLO" if self._met_slo else "to keep its neighbours' pace"
        if self.tenant.time_held.for_memory and not self._met_slo:
            cause = "for its neighbours' memory or pace"
        text = f"paused for {paused_s:.1f} s ({paused_pct:.0f}% of the run) {cause}"
        if self.tenant.time_held.credited_min:
            text += f"; time limit raised by {self.tenant.time_held.credited_min} min"
        return f"{text}; it could be paused no more" if self.out_of_credit else text

    def obey(self, peer: Peer, words: list[bytes]) -> None:
        match words:
            case [b"idle", uuid] if self.tenant.lends_bubbles:
                self.pipeline.idle(peer, uuid.decode())
            case [b"busy", length_s]:
                self.pipeline.busy(peer, float(length_s))
            case [b"step"]:
                self._steppers.add(peer)
                peer.send(f"beside {self._beside_slo:d}")
            case [b"supervise", pct, restarts] if 1 <= int(pct) <= 100:
                self._supervisors[peer] = _Supervised(int(pct), restarts == b"1")
                self._tell_controllers()
                peer.send(f"threads {self._advised_pct or ''}")
            case _:
                super().obey(peer, words)

    def left(self, peer: Peer) -> None:
        self._steppers.discard(peer)
        self._supervisors.pop(peer, None)
        self.pipeline.left(peer)
        super().left(peer)

    def caught_up(self) -> None:
        if self.tenant.lends_bubbles:
            self.pipeline.decide()

    def close(self) -> None:
        self.pipeline.close()
        super().close()

    def _follow(self) -> None:
        """All ranks pause together: one that ran on would spin on its GPU, awaiting the others."""
        # A job that accepts so little is no filler. Its neighbours were placed by their loads.
        filler = not self.tenant.lends_bubbles and any(gpu.closed_by for gpu in self.gpus)
        for reason, held in ("slo", any(gpu.paused for gpu in self.gpus)), ("bubbles", filler):
            (self.holder.hold if held else self.holder.release)(reason)

    def _tell_controllers(self) -> None:
        state = max(self._supervisors.values(), default=_Supervised(self._launched_pct, False))
        for gpu in self.gpus:
            takes_turns = self.tenant.server not in gpu.slo_servers.values()
            if (news := (state, takes_turns, self.tenant.gated)) != self._told.get(gpu):
                self._told[gpu] = news
                gpu.controller.set_trainer(self.job_id, *state, time.monotonic(), *news[1:])

    def _pass_on_threads(self) -> None:
        advice = [gpu.threads_pct for gpu in self.gpus if gpu.threads_pct]
        if not advice and self._advised_pct is None:
            return
        threads_pct = min([*advice, self.tenant.options.threads_pct or 100])
        if threads_pct != self._advised_pct:
            self._advised_pct = threads_pct
            log.info("job %d: its next GPU process gets %d%% of threads", self.job_id, threads_pct)
            self.host.set_threads(self.job_id, threads_pct)
            for peer in self._supervisors:
                peer.send(f"threads {threads_pct}")

    async def _credit_a_minute(self) -> None:
        """The host refuses once the cap is reached, and for a job without a limit."""
        granted = False
        try:
            granted = await self.host.extend_time_limit(self.job_id, 1)
        finally:
            self._credit_at_s = time.monotonic() + (0 if granted else self._credit_retry_s)
            self._credit_retry_s = _CREDIT_RETRY_S if granted else 2 * self._credit_retry_s
