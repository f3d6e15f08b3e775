"""A file's text, whatever its compression, encoding and line ends."""

import codecs
import gzip
import hashlib
import io
import re
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO

from slurm_colo.model import ColoError

MAX_MIB = 128
_MAX_BYTES = MAX_MIB << 20
_HEAD_LINES = 300
_MAX_HEAD_LINE = 100_000
_NOISE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\0\x1a\ufeff]")  # colours; what crashes and cat leave
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "it is a workbook or an archive; save the table as CSV",
    (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "it is compressed, and not with gzip; unpack it",
    (b"PAR1",): "it is a Parquet file; save the table as CSV",
    (b":W&B",): "it is Weights & Biases' binary log; save the run's system metrics with "
    "wandb.Api().run(PATH).history(stream='events').to_csv(FILE)",
}


class Source:
    def __init__(self, data: bytes, modified_s: float) -> None:
        for marks, advice in _NOT_TEXT.items():
            if data.startswith(marks):
                raise ColoError(advice)
        self.modified_s = modified_s
        self._data = data
        self._encoding = _encoding(data[:65536])

    @classmethod
    def load(cls, path: Path) -> "Source":
        """Read a file, a pipe, or standard input if the path is `-`."""
        try:
            stat = None if str(path) == "-" else path.stat()
            _check_size(stat.st_size if stat else 0)
            with path.open("rb") if stat else nullcontext(sys.stdin.buffer) as file:
                data = _read(file)
            if data.startswith(b"\x1f\x8b"):
                data = _read(gzip.GzipFile(fileobj=io.BytesIO(data)))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ColoError("its gzip data is damaged; unpack what is left with zcat") from error
        except OSError as error:
            raise ColoError(f"cannot read it ({error.strerror}); name a log file") from error
        return cls(data, stat.st_mtime if stat else time.time())

    def lines(self, limit: int = _MAX_BYTES) -> Iterator[str]:
        """Each line with its end. A line over the limit comes in pieces."""
        text = io.TextIOWrapper(io.BytesIO(self._data), self._encoding, errors="replace")
        while line := text.readline(limit):
            noisy = not line.isascii() or "\x1b" in line or "\0" in line or "\x1a" in line
            yield _NOISE.sub("", line) if noisy else line

    @cached_property
    def head(self) -> list[str]:
        return list(islice(self.lines(_MAX_HEAD_LINE), _HEAD_LINES))

    @property
    def may_be_cut(self) -> bool:
        return not self._data.rstrip(b"\0").endswith((b"\n", b"\r"))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._data).hexdigest()


def _read(file: IO[bytes] | gzip.GzipFile) -> bytes:
    data = file.read(_MAX_BYTES + 1)
    _check_size(len(data))
    return data


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise ColoError(
            f"it is larger than {MAX_MIB} MiB; import a part, such as "
            f"`head -c {MAX_MIB}M FILE | colo history import - --profile NAME`"
        )


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if re.match(rb"(?:[^\0]\0){4}", start):
        return "utf-16-le"
    if re.match(rb"(?:\0[^\0]){4}", start):
        return "utf-16-be"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"  # names and numbers are ASCII in every legacy code page
    return "utf-8"
