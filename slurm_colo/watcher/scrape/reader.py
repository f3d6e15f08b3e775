"""From a server's running totals to the requests that it finished between two scrapes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from slurm_colo.model import ColoError, Endpoint, Slo
from slurm_colo.slo import Window
from slurm_colo.slo.latency import FINE_BUCKET
from slurm_colo.watcher.scrape import labels as rules
from slurm_colo.watcher.scrape.echo import Echo
from slurm_colo.watcher.scrape.page import MAX_SAMPLES, Labels, Picker, Series, sample_names
from slurm_colo.watcher.scrape.servers import Source, find_source

_FRESH_S = 2.0  # a page that stays the same for longer may be a copy, as Ray's is for 10 s
_COUNTS_SCRAPES = (
    "the metric counts scrapes, and so perhaps health checks; "
    "choose one with a label for the path, or put `colo proxy` in front"
)
_SEVERAL_WORKERS = (
    "the counters rise and fall, as when each of a server's workers counts for itself; "
    "make them count together, or put `colo proxy` in front"
)
_MOST_WORKERS = 32
_WORKERS_S = 600.0  # counters that fall twice within so long are not those of a restarted server


@dataclass
class _Totals:
    """One label set's counters."""

    count: float = math.nan
    total: float = math.nan
    at_most: dict[float, float] = field(default_factory=dict)  # requests by bucket edge

    def may_precede(self, later: "_Totals") -> bool:
        return (
            self.count <= later.count
            and self.total <= later.total
            and all(count <= later.at_most.get(edge, count) for edge, count in self.at_most.items())
        )


class Reader:
    """Reads one server's pages, in order. All label sets (models, replicas) count together."""

    def __init__(self, slo: Slo, endpoint: Endpoint) -> None:
        self._slo = slo
        self._endpoint = endpoint
        self._chosen: tuple[Source, Picker] | None = None
        self._previous: dict[Labels, list[_Totals]] = {}  # of each worker, the latest last
        self._falls_s = -math.inf, -math.inf  # the last two times that a counter fell
        self._now_s = self._unfinished = 0.0
        self._verdicts: dict[Labels, bool | None] = {}  # whether it failed; None: not counted
        self._first = True
        self._page, self._page_s, self._depth = b"", 0.0, math.nan
        self._scrape_ms: float | None = None  # how long the one before took
        self._warning: str | None = None
        self.echo = Echo()

    @property
    def warning(self) -> str | None:
        """Why the latest page can't show the SLO exactly."""
        if self._has_workers:
            return _SEVERAL_WORKERS
        return _COUNTS_SCRAPES if self.echo.found else self._warning

    @property
    def _has_workers(self) -> bool:
        return self._now_s < self._falls_s[0] + _WORKERS_S

    async def read(self, page: bytes, now_s: float = 0.0, took_ms: float = 0.0) -> Window:
        """Raises ColoError if the page lacks the SLO's latency."""
        before_ms, self._scrape_ms, self._now_s = self._scrape_ms, None, now_s
        if page != self._page or before_ms is None:
            window = await self._read_anew(page)
            self._page, self._page_s = page, now_s
        else:
            window = Window(0, 0)
        self._scrape_ms = took_ms
        if self._depth >= 0 and now_s <= self._page_s + _FRESH_S:
            window = replace(window, queue_depth=self._depth)
        if before_ms is not None:
            window = self.echo.without(window, before_ms)
        flatters = window.flatters or self._has_workers
        return replace(window, flatters=flatters, unfinished=self._unfinished)

    async def _read_anew(self, page: bytes) -> Window:
        first, self._first = self._first, False
        source, values = await self._pick(page)
        values = _without_parts(values)
        current = _by_labels(source, values)
        if first:  # these requests came before we looked, perhaps days before
            self._previous = {labels: [totals] for labels, totals in current.items()}
        self._verdicts = {each: self._verdict(each) for each in current}
        depths = [value for series, value in values.items() if series.name == source.waiting]
        self._depth = sum(depths) if depths else math.nan
        # A request that is being served has had its first token, or is about to.
        held = source.waiting, None if self._slo.signal == "ttft" else source.running
        self._unfinished = sum(value for series, value in values.items() if series.name in held)
        window = self._since_previous(current, source.ms_per_unit)
        if window.count > source.untimed:  # so at least one request has ended
            window = replace(window, count=window.count - source.untimed)
        # A series may skip a page, so it is remembered while there is room.
        if len(self._previous) > MAX_SAMPLES:
            self._previous = {labels: self._previous[labels] for labels in current}
        if counted := [current[each] for each in current if self._verdicts[each] is not None]:
            edges_ms = [edge * source.ms_per_unit for edge in counted[0].at_most]
            self._warning = _warning(self._slo, edges_ms)
        elif self._endpoint.labels:
            self._warning = "no series has the labels in --colo-metrics yet"
        return window

    def _verdict(self, labels: Labels) -> bool | None:
        if labels in self._verdicts:
            return self._verdicts[labels]
        named = dict(labels)
        return rules.failed(named) if rules.counts(named, self._endpoint) else None

    async def _pick(self, page: bytes) -> tuple[Source, dict[Series, float]]:
        if self._chosen:
            source, picker = self._chosen
            values = await picker.pick(page)
            if any(series.name == source.count for series in values):
                return source, values
        source = find_source(await sample_names(page), self._slo.signal, self._endpoint.metric)
        if not self._chosen or self._chosen[0] != source:
            self._chosen, self._previous = (source, Picker(source.names)), {}
        values = await self._chosen[1].pick(page)
        if not any(series.name == source.count for series in values):
            raise ColoError(f"{source.count} has no readable value; check the server's metrics")
        return source, values

    def _exchange(self, labels: Labels, now: _Totals) -> _Totals:
        """The earlier totals that these go on from. Scrapes may reach several workers in turn."""
        earlier = self._previous.setdefault(labels, [])
        if earlier and not earlier[-1].may_precede(now) and self._now_s != self._falls_s[1]:
            self._falls_s = self._falls_s[1], self._now_s
        elif self._now_s >= self._falls_s[1] + _WORKERS_S:
            del earlier[:-1]
        # Without any, the series or the worker is new, or the server was restarted.
        before = _Totals(0.0, 0.0)
        if fitting := [each for each in earlier if each.may_precede(now)]:
            earlier.remove(before := max(fitting, key=lambda each: each.count))
        earlier[:] = [*earlier[-_MOST_WORKERS:], now]
        return before

    def _since_previous(self, current: dict[Labels, _Totals], ms_per_unit: float) -> Window:
        count = total = 0.0
        buckets: dict[float, float] = defaultdict(float)
        for labels, now in current.items():
            before = self._exchange(labels, now)
            more, took = now.count - before.count, now.total - before.total
            # As with events, a failure counts only if it was slow.
            failed = self._verdicts[labels]
            if failed is None or (failed and took * ms_per_unit <= more * self._slo.target_ms):
                continue
            count, total = count + more, total + took
            below = 0.0
            for edge in sorted(now.at_most):
                at_most = max(below, now.at_most[edge] - before.at_most.get(edge, 0.0))
                buckets[edge * ms_per_unit] += at_most - below
                below = at_most
        return Window(count, total * ms_per_unit, tuple(sorted(buckets.items())) or None)


def _without_parts(values: dict[Series, float]) -> dict[Series, float]:
    """With priority scheduling, SGLang lists each priority, and their total under an empty one."""
    totals = {series.name for series in values if ("priority", "") in series.labels}
    if not totals:
        return values
    return {s: v for s, v in values.items() if s.name not in totals or ("priority", "") in s.labels}


def _by_labels(source: Source, values: dict[Series, float]) -> dict[Labels, _Totals]:
    totals: dict[Labels, _Totals] = defaultdict(_Totals)
    for (name, labels, edge), value in values.items():
        if name == source.count:
            totals[labels].count = value
        elif name == source.total:
            totals[labels].total = value
        elif edge is not None:
            totals[labels].at_most[edge] = value
    return {labels: t for labels, t in totals.items() if not math.isnan(t.count + t.total)}


def _warning(slo: Slo, edges_ms: list[float]) -> str | None:
    if slo.percentile is None or any(math.isclose(edge, slo.target_ms) for edge in edges_ms):
        return None
    low = max((edge for edge in edges_ms if edge < slo.target_ms), default=0.0)
    high = min((edge for edge in edges_ms if edge > slo.target_ms), default=math.inf)
    if low == 0 and high == math.inf:
        return (
            f"the server gives only means, which can't show {slo.statistic}; "
            "put `colo proxy` in front or use a mean: SLO"
        )
    if high <= low * FINE_BUCKET:
        return None
    place = f"from {low:g} to {high:g} ms" if high < math.inf else f"above {low:g} ms"
    return (
        f"the server has one bucket {place}, so {slo.statistic} is an estimate; "
        "`colo proxy` measures it exactly"
    )
