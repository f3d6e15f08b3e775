"""The cluster's status as tables. Everything is a Text, so that a job's name is never markup."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from slurm_colo.model import SloStatus, printable
from slurm_colo.protocol import GpuStatus, JobStatus, Status

_SLO_STYLES = {"met": "green", "missed": "red", "unattainable": "red", "stale": "yellow"}


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def _gib(mib: int | None) -> str:
    return "-" if mib is None else f"{mib / 1024:.1f}".removesuffix(".0")


def _label(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: width - 1] + "+"


def _slo(slo: SloStatus) -> Text:
    latency = "" if slo.latency_ms is None else f", now {slo.latency_ms:.0f} ms"
    note = f"; {printable(slo.note)}" if slo.note else ""
    return Text(f"SLO {slo.target} {slo.state}{latency}{note}", _SLO_STYLES.get(slo.state, ""))


def _job_row(job: JobStatus) -> str:
    reserved = f"/{_gib(job.reserved_mib)}" if job.reserved_mib else ""
    return _row(
        f"  {job.job_id}",
        _label(job.user, 9),
        _label(job.name, 14),
        job.role,
        _percent(job.threads_pct if job.mps else None),
        _gib(job.memory_mib) + reserved,
        _percent(job.util_pct),
        _percent(job.paused_pct if job.role == "train" else None),
    )


def _row(*cells: str) -> str:
    return "{:<14} {:<9} {:<14} {:<5} {:>7} {:>11} {:>5} {:>6}".format(*cells).rstrip()


def _gpu_lines(gpu: GpuStatus) -> list[Text]:
    state = {"mps": "shared by MPS", "time-sliced": "time-sliced", None: ""}[gpu.sharing]
    memory = f"{_gib(gpu.memory_mib)}/{_gib(gpu.total_mib)}"
    kind = "pool" if gpu.pool else "ordinary"
    row = _row(
        f"{gpu.node} GPU {gpu.index}", kind, state, "", "", memory, _percent(gpu.util_pct), ""
    )
    lines = [Text(row, "bold" if gpu.jobs else "dim")]
    if gpu.problem:
        lines.append(Text(f"  {printable(gpu.problem)}", "red"))
    for job in gpu.jobs:
        lines.append(Text(_job_row(job)))
        if job.slo:
            lines.append(Text("    ") + _slo(job.slo))
    return lines


def show(status: Status) -> None:
    console = Console(highlight=False)
    header = _row("GPU / JOB", "USER", "NAME", "ROLE", "THREADS", "MEMORY GiB", "UTIL", "PAUSED")
    console.print(Text(header, "underline"), soft_wrap=True)
    for gpu in status.gpus:
        console.print(*_gpu_lines(gpu), sep="\n", soft_wrap=True)
    sharers = [sum(job.role != "whole" for job in gpu.jobs) for gpu in status.gpus]
    jobs, used = sum(sharers), sum(map(bool, sharers))
    summary = f"--colo jobs: {jobs}; GPUs they use: {used}; GPUs saved: {jobs - used}"
    console.print(Text(f"\n{summary}; waiting: {len(status.waiting)}"))
    if status.waiting:
        table = Table("WAITING", "USER", "NAME", "REASON", box=None, pad_edge=False)
        for job in status.waiting:
            cells = job.job_id, _label(job.user, 9), _label(job.name, 14), printable(job.reason)
            table.add_row(*map(Text, cells))
        console.print("", table)
    for problem in status.problems:
        console.print(Text(f"problem: {printable(problem)}", "red"))
