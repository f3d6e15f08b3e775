"""Jobs that have ended, with their use of GPUs, read from what `sacct --parsable2` prints."""

import csv
import pwd
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache

from slurm_colo.model import ColoError, ProfileKey, Run
from slurm_colo.slurm import records
from slurm_colo.slurm.commands import run
from slurm_colo.slurm.identity import INTERACTIVE, identify

# Users' text comes last, since sacct does not escape it.
FIELDS = (
    "JobID,JobIDRaw,UID,Start,ElapsedRaw,NTasks,AllocTRES,TRESUsageInAve,TRESUsageInMax,"
    "WorkDir,SubmitLine"
)
COMMAND = f"sacct --allusers --parsable2 --starttime=now-14days --format={FIELDS}"
_HEADER = re.compile(r'(?:^|[|;,\t "])JobID(?:$|[|;,\t "])', re.IGNORECASE)
_ID = re.compile(r"(\d+(?:[_+]\d+)?)(?:\.(\S+))?")
_SPAN = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_FLAG = re.compile(  # sbatch's options that take no word after them
    r"-[HkOQsvW]|-\w.+|--[\w-]+=.*|--(?:colo|contiguous|exclusive|get-user-env|hold|ignore-pbs|nice"
    r"|no-kill|(?:no-)?requeue|overcommit|oversubscribe|parsable|propagate|quiet|reboot|spread-job"
    r"|use-min-nodes|verbose|wait)"
)
_TIMEOUT_S = 1800


@dataclass
class _Job:
    row: Mapping[str, str]
    steps: list[Mapping[str, str]] = field(default_factory=list)


def ask(since: datetime) -> list[str]:
    start = f"--starttime={since:%Y-%m-%dT%H:%M:%S}"
    argv = [start if word.startswith("--starttime") else word for word in COMMAND.split()]
    return run(*argv, timeout_s=_TIMEOUT_S).splitlines()


def recognizes(lines: Iterable[str]) -> bool:
    return any(_HEADER.search(line) and "tres" in line.lower() for line in lines)


def read_runs(lines: Iterable[str], uid: int) -> dict[str, Run]:
    """By raw job id, each job that had GPUs. `uid` is for a listing that names no user."""
    jobs: dict[str, _Job] = {}
    for row in _rows(iter(lines)):
        if match := _ID.fullmatch(row["jobid"]):  # and not a pending array, or a line's second half
            job = jobs.setdefault(match[1], _Job(row))
            job.steps += [row] * bool(match[2] or _usage(row, "tresusageinave"))
    runs = {
        job.row.get("jobidraw", job_id): found
        for job_id, job in jobs.items()
        if (found := _run(job_id, job, uid))
    }
    if not runs:
        raise ColoError(f"it lists no job that ran on GPUs; make it with `{COMMAND}`")
    return runs


def _rows(lines: Iterator[str]) -> Iterator[dict[str, str]]:
    header = next((line for line in lines if recognizes([line])), "")
    mark = next((each for each in "|\t;," if each in header), None)
    if not mark:
        raise ColoError(f"sacct cuts its columns short without --parsable2; use `{COMMAND}`")
    names = [name.strip(' "\n').lower() for name in header.rstrip(f"{mark}\r\n").split(mark)]
    raw = (line.rstrip("\n").split(mark, len(names) - 1) for line in lines)
    try:  # any other mark is a spreadsheet's, which quotes cells
        for cells in raw if mark == "|" else csv.reader(lines, delimiter=mark):
            if len(cells) >= len(names):
                yield {name: cell.strip(' |"') for name, cell in zip(names, cells, strict=False)}
    except csv.Error as error:
        raise ColoError(f"it is not CSV text ({error}); use sacct's own output") from error


def _run(job_id: str, job: _Job, uid: int) -> Run | None:
    row = job.row
    elapsed_s, measured = _elapsed_s(row), [s for s in job.steps if _usage(s, "tresusageinave")]
    gpus = int(_amount(row["alloctres"], "gres/gpu") or 0) if "alloctres" in row else bool(measured)
    if not (gpus and elapsed_s):
        return None
    busy_s, sizes_mib = [], []
    for step in measured:
        # Slurm gives a figure for each task, summed over the task's GPUs.
        tasks = _whole(step.get("ntasks")) or (1 if step["jobid"].endswith("batch") else gpus)
        if (util := _amount(step["tresusageinave"], "gres/gpuutil")) is not None:
            busy_s.append(util * tasks / gpus * (_elapsed_s(step) or elapsed_s))
        usages = (step.get(name, "") for name in ("tresusageinave", "tresusageinmax"))
        if sizes := [size for each in usages if (size := _amount(each, "gres/gpumem")) is not None]:
            sizes_mib.append(round(max(sizes) * tasks / gpus / 2**20))
    started_s = _time_s(row.get("start")) or _time_s(row.get("submit"))
    started_s = started_s or max(_time_s(row.get("end")) - elapsed_s, 0)
    return Run(
        run_id=f"sacct-{job_id}-{started_s:.0f}",
        key=_key(row, _uid(row.get("uid") or row.get("user") or str(uid))),
        started_s=started_s,
        duration_s=elapsed_s,
        interval_s=elapsed_s,
        util_pct=[min(sum(busy_s) / elapsed_s, 100) if busy_s else None],
        peak_mem_mib=max(sizes_mib, default=None),
        source="import",
        job_id=job_id,
        gpus=int(gpus),
    )


def _key(row: Mapping[str, str], uid: int) -> ProfileKey:
    """The script's text is gone, so later jobs match this key as a run with other arguments."""
    program, *words = row.get("submitline", "").split() or [""]
    folder = row.get("workdir", "")
    if program.endswith(("srun", "salloc")):
        return ProfileKey(uid, f"{INTERACTIVE}{program}")
    job = replace(records.BLANK_JOB, uid=uid, batch=True, work_dir=folder)
    for at, word in enumerate(words):
        if word.partition("=")[0] == "--wrap":
            script = " ".join([word.partition("=")[2], *words[at + 1 :]])
            return identify(job, script, "", None).key
        follows_option = at and words[at - 1].startswith("-") and not _FLAG.fullmatch(words[at - 1])
        if not (word.startswith("-") or follows_option):
            return identify(replace(job, command=word), "", " ".join(words[at + 1 :]), None).key
    return ProfileKey(uid, f"(named) {row.get('jobname') or row['jobid']}"[:200])


@lru_cache(maxsize=4096)
def _uid(user: str) -> int:
    """A name that this host does not know gets a number of its own, far above any real one."""
    with suppress(KeyError, ValueError):
        return _whole(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    return 2**31 + zlib.crc32(user.encode(errors="replace")) // 2


def _usage(row: Mapping[str, str], name: str) -> bool:
    return "gres/gpu" in row.get(name, "")


def _amount(tres: str, name: str) -> float | None:
    match = re.search(rf"(?:^|,){name}=(\d{{1,15}}(?:\.\d+)?)([KMGT]?)(?:,|$)", tres)
    return float(match[1]) * 1024 ** " KMGT".index(match[2] or " ") if match else None


def _whole(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 11 else 0


def _elapsed_s(row: Mapping[str, str]) -> float:
    if match := _SPAN.fullmatch(row.get("elapsed", "")):
        days, hours, minutes, seconds = map(_whole, match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    between_s = _time_s(row.get("end")) - _time_s(row.get("start"))
    return _whole(row.get("elapsedraw")) or (max(between_s, 0) if _time_s(row.get("start")) else 0)


def _time_s(text: str | None) -> float:
    """0 for Unknown and the like."""
    with suppress(ValueError):
        return _whole(text) or datetime.fromisoformat(text or "").timestamp()
    return 0
