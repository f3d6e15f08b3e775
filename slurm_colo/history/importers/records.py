"""JSON records with a key for each metric, as in Weights & Biases' system metrics."""

from collections.abc import Iterator
from typing import Any

from slurm_colo.history.importers import json_text
from slurm_colo.history.importers.columns import measures_gpu, recognize
from slurm_colo.history.importers.log import Table
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError

_MAX_KEYS = 4096


def read(source: Source) -> Table:
    notes: list[str] = []
    keys: dict[str, Any] = {}
    for record in _records(source, notes):  # a metric may first appear in any record
        keys |= record
        if len(keys) > _MAX_KEYS:
            raise ColoError(f"its records have more than {_MAX_KEYS} keys; keep the GPUs' only")
    names = [key for key in keys if recognize(key)]
    if not any(measures_gpu(recognize(name)) for name in names):
        raise ColoError(
            "its JSON has no GPU metrics, such as system.gpu.0.gpu or DCGM_FI_DEV_GPU_UTIL; from "
            "Weights & Biases save run.history(stream='events'), from Prometheus a query_range"
        )
    rows = ([json_text.cell(record.get(name)) for name in names] for record in _records(source, []))
    return Table(names, enumerate(rows, 1), row_word="record", notes=notes)


def _records(source: Source, notes: list[str]) -> Iterator[dict[str, Any]]:
    return (value for value in json_text.values(source, notes) if isinstance(value, dict))
