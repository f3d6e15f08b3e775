"""What is not to be tried again yet: a job, a ticket, an owner, or a kind of job on a node."""

from collections.abc import Hashable


class Backoff:
    def __init__(self) -> None:
        self._until: dict[Hashable, tuple[float, str]] = {}
        self._now_s = 0.0

    def advance(self, uptime_s: float) -> None:
        self._now_s = uptime_s
        self._until = {key: entry for key, entry in self._until.items() if entry[0] > uptime_s}

    def add(self, key: Hashable, delay_s: float, reason: str = "") -> None:
        self._until[key] = self._now_s + delay_s, reason

    def clear(self, key: Hashable) -> None:
        self._until.pop(key, None)

    def __bool__(self) -> bool:
        return bool(self._until)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._until

    def reason(self, key: Hashable) -> str | None:
        entry = self._until.get(key)
        return entry[1] if entry else None
