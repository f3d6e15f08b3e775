"""What goes into a controller, and what comes out."""

from typing import NamedTuple

from msgspec import Struct


class Window(Struct, frozen=True):
    """The requests that a server finished since its last scrape, for the SLO's own signal."""

    count: float
    sum_ms: float
    # (upper edge in ms, requests in this bucket alone), rising. The last edge may be math.inf.
    buckets: tuple[tuple[float, float], ...] | None = None
    queue_depth: float | None = None  # requests waiting now, not counting those being served
    flatters: bool = False  # it may have quick requests that are not inference, or lack slow ones
    unfinished: float = 0  # requests that have yet to give the signal, waiting or being served


class Decision(NamedTuple):
    paused: bool
    threads_pct: int | None  # advice for each trainer's next GPU process; None: no advice
    next_s: float  # when to decide again if nothing happens first; at most a second away


class Attainment(Struct, frozen=True):
    requests: int
    within_pct: float | None  # of the requests, those no slower than the target
    latency_ms: float | None  # the SLO's statistic over all of them
    met: bool | None  # None: nothing was measured, or what was cannot prove that it is met
    estimated: bool  # some latencies came from a server's buckets or means


class Change(Struct, frozen=True):
    """A change of setting. `str` gives the line for the log."""

    at_s: float
    job_id: int  # whose SLO asked for it
    setting: str
    old: float | str
    new: float | str
    numbers: dict[str, float | None]

    def __str__(self) -> str:
        numbers = " ".join(f"{name}={_show(value)}" for name, value in self.numbers.items())
        return f"job {self.job_id}: {self.setting} {_show(self.old)} -> {_show(self.new)} {numbers}"


def _show(value: float | str | None) -> str:
    if value is None:
        return "unknown"
    return value if isinstance(value, str) else f"{value:.4g}"
