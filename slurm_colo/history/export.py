"""The export format: JSON Lines with a heading, a run on each line, and their count."""

import codecs
import gzip
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO, Literal

import msgspec
from msgspec import Struct

from slurm_colo.history.series import MAX_SAMPLES
from slurm_colo.model import ColoError, Run

FORMAT = "slurm-colo-history"
VERSION = 1
_MAX_LINE = 1 << 20
_MAX_TEXT_BYTES = 8192
_MAX_DURATION_S = 400 * 86400
_MAX_UNIX_S = 1e10
_SHARED_SAMPLES = 2**14

_File = IO[bytes] | gzip.GzipFile


class _Heading(Struct):
    format: str
    version: int


class _Ending(Struct, forbid_unknown_fields=True):
    runs: int  # shows that nothing was cut off


def write_export(runs: Iterable[Run], file: _File) -> int:
    file.write(msgspec.json.encode(_Heading(FORMAT, VERSION)) + b"\n")
    count = 0
    for run in runs:
        file.write(msgspec.json.encode(run) + b"\n")
        count += 1
    file.write(msgspec.json.encode(_Ending(count)) + b"\n")
    return count


def save_export(runs: Iterable[Run], path: Path) -> int:
    """Write a file that only its owner can read. An older one stays until this one is whole."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as file:
                return write_export(runs, file)
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.touch(0o600)
            with _open(draft, "wb") as packed:
                count = write_export(runs, packed)
            draft.replace(path)
    except OSError as error:
        raise ColoError(f"cannot write {path} ({error.strerror}); choose another place") from error
    return count


def is_export(path: Path) -> bool:
    try:
        if not path.is_file():  # looking into a pipe would use it up
            return False
        with _open(path) as file:
            return FORMAT.encode() in file.read(80)
    except (OSError, EOFError, zlib.error):
        return False


def read_export(path: Path) -> Iterator[Run]:
    """A file that was cut off raises only after its last run."""
    try:
        with _open(path) as file:
            lines = iter(lambda: file.readline(_MAX_LINE), b"")
            yield from parse_export(line.removeprefix(codecs.BOM_UTF8) for line in lines)
    except (OSError, EOFError, zlib.error) as error:
        raise ColoError(f"cannot read {path} ({error}); name a `colo history export`") from error
    except ColoError as error:
        raise ColoError(f"{path}: {error}") from error


def parse_export(lines: Iterable[bytes | str]) -> Iterator[Run]:
    shared = lru_cache(_SHARED_SAMPLES)(_same)  # one object for equal samples saves memory
    number, count, expected, is_open = 0, 0, 0, False
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = msgspec.json.decode(line, type=dict)
            if not is_open:
                _check_heading(msgspec.convert(record, _Heading))
                is_open = True
            elif "runs" in record:
                expected += msgspec.convert(record, _Ending).runs
                is_open = False
            else:
                check_run(run := msgspec.convert(record, Run))
                run.util_pct[:] = map(shared, run.util_pct)
                count += 1
                yield run
        except (ValueError, RecursionError) as error:
            raise ColoError(
                f"line {number}: {error}; make it with `colo history export`"
            ) from error
        except ColoError as error:
            raise ColoError(f"line {number}: {error}") from error
    if is_open or not number or count != expected:
        raise ColoError(
            f'it has {count} runs, and no last line {{"runs":{count}}} to confirm that '
            "none is missing; export again, or write that line"
        )


def _same(sample: float | None) -> float | None:
    return sample


def check_run(run: Run) -> None:
    """Refuse what no GPU job could have produced."""
    key = run.key
    text = "".join((run.run_id, key.script, key.arguments, key.gpu_model, run.job_id or ""))
    sizes = (run.peak_mem_mib or 0, run.out_of_memory_mib or 0, run.gpus)
    spans = (run.duration_s, run.interval_s * max(1, len(run.util_pct)))
    checks = {
        "an empty id or name": run.run_id and key.script,
        f"over {_MAX_TEXT_BYTES} bytes of names": len(text.encode(errors="replace"))
        <= _MAX_TEXT_BYTES,
        f"over {MAX_SAMPLES} samples": len(run.util_pct) <= MAX_SAMPLES,
        "an impossible uid": 0 <= key.uid < 2**32,
        "an impossible size": all(0 <= size < 2**31 for size in sizes) and run.gpus,
        "an impossible date": all(
            0 <= s < _MAX_UNIX_S for s in (run.started_s, run.submitted_s or 0)
        ),
        "an impossible duration": all(0 <= s < _MAX_DURATION_S for s in spans)
        and run.interval_s > 1e-4,
    }
    for fault, is_sound in checks.items():
        if not is_sound:
            raise ColoError(f"run {run.run_id[:40]!r} has {fault}; correct it or leave it out")


def _check_heading(heading: _Heading) -> None:
    if heading.format != FORMAT:
        raise ColoError("it is not a history export; make one with `colo history export`")
    if heading.version > VERSION:
        raise ColoError(
            f"it has format version {heading.version}, and this release reads up to {VERSION}; "
            "upgrade slurm-colo"
        )


def _open(path: Path, mode: Literal["rb", "wb"] = "rb") -> _File:
    return gzip.open(path, mode) if path.suffix == ".gz" else path.open(mode)
