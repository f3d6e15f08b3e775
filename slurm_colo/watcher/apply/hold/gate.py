"""Holding a process at the preload's gate, where it waits before its next launch."""

import itertools
from collections.abc import Callable

from slurm_colo.watcher.apply.hold.base import Hold
from slurm_colo.watcher.apply.hold.signals import Signals
from slurm_colo.watcher.observe.processes import stop_is_noticed
from slurm_colo.watcher.sessions.page import Slot

_closings = itertools.count()


class Gate:
    """Acts at the process's next launch. Beside an SLO, about 2 ms of its work is queued then.

    The gate opens by itself unless `check` is called within a second, so a dead watcher holds
    nobody. A process without a slot is held by Signals instead.
    """

    def __init__(self, pid: int, find_slot: Callable[[], Slot | None]) -> None:
        self._signals = Signals(pid)
        self._find_slot = find_slot
        self._closed = False

    @property
    def held(self) -> bool:
        return self._closed or self._signals.held

    @property
    def alive(self) -> bool:
        return self._signals.alive

    def engage(self) -> Hold:
        self._closed = self._renew()
        if self._closed:
            return Hold.KEPT
        return Hold.LOST if stop_is_noticed(self._signals.pid) else self._signals.engage()

    def check(self) -> Hold:
        return self.engage() if self._closed else self._signals.check()

    def release(self) -> Hold:
        if not self._closed:
            return self._signals.release()
        self._closed = False
        if (slot := self._find_slot()) is not None:
            slot.tell("gate", 0)
        return Hold.KEPT

    def close(self) -> None:
        if self._closed:
            self.release()
        self._signals.close()

    def _renew(self) -> bool:
        if (slot := self._find_slot()) is not None:
            slot.gate = 1 + next(_closings) % (2**32 - 1)
        return slot is not None
