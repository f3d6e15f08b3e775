"""Reads the GPU logs that people already have.

Each format's module turns a file into a `Table` of text. `table.read_table` gives that its meaning.
"""

from slurm_colo.history.importers import (
    blocks,
    delimited,
    dmon,
    gpustat,
    json_text,
    prometheus,
    records,
    smi_table,
    smi_xml,
)
from slurm_colo.history.importers.log import Hints, Log, Table
from slurm_colo.history.importers.source import Source
from slurm_colo.history.importers.table import read_table


def read_log(source: Source, hints: Hints) -> Log:
    table = _table(source, hints)
    return Log(read_table(table, hints), table.notes)


def _table(source: Source, hints: Hints) -> Table:
    if json_text.recognizes(source):
        return gpustat.read_json(source) or prometheus.read(source, hints) or records.read(source)
    readers = smi_xml.read, smi_table.read, gpustat.read, blocks.read
    for read in () if hints.columns else readers:
        if table := read(source):
            return table
    return dmon.read(source, hints) or delimited.read(source, hints)
