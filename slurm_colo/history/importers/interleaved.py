"""Separates GPUs that take turns in a log that doesn't say which is which."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from slurm_colo.history.importers.layout import MAX_GPUS_IN_HOST
from slurm_colo.history.importers.log import Floats, Hints, Trace
from slurm_colo.model import ColoError

Positions = NDArray[np.intp]

_ADVICE = "add --gpu-count N, the number of GPUs that the log lists in turn (1 for a single GPU)"
_LONGEST_QUERY_S = 0.5  # between two GPUs of one round


def split_turns(
    trace: Trace, header_at: Sequence[int], hints: Hints, notes: list[str]
) -> list[Trace]:
    rows = len(trace.util_pct)
    if trace.time_s is None:
        starts = _rounds_by_header(header_at, rows)
    else:
        starts = _rounds_by_time(trace.time_s, hints)
    count = hints.gpu_count or _count(trace, starts, notes)
    turn = _turns(starts, rows, count)
    if dropped := int((turn < 0).sum()):
        notes.append(f"left out {dropped} row(s) of rounds that don't list all {count} GPUs")
    return [
        Trace(
            "/".join(filter(None, (trace.gpu, str(gpu)))),
            trace.util_pct[mine],
            trace.mem_mib[mine],
            None if trace.time_s is None else trace.time_s[mine],
        )
        for gpu in range(min(count, rows))
        if (mine := turn == gpu).any()
    ]


def _rounds_by_header(header_at: Sequence[int], rows: int) -> Positions | None:
    """A loop around nvidia-smi repeats the header before each round."""
    starts = np.unique([0, *header_at])
    starts = starts[starts < rows]
    is_loop = len(starts) > 1 and np.median(np.diff(starts)) <= MAX_GPUS_IN_HOST
    return starts if is_loop else None


def _rounds_by_time(time_s: Floats, hints: Hints) -> Positions | None:
    """One round's rows are moments apart, and then the logger sleeps."""
    gaps = np.abs(np.diff(time_s))
    if not gaps.size:
        return None
    if not (time_s % 60).any() and (gaps == 0).any():
        if hints.gpu_count:
            return None
        raise ColoError(f"rows share times that have no seconds; {_ADVICE}, and --interval")
    if len(time_s) <= MAX_GPUS_IN_HOST and gaps.mean() < 0.008:
        return np.array([0])  # a single round
    sleeps = [np.quantile(gaps, 0.95, method="lower")]
    if len(gaps) < 4 * MAX_GPUS_IN_HOST:  # too few rounds to show in a quantile
        sleeps.append(gaps.max())
    for sleep_s in sleeps:
        if np.mean(gaps < min(sleep_s / 3, _LONGEST_QUERY_S)) >= 0.4:
            return np.flatnonzero(np.r_[True, gaps > sleep_s / 2])
    return None


def _count(trace: Trace, starts: Positions | None, notes: list[str]) -> int:
    if starts is None:
        if trace.time_s is None and len(trace.util_pct) > 1:
            _check_single(trace.mem_mib)
            notes.append("no GPU index or time: read as one GPU; if several, add --gpu-count")
        return 1
    sizes = np.diff(starts, append=len(trace.util_pct))
    count = int(np.bincount(sizes, weights=sizes).argmax())
    inner = sizes[:-1]
    if count > MAX_GPUS_IN_HOST or inner[inner != count].sum() > 0.25 * sizes.sum():
        raise ColoError(f"it has no GPU index, and its rows come in uneven groups; {_ADVICE}")
    if count > 1:
        notes.append(
            f"no GPU index: rows come in groups of {count}, read as {count} GPUs; "
            "if not, add --gpu-count"
        )
    return count


def _check_single(mem_mib: Floats) -> None:
    """A GPU's memory is steady, so a short cycle in it betrays several GPUs."""
    memory = np.nan_to_num(mem_mib[:10_000])
    step = np.abs(np.diff(memory)).mean()
    for count in range(2, min(MAX_GPUS_IN_HOST, len(memory) // 3) + 1):
        if np.abs(memory[count:] - memory[:-count]).mean() < step / 5:
            raise ColoError(
                f"it has no GPU index, and memory repeats every {count} rows; {_ADVICE}"
            )


def _turns(starts: Positions | None, rows: int, count: int) -> Positions:
    """Each row's GPU, or -1 around a lost row, where nobody can tell."""
    position = np.arange(rows)
    if starts is None:
        return position % count
    # A busy driver stalls in mid-round, so count from the rounds that are plainly whole.
    whole = starts[np.diff(starts, append=rows) == count]
    if len(whole) * count < rows / 4:
        return position % count  # the rounds that were found are not those of --gpu-count
    before = np.searchsorted(whole, position, side="right") - 1
    offset = position - whole[np.maximum(before, 0)]
    in_step = np.r_[np.diff(whole) % count == 0, True]
    return np.where((offset < count) | in_step[before], offset % count, -1)
