"""Jobs that have run, with their use of GPUs, from Slurm's accounting.

For each step Slurm keeps each task's highest reading, summed over the task's GPUs. So a load from
here is a peak, not a mean. Where Slurm cannot measure, as on MIG, it writes zeros.
"""

import math
import pwd
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

from slurm_colo.model import ColoError, ProfileKey, Run
from slurm_colo.slurm import records
from slurm_colo.slurm.identity import INTERACTIVE, identify
from slurm_colo.slurm.sacct_rows import COMMAND, Row, rows
from slurm_colo.tables.dates import unix_times

_ID = re.compile(r"(\d+(?:[_+]\d+)?)(?:[.,](\S+))?")
_SPAN = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_GPUS = re.compile(r"(?:^|,)gres/gpu(?::([^=,]+))?=(\d{1,9})(?=,|$)")
_USAGE = re.compile(r"gres/gpu(mem|util)=(\d{1,15}(?:\.\d+)?)([KMGT]?)(?=,|$)")
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_FLAG = re.compile(  # sbatch's options that take no word after them
    r"-[HkOQsvW]|-\w.+|--[\w-]+=.*|--(?:colo|contiguous|exclusive|get-user-env|hold|ignore-pbs|nice"
    r"|no-kill|(?:no-)?requeue|overcommit|oversubscribe|parsable|propagate|quiet|reboot|spread-job"
    r"|use-min-nodes|verbose|wait)"
)
_NO_TIME = "", "Unknown", "None"


class Accounted(NamedTuple):
    run: Run
    raw_id: str
    gpu_type: str  # Slurm's name for the GPUs' model, or ""


class _Step(NamedTuple):
    start: str
    elapsed_s: float
    util_pct: float | None  # summed over its GPUs, as is the next
    total_mib: float
    most_mib: float  # on any one


@dataclass(slots=True)
class _Job:
    job_id: str
    raw_id: str
    key: ProfileKey
    start: str
    ends: bool  # `start` is really its end
    elapsed_s: float
    gpus: int
    gpu_type: str
    from_step: bool  # its own line has not been seen
    steps: list[_Step] = field(default_factory=list)


def read(lines: Iterable[str], uid: int) -> tuple[list[Accounted], Counter[str]]:
    """Each run of each job that had GPUs, and how many were left out, by why.

    `uid` is for a listing that names no user.
    """
    left_out = Counter[str]()
    faults: list[str] = []

    def unreadable(text: str) -> None:
        faults.extend([] if faults else [text[:60]])
        left_out[f"that cannot be read, such as {faults[0]!r}"] += 1

    jobs = _jobs(rows(lines, unreadable), uid, left_out)
    times_s = unix_times({job.start for job in jobs} - {*_NO_TIME})
    found = []
    while jobs:  # each is let go as its run is made
        job = jobs.pop()
        if job.elapsed_s == 0:
            left_out["that did not run for a second"] += 1
        elif math.isnan(job.elapsed_s):
            unreadable(f"job {job.job_id}'s Elapsed, which is no plain number")
        elif job.start not in times_s and job.start not in _NO_TIME:
            unreadable(f"job {job.job_id}'s time {job.start}")
        else:
            started_s = max(times_s.get(job.start, 0) - job.elapsed_s * job.ends, 0)
            found.append(Accounted(_run(job, started_s), job.raw_id, job.gpu_type))
    if not found:
        why = "".join(f" but {count:,} {words}" for words, count in left_out.most_common(1))
        raise ColoError(f"it lists no job that ran on GPUs{why}; make it with `{COMMAND}`")
    return found[::-1], left_out


def _jobs(listing: Iterable[Row], uid: int, left_out: Counter[str]) -> list[_Job]:
    """A requeued job is listed again for each run, and its steps follow it."""
    jobs: list[_Job] = []
    latest: dict[str, _Job] = {}
    for row in listing:
        gpus, gpu_type = _gpus(held := row.get("alloctres", ""))
        if not (match := _ID.fullmatch(row["jobid"])):
            left_out["with a JobID that cannot be read"] += gpus > 0 and "[" not in row["jobid"]
            continue
        job, usage = latest.get(match[1]), _usage(row.get("tresusageinave", ""))
        # A spreadsheet writes step 7.0 as 7.
        is_step = bool(match[2] or (job and usage))
        if "alloctres" not in row and usage:
            gpus = job.gpus if job else 1
        if gpus and not (job and is_step):
            new = _job(row, match[1], uid, gpus, gpu_type, is_step)
            if job and (job.from_step or job.start == new.start):  # sorted, or listed twice
                new.steps, job.gpus = job.steps if job.from_step else [], 0
            job = latest[match[1]] = new
            jobs.append(new)
        elif not (gpus or is_step):
            latest.pop(match[1], None)
            left_out["on shards or MPS, which share already"] += bool(
                re.search(r"gres/(?:shard|mps)\b", held)
            )
            continue
        if job and usage:
            job.steps.append(_step(row, usage, gpus or job.gpus, job))
    left_out += Counter()  # drops the zeros
    return [job for job in jobs if job.gpus]


def _job(row: Row, job_id: str, uid: int, gpus: int, gpu_type: str, from_step: bool) -> _Job:
    if (start := row.get("start", "")) in _NO_TIME and (start := row.get("submit", "")) in _NO_TIME:
        start = ""
    user = _uid(row.get("uid", "").removesuffix(".0") or row.get("user") or str(uid))
    name, folder, line = row.get("jobname", ""), row.get("workdir", ""), row.get("submitline", "")
    raw_id = row.get("jobidraw", job_id).partition(".")[0]
    return _Job(
        job_id=job_id,
        raw_id=job_id if raw_id == job_id else raw_id,
        key=_key(user, name, folder, line) or ProfileKey(user, f"(named) {name or job_id}"[:200]),
        start=start or row.get("end", ""),
        ends=not start,
        elapsed_s=_elapsed_s(row),
        gpus=gpus,
        gpu_type=gpu_type,
        from_step=from_step,
    )


def _step(row: Row, usage: dict[str, float], gpus: int, job: _Job) -> _Step:
    tasks = _whole(row.get("ntasks")) or (1 if row["jobid"].endswith("batch") else gpus)
    total_mib = usage.get("mem", 0) * tasks / 2**20
    largest_mib = _usage(row.get("tresusageinmax", "")).get("mem", 0) / 2**20
    elapsed_s, start = _elapsed_s(row), row.get("start", "")
    return _Step(
        start=job.start if start == job.start else start,
        elapsed_s=elapsed_s if elapsed_s > 0 else job.elapsed_s,
        util_pct=usage["util"] * tasks if "util" in usage else None,
        total_mib=total_mib,
        most_mib=max(total_mib / gpus, largest_mib / math.ceil(gpus / tasks)),
    )


def _run(job: _Job, started_s: float) -> Run:
    steps = [step for step in job.steps if step.total_mib]
    busy_s = [step.util_pct * step.elapsed_s for step in steps if step.util_pct is not None]
    peak_mib = max((step.most_mib for step in steps), default=0)
    if len(steps) > 1:
        peak_mib = max(peak_mib, _most_at_once_mib(steps) / job.gpus)
    return Run(
        run_id=f"sacct-{job.job_id}-{started_s:.0f}",
        key=job.key,
        started_s=started_s,
        duration_s=job.elapsed_s,
        interval_s=job.elapsed_s,
        util_pct=[min(sum(busy_s) / job.gpus / job.elapsed_s, 100) if busy_s else None],
        peak_mem_mib=math.ceil(peak_mib) or None,
        source="import",
        job_id=job.job_id,
        gpus=job.gpus,
    )


def _most_at_once_mib(steps: list[_Step]) -> float:
    """Steps may overlap on one GPU. A second or a minute of overlap is only rounding."""
    try:
        starts_s = unix_times({step.start for step in steps})
    except ColoError:
        return 0
    changes = []
    for step in steps:
        if (start_s := starts_s.get(step.start)) and step.elapsed_s > 60:
            changes += [(start_s, step.total_mib), (start_s + step.elapsed_s - 60, -step.total_mib)]
    return max(accumulate(change for _, change in sorted(changes)), default=0)


@lru_cache(maxsize=2**15)
def _key(uid: int, name: str, folder: str, line: str) -> ProfileKey | None:
    """The script's text is gone, so later jobs match this key as a run with other arguments."""
    program, *words = line.split() or [""]
    if program.endswith(("srun", "salloc")):
        return ProfileKey(uid, f"{INTERACTIVE}{program}")
    job = partial(replace, records.BLANK_JOB, uid=uid, name=name, batch=True, work_dir=folder)
    for at, word in enumerate(words):
        if word.partition("=")[0] == "--wrap":
            script = " ".join([word.partition("=")[2], *words[at + 1 :]])
            return identify(job(), script, "", None).key
        follows_option = at and words[at - 1].startswith("-") and not _FLAG.fullmatch(words[at - 1])
        if not (word.startswith("-") or follows_option):
            if word.endswith(".command.run") and not name:  # only its name tells Nextflow's process
                return None
            return identify(job(command=word), "", " ".join(words[at + 1 :]), None).key
    return None


@lru_cache(maxsize=4096)
def _uid(user: str) -> int:
    """A name that this host does not know gets a number of its own, far above any real one."""
    with suppress(KeyError, ValueError):
        return _whole(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    return 2**31 + zlib.crc32(user.encode(errors="replace")) // 2


@lru_cache(maxsize=4096)
def _gpus(tres: str) -> tuple[int, str]:
    """A site may track gres/gpu, gres/gpu:TYPE or both."""
    counts = {gpu_type: int(count) for gpu_type, count in _GPUS.findall(tres)}
    total = counts.pop("", 0) or sum(counts.values())
    return total, sys.intern(max(counts, key=counts.__getitem__, default=""))


@lru_cache(maxsize=16)  # a step of one task has the same mean and maximum
def _usage(tres: str) -> dict[str, float]:
    return {name: float(amount) * _UNITS[unit] for name, amount, unit in _USAGE.findall(tres)}


def _whole(text: str | None) -> int:
    text = (text or "").removesuffix(".0")  # as pandas saves a column with gaps
    return int(text) if text.isdecimal() and len(text) < 11 else 0


def _elapsed_s(row: Row) -> float:
    """NaN if it cannot be read."""
    if (raw := row.get("elapsedraw", "").removesuffix(".0")).isdecimal():
        return _whole(raw)
    if match := _SPAN.fullmatch(row.get("elapsed", "")):
        days, hours, minutes, seconds = map(_whole, match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    with suppress(KeyError, ColoError):
        times_s = unix_times([row["start"], row["end"]])
        return max(times_s[row["end"]] - times_s[row["start"]], 0)
    return math.nan
