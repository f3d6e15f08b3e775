"""A file's text, whatever its compression, encoding and line ends."""

import hashlib
import io
import re
import sys
import time
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from slurm_colo.model import ColoError
from slurm_colo.tables.text import READ_ERRORS, encoding_of, unpacked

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
        # Names and numbers are ASCII in every legacy code page, so any one of them will do.
        self._encoding = encoding_of(data, otherwise="cp1252")

    @classmethod
    def load(cls, path: Path) -> "Source":
        """Read a file, a pipe, or standard input if the path is `-`."""
        try:
            stat = None if str(path) == "-" else path.stat()
            _check_size(stat.st_size if stat else 0)
            raw: Any = path.open("rb") if stat else sys.stdin.buffer
            with io.BufferedReader(raw) as file:
                data = unpacked(file).read(_MAX_BYTES + 1)
        except READ_ERRORS as error:
            if cause := getattr(error, "strerror", None):
                raise ColoError(f"cannot read it ({cause}); name a log file") from error
            raise ColoError("its gzip data is damaged; unpack what is left with zcat") from error
        _check_size(len(data))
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


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise ColoError(
            f"it is larger than {MAX_MIB} MiB; import a part, such as "
            f"`head -c {MAX_MIB}M FILE | colo history import - --profile NAME`"
        )
