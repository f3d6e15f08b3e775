"""From a server's running totals to the requests that it finished between two scrapes."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from slurm_colo.control import Window
from slurm_colo.model import ColoError, Slo
from slurm_colo.watcher.scrape.page import MAX_SAMPLES, Labels, Picker, Series, sample_names
from slurm_colo.watcher.scrape.servers import Source, find_source

_FINE_BUCKET = 1.25  # upper edge ÷ lower edge


@dataclass
class _Totals:
    """One label set's counters."""

    count: float = math.nan
    total: float = math.nan
    at_most: dict[float, float] = field(default_factory=dict)  # requests by bucket edge


class Reader:
    """Reads one server's pages, in order. All label sets (models, replicas) count together."""

    def __init__(self, slo: Slo, metric: str | None) -> None:
        self._slo = slo
        self._metric = metric
        self._chosen: tuple[Source, Picker] | None = None
        self._previous: dict[Labels, _Totals] = {}
        self._first = True
        self.warning: str | None = None  # why the latest page can't show the SLO exactly

    async def read(self, page: bytes) -> Window:
        """Raises ColoError if the page lacks the SLO's latency."""
        first, self._first = self._first, False
        source, values = await self._pick(page)
        current = _by_labels(source, values)
        if first:  # these requests came before we looked, perhaps days before
            self._previous = current
        depths = [value for series, value in values.items() if series.name == source.waiting]
        window = self._since_previous(current, source.ms_per_unit, sum(depths) if depths else None)
        # A series may skip a page, so it is remembered while there is room.
        self._previous = (self._previous if len(self._previous) < MAX_SAMPLES else {}) | current
        self.warning = _warning(self._slo, [edge for edge, _ in window.buckets or ()])
        return window

    async def _pick(self, page: bytes) -> tuple[Source, dict[Series, float]]:
        if self._chosen:
            source, picker = self._chosen
            values = await picker.pick(page)
            if any(series.name == source.count for series in values):
                return source, values
        source = find_source(await sample_names(page), self._slo.signal, self._metric)
        if not self._chosen or self._chosen[0] != source:
            self._chosen, self._previous = (source, Picker(source.names)), {}
        values = await self._chosen[1].pick(page)
        if not any(series.name == source.count for series in values):
            raise ColoError(f"{source.count} has no readable value; check the server's metrics")
        return source, values

    def _since_previous(
        self, current: dict[Labels, _Totals], ms_per_unit: float, queue_depth: float | None
    ) -> Window:
        count = total = 0.0
        buckets: dict[float, float] = defaultdict(float)
        for labels, now in current.items():
            before = self._previous.get(labels)
            if not before or now.count < before.count or now.total < before.total:
                before = _Totals(0.0, 0.0)  # new, or the server was restarted
            count += now.count - before.count
            total += now.total - before.total
            below = 0.0
            for edge in sorted(now.at_most):
                at_most = max(below, now.at_most[edge] - before.at_most.get(edge, 0.0))
                buckets[edge * ms_per_unit] += at_most - below
                below = at_most
        return Window(
            count, total * ms_per_unit, tuple(sorted(buckets.items())) or None, queue_depth
        )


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
    if high <= low * _FINE_BUCKET:
        return None
    place = f"from {low:g} to {high:g} ms" if high < math.inf else f"above {low:g} ms"
    return (
        f"the server has one bucket {place}, so {slo.statistic} is an estimate; "
        "`colo proxy` measures it exactly"
    )
