"""From a log's traces to the runs of a profile."""

import hashlib
from collections.abc import Sequence

import numpy as np

from slurm_colo.history.importers.clock import EARLIEST_UNIX_S
from slurm_colo.history.importers.log import Floats, Hints, Log, Trace
from slurm_colo.history.importers.source import Source
from slurm_colo.history.series import thin
from slurm_colo.model import ColoError, ProfileKey, Run

_IDLE_PCT = 1.0
_LONGEST_GAP = 20  # in samples; a longer silence is the logger being off, and is closed up


def choose(log: Log, wanted: Sequence[str]) -> Log:
    """The GPUs that stand for the job. nvidia-smi logs the whole node, used or not."""
    names = [trace.gpu for trace in log.traces]
    if missing := set(wanted) - set(names):
        raise ColoError(f"it has no GPU {min(missing)}; give --gpu one of {', '.join(names):.200}")
    if wanted:
        return Log([trace for trace in log.traces if trace.gpu in wanted], log.notes)
    own = [trace for trace in log.traces if trace.own]
    busy = [trace for trace in log.traces if (trace.mean_util_pct or 0) >= _IDLE_PCT]
    most_mib = max((trace.peak_mem_mib or 0 for trace in busy), default=0)
    # An idle GPU that holds the most memory may be the job's, and decides the room it needs.
    full = [trace for trace in log.traces if (trace.peak_mem_mib or 0) > max(most_mib, 1024)]
    kept = {trace.gpu for trace in own or busy + full or log.traces}
    if left := [name for name in names if name not in kept]:
        reason = "the logged program did not use" if own else "was idle"
        log.notes.append(f"not stored: GPU {', '.join(left):.200}, which {reason}; see --gpu")
    if len(kept) > 1 and not own:
        log.notes.append(f"{len(kept)} GPUs count as this job's; if some are not, pick with --gpu")
    return Log([trace for trace in log.traces if trace.gpu in kept], log.notes)


def to_runs(log: Log, source: Source, key: ProfileKey, hints: Hints) -> list[Run]:
    known = [t for t in log.traces if t.mean_util_pct is not None or t.peak_mem_mib is not None]
    if not known:
        raise ColoError(
            "every reading in it is unknown, as utilization is under MIG, so there is nothing to "
            "store; log memory too, or submit with --colo-util and --colo-mem"
        )
    runs = [_to_run(trace, len(known), source, key, hints) for trace in known]
    if (empty := _empty_share(known[0])) > 0.25:
        log.notes.append(
            f"GPU {known[0].gpu} was empty for {empty:.0%} of the log, so the job will look "
            "lighter than it is; keep only the lines from while it ran"
        )
    if hints.interval_s and known[0].time_s is not None and np.ptp(known[0].time_s):
        log.notes.append(f"--interval {hints.interval_s:g} overrides the log's own times")
    return runs


def import_id(key: ProfileKey, origin: str) -> str:
    """The same for the same data under the same name, so that it is stored once."""
    return "import-" + hashlib.sha256(ascii((key.script, origin)).encode()).hexdigest()[:12]


def _to_run(trace: Trace, gpus: int, source: Source, key: ProfileKey, hints: Hints) -> Run:
    util_pct, interval_s = _evenly_spaced(trace, hints)
    duration_s = interval_s * len(util_pct)
    started_s = 0.0 if trace.time_s is None else float(trace.time_s.min())
    if not EARLIEST_UNIX_S < started_s < 4 * EARLIEST_UNIX_S:
        started_s = max(0.0, source.modified_s - duration_s)
    run = Run(
        run_id=import_id(key, source.digest + trace.gpu),
        key=key,
        started_s=started_s,
        duration_s=duration_s,
        interval_s=interval_s,
        util_pct=[value if value >= 0 else None for value in map(float, util_pct)],
        peak_mem_mib=trace.peak_mem_mib,
        source="import",
        gpus=gpus,
    )
    return thin(run)


def _empty_share(trace: Trace) -> float:
    empty_mib = min(500, (trace.peak_mem_mib or 0) / 10)
    return float(np.mean((trace.util_pct == 0) & (trace.mem_mib < empty_mib)))


def _evenly_spaced(trace: Trace, hints: Hints) -> tuple[Floats, float]:
    """The samples in order of time, with unknowns where some are missing, and their spacing."""
    util_pct, gaps = trace.util_pct, np.zeros(0)
    if trace.time_s is not None:
        order = np.argsort(trace.time_s, kind="stable")
        util_pct, gaps = util_pct[order], np.diff(trace.time_s[order])
    if hints.interval_s:
        return util_pct, hints.interval_s
    if not gaps.any():
        raise ColoError(
            "it doesn't say how far apart its samples are; "
            "add --interval SECONDS (1 for dmon, unless it ran with -d)"
        )
    usual_s = np.quantile(gaps[gaps > 0], 0.75, method="lower")
    silent = gaps > 2.5 * usual_s
    interval_s = float(gaps[~silent].mean())
    missing = np.minimum(np.rint(gaps[silent] / interval_s) - 1, _LONGEST_GAP).astype(np.intp)
    return np.insert(util_pct, np.repeat(np.flatnonzero(silent) + 1, missing), np.nan), interval_s
