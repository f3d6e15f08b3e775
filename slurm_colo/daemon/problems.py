"""What is wrong with a service now: logged once, and shown in colo-status until it is over."""

import logging
import time

log = logging.getLogger(__name__)

_JUMP_S = 5.0
_JUMP_SHOWN_S = 600.0


class Problems:
    def __init__(self) -> None:
        self._by_subject: dict[str, str] = {}
        self._clock_offset_s = time.time() - time.monotonic()
        self._jumped_s = 0.0

    def note(self, subject: str, problem: str | None) -> None:
        """None: the subject is fine."""
        if problem is None:
            if self._by_subject.pop(subject, None):
                log.info("%s is fine again", subject)
        elif self._by_subject.get(subject) != problem:
            self._by_subject[subject] = problem
            log.warning("%s", problem)

    def current(self) -> dict[str, str]:
        return self._by_subject.copy()

    def check_clock(self) -> None:
        now_s = time.monotonic()
        jump_s = time.time() - now_s - self._clock_offset_s
        self._clock_offset_s += jump_s
        if abs(jump_s) > _JUMP_S:
            self._jumped_s = now_s
            self.note("clock", f"the clock jumped by {jump_s:+.0f} s; check its time service")
        elif now_s > self._jumped_s + _JUMP_SHOWN_S:
            self.note("clock", None)
