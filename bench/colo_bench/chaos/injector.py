"""Draws faults, keeps each in force for a while, and undoes it."""

import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from colo_bench.chaos.faults import Kind, Poll


@dataclass(eq=False)
class _Standing:
    """A fault that is in force."""

    name: str
    claim: tuple[str | None, str]  # its part and its target
    until_s: float
    undo: ExitStack
    poll: Poll | None


class Injector:
    def __init__(self, kinds: Mapping[str, Kind], seed: int, record: Callable[[str], None]) -> None:
        self.counts: Counter[str] = Counter()
        self._kinds, self._record = kinds, record
        self._draws = random.Random(seed)  # of faults alone, since timing sways any other draws
        self._standing: list[_Standing] = []

    def inject(self) -> str:
        """Gives its target."""
        taken = {each.claim for each in self._standing if each.claim[0]}
        free = {
            (name, target): kind.weight / len(kind.targets)
            for name, kind in self._kinds.items()
            for target in kind.targets
            if (kind.part, target) not in taken
        }
        name, target = self._draws.choices(list(free), list(free.values()))[0]
        kind, undo = self._kinds[name], ExitStack()
        self._record(f"{name} {target}")
        poll = undo.enter_context(kind.inject(target))
        until_s = time.monotonic() + kind.hold_s(self._draws)
        self._standing.append(_Standing(name, (kind.part, target), until_s, undo, poll))
        self.counts[name] += 1
        return target

    def undo(self, *, everything: bool = False) -> None:
        """Those that have had their time."""
        now_s = time.monotonic()
        for fault in list(self._standing):
            if everything or (fault.poll and fault.poll()) or fault.until_s <= now_s:
                self._standing.remove(fault)
                fault.undo.close()
                self._record(f"undone: {fault.name} {fault.claim[1]}")
