"""A protected trainer's bubbles. Other training on its GPUs runs only inside them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from slurm_colo.control.bubbles import Bubbles
from slurm_colo.watcher.alarm import Alarm
from slurm_colo.watcher.slo.gpu_loop import GpuLoop
from slurm_colo.watcher.slo.job_socket import Peer

_STALL_S = 1.0  # a bubble that lasts this much longer than usual is a pause in the training
_SILENT_S = 60.0  # without a bubble for so long, it is no longer protected


@dataclass
class _Stage:
    gpu: GpuLoop
    bubbles: Bubbles = field(default_factory=Bubbles)
    heard_s: float = 0.0
    idle: bool = False
    closes_s: float = 0.0


class Pipeline:
    def __init__(self, job_id: int, gpus: Mapping[str, GpuLoop]) -> None:
        self._job_id, self._gpus = job_id, gpus
        self._stages: dict[Peer, _Stage] = {}
        self._alarm = Alarm(self.decide)
        self._idle_s, self._counted_s = 0.0, time.monotonic()

    def idle(self, peer: Peer, uuid: str) -> None:
        if gpu := self._gpus.get(uuid):
            stage, now_s = self._stages.setdefault(peer, _Stage(gpu)), time.monotonic()
            stage.heard_s, stage.idle = now_s, True
            stage.closes_s = now_s + stage.bubbles.usable_s()

    def busy(self, peer: Peer, length_s: float) -> None:
        """The stage times its bubble itself, since both messages may come in one read."""
        if (stage := self._stages.get(peer)) and 0 <= length_s < _SILENT_S:
            stage.bubbles.add(length_s)
            self._idle_s += length_s
        if stage:
            stage.heard_s, stage.idle = time.monotonic(), False

    def left(self, peer: Peer) -> None:
        if self._stages.pop(peer, None):
            self.decide()

    def take_busy_pct(self) -> float | None:
        """Since the last call. NVML would count a rank that waits in NCCL as busy."""
        now_s, stages = time.monotonic(), len(self._stages)
        whole_s, self._counted_s = stages * (now_s - self._counted_s), now_s
        idle_s = min(self._idle_s, whole_s)
        self._idle_s = (self._idle_s - idle_s) * bool(stages)  # a long bubble spans several calls
        return 100 * (1 - idle_s / whole_s) if whole_s else None

    def decide(self) -> None:
        now_s, closed, changes_s = time.monotonic(), set(), []
        for peer, stage in list(self._stages.items()):
            if not stage.idle and now_s >= stage.heard_s + _SILENT_S:
                del self._stages[peer]
            elif not stage.idle:
                closed.add(stage.gpu)
                changes_s.append(stage.heard_s + _SILENT_S)
            elif now_s < stage.closes_s:
                changes_s.append(stage.closes_s)
            elif now_s < stage.closes_s + _STALL_S:
                closed.add(stage.gpu)
                changes_s.append(stage.closes_s + _STALL_S)
        for gpu in self._gpus.values():
            gpu.close_for(self._job_id, gpu in closed)
        if changes_s:
            self._alarm.ring_by(min(changes_s))

    def close(self) -> None:
        self._stages.clear()
        self.decide()
        self._alarm.cancel()
