"""From a file's bytes to its text, and what separates its columns."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

READ_ERRORS = OSError, EOFError, zlib.error
_UNICODE = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"
_START_BYTES = 65536
_START_CHARS = 16384


def unpacked(file: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """To read a file of any size line by line. It may raise READ_ERRORS."""
    with path.open("rb") as file:
        raw = unpacked(file)
        # Escapes keep names in a legacy encoding distinct, and equal from file to file.
        encoding = encoding_of(raw.peek(4), otherwise="utf-8-sig")
        yield io.TextIOWrapper(raw, encoding, "backslashreplace", newline="")


def encoding_of(data: bytes, otherwise: str) -> str:
    """The form of Unicode that the data starts in. No code page is guessed: the caller names it."""
    import chardet  # takes 40 ms, which commands that read no file should not pay

    # A crash or a log rotation leaves runs of zeros, which would make the text look binary.
    found = chardet.detect(
        data[: 2 * _START_BYTES].replace(bytes(4), b""),
        max_bytes=_START_BYTES,
        include_encodings=[*_UNICODE, otherwise],
        no_match_encoding=otherwise,
    )
    return found["encoding"] or "utf-8"


def delimiter_of(top: Iterable[str]) -> str | None:
    """Of a table that starts with these lines. None if it has none."""
    import clevercsv  # takes 100 ms. A title above the header misleads csv.Sniffer, but not this

    start = "".join(top)[:_START_CHARS].replace("\0", "")  # which it refuses
    dialect = clevercsv.Detector().detect(start, delimiters=[",", ";", "\t", "|"])
    return (dialect and dialect.delimiter) or None
