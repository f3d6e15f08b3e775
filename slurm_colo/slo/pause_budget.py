"""What training is owed, whatever any SLO wants."""

import math

from slurm_colo.config.control import ControlSettings

BREATH_S = 0.1  # enough for a process to send its heartbeats
_LOAN = 0.2  # of a window's share, what a burst may borrow


class PauseBudget:
    """Enforces the longest pause and the least share.

    Training is owed time at a rate a little above its share, and may be owed at most the
    difference over one window. So every window holds the share, and a burst can still borrow.
    """

    def __init__(self, settings: ControlSettings) -> None:
        share = settings.min_share_pct / 100
        self.rate = min(1.0, share * (1 + _LOAN))
        self._most_owed_s = (self.rate - share) * settings.min_share_window_s
        self._max_pause_s = settings.max_pause_s
        # Each turn leaves queued work behind, so few long ones do less harm than many short ones.
        self._repay_s = max(BREATH_S, min(self._most_owed_s, self.rate * settings.max_pause_s))
        self._owed_s = 0.0
        self._held_s = 0.0  # paused since the last full breath: a blink does not end a pause
        self._breathed_s = 0.0
        self._run_until_s = -math.inf
        self._at_s: float | None = None
        self.paused = False
        self.since_s = 0.0  # when it was last paused or resumed

    @property
    def debt(self) -> float:
        """How much of the loan is out. At 1, training runs whatever the SLOs want."""
        return self._owed_s / self._most_owed_s if self._most_owed_s else float(self.rate == 1)

    def apply(self, pause: bool, now_s: float) -> float:
        """Set `paused` to what is allowed, and return the time until which that holds."""
        self._advance(now_s)
        if now_s >= self._run_until_s:
            loan_s = (self._most_owed_s - self._owed_s) / self.rate if self.rate else math.inf
            left_s = min(loan_s, self._max_pause_s - self._held_s)
            if not pause or left_s > 1e-6:
                self._set(pause, now_s)
                return now_s + left_s if pause else math.inf
            self._run_until_s = now_s + (BREATH_S if loan_s > 1e-6 else self._repay_s)
        self._set(False, now_s)
        return self._run_until_s

    def _set(self, paused: bool, now_s: float) -> None:
        if paused != self.paused:
            self.paused, self.since_s = paused, now_s

    def _advance(self, now_s: float) -> None:
        passed_s = 0.0 if self._at_s is None else now_s - self._at_s
        self._at_s = now_s
        owed_s = self._owed_s + passed_s * (self.rate - (not self.paused))
        self._owed_s = min(max(owed_s, 0.0), self._most_owed_s)
        if self.paused:
            self._held_s += passed_s
        else:
            self._breathed_s += passed_s
            if self._breathed_s >= BREATH_S - 1e-6:
                self._held_s = self._breathed_s = 0.0
