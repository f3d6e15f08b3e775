"""`colo history import`."""

import os
import re
import shlex
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from msgspec import Struct
from msgspec.structs import replace

from slurm_colo.cli.accounting import read_jobs, series_option
from slurm_colo.cli.columns import format_table
from slurm_colo.cli.common import json_option, print_json, size_mib, user_option, utf8
from slurm_colo.cli.history import display
from slurm_colo.config import HistorySettings, load_settings
from slurm_colo.history import export
from slurm_colo.history.importers import read_log
from slurm_colo.history.importers.log import Hints
from slurm_colo.history.importers.runs import choose, import_id, to_runs
from slurm_colo.history.importers.source import Source
from slurm_colo.history.remote import upload_runs
from slurm_colo.history.series import known_mean
from slurm_colo.model import ColoError, ProfileKey, Run, printable
from slurm_colo.placement.profile import RECENT_RUNS
from slurm_colo.slurm import sacct_rows
from slurm_colo.slurm.identity import INTERACTIVE

_SEEDS_A_USER = 500


class _Found(Struct):
    """What the file holds for one GPU."""

    gpu: str | None
    samples: int
    mean_util_pct: float | None
    peak_mem_mib: int | None


class _Import(Struct):
    found: list[_Found]
    runs: Iterable[Run]  # a backup is read while it is sent
    notes: list[str] = []
    count: int = 0  # of the runs, once they have been gone through, as is the next
    sized: bool = False

    def counted(self, list_each: bool) -> Iterator[Run]:
        for run in self.runs:
            self.count += 1
            self.sized |= run.peak_mem_mib is not None
            self.found += [_found(run)] if list_each else []
            yield run


def _found(run: Run) -> _Found:
    return _Found(None, len(run.util_pct), known_mean(run.util_pct), run.peak_mem_mib)


def _columns(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _seconds(text: str) -> float:
    if not 0.001 <= (seconds := float(text.removesuffix("s"))) <= 86400:
        raise click.BadParameter("give seconds between 0.001 and 86400")
    return seconds


@click.command("import")
@click.argument("file", type=click.Path(allow_dash=True, readable=False, path_type=Path))
@click.option("--profile", type=utf8, metavar="NAME", help="The name for sbatch --colo-profile.")
@click.option("--dry-run", is_flag=True, help="Only show what the file holds; needs no cluster.")
@click.option("--gpu", metavar="LIST", help="The job's GPUs, such as 0,1.  [default: those in use]")
@click.option(
    "--interval",
    "interval_s",
    type=_seconds,
    metavar="SECONDS",
    help="Time between samples.  [default: from the timestamps]",
)
@click.option(
    "--columns",
    type=_columns,
    metavar="LIST",
    help="Each column's name in order, such as time,util,-,memory.used; - skips one.",
)
@click.option(
    "--gpu-count",
    type=click.IntRange(1, 64),
    metavar="N",
    help="How many GPUs take turns in a log without an index.",
)
@click.option(
    "--gpu-mem",
    "gpu_mem_mib",
    type=size_mib,
    metavar="SIZE",
    help="The GPU's memory, such as 80G, for a log that has only the share used.",
)
@click.option("--util-unit", type=click.Choice(["percent", "fraction"]), help="Of utilization.")
@click.option(
    "--mem-unit",
    type=click.Choice(["bytes", "kib", "mib", "gib", "percent", "fraction"], case_sensitive=False),
    help="Of memory.",
)
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.")
@click.option("--skip-bad-lines", is_flag=True, help="Leave out damaged lines rather than stop.")
@series_option
@user_option
@json_option
def import_(
    file: Path,
    profile: str | None,
    dry_run: bool,
    gpu: str | None,
    series: Sequence[Path],
    uid: int | None,
    as_json: bool,
    **hints: Any,
) -> None:
    """Learn from a GPU log that you already have, or restore an export.

    Reads the output of nvidia-smi, dcgmi dmon, gpustat and nvitop, Prometheus JSON, Weights &
    Biases system metrics and plain CSV, up to 128 MiB. FILE may be gzipped, or - for stdin.
    The output of sacct seeds the history of each user in it.
    """
    if profile is not None:
        _check_profile(profile)
    key = ProfileKey(os.geteuid() if uid is None else uid, profile) if profile else None
    if export.is_export(file):
        result = _from_export(export.read_export(file), key, uid)
    else:
        try:
            source = Source.load(file)
            if sacct_rows.recognizes(source.head):
                result = _from_sacct(source, series, key, uid)
            elif series:
                raise ColoError("--series goes with sacct's output; name that file, or drop it")
            else:
                result = _from_source(source, key, uid, gpu, Hints(**hints), dry_run)
        except ColoError as error:
            raise ColoError(printable(f"{file}: {error}")) from error
    for note in result.notes:
        click.echo(f"colo: {printable(note)}", err=True)
    runs = result.counted(list_each=as_json and not result.found)
    new = 0 if dry_run else upload_runs(load_settings(), runs)
    deque(runs, maxlen=0)  # a dry run checks them all too
    if as_json:
        print_json({"runs": result.found, "notes": result.notes, "new_runs": new})
    else:
        _report(result, profile, None if dry_run else new)


def _check_profile(profile: str) -> None:
    if not 0 < len(profile.encode()) <= 200 or re.search(r"[\x00-\x1f\x7f]", profile):
        raise ColoError("sbatch would refuse that profile; use 1 to 200 printable bytes")


def _from_export(runs: Iterable[Run], key: ProfileKey | None, uid: int | None) -> _Import:
    if key:
        runs = (
            replace(run, key=key, source="import", run_id=import_id(key, run.run_id))
            for run in runs
        )
    elif uid is not None:
        runs = (replace(run, key=replace(run.key, uid=uid)) for run in runs)
    return _Import([], runs)


def _from_sacct(
    source: Source, series: Sequence[Path], key: ProfileKey | None, uid: int | None
) -> _Import:
    """Imported runs never expire, so only those that placement would look at are stored."""
    jobs, note = read_jobs(source.lines(), series)
    runs = [job.run for job in jobs]
    runs = [run for run in runs if run.peak_mem_mib is not None and uid in (None, run.key.uid)]
    found = [_found(run) for run in runs]
    kept: list[Run] = []
    counts: Counter[object] = Counter()
    for run in sorted(runs, key=lambda run: -run.started_s):
        program, user = (run.key.uid, run.key.script), run.key.uid
        nameless = not key and run.key.script.startswith(("(named) ", INTERACTIVE))
        room = counts[program] < RECENT_RUNS and counts[user] < _SEEDS_A_USER
        if room and not nameless and run.duration_s >= HistorySettings().min_run_s:
            counts.update([program, user])
            kept.append(run)
    notes = [note]
    if len(kept) < len(runs):
        notes.append(
            f"not stored: {len(runs) - len(kept):,} run(s) that were short, or older than their "
            "script's latest, or whose script is not known from sacct's SubmitLine and WorkDir"
        )
    return _Import(found, _from_export(kept, key, None).runs, notes)


def _from_source(
    source: Source,
    key: ProfileKey | None,
    uid: int | None,
    gpu: str | None,
    hints: Hints,
    dry_run: bool,
) -> _Import:
    if export.FORMAT in "".join(source.head[:1])[:80]:  # through a pipe, or saved by an editor
        return _from_export(export.parse_export(source.lines()), key, uid)
    if not key and not dry_run:
        raise ColoError("a log needs a name; add --profile NAME, for sbatch --colo-profile=NAME")
    log = read_log(source, hints)
    found = [_Found(t.gpu, len(t.util_pct), t.mean_util_pct, t.peak_mem_mib) for t in log.traces]
    chosen = choose(log, _columns(gpu) if gpu else ())
    try:
        runs = to_runs(chosen, source, key or ProfileKey(0, "unnamed"), hints)
    except ColoError as error:
        if not dry_run:
            raise
        return _Import(found, [], [*log.notes, f"it cannot be stored like this: {error}"])
    return _Import(found, runs, log.notes)


def _report(result: _Import, profile: str | None, new: int | None) -> None:
    rows = [
        [f.gpu, str(f.samples), display.percent(f.mean_util_pct), display.size(f.peak_mem_mib)]
        for f in result.found
        if f.gpu is not None
    ]
    if rows:
        click.echo(format_table([["GPU", "SAMPLES", "UTIL", "MEMORY"], *rows], figures=False))
    count = result.count
    if new is None:
        click.echo(f"Dry run: {count} run(s) would be stored.")
        return
    click.echo(
        f"Stored {count} run(s)" + (f", {count - new} there before." if new < count else ".")
    )
    if profile:
        options = f"--colo --colo-profile={printable(shlex.quote(profile))}"
        if not result.sized:
            options += " --colo-mem=SIZE"
        click.echo(f"Submit with: sbatch {options} ...")
