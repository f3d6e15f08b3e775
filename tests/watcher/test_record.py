"""The file from which a watcher takes over a running job."""

import msgspec

from slurm_colo.watcher.jobs import record as parts
from slurm_colo.watcher.jobs.record import Record


def test_no_two_parts_store_a_field_under_one_name():
    outer = {field.name: field.type for field in msgspec.structs.fields(Record)}
    inner = [name for part in parts._PARTS for name in outer.pop(part).__struct_encode_fields__]
    assert len({*outer, *inner}) == len(outer) + len(inner)
