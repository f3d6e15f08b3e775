"""The cluster's status as lines of text. No table library: one takes longer to load than we run."""

from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import groupby

from click import style
from msgspec.structs import replace

from slurm_colo.cli.status.filter import aliases, spans
from slurm_colo.cli.status.screen import Screen, cells, pad
from slurm_colo.model import ColoError, ServiceStatus, SloStatus, format_size
from slurm_colo.rpc.messages import GpuStatus, JobStatus, Status, Totals, Waiting
from slurm_colo.slurm.job_id import JobId

_SLO_COLOURS = {
    "met": "green",
    "missed": "red",
    "unattainable": "red",
    "unknown": "yellow",
    "stale": "yellow",
}
_SHARING = {"mps": "shared by MPS", "time-sliced": "time-sliced", None: ""}
_ROLES = {"train": "training", "infer": "inference", "whole": "without --colo"}
_IDLE_MIB = 1024  # the driver keeps some memory for itself
_SPARK_WIDTH = 20
_BARS_COLUMNS = 76  # a narrower terminal needs the bars' room for names
_FIELDS = (
    "job_id|user|name|state|node|gpu|role|threads_pct|memory_mib|reserved_mib|util_pct|"
    "paused_pct|slo|slo_state|slo_latency_ms|reason"
)


def overview(status: Status, screen: Screen, now_s: float, header: bool = True) -> list[str]:
    running = _Running(status, screen)
    lines = [line for _, gpus in groupby(status.gpus, _node) for line in running.node(list(gpus))]
    waiting = _waiting_table(status.waiting, screen, now_s, header)
    if not header:
        return lines + waiting
    blocks = [
        [*screen.wrap(_summary(status.totals)), *_problems(status, screen)],
        [running.header(), *lines] if lines else [],
        waiting,
    ]
    return _joined(blocks)


def explained(status: Status, screen: Screen, asked: Collection[str], now_s: float) -> list[str]:
    """Each job with what it has and why, or why it waits."""
    placed: dict[str, tuple[JobStatus, list[GpuStatus]]] = {}
    for gpu in status.gpus:
        for job in gpu.jobs:
            placed.setdefault(job.job_id, (job, []))[1].append(gpu)
    blocks = [_explain_running(job, gpus, screen) for job, gpus in placed.values()]
    blocks += [_explain_waiting(job, screen, now_s) for job in _by_array(status.waiting)]
    found = [*placed, *(job.job_id for job in status.waiting)]
    if missing := sorted(set(asked).difference(*map(aliases, found))):
        which = ",".join(missing[:5]) + ",..." * (len(missing) > 5)
        fault = f"no job {which} is on a GPU or waits for the pool; look for it in squeue or sacct"
        if not blocks:
            raise ColoError("; ".join([fault, *map(screen.text, status.problems)]))
        blocks.append(screen.wrap(fault))
    return _joined([*blocks, _problems(status, screen)])


def parsable(status: Status, screen: Screen, header: bool = True) -> list[str]:
    """A line for each job on each GPU, and for each waiting job. An unknown value is empty."""
    rows: list[tuple[object, ...]] = [
        (
            *(job.job_id, job.user, job.name, "running", gpu.node, gpu.index, job.role),
            *(job.threads_pct, job.memory_mib, job.reserved_mib, job.util_pct, job.paused_pct),
            *((job.slo.target, job.slo.state, job.slo.latency_ms) if job.slo else [None] * 3),
            job.placement,
        )
        for gpu in status.gpus
        for job in gpu.jobs
    ]
    rows += [(j.job_id, j.user, j.name, "waiting", *[None] * 11, j.reason) for j in status.waiting]

    def field(value: object) -> str:
        value = round(value, 1) if isinstance(value, float) else value
        return "" if value is None else screen.text(str(value)).replace("|", r"\x7c")

    return [_FIELDS] * header + ["|".join(map(field, row)) for row in rows]


class _Running:
    """The table of GPUs and their tenants. The name comes last, and takes what room is left."""

    def __init__(self, status: Status, screen: Screen) -> None:
        self._screen = screen
        jobs = [job for gpu in status.gpus for job in gpu.jobs]
        self._id_width = max([len("GPU / JOB"), *(len(job.job_id) + 3 for job in jobs)])
        self._user_width = max([4, *(cells(screen.cut(job.user, 8)) for job in jobs)])

    def header(self) -> str:
        start = self._start("GPU / JOB", "MEMORY  ", "GiB", "UTIL")
        return style(self._tenant(start, "PAUSED", "THREADS", "ROLE", "USER", "NAME"), bold=True)

    def node(self, gpus: list[GpuStatus]) -> Iterator[str]:
        models = ", ".join(dict.fromkeys(gpu.model for gpu in gpus))
        kind = "pool" if any(gpu.pool for gpu in gpus) else "not in the pool"
        name = self._screen.text(gpus[0].node)
        about = self._screen.cut(f"{kind}; {models}", self._screen.room(cells(name) + 2, 20))
        yield f"{style(name, bold=True)}  {style(about, dim=True)}"
        for gpu in gpus:
            if not _idle(gpu):
                yield from self._gpu(gpu)
        if idle := [gpu.index for gpu in gpus if _idle(gpu)]:
            yield style(f" GPU {spans(idle)} idle", dim=True)

    def _gpu(self, gpu: GpuStatus) -> Iterator[str]:
        screen = self._screen
        start = self._usage(f" GPU {gpu.index}", gpu.memory_mib, gpu.total_mib, gpu.util_pct)
        spark = screen.spark(gpu.recent_util_pct, _SPARK_WIDTH).ljust(_SPARK_WIDTH)
        yield style(f"{start} {spark}  {_SHARING[gpu.sharing]}".rstrip(), fg="cyan")
        if gpu.problem:
            yield from screen.wrap(gpu.problem, "   ", "red")
        if gpu.lent_mib:
            lent = f"{format_size(gpu.reserved_mib)} reserved, {format_size(gpu.lent_mib)} lent"
            yield style(f"   {lent}", dim=True)
        for job in gpu.jobs:
            yield self._tenant(
                self._usage(f"   {job.job_id}", job.memory_mib, job.reserved_mib, job.util_pct),
                _percent(job.paused_pct if job.role == "train" else None),
                _percent(job.threads_pct if job.mps else None),
                job.role,
                screen.cut(job.user, 8),
                job.name,
            )
            if excess := _excess(job):
                yield from screen.wrap(excess, "     ", "yellow")
            if job.swapped_out:
                yield from screen.wrap(f"{format_size(job.swapped_mib)} swapped out", "     ")
            if job.wanted_mib:
                yield from screen.wrap(f"waits for {format_size(job.wanted_mib)} more", "     ")
            if job.service:
                yield from screen.wrap(_service(job.service), "     ")
            if job.slo:
                yield from _slo(job.slo, screen, "     SLO ")

    def _usage(self, name: str, mib: int | None, of_mib: int | None, util_pct: float | None) -> str:
        memory = _gib(mib) + (f"/{_gib(of_mib)}" if of_mib else "")
        return self._start(name, self._screen.bar(mib, of_mib), memory, _percent(util_pct))

    def _start(self, name: str, bar: str, memory: str, util: str) -> str:
        bar = f" {bar}" if (self._screen.columns or _BARS_COLUMNS) >= _BARS_COLUMNS else ""
        return f"{name:<{self._id_width}}{bar} {memory:>7} {util:>4}"

    def _tenant(
        self, start: str, paused: str, threads: str, role: str, user: str, name: str
    ) -> str:
        line = f"{start} {paused:>6} {threads:>7} {role:<5} {pad(user, self._user_width)} "
        return line + self._screen.cut(name, self._screen.room(cells(line), 6))


def _waiting_table(jobs: list[Waiting], screen: Screen, now_s: float, header: bool) -> list[str]:
    if not jobs:
        return []
    rows = [("WAITING", "USER", "NAME", "FOR", "REASON")] * header
    for job in _by_array(jobs):
        who = screen.cut(job.job_id, 18), screen.cut(job.user, 8), screen.cut(job.name, 12)
        rows.append((*who, _waited(job, now_s) or "-", job.reason))
    widths = [max(cells(row[column]) for row in rows) + 1 for column in range(4)]
    lines = [line for row in rows for line in screen.wrap(row[4], "".join(map(pad, row, widths)))]
    return [style(lines[0], bold=True), *lines[1:]] if header else lines


def _by_array(jobs: list[Waiting]) -> list[Waiting]:
    """One entry for an array's tasks that wait for the same reason, named as squeue would."""
    groups: dict[tuple[str, str], dict[int, Waiting]] = {}  # and within each, by task
    for job in jobs:
        number, task, _ = JobId.read(job.job_id) or JobId(0)
        array = job.job_id if task is None else str(number)
        groups.setdefault((array, job.reason), {})[task or 0] = job

    def merged(array: str, tasks: dict[int, Waiting]) -> Waiting:
        first = next(iter(tasks.values()))
        return replace(first, job_id=f"{array}_[{spans(tasks)}]") if len(tasks) > 1 else first

    return [merged(array, tasks) for (array, _), tasks in groups.items()]


def _explain_running(job: JobStatus, gpus: list[GpuStatus], screen: Screen) -> list[str]:
    memory = "unknown" if job.memory_mib is None else f"{format_size(job.memory_mib)} in use"
    if job.reserved_mib:
        memory += f"; {format_size(job.reserved_mib)} reserved"
    if job.borrowed_mib:
        memory += f"; may borrow up to {format_size(job.borrowed_mib)}"
    if excess := _excess(job):
        memory += f"; {excess}"
    busy = "its own share is not known" if job.util_pct is None else _percent(job.util_pct)
    facts = [("State", f"running, {_ROLES[job.role]}")]
    for gpu in gpus:
        about = "; ".join(filter(None, (gpu.model, _SHARING[gpu.sharing], gpu.problem)))
        spark = screen.spark(gpu.recent_util_pct, _SPARK_WIDTH)
        facts += [("GPU", f"{gpu.node} GPU {gpu.index}: {about}")]
        facts += [("GPU load", f"{_percent(gpu.util_pct)} {spark}".rstrip())]
    facts += [("Job load", busy), ("Memory", memory)]
    if job.role != "whole":
        facts += [("Threads", f"{job.threads_pct}%" if job.mps else "no limit: it has no MPS")]
    if job.paused_pct:
        facts += [("Paused", f"{job.paused_pct:g}% of the last half minute, for a neighbour")]
    if job.swaps or job.swap_wait_s:
        now = f"{format_size(job.swapped_mib)} is on the host now; " * job.swapped_out
        times = f"{job.swaps} time{'s' * (job.swaps > 1)}, for {job.swapped_s:.0f} s in all"
        waited = f"it waited {job.swap_wait_s:.1f} s for GPU memory"
        facts += [("Swapped", f"{now}{times if job.swaps else 'never'}; {waited}")]
    if job.wanted_mib:
        facts += [("Waiting", f"to allocate {format_size(job.wanted_mib)} more")]
    if job.placement:
        facts += [("Placed", f"it {job.placement}")]
    if job.service:
        facts += [("Service", _service(job.service))]
    slo = _slo(job.slo, screen, _lead("SLO")) if job.slo else []
    return [*_facts(job, facts, screen), *slo]


def _excess(job: JobStatus) -> str | None:
    room_mib = job.borrowed_mib or job.reserved_mib
    over_mib = (job.memory_mib or 0) - room_mib if room_mib else 0
    return f"{format_size(over_mib)} past its reservation" if over_mib > 0 else None


def _explain_waiting(job: Waiting, screen: Screen, now_s: float) -> list[str]:
    waited = _waited(job, now_s)
    state = f"waiting, for {waited} so far" if waited else "waiting"
    facts = [("State", state), ("Reason", job.reason)]
    if job.place:
        start = "unknown, until the jobs before it have time limits"
        if job.start_s:
            start = f"about {datetime.fromtimestamp(job.start_s):%Y-%m-%d %H:%M}, by time limits"
        facts += [("Queue", f"number {job.place} of its partition's --colo jobs"), ("Start", start)]
    return _facts(job, facts, screen)


def _facts(job: JobStatus | Waiting, facts: list[tuple[str, str]], screen: Screen) -> list[str]:
    title = screen.wrap(f"Job {job.job_id} of {job.user}: {job.name}")
    body = [line for name, value in facts for line in screen.wrap(value, _lead(name))]
    return [*(style(line, bold=True) for line in title), *body]


def _lead(name: str) -> str:
    return f"  {name:<10}"


def _service(service: ServiceStatus) -> str:
    texts = {
        "starting": f"starting: it does not answer on COLO_PORT={service.port} yet",
        "ready": f"ready at {service.url}",
        "ending": "ending",
    }
    return f"{service.name} is {texts[service.state]}" if service.name else texts[service.state]


def _slo(slo: SloStatus, screen: Screen, lead: str) -> list[str]:
    latency = "" if slo.latency_ms is None else f", now {slo.latency_ms:.0f} ms"
    note = f"; {slo.note}" if slo.note else ""
    return screen.wrap(
        f"{slo.target} {slo.state}{latency}{note}", lead, _SLO_COLOURS.get(slo.state)
    )


def _summary(totals: Totals) -> str:
    return (
        f"Pool: {_count(totals.running_jobs, 'job')} on {totals.used_gpus} of "
        f"{_count(totals.pool_gpus, 'GPU')}, {_count(totals.saved_gpus, 'GPU')} saved, "
        f"{totals.waiting_jobs} waiting"
    )


def _problems(status: Status, screen: Screen) -> list[str]:
    return [line for text in status.problems for line in screen.wrap(text, "Problem: ", "red")]


def _joined(blocks: list[list[str]]) -> list[str]:
    return [line for block in blocks if block for line in ("", *block)][1:]


def _node(gpu: GpuStatus) -> str:
    return gpu.node


def _idle(gpu: GpuStatus) -> bool:
    """A job that PrivateData hides, or a stray process, still shows as load."""
    empty = gpu.memory_mib is not None and gpu.memory_mib < _IDLE_MIB
    return empty and gpu.util_pct == 0 and not (gpu.jobs or gpu.problem or gpu.sharing)


def _waited(job: Waiting, now_s: float) -> str | None:
    if job.submitted_s is None:
        return None
    seconds = max(0, int(now_s - job.submitted_s))
    units = ("d", 86400), ("h", 3600), ("m", 60)
    return next((f"{seconds // s}{unit}" for unit, s in units if seconds >= 2 * s), f"{seconds}s")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0f}%"


def _gib(mib: int | None) -> str:
    if mib is None:
        return "-"
    return f"{mib / 1024:.{1 if mib < 10 * 1024 else 0}f}".removesuffix(".0")
