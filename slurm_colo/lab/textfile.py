"""Opens a table's file as people save it: gzipped or not, in UTF-8 or UTF-16."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slurm_colo.model import ColoError


@contextmanager
def open_text(path: Path, step: str) -> Iterator[io.TextIOWrapper]:
    """Lines keep their ends, as the csv module wants. `step` is the advice if it cannot be read."""
    try:
        with path.open("rb") as file:
            raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            # Escapes keep names in a legacy encoding distinct, and equal from file to file.
            encoding = "utf-16" if utf16 else "utf-8-sig"
            yield io.TextIOWrapper(raw, encoding, "backslashreplace", newline="")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ColoError(f"cannot read {path} ({cause}); {step}") from error
