"""The dispatcher under load, measured from outside.

It calls the dispatcher as any client does, so it runs in a sandbox's environment:
`python -m colo_bench.dispatch DIR PARKED READY WATCHERS PART...`.
"""

import math
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from slurm_colo.config import load_settings
from slurm_colo.model import ColoError, ProfileKey, Run
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import PROTOCOL, Decide, GpuStatus, JobStatus, NodeReport
from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import wait_for
from slurm_colo.sandbox.site import Site
from slurm_colo.slurm.commands import own_sbatch, run

_REPORT_S, _SAMPLE_S = 5, 15  # the defaults
_WINDOW_S = 15
_PATIENCE_S = 180

PARTS = ("idle", "start", "binding", "ticks", "empty-gpu", "beside-tenant", "watchers")
MOST_JOBS = 50_000


class RoomySite(Site):
    def amend(self, ports: Iterator[int]) -> None:
        """Slurm's default is 10,000 jobs, and counts those that have ended lately."""
        conf = self.root / "etc/slurm.conf"
        text = re.sub("MinJobAge=.*", "MinJobAge=10", conf.read_text())
        text = text.replace("Nodes=ALL", f"Nodes={','.join(self.nodes[:-1])}")  # only the pool
        text += f"PartitionName=plain Nodes={self.nodes[-1]}\n"
        conf.write_text(f"MaxJobCount={4 * MOST_JOBS}\n{text}")


def _calls(kind: str) -> int:
    """How many slurmctld has had whose name matches."""
    return sum(map(int, re.findall(rf"REQUEST_{kind} +\( *\d+\) count:(\d+)", run("sdiag"))))


def _median_s(action: Callable[[], object], times: int = 7) -> float:
    durations_s = []
    for _ in range(times):
        time.sleep(0.2)
        began_s = time.perf_counter()
        action()
        durations_s.append(time.perf_counter() - began_s)
    return statistics.median(durations_s)


def _report(number: int, with_runs: bool) -> NodeReport:
    """Of a node with eight GPUs, each with two jobs that have run for hours."""
    node, rng = f"simulated{number}", random.Random(number)
    gpus, runs = [], []
    series: list[float | None] = [round(rng.uniform(0, 100), 1) for _ in range(256 * with_runs)]
    for index in range(8):
        ids = [str(10**6 + number * 16 + index * 2 + half) for half in (0, 1)]
        jobs = [JobStatus(job_id=i, uid=0, user="root", name="fit", role="train") for i in ids]
        gpus.append(
            GpuStatus(
                node=node,
                index=index,
                uuid=f"GPU-{number}-{index}",
                model="simulated",
                total_mib=81920,
                memory_mib=40000,
                util_pct=rng.uniform(0, 100),
                jobs=jobs,
            )
        )
        runs += [Run(i, ProfileKey(0, i), 0, 9000, 35, series, 9, job_id=i) for i in ids]
    return NodeReport(node, gpus, runs if with_runs else [], protocol=PROTOCOL)


class Bench:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._dispatcher = Dispatcher(load_settings(), timeout_s=120)
        process = supervisor.running(folder, "dispatcher")
        if not process:
            raise ColoError(f"the sandbox's dispatcher is not running; see {folder}/log")
        self._process = process

    def idle(self) -> Iterator[str]:
        kinds = r"(?!STATS)\w+"
        before = _calls(kinds)
        time.sleep(_WINDOW_S)
        yield f"idle: {_calls(kinds) - before} calls to slurmctld in {_WINDOW_S} s"

    def start(self) -> Iterator[str]:
        def once(options: str) -> None:
            mark = self._folder / f"started-{time.monotonic_ns()}"
            run("sbatch", "--gres=gpu:1", *options.split(), "--wrap", f"touch {mark}")
            while not mark.exists():
                time.sleep(0.01)

        plain_s, colo_s = _median_s(lambda: once("-pplain")), _median_s(lambda: once("--colo"))
        yield f"submit to start: {plain_s:.2f} s plain, {colo_s:.2f} s with --colo"
        self._clear()

    def binding(self, count: int = 240) -> Iterator[str]:
        """The jobs lack a licence, so that the nodes' work does not take this machine's CPUs."""
        nodes = f"NodeName={run('sinfo', '-h', '-p', 'colo', '-o', '%N').strip()}"
        run(own_sbatch(), "-pplain", "-Lwidget", "--wrap", "sleep 3600")
        run("scontrol", "update", nodes, "State=DRAIN", "Reason=bench")
        self._submit(
            [f"--colo-mem=2G --colo-util=2 --colo-profile=p{n} -Lwidget" for n in range(count)]
        )
        began_s = time.perf_counter()
        run("scontrol", "update", nodes, "State=RESUME")
        while run("squeue", "-h", "-O", "tres-per-node:40").count("shard") < count:
            self._tick()
        yield f"binding: {count / (time.perf_counter() - began_s):.0f} jobs a second"
        self._clear()

    def ticks(self, most: int) -> Iterator[str]:
        """Every GPU has a tenant, and each parked job is ready, differs and fits nowhere."""
        self._fill(41, 90)
        parked = 0
        for count in (most // 4, most // 2, most):
            self._submit([f"--colo-mem={n + 1000}M --colo-util=80" for n in range(parked, count)])
            parked = count
            yield f"tick with {count} parked jobs: {_median_s(self._tick):.2f} s"
        self._clear()

    def empty_gpu(self, count: int) -> Iterator[str]:
        """The others wait for a node that is full, and the last job may take an empty one."""
        self._fill(79, 90, "n1")
        small = "--colo-mem=5G --colo-util=10"
        others = [f"{small} -w n1 -J step{number}" for number in range(count - 1)]
        yield from self._rush("fits an empty GPU", others, small)

    def beside_tenant(self, count: int) -> Iterator[str]:
        """Every GPU has a tenant. The others all differ, and are in turn too large or too busy."""
        self._fill(41, 70)
        others = [
            f"--colo-mem={1000 + number // 2}M --colo-util={80 + number % 20}"
            if number % 2
            else f"--colo-mem={42000 + number // 2}M --colo-util={1 + number % 20}"
            for number in range(count - 1)
        ]
        yield from self._rush("fits beside a tenant", others, "--colo-mem=2G --colo-util=10")

    def _rush(self, shape: str, others: Sequence[str], fitting: str) -> Iterator[str]:
        """All depend on one job. The time runs from its end, so it includes Slurm's own."""
        opened, started = (self._folder / f"{n}-{time.monotonic_ns()}" for n in ("open", "start"))
        gate = run("sbatch", "--parsable", "--hold", "--wrap", f"touch {opened}").strip()
        after = f"--dependency=afterok:{gate}"
        self._submit([f"{options} {after}" for options in others])
        run(own_sbatch(), "--colo", *fitting.split(), after, "--wrap", f"touch {started}")
        self._tick()
        run("scontrol", "release", gate)
        wait_for(opened.exists, "the job that all depend on")
        with ThreadPoolExecutor(1) as background:
            notices = background.submit(lambda: [self._notice(others[0]) for _ in range(5)])
            with suppress(ColoError):
                wait_for(started.exists, "the job that fits", _PATIENCE_S)
        took = f"over {_PATIENCE_S}"
        if started.exists():
            took = f"{started.stat().st_mtime - opened.stat().st_mtime:.1f}"
        yield f"of {len(others) + 1} jobs, the one that {shape} starts in {took} s"
        yield f"  a steady tick: {self._steady_tick_s():.2f} s of CPU"
        if (waiting := len(run("squeue", "-h", "-t", "PD", "-o", "%i").split())) < len(others):
            raise ColoError(
                f"only {waiting} jobs still wait, so more than one fitted; see the logs"
            )
        said = notices.result() + [self._notice(others[0]) for _ in range(5)]
        down, busy = (sum(words in n for n in said) for words in ("not yet placed", "is busy"))
        yield f"  of {len(said)} calls of the wrapper, {down} report a fault and {busy} say busy"
        self._clear()

    def _notice(self, options: str) -> str:
        argv = [
            "env",
            "COLO_NOTICES=1",
            "sbatch",
            "--colo",
            *options.split(),
            "--wrap",
            "sleep 3600",
        ]
        return subprocess.run(argv, capture_output=True, text=True, check=True).stderr

    def _steady_tick_s(self) -> float:
        """The mean over a window, once it has stopped falling. Each tick lists the jobs once."""
        before_s = math.inf
        while True:
            self._tick()
            ticks, cpu_s = _calls("JOB_INFO"), self._cpu_s()
            time.sleep(_WINDOW_S)
            self._tick()
            mean_s = (self._cpu_s() - cpu_s) / (_calls("JOB_INFO") - ticks)
            if mean_s > 0.8 * before_s:
                return mean_s
            before_s = mean_s

    def watchers(self, most: int) -> Iterator[str]:
        for count in (most // 4, most // 2, most):
            reports = [(_report(n, True), _report(n, False)) for n in range(count)]
            with ThreadPoolExecutor(1) as background:
                began_s, cpu_s = time.monotonic(), self._cpu_s()
                self._send(reports, _WINDOW_S)
                cores = (self._cpu_s() - cpu_s) / (time.monotonic() - began_s)
                rate = _WINDOW_S / (time.monotonic() - began_s)
                sending = background.submit(self._send, reports, _WINDOW_S)
                table_s = _median_s(lambda: run("colo-status"), 5)
                json_s = _median_s(lambda: run("colo-status", "--json"), 5)
                sending.result()
            yield (
                f"{count} watchers ({rate:.0%} of their pace): {cores:.2f} cores, "
                f"{self._process.memory_info().rss / 2**20:.0f} MiB; "
                f"colo-status {table_s:.2f} s, with --json {json_s:.2f} s"
            )

    def _send(self, reports: Sequence[tuple[NodeReport, NodeReport]], duration_s: int) -> None:
        began_s, every = time.monotonic(), _SAMPLE_S // _REPORT_S
        with ThreadPoolExecutor(8) as senders:
            calls = []
            for turn in range(duration_s // _REPORT_S * len(reports)):
                time.sleep(max(0, began_s + turn * _REPORT_S / len(reports) - time.monotonic()))
                lap, number = divmod(turn, len(reports))
                report = reports[number][bool((lap + number) % every)]
                calls.append(senders.submit(self._dispatcher.call, "report", report, type(None)))
            for call in calls:
                call.result()

    def _cpu_s(self) -> float:
        return float(sum(self._process.cpu_times()[:4]))  # its children's too

    def _tick(self) -> None:
        self._dispatcher.call("decide", Decide(0), str)

    def _fill(self, mem_gib: int, util_pct: int, *nodes: str) -> None:
        """Give these nodes, or all, a tenant. It works and lends nothing, so it leaves no room."""
        options = f"--colo --colo-mem={mem_gib}G --colo-util={util_pct} --colo-mps=no".split()
        train = f"exec colo emulate train --util {util_pct} --mem 4G --seconds 86400"
        for node in nodes or run("sinfo", "-hN", "-p", "colo", "-o", "%N").split():
            run(own_sbatch(), *options, "--no-requeue", "-w", node, "--wrap", train)
        wait_for(lambda: not run("squeue", "-h", "-t", "PD"), "the tenants to start")

    def _submit(self, jobs: Sequence[str]) -> None:
        def one(options: str) -> None:
            run(own_sbatch(), "--colo", *options.split(), "--wrap", f"sleep 3600 # {options}")

        with ThreadPoolExecutor(2) as submitters:
            list(submitters.map(one, jobs))

    def _clear(self) -> None:
        for only in (["--state=PENDING"], []):  # or they would start as the tenants end
            subprocess.run(["scancel", "--partition=gpu,plain", *only], capture_output=True)
        wait_for(lambda: not run("squeue", "-h"), "the queue to empty")


def main(folder: str, parked: str, ready: str, watchers: str, *chosen: str) -> None:
    bench = Bench(Path(folder))
    parts = {
        "idle": bench.idle(),
        "start": bench.start(),
        "binding": bench.binding(),
        "ticks": bench.ticks(int(parked)),
        "empty-gpu": bench.empty_gpu(int(ready)),
        "beside-tenant": bench.beside_tenant(int(ready)),
        "watchers": bench.watchers(int(watchers)),
    }
    for name in chosen:
        for line in parts[name]:
            print(line, flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ColoError as error:
        sys.exit(f"colo: {error}")
