"""Noticing that a metric counts our own scrapes, where no label tells them from requests."""

from msgspec.structs import replace

from slurm_colo.slo import Window

_ENOUGH = 4
_QUICK_LOOKS = 40


class Echo:
    """A scrape that is counted shows in the next one, as one request no longer than it took us."""

    def __init__(self) -> None:
        self._looks = 0
        self._lead = 0  # of such windows over empty ones, until it settles the matter
        self._own_ms = 0.0

    @property
    def found(self) -> bool:
        return self._lead == _ENOUGH

    @property
    def wants_a_look(self) -> bool:
        """Scrapes in quick succession tell, since few requests fall between them."""
        return abs(self._lead) < _ENOUGH and self._looks < _QUICK_LOOKS

    def without(self, window: Window, scrape_ms: float) -> Window:
        """The window less the scrape before it, which took us `scrape_ms`."""
        self._looks += 1
        if echoes := window.count == 1 and window.sum_ms < scrape_ms:
            self._own_ms = window.sum_ms
        if abs(self._lead) < _ENOUGH:
            self._lead += echoes - (not window.count)
        if not (self.found or (echoes and self._lead > 0)):
            return window
        buckets = list(window.buckets or ())
        for index, (edge, count) in enumerate(buckets):
            if count:
                buckets[index] = edge, max(0.0, count - 1)
                break
        return replace(
            window,
            count=max(0.0, window.count - 1),
            sum_ms=max(0.0, window.sum_ms - self._own_ms),
            buckets=tuple(buckets) or None,
            flatters=self.found,
        )
