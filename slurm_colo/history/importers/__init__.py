"""Reads the GPU logs that people already have.

Each format's module turns a file into a `Table` of text. `table.read_table` gives that its meaning.
"""

from slurm_colo.history.importers import delimited, dmon, json_text, prometheus, records
from slurm_colo.history.importers.log import Hints, Log, Table
from slurm_colo.history.importers.source import Source
from slurm_colo.history.importers.table import read_table


def read_log(source: Source, hints: Hints) -> Log:
    table = _table(source, hints)
    return Log(read_table(table, hints), table.notes)


def _table(source: Source, hints: Hints) -> Table:
    if json_text.recognizes(source):
        return prometheus.read(source, hints) or records.read(source)
    return dmon.read(source, hints) or delimited.read(source, hints)
