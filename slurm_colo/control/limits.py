"""What training is owed, whatever any SLO wants."""

import math

from slurm_colo.config.control import ControlSettings

BREATH_S = 0.1  # enough for a process to send its heartbeats
_LOAN = 0.2  # of a window's share, what a burst may borrow


class Limits:
    """Enforces the longest pause and the least share.

    Training is owed time at a rate a little above its share, and may be owed at most the
    difference over one window. So every window holds the share, and a burst can still borrow.
    """

    def __init__(self, settings: ControlSettings) -> None:
        share = settings.min_share_pct / 100
        self.rate = min(1.0, share * (1 + _LOAN))
        self._most_owed_s = (self.rate - share) * settings.min_share_window_s
        self._max_pause_s = settings.max_pause_s
        self._owed_s = 0.0
        self._held_s = 0.0  # paused since the last full breath: a blink does not end a pause
        self._breathed_s = 0.0
        self._run_until_s = -math.inf
        self._at_s: float | None = None
        self.paused = False
        self.paused_s = 0.0

    @property
    def exhausted(self) -> bool:
        """Whether training is down to its least share."""
        return self._owed_s >= self._most_owed_s / 2

    def apply(self, pause: bool, now_s: float) -> float:
        """Set `paused` to what is allowed, and return the time until which that holds."""
        self._advance(now_s)
        if now_s >= self._run_until_s:
            left_s = self._max_pause_s - self._held_s
            if self.rate:
                left_s = min(left_s, (self._most_owed_s - self._owed_s) / self.rate)
            if not pause or left_s > 1e-6:
                self.paused = pause
                return now_s + left_s if pause else math.inf
            self._run_until_s = now_s + BREATH_S
        self.paused = False
        return self._run_until_s

    def _advance(self, now_s: float) -> None:
        passed_s = 0.0 if self._at_s is None else now_s - self._at_s
        self._at_s = now_s
        owed_s = self._owed_s + passed_s * (self.rate - (not self.paused))
        self._owed_s = min(max(owed_s, 0.0), self._most_owed_s)
        if self.paused:
            self.paused_s += passed_s
            self._held_s += passed_s
        else:
            self._breathed_s += passed_s
            if self._breathed_s >= BREATH_S - 1e-6:
                self._held_s = self._breathed_s = 0.0
