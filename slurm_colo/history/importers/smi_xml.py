"""The documents of `nvidia-smi -q -x`, one after another."""

import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from slurm_colo.history.importers.delimited import MAX_LINE
from slurm_colo.history.importers.log import Row, Table
from slurm_colo.history.importers.smi_table import NAMES
from slurm_colo.history.importers.source import Source
from slurm_colo.model import ColoError

_FRAME = re.compile(r"<\?xml[^>]*>|<!DOCTYPE[^>]*>|</?nvidia_smi_log>")
_READINGS = "utilization/gpu_util", "fb_memory_usage/used"


def read(source: Source) -> Table | None:
    if any("<nvidia_smi_log>" in line for line in source.head):
        return Table(NAMES, _rows(source))
    return None


def _rows(source: Source) -> Iterator[Row]:
    """All go under one root that is never closed, so a last one that is cut off does no harm."""
    parser: Any = ElementTree.XMLPullParser()
    parser.feed("<log>")
    stamp, index = "", 0
    for number, line in enumerate(source.lines(MAX_LINE), 1):
        try:
            parser.feed(_FRAME.sub("", line))
            elements = [element for _, element in parser.read_events()]
        except ElementTree.ParseError as error:
            if not line.endswith("\n"):
                return
            raise ColoError(
                f"line {number}: broken XML; cut the file before its document"
            ) from error
        for element in elements:
            if element.tag == "timestamp" and ":" in (element.text or ""):
                stamp, index = element.text, 0
            elif element.tag == "gpu":
                yield number, [stamp, str(index), *(element.findtext(e, "") for e in _READINGS)]
                element.clear()
                index += 1
