"""How servers and trainers use the emulated GPU."""

import math
import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from slurm_colo.model import Slo
from slurm_colo.sandbox.emulator.device import INFERENCE_WIDTH, TRAINING_WIDTH, Device, Run

STEP_S = 0.2
RESTART_S = 10.0
_SIGNAL_S = 0.0005  # from a request's start until the trainer stops launching
_ENDLESS_S = 1e5
_KERNELS_S = 0.005  # of the work that a pause leaves queued; the rest is long enough to average out
_PER_REQUEST = 0.01  # what each request in a batch adds to a token's time


@dataclass(frozen=True)
class Server:
    """Serves one request at a time or, given `tokens`, all at once, a token each per turn."""

    slo: Slo | None
    service_ms: float  # of a request alone, or of a token
    arrivals_s: Sequence[float]
    sizes: Sequence[float] | None = None  # each request's multiple of service_ms
    tokens: Sequence[int] | None = None
    events: bool = True  # False: the controller gets scrapes only
    user: Hashable = 0
    signals_busy: bool = False  # it has the preload


@dataclass(frozen=True)
class Trainer:
    util_pct: float = 100
    queue_ms: float = 20  # launched ahead, so it runs on after a pause
    threads_pct: int = 100
    can_restart: bool = False
    user: Hashable = 0
    gated: bool = False  # it has the preload, whose bound is then its `queue_ms`
    step: Sequence[Run] = ()  # the kernels that a pause leaves queued; by default an average


class Serving:
    def __init__(self, server: Server, gpu: Device) -> None:
        self.server = server
        self.latencies_ms = [math.inf] * len(server.arrivals_s)
        self._gpu = gpu
        self._client = gpu.connect(server.user)
        self._batch: dict[int, int] = {}  # tokens left
        self._joining: list[int] = []
        self._fresh: list[int] = []

    @property
    def queue_depth(self) -> int:
        if self.server.tokens is None:
            return max(0, len(self._client.queue) - 1)
        return 0

    @property
    def idle(self) -> bool:
        return not self._client.queue

    def arrive(self, request: int) -> None:
        if self.server.tokens is None:
            self._launch(self.server.sizes[request] if self.server.sizes else 1, request)
        else:
            self._joining.append(request)
            if not self._batch:
                self._take_turn(self.server.tokens)

    def complete(self, request: int) -> tuple[list[int], list[int]]:
        """A launch has ended. Return the requests that got a first token, and those that ended."""
        if self.server.tokens is None:
            return [request], [request]
        fresh = self._fresh
        ended = [request for request, left in self._batch.items() if left <= 1]
        self._batch = {request: left - 1 for request, left in self._batch.items() if left > 1}
        self._take_turn(self.server.tokens)
        return fresh, ended

    def _take_turn(self, tokens: Sequence[int]) -> None:
        self._fresh, self._joining = self._joining, []
        self._batch.update((request, tokens[request]) for request in self._fresh)
        if self._batch:  # a prompt takes as long as a token
            self._launch(1 + len(self._fresh) + _PER_REQUEST * len(self._batch), -1)

    def _launch(self, size: float, request: int) -> None:
        work_s = size * self.server.service_ms / 1000
        self._gpu.launch(self._client, work_s, INFERENCE_WIDTH, (self, request))


class Training:
    """Steps of GPU work, then host work. A resumed trainer fills its launch queue at once.

    To save events, a whole step is launched and a pause takes back what lies beyond the queue.
    """

    def __init__(self, trainer: Trainer, gpu: Device) -> None:
        self.trainer = trainer
        self.threads_pct = trainer.threads_pct
        self.wake_s = math.inf  # when its host work ends
        self.restarting = False
        self._gpu = gpu
        self._client = gpu.connect(trainer.user, trainer.threads_pct)
        util = trainer.util_pct / 100
        self._step_s = _ENDLESS_S if util >= 1 else max(STEP_S * util, 1e-6)
        self._gap_s = STEP_S * max(0.0, 1 - util)
        self._unlaunched_s = self._step_s
        self._host_s = 0.0
        self._earlier_s = 0.0
        self._chance = random.Random(0)
        self._paused = True
        self.pause(False)

    @property
    def progress_s(self) -> float:
        """How long its work so far would have taken alone."""
        return (self._earlier_s + self._client.done_s) * (1 + self._gap_s / self._step_s)

    def pause(self, paused: bool) -> None:
        if paused == self._paused:
            return
        self._paused = paused
        if not paused:
            self._go_on()
        elif self.wake_s < math.inf:
            self._host_s, self.wake_s = self.wake_s - self._gpu.now_s, math.inf
        else:
            self._keep(self.trainer.queue_ms / 1000 + _SIGNAL_S)

    def restart(self, threads_pct: int) -> None:
        """Checkpoint and load again. A process without a GPU context is not paused."""
        self.threads_pct, self.restarting = threads_pct, True
        self._keep(0)
        self._paused, self.wake_s = False, self._gpu.now_s + RESTART_S

    def wake(self) -> None:
        self.restarting, self._host_s, self.wake_s = False, 0.0, math.inf
        self._go_on()

    def complete(self) -> None:
        if not self._unlaunched_s and not self._client.queue:
            self._unlaunched_s, self._host_s = self._step_s, self._gap_s
            if not self._paused:
                self._go_on()

    def _go_on(self) -> None:
        if self._host_s:
            self.wake_s = self._gpu.now_s + self._host_s
        elif self._unlaunched_s:
            self._gpu.launch(self._client, self._unlaunched_s, TRAINING_WIDTH, (self, 0))
            self._unlaunched_s = 0.0

    def _keep(self, most_s: float) -> None:
        queued_s = self._client.queued_s
        kept_s = min(queued_s, most_s)
        self._unlaunched_s += queued_s - kept_s
        self._earlier_s += self._client.done_s
        self._gpu.disconnect(self._client)
        self._client = self._gpu.connect(self.trainer.user, self.threads_pct)
        if step := self.trainer.step:
            place, rest_s = self._chance.randrange(len(step)), max(kept_s - _KERNELS_S, 0)
            while kept_s > rest_s + 1e-9:
                work_s, width, block_s = step[place % len(step)]
                work_s = min(work_s, kept_s)
                self._gpu.launch(self._client, work_s, width, (self, 0), block_s)
                place, kept_s = place + 1, kept_s - work_s
        if kept_s:
            self._gpu.launch(self._client, kept_s, TRAINING_WIDTH, (self, 0))
