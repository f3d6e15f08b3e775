"""The history as tables for a terminal."""

import pwd
import time
from itertools import groupby

from slurm_colo.cli.columns import format_table
from slurm_colo.cli.sparkline import sparkline
from slurm_colo.history.remote import Summary
from slurm_colo.model import ProfileKey, Run, format_size, printable
from slurm_colo.placement.profile import mean_load_pct


def summary_table(summaries: list[Summary], with_user: bool) -> str:
    rows = [["USER", "RUNS", "UTIL", "MEMORY", "LAST RUN", "GPU", "NAME"]]
    rows += [
        [
            user_name(each.key.uid),
            str(each.runs),
            percent(each.mean_util_pct),
            size(each.peak_mem_mib),
            _date(each.last_started_s),
            each.key.gpu_model or "any",
            _name(each.key),
        ]
        for each in summaries
    ]
    return format_table([row if with_user else row[1:] for row in rows], figures=False)


def run_tables(runs: list[Run], ascii_only: bool) -> str:
    """A table for each key."""
    keys = list(dict.fromkeys(run.key for run in runs))
    tables = []
    for key, group in groupby(sorted(runs, key=lambda r: keys.index(r.key)), lambda r: r.key):
        rows = [["RUN", "STARTED", "LENGTH", "UTIL", "MEMORY", "OVER TIME", ""]]
        rows += [_run_row(run, ascii_only) for run in group]
        title = f"{_name(key)} ({user_name(key.uid)}, on {key.gpu_model or 'any GPU'})"
        tables.append(f"{printable(title)}\n{format_table(rows, figures=False)}")
    return "\n\n".join(tables)


def percent(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.0f}%"


def size(mib: int | None) -> str:
    return "unknown" if mib is None else format_size(mib)


def _run_row(run: Run, ascii_only: bool) -> list[str]:
    minutes, seconds = divmod(round(run.duration_s), 60)
    room_mib = run.out_of_memory_mib
    return [
        run.job_id or run.run_id,
        _date(run.started_s),
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02}",
        percent(mean_load_pct(run)),
        size(run.peak_mem_mib),
        sparkline(run.util_pct, ascii_only),
        "" if room_mib is None else f"ran out of memory in {format_size(room_mib)}",
    ]


def _name(key: ProfileKey) -> str:
    return f"{key.script}  {key.arguments}".rstrip()


def _date(unix_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(unix_s))


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
