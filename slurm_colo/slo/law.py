"""What every control law sees, and what it must answer."""

import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from slurm_colo.model import Slo
from slurm_colo.slo.pause_budget import PauseBudget
from slurm_colo.slo.types import Change


@dataclass
class Training:
    """A GPU's trainers, taken together."""

    limits: PauseBudget
    threads_pct: int | None = None  # the largest in force; None without trainers
    can_restart: bool = False
    takes_turns: bool = False  # under another MPS server, where fewer threads free nothing
    gated: bool = False  # the preload keeps their queues short
    changes: deque[Change] = field(default_factory=lambda: deque(maxlen=256))


class Law:
    """Decides for one SLO. This one never pauses."""

    gives_up = False  # whether it is suspended while pausing does not help

    def __init__(self, job_id: int, slo: Slo, training: Training) -> None:
        self.job_id = job_id
        self.slo = slo
        self.training = training
        self.in_flight: OrderedDict[Hashable, float] = OrderedDict()  # starts, the oldest first
        self.has_events = False
        self.gpu_busy: bool | None = None  # whether the server has work there, if that is known
        self.threads_pct: int | None = None  # advice
        self.relief_s: float | None = None

    @property
    def spent(self) -> bool:
        """Whether it has nothing tighter left to try."""
        return False

    def started(self, now_s: float) -> None:
        """A request has joined `in_flight`."""

    def ended(self, started_s: float, now_s: float) -> None:
        """A request has left `in_flight`."""

    def observe(self, latency_ms: float, count: float, now_s: float) -> None:
        """So many requests took so long."""

    def scraped(self, count: float, queue_depth: float | None, now_s: float) -> None:
        """A scrape's latencies have all been observed."""

    def wish(self, now_s: float) -> tuple[bool, float]:
        """Whether to pause training, and until when that holds."""
        return False, math.inf

    def log(
        self, now_s: float, setting: str, old: float | str, new: float | str, **why: float | None
    ) -> None:
        if old != new:
            self.training.changes.append(Change(now_s, self.job_id, setting, old, new, why))


def clamp(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value


class Cycle:
    """Runs and pauses by turns. A change of either length takes effect at once."""

    def __init__(self) -> None:
        self._pausing = True
        self._since_s = -math.inf

    def wish(self, run_s: float, pause_s: float, now_s: float) -> tuple[bool, float]:
        if pause_s <= 0 or run_s <= 0:
            return pause_s > 0, math.inf
        if now_s >= self._since_s + (pause_s if self._pausing else run_s):
            self._pausing, self._since_s = not self._pausing, now_s
        return self._pausing, self._since_s + (pause_s if self._pausing else run_s)
