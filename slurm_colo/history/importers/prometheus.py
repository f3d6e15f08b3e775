"""Answers of Prometheus' query_range API, with the metrics of dcgm-exporter or jobstats."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct

from slurm_colo.history.importers import json_text
from slurm_colo.history.importers.columns import measures_gpu, recognize
from slurm_colo.history.importers.log import Hints, Table
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError

_QUERY = '{__name__=~"DCGM_FI_DEV_GPU_UTIL|DCGM_FI_DEV_FB_USED"}'


class _Series(Struct):
    metric: dict[str, str | None]
    values: list[Any] = []
    value: list[Any] | None = None  # of an instant query


def read(source: Source, hints: Hints) -> Table | None:
    notes: list[str] = []
    answers = json_text.values(source, notes)
    first = next(answers, None)
    if not isinstance(first, dict) or not first.keys() & {"data", "result", "metric", "errorType"}:
        return None
    # When its pod changes, a GPU's metric goes on in another series.
    gpus: dict[tuple[str, ...], dict[str, dict[str, str]]] = defaultdict(dict)
    for series in chain.from_iterable(map(_series, chain([first], answers))):
        name = _metric_name(series, hints)
        if recognize(name):
            _merge(gpus[_identity(series.metric)].setdefault(name, {}), series, name)
    names = sorted({name for metrics in gpus.values() for name in metrics})
    if not any(measures_gpu(recognize(name)) for name in names):
        raise ColoError(f"it has no series of GPU utilization or memory; query {_QUERY}")
    rows = (
        [*gpu, time, *(metrics.get(name, {}).get(time, "") for name in names)]
        for gpu, metrics in gpus.items()
        for time in dict.fromkeys(chain.from_iterable(metrics.values()))
    )
    header = ["gpu_index", "host", "uuid", "timestamp", *names]
    return Table(header, enumerate(rows, 1), row_word="sample", notes=notes)


def by_gpu(source: Source, names: Collection[str]) -> Iterator[dict[str, dict[str, str]]]:
    """For each GPU, these metrics' values by time."""
    gpus: dict[tuple[str, ...], dict[str, dict[str, str]]] = defaultdict(dict)
    for series in chain.from_iterable(map(_series, json_text.values(source, []))):
        if (name := series.metric.get("__name__") or "") in names:
            gpus[_identity(series.metric)].setdefault(name, {}).update(_points(series))
    return iter(gpus.values())


def _series(answer: Any) -> list[_Series]:
    try:
        if answer.get("status") == "error":
            raise ColoError(f"Prometheus refused the query ({answer.get('error')}); query again")
        found = [answer] if "metric" in answer else answer.get("data", answer)["result"]
        return msgspec.convert(found, list[_Series])
    except (AttributeError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise ColoError(
            f"its JSON is not an answer of Prometheus' query_range ({error}); save the whole answer"
        ) from error


def _metric_name(series: _Series, hints: Hints) -> str:
    if name := series.metric.get("__name__") or (hints.columns and hints.columns[-1]):
        return name
    raise ColoError(
        "a function in the query dropped the metric's name; "
        "give it, such as --columns DCGM_FI_DEV_GPU_UTIL"
    )


def _identity(metric: dict[str, str | None]) -> tuple[str, str, str]:
    labels = {key.lower(): value for key, value in metric.items() if value}
    uuid = labels.get("uuid", "")
    gpu = labels.get("gpu") or labels.get("index") or labels.get("ordinal") or uuid or "0"
    if instance := labels.get("gpu_i_id"):
        gpu += f"/mig{instance}"
    return gpu, labels.get("hostname") or labels.get("instance", ""), uuid


def _merge(points: dict[str, str], series: _Series, name: str) -> None:
    for time, value in _points(series):
        if points.setdefault(time, value) != value and not series.metric.keys() & {"gpu", "UUID"}:
            raise ColoError(
                f"several series of {name} have no gpu label; keep gpu and Hostname in the query"
            )


def _points(series: _Series) -> Iterator[tuple[str, str]]:
    for point in [series.value] if series.value else series.values:
        if not isinstance(point, list) or len(point) != 2:
            raise ColoError(f"{point!r:.40} is not a time and a value; save the answer again")
        yield json_text.cell(point[0]), json_text.cell(point[1])
