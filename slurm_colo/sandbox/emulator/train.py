"""The emulated trainer: a host that prepares batches, and launches them ahead of the GPU."""

import math
import time
from collections.abc import Callable, Sequence

from slurm_colo.sandbox.emulator.cuda import AnyContext
from slurm_colo.sandbox.emulator.device import TRAINING_WIDTH

STEP_S = 0.010  # a step's work, alone on the whole GPU
_PREFETCHED_STEPS = 2  # batches that get ready while the GPU is behind, or the job is stopped
_SHORTEST_LAUNCH_S = 0.002  # shorter ones would cost the host's real CPU too much
_LONGEST_WAIT_S = 0.1  # how soon `stop` is noticed


class Trainer:
    """Alone, it keeps the GPU busy for each of `utils_pct` in turn, `phase_s` at a time."""

    def __init__(
        self, context: AnyContext, utils_pct: Sequence[float], phase_s: float, queue_s: float
    ) -> None:
        self._context, self._utils_pct, self._phase_s = context, utils_pct, phase_s
        # Two launches must fit in the queue, or the GPU would idle while the host refills it.
        self._launches_per_step = math.ceil(STEP_S / max(queue_s / 2, _SHORTEST_LAUNCH_S))
        self._launch_s = STEP_S / self._launches_per_step
        self._depth = max(1, int(queue_s / self._launch_s + 1e-9))
        self._launched = 0
        self._stopping = False

    @property
    def steps(self) -> int:
        return (self._launched - self._context.pending) // self._launches_per_step

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True

    def run(
        self, seconds: float, steps: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Train until either limit. Waits for queued work at the end, as MPS requires."""
        context, launches = self._context, steps * self._launches_per_step
        started_s, elapsed_s = clock(), 0.0
        prepared_s = STEP_S  # work that the host has ready to launch
        while not self._stopping and elapsed_s < seconds and self._launched < launches:
            phase, into_phase_s = divmod(elapsed_s, self._phase_s)
            util = self._utils_pct[int(phase) % len(self._utils_pct)] / 100
            if util == 1:  # the host is never what holds it back
                prepared_s = STEP_S
            wait_s = min(_LONGEST_WAIT_S, self._phase_s - into_phase_s, seconds - elapsed_s)
            if context.pending < self._depth and util > 0:
                if prepared_s >= self._launch_s:
                    context.launch(self._launch_s, TRAINING_WIDTH)
                    self._launched += 1
                    prepared_s -= self._launch_s
                    continue
                wait_s = min(wait_s, (self._launch_s - prepared_s) / util)
            context.collect(wait_s)
            before_s, elapsed_s = elapsed_s, clock() - started_s
            prepared_s = min(prepared_s + util * (elapsed_s - before_s), _PREFETCHED_STEPS * STEP_S)
        while context.pending:
            context.collect(_LONGEST_WAIT_S)
