"""Taking a few samples from a large page, without holding up the event loop."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from slurm_colo.model import ColoError

MAX_SAMPLES = 4096
_SLICE_BYTES = 1 << 14
_SLICES_PER_TURN = 8
_MAX_HEAD_BYTES = 1024  # a sample's name and labels
_LABELS = r'[ \t]*\{[^"}\n]*(?:"[^"\\\n]*(?:\\.[^"\\\n]*)*"[^"}\n]*)*\}'
_NAME = re.compile(rb"\n([a-zA-Z_:][a-zA-Z0-9_:]{0,200})(?=[{ \t])")

Labels = frozenset[tuple[str, str]]


class Series(NamedTuple):
    name: str
    labels: Labels  # all but `le`
    edge: float | None


async def _slices(page: bytes) -> AsyncIterator[bytes]:
    """Runs of lines, each after a line break. Only an absurdly long line is cut."""
    page, start = b"\n" + page.removeprefix(b"\xef\xbb\xbf"), 0
    while start < len(page):
        for _ in range(_SLICES_PER_TURN):
            end = page.find(b"\n", start + _SLICE_BYTES)
            end = len(page) if end < 0 else end
            if start < end:
                yield page[start : min(end, start + 2 * _SLICE_BYTES)]
            start = end
        if start < len(page):
            await asyncio.sleep(0)


async def sample_names(page: bytes) -> frozenset[str]:
    names: set[bytes] = set()
    async for lines in _slices(page):
        names.update(_NAME.findall(lines))
        if len(names) > MAX_SAMPLES:
            break
        await asyncio.sleep(0)
    return frozenset(name.decode() for name in names)


class Picker:
    """Reads the samples with given names. A series's labels are parsed once, not on each page."""

    def __init__(self, names: frozenset[str]) -> None:
        choices = "|".join(map(re.escape, sorted(names)))
        self._line = re.compile(rf"\n((?:{choices})(?:{_LABELS})?)[ \t]+([^\s{{]{{1,64}})".encode())
        self._known: dict[bytes, Series | None] = {}

    async def pick(self, page: bytes) -> dict[Series, float]:
        values, known, lines_read = {}, {}, 0
        async for lines in _slices(page):
            for head, text in self._line.findall(lines):
                if (lines_read := lines_read + 1) > MAX_SAMPLES:
                    raise ColoError(
                        f"the latency metric has over {MAX_SAMPLES} series; "
                        "give it fewer labels or use `colo proxy`"
                    )
                if len(head) > _MAX_HEAD_BYTES:
                    continue
                if head in self._known:
                    series = known[head] = self._known[head]
                else:
                    series = known[head] = _parse(head)
                    await asyncio.sleep(0)
                if series and (value := _amount(text)) is not None:
                    values[series] = value
        self._known = known
        return values


def _parse(head: bytes) -> Series | None:
    try:
        (family,) = text_string_to_metric_families(head.decode(errors="replace") + " 0\n")
        (sample,) = family.samples
        labels = dict(sample.labels)
        edge = float(labels.pop("le")) if "le" in labels else None
    except (ValueError, IndexError):
        return None
    if edge is not None and not edge >= 0:
        return None
    return Series(sample.name, frozenset(labels.items()), edge)


def _amount(text: bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < 1e30 else None
