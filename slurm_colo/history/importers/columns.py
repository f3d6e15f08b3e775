"""What a column's name says about its content."""

import re
import unicodedata
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache

from slurm_colo.history.importers.cells import MEMORY_UNITS, PERCENT_UNITS, TIME_UNITS


class Kind(StrEnum):
    UTIL = "utilization"
    USED = "memory used"
    FREE = "memory free"
    TOTAL = "memory total"
    BANDWIDTH = "memory activity"
    TIME = "time"
    DATE = "date"
    INDEX = "GPU index"
    DEVICE = "GPU identifier"
    GROUP = "host or run"


@dataclass(frozen=True)
class Column:
    kind: Kind
    rank: int  # among columns of one kind, the lowest is read
    unit: str | None = None
    gpu: str | None = None  # set where each GPU has columns of its own
    own: bool = False


_GPU = "(?:gpus?|cuda|device)"
_MEM = "(?:mem|memory|vram|fb|framebuffer)"
_USED = "(?:used|usage|use|alloc|allocated)"
_BUSY = "(?:util|utili[sz]ation|usage|use|load|busy)"
# Patterns for a name's letters once its unit is taken off, best first, with the unit implied.
_NAMES = [
    (Kind.UTIL, "utilizationgpu|dcgmfidevgpuutil|gputl|nvidiagpudutycycle", "%"),
    (Kind.UTIL, f"(?:nvidiasmi)?(?:{_GPU}{_BUSY}|{_BUSY}gpu)(?:rate)?", None),
    (Kind.UTIL, "util|utili[sz]ation", None),
    (Kind.UTIL, f"(?:avg|mean|average){_GPU}{_BUSY}|{_GPU}{_BUSY}(?:avg|mean)", None),
    (Kind.UTIL, "(?:gpu)?sm(?:util|utili[sz]ation)?", "%"),
    (Kind.UTIL, "dcgmfiprofgrengineactive|gract", "fraction"),
    (Kind.USED, "dcgmfidevfbused|fbusd|fb", "mib"),
    (Kind.USED, "nvidiagpumemoryusedbytes", "bytes"),
    (Kind.USED, f"{_GPU}(?:{_MEM}{_USED}|{_USED}{_MEM})|{_USED}gpu{_MEM}|vram{_USED}?", None),
    (Kind.USED, f"(?:nvidiasmi)?{_MEM}{_USED}|{_USED}{_MEM}", None),
    (Kind.USED, f"(?:peak|max)?{_GPU}{_MEM}(?:peak|max)?", None),
    (Kind.USED, f"(?:peak|max)?{_MEM}", None),
    (Kind.FREE, "dcgmfidevfbfree|fbfre", "mib"),
    (Kind.FREE, f"{_GPU}?(?:{_MEM}free|free{_MEM})", None),
    (Kind.TOTAL, "dcgmfidevfbtotal|fbttl", "mib"),
    (Kind.TOTAL, f"(?:nvidiasmi)?{_GPU}?(?:{_MEM}total|total{_MEM})", None),
    (
        Kind.BANDWIDTH,
        f"utilizationmemory|mcutl|dcgmfidevmemcopyutil|{_GPU}?{_MEM}util(?:i[sz]ation)?",
        None,
    ),
    (Kind.TIME, "(?:unix|epoch)?(?:timestamp|datetime|ts)(?:utc|iso|unix)?", None),
    (Kind.TIME, "(?:unix|epoch|wall)?time(?:utc|iso|unix)?", None),
    (Kind.TIME, "elapsed(?:time)?|timeelapsed|runtime|relativetime(?:process|wall)?|t", None),
    (Kind.DATE, "date|day", None),
    (Kind.INDEX, f"{_GPU}(?:index|idx|id|no|num|number)|entity", None),
    (Kind.INDEX, "gpu|device|index|idx|id", None),
    (Kind.DEVICE, "(?:gpu)?(?:uuid|serial|(?:pci)?busid)", None),
    (Kind.GROUP, "host|hostname|node|nodename|instance|run|runid|job|jobid", None),
]
_UNITS = {
    Kind.UTIL: PERCENT_UNITS,
    Kind.USED: {*MEMORY_UNITS, *PERCENT_UNITS},
    Kind.FREE: MEMORY_UNITS,
    Kind.TOTAL: MEMORY_UNITS,
    Kind.BANDWIDTH: PERCENT_UNITS,
    Kind.TIME: TIME_UNITS,
}
_WANDB = re.compile(
    r"(?:(.*) - )?(?:system[./])?gpu\.(process\.)?(\d+)\.(gpu|memoryallocated(?:bytes)?)"
)
_WANDB_METRICS = {
    "gpu": (Kind.UTIL, 0, "%"),
    "memoryallocatedbytes": (Kind.USED, 0, "bytes"),
    "memoryallocated": (Kind.USED, 2, "%"),
}
_NUMBERED = re.compile(r"(.*gpu)[\W_]?(\d{1,3})(?!\d)(.*)|(gpu.*?)[\W_](\d{1,3})()")


@lru_cache(maxsize=4096)
def recognize(name: str) -> Column | None:
    if len(name) > 200:
        return None
    name = unicodedata.normalize("NFKC", name).strip(" \t\n#\"'")
    if match := _WANDB.fullmatch(name.lower()):
        run, process, index, metric = match.groups()
        kind, rank, unit = _WANDB_METRICS[metric]
        gpu = f"{run}/{index}" if run else index
        return Column(kind, rank + bool(process), unit, gpu, own=bool(process))
    if match := _NUMBERED.fullmatch(name.lower()):
        before, index, after = (part for part in match.groups() if part is not None)
        column = _recognize_plain(f"{before} {after}")
        return replace(column, gpu=str(int(index))) if column and column.kind in _UNITS else None
    return _recognize_plain(name)


def measures_gpu(column: Column | None) -> bool:
    return column is not None and column.kind in (Kind.UTIL, Kind.USED, Kind.FREE)


def _recognize_plain(name: str) -> Column | None:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", re.sub(r"([KMG]i) B", r"\1B", name))
    words = [word for word in re.findall(r"[^\W_]+|%", spaced.lower()) if word != "in"]
    if words[:1] == ["%"]:
        words = [*words[1:], "%"]
    if not words:
        return None
    if len(words) > 2 and any({*words[-2:]} <= {*_UNITS[k]} for k in (Kind.USED, Kind.TIME)):
        words.pop()  # the unit twice, as in gpu_util_pct (%)
    unit = words[-1]
    for rank, (kind, pattern, implied) in enumerate(_NAMES):
        if re.fullmatch(pattern, "".join(words)):
            is_nvidia_smi = name.lower().startswith("memory.")
            return Column(kind, rank, "mib" if is_nvidia_smi else implied)
        if unit in _UNITS.get(kind, ()) and re.fullmatch(pattern, "".join(words[:-1])):
            # A percentage of "memory" may be of its size or of its bandwidth.
            vague = unit in PERCENT_UNITS and not re.search(_USED, name.lower())
            return Column(Kind.BANDWIDTH if kind is Kind.USED and vague else kind, rank, unit)
    if words[:-1] == ["gpu"] and unit in PERCENT_UNITS:
        return Column(Kind.UTIL, len(_NAMES), unit)
    if words == [unit] and unit in ("seconds", "secs", "sec", "minutes"):
        return Column(Kind.TIME, len(_NAMES), unit)
    return None
