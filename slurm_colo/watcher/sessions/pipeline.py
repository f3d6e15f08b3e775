"""A protected trainer's bubbles. Other training on its GPUs runs only inside them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_colo.slo.bubbles import Bubbles
from slurm_colo.watcher.alarm import Alarm
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.sessions.gpu_loop import GpuLoop
from slurm_colo.watcher.sessions.job_socket import Peer

_SILENT_S = 60.0  # without a bubble for so long, it is no longer protected


@dataclass
class _Stage:
    """One process's work on one GPU."""

    bubbles: Bubbles
    idle: bool = False
    heard_s: float = 0.0
    closes_s: float = 0.0
    reopens_s: float = 0.0


class Pipeline:
    def __init__(self, tenant: JobView, gpus: Sequence[GpuLoop]) -> None:
        self._job_id, self._gpus = tenant.job_id, dict(zip(tenant.gpu_uuids, gpus, strict=True))
        # The stages' delays add up. Half of the slowdown is kept for what we cannot see.
        self._may_lose = ((tenant.options.slowdown or 1) - 1) / (2 * tenant.nodes * len(gpus))
        self._stages: dict[tuple[Peer, str], _Stage] = {}
        self._alarm = Alarm(self.decide)
        self._busy_s = self._whole_s = 0.0  # summed over its GPUs
        self._counted_s = time.monotonic()

    def idle(self, peer: Peer, uuid: str, place: int | None = None) -> None:
        if uuid in self._gpus:
            now_s = self._count()
            stage = self._stages.setdefault((peer, uuid), _Stage(Bubbles(self._may_lose)))
            turns = stage.bubbles.begin(now_s, place)
            stage.heard_s, stage.idle = now_s, True
            stage.closes_s, stage.reopens_s = now_s + turns.closes_s, now_s + turns.reopens_s

    def busy(self, peer: Peer, length_s: float, uuid: str | None = None) -> None:
        """The stage times its bubble itself, since both messages may come in one read."""
        now_s = self._count()
        for each in [uuid] if uuid else self._gpus:
            if (stage := self._stages.get((peer, each))) and stage.idle:
                if 0 <= length_s < _SILENT_S:
                    stage.bubbles.end(length_s)
                stage.heard_s, stage.idle = now_s, False

    def left(self, peer: Peer) -> None:
        self._count()
        if [uuid for uuid in self._gpus if self._stages.pop((peer, uuid), None)]:
            self.decide()

    def take_busy_pct(self) -> float | None:
        """Since the last call. NVML would count a rank that waits in NCCL as busy."""
        self._count()
        busy_s, whole_s, self._busy_s, self._whole_s = self._busy_s, self._whole_s, 0, 0
        return 100 * busy_s / whole_s if whole_s else None

    def decide(self) -> None:
        now_s, closed, changes_s = self._count(), set(), []
        for (peer, uuid), stage in list(self._stages.items()):
            if not stage.idle and now_s >= stage.heard_s + _SILENT_S:
                del self._stages[peer, uuid]
            elif not stage.idle:
                closed.add(uuid)
                changes_s.append(stage.heard_s + _SILENT_S)
            elif now_s < stage.closes_s:
                changes_s.append(stage.closes_s)
            elif now_s < stage.reopens_s:
                closed.add(uuid)
                changes_s.append(stage.reopens_s)
        for uuid, gpu in self._gpus.items():
            gpu.close_for(self._job_id, uuid in closed)
        if changes_s:
            self._alarm.ring_by(min(changes_s))

    def close(self) -> None:
        self._stages.clear()
        self.decide()
        self._alarm.cancel()

    def _count(self) -> float:
        """Call it before any stage changes. Returns the time."""
        now_s, stages = time.monotonic(), self._stages.items()
        passed_s, self._counted_s = now_s - self._counted_s, now_s
        self._whole_s += passed_s * len({uuid for (_, uuid), _ in stages})
        self._busy_s += passed_s * len({uuid for (_, uuid), stage in stages if not stage.idle})
        return now_s
