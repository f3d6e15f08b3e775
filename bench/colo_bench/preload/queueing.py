"""What the real library leaves queued and what it costs, under a trainer in virtual time."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from colo_bench.emulator.kernels import Kernel
from slurm_colo.admin.setup.preload import build_preload
from slurm_colo.model import ColoError, Options, Role, Slo
from slurm_colo.sandbox.tools import build_library, unpacked_compiler
from slurm_colo.watcher.job_view import JobView
from slurm_colo.watcher.sessions.registry import Registry

Mode = Literal["without", "no SLO", "idle SLO"]

_STEPS, _WARM_UP_STEPS = 30, 3
_SHORT = [Kernel(f"kernel {number}", 3e-6, 1) for number in range(200)]
_TIMED_STEPS = 10_000


class Queueing(NamedTuple):
    """Of one model. Work queued is its p99 over the moments at which a pause might come."""

    name: str
    longest_kernel_ms: float
    signal_queued_ms: float
    gate_queued_ms: float
    idle_slo_cost_pct: float
    no_slo_cost_pct: float


class _Trial(NamedTuple):
    took_ns: float
    cpu_s: float
    queued_ns: list[float]

    @property
    def queued_ms(self) -> float:
        return float(np.percentile(self.queued_ns, 99)) / 1e6


class Bench(tempfile.TemporaryDirectory[str]):
    def __init__(self) -> None:
        super().__init__(prefix="colo-")
        self._library, self._driver = Path(self.name, "ours.so"), Path(self.name, "libcuda.so.1")
        self._library.write_bytes(build_preload(unpacked_compiler()))
        flags = "-Wno-unused-parameter", "-Wl,-soname,libcuda.so.1"
        build_library(self._driver, [Path(__file__).with_name("virtual_gpu.c")], *flags)

    def queueing(self, steps: Mapping[str, Sequence[Kernel]]) -> list[Queueing]:
        rows = []
        for name, step in steps.items():
            plain, free, bound = (
                asyncio.run(self._train(step, _STEPS, mode))
                for mode in ("without", "no SLO", "idle SLO")
            )
            costs_pct = (100 * (each.took_ns / plain.took_ns - 1) for each in (bound, free))
            longest_ms = 1000 * max(kernel.work_s for kernel in step)
            rows.append(Queueing(name, longest_ms, plain.queued_ms, bound.queued_ms, *costs_pct))
        return rows

    def added_us(self, mode: Mode) -> float:
        """Real CPU time for each launch, with a driver whose own calls cost next to nothing."""
        plain_s, ours_s = (
            min(asyncio.run(self._train(_SHORT, _TIMED_STEPS, each)).cpu_s for _ in range(3))
            for each in ("without", mode)
        )
        return 1e6 * (ours_s - plain_s) / (len(_SHORT) * _TIMED_STEPS)

    async def _train(self, step: Sequence[Kernel], steps: int, mode: Mode) -> _Trial:
        """The library tells kernels apart only by function and grid, as on a real GPU."""
        functions = {name: n for n, name in enumerate(dict.fromkeys(k.name for k in step), 1)}
        numbers = [n for k in step for n in (functions[k.name], int(k.sms), int(k.work_s * 1e9))]
        path = Path(self.name, "preload.sock")
        registry = Registry(path, lambda _: 1, lambda *_: None)
        neighbours = [_tenant(2, Options(Role.INFER, slo=Slo(1, 99)))] if mode == "idle SLO" else []
        registry.sync([_tenant(1, Options()), *neighbours])
        registry.listen()
        ours = [] if mode == "without" else [self._library]
        loaded = ":".join(map(str, [*ours, self._driver]))
        try:
            done = await asyncio.to_thread(
                subprocess.run,
                [sys.executable, str(Path(__file__).with_name("trainer.py"))],
                input="".join(f"{json.dumps([numbers, n])}\n" for n in (_WARM_UP_STEPS, steps)),
                env=os.environ | {"LD_PRELOAD": loaded, "COLO_PRELOAD_SOCKET": str(path)},
                capture_output=True,
                text=True,
            )
        finally:
            registry.close()
        if done.returncode:
            raise ColoError(f"the benchmark's trainer failed; it said:\n{done.stderr}")
        return _Trial(*json.loads(done.stdout.splitlines()[-1]))


def _tenant(job_id: int, options: Options) -> JobView:
    return JobView(
        job_id=job_id,
        uid=os.getuid(),
        gpu_uuids=("virtual",),
        options=options,
        threads_pct=100,
        pids=frozenset(),
        gpu_pids=frozenset(),
    )
