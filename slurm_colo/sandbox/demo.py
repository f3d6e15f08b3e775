"""The story that `colo demo` tells. Every figure in it is measured as it runs."""

import re
import shlex
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from slurm_colo.model import ColoError
from slurm_colo.sandbox.lifecycle import Sandbox, wait_for
from slurm_colo.sandbox.traffic import Traffic, free_ports, infer_ms

_TRAIN_S = 24
_SLO_MS = 150
_CALM_HZ, _BURST_HZ = 4, 12
_PHASES = (("calm", _CALM_HZ, 12), ("burst", _BURST_HZ, 16), ("calm", _CALM_HZ, 8))

_TRAIN_SCRIPT = f"""\
#!/bin/sh
#SBATCH --gres=gpu:1
exec colo emulate train --util "$1" --mem "$2" --phase-seconds 6 --seconds {_TRAIN_S}
"""
# Two whose busy phases alternate, and one that is always busy.
_TRAINING = {"vision": "70,10 10G", "speech": "10,70 12G", "llm": "95 40G"}
_BUSY_TRAINER = "colo emulate train --util 100 --mem 20G --seconds 600"


@dataclass(frozen=True)
class Result:
    jobs: int
    gpus: int
    sharing_speed_pct: float  # of the slower job that shared, against its run alone
    p99_ms: dict[str, float]  # by arrangement
    slo_ms: float
    training_pct: float  # beside inference, against a GPU of its own

    @property
    def slo_met(self) -> bool:
        return self.p99_ms["with --colo"] <= self.slo_ms


class Demo:
    def __init__(self, sandbox: Sandbox, say: Callable[[str], None], show: Callable[[str], None]):
        """`say` gets the narration, and `show` the commands with their output."""
        self._sandbox, self._say, self._show = sandbox, say, show
        self._gpus: list[set[str]] = []  # that --colo jobs held at the same time, by Slurm's word

    def run(self) -> Result:
        (self._sandbox.folder / "train.sh").write_text(_TRAIN_SCRIPT)
        self._say("1. Three training jobs run as usual, each on its own GPU, and are recorded.")
        alone = self._steps(self._train())
        wait_for(lambda: self._quietly("colo history list").count("train.sh") == 3, "the history")
        self._type("colo history list")

        self._say("2. The same jobs again, with --colo. Their history decides who shares.")
        jobs = self._train("--colo")
        self._note_gpus(jobs)
        self._show_status(jobs)
        shared = self._steps(jobs)
        speed_pct = min(100 * after / before for before, after in zip(alone, shared, strict=True))

        self._say(f"3. Inference with an SLO of p99 {_SLO_MS} ms shares a GPU with busy training.")
        p99_ms, training_pct = self._serve()
        gpus = sum(map(len, self._gpus))
        return Result(len(jobs) + 2, gpus, speed_pct, p99_ms, _SLO_MS, training_pct)

    def swap(self) -> float:
        """Seconds until a server that was swapped out answers. The pool has one GPU."""
        log = self._sandbox.job_log
        server = self._submit(
            "sbatch --colo=infer --colo-mem=50G --colo-swap=5s --gres=gpu:1 -w n1 -J server "
            "--colo-name=chat --wrap 'exec colo emulate serve --mem 48G --port $COLO_PORT'"
        )
        port = int(self._type("colo endpoint chat --wait 120").rpartition(":")[2])
        trainer = self._submit(
            "sbatch --colo --gres=gpu:1 -w n1 -J trainer "
            "--wrap 'exec colo emulate train --util 90 --mem 36G --seconds 600'"
        )
        wait_for(lambda: "since it is idle" in log(server), "the server to be swapped out")
        wait_for(lambda: re.search(r" 36/\d", self._quietly("colo-status")), "training to begin")
        self._type("colo-status")
        self._say("A request comes, so the trainer waits while the server has its memory back.")
        asked_s = time.monotonic()
        wait_for(lambda: infer_ms(port), "the server to wake")
        woke_s = time.monotonic() - asked_s
        wait_for(lambda: "back on its GPU" in log(trainer), "the trainer to go on")
        self._type(f"grep -h colo: slurm-{server}.out slurm-{trainer}.out")
        return woke_s

    def _train(self, flag: str = "") -> list[str]:
        return [
            self._submit(f"sbatch {flag} -J {name} train.sh {arguments}")
            for name, arguments in _TRAINING.items()
        ]

    def _serve(self) -> tuple[dict[str, float], float]:
        free = free_ports()
        ports = {name: next(free) for name in ("alone", "shared, no control", "with --colo")}
        inner = next(free)
        alone, loose, held = (
            f"colo emulate serve --service-ms 40 --mem 16G --port {port}"
            for port in (ports["alone"], ports["shared, no control"], inner)
        )
        (self._sandbox.folder / "serve.sh").write_text(
            f"#!/bin/sh\n{held} &\nexec colo proxy --listen {ports['with --colo']} --to {inner}\n"
        )
        server = self._submit(
            f"sbatch --colo=infer --colo-mem=18G --colo-slo=p99:{_SLO_MS}ms --gres=gpu:1 "
            "-J server serve.sh"
        )
        trainer = self._submit(
            f"sbatch --colo --colo-mem=22G --gres=gpu:1 -J trainer --wrap 'exec {_BUSY_TRAINER}'"
        )
        self._say("For comparison, the same requests go to a server alone, and to one that shares")
        self._say("with the same training and no control.")
        for command in (alone, f"{loose} & {_BUSY_TRAINER}"):
            self._quietly(f"sbatch --gres=gpu:1 -J comparison --wrap '{command}'")
        self._note_gpus([server, trainer])
        wait_for(lambda: all(map(infer_ms, ports.values())), "the servers to answer")
        self._wait_for_training([trainer])
        started_s = time.monotonic()

        with ExitStack() as stack:
            traffic = {n: stack.enter_context(Traffic(p, _CALM_HZ)) for n, p in ports.items()}
            for phase, rate_hz, duration_s in _PHASES:
                self._say(f"{phase}: {rate_hz} requests a second for {duration_s} s")
                for stream in traffic.values():
                    stream.rate_hz = rate_hz
                time.sleep(duration_s)
                if phase == "burst":
                    self._type("colo-status")
        if any(stream.failures for stream in traffic.values()):
            raise ColoError(f"some requests failed; see the logs in {self._sandbox.folder}")
        self._quietly(f"scancel {server} {trainer}")
        elapsed_s = time.monotonic() - started_s
        (steps,) = self._steps([trainer])
        p99_ms = {
            name: statistics.quantiles(stream.latencies_ms, n=100, method="inclusive")[-1]
            for name, stream in traffic.items()
        }
        return p99_ms, steps / elapsed_s  # alone, it makes 100 steps a second

    def _note_gpus(self, jobs: Sequence[str]) -> None:
        def gpu(job: str) -> str | None:
            match = re.search(
                r" Nodes=(\S+).*:(g\d+):", self._quietly(f"scontrol -d show job {job}")
            )
            return match and f"{match[1]} {match[2]}"

        wait_for(lambda: all(map(gpu, jobs)), "the jobs to start")
        self._gpus.append({str(gpu(job)) for job in jobs})

    def _show_status(self, jobs: Sequence[str]) -> None:
        self._wait_for_training(jobs)
        time.sleep(_TRAIN_S / 3)
        self._type("colo-status")

    def _wait_for_training(self, jobs: Sequence[str]) -> None:
        log = self._sandbox.job_log
        wait_for(lambda: all("training on" in log(job) for job in jobs), "training to begin")

    def _steps(self, jobs: Sequence[str]) -> list[int]:
        def look() -> list[int]:
            matches = [re.search(r"steps=(\d+)", self._sandbox.job_log(job)) for job in jobs]
            return [int(match[1]) for match in matches if match] if all(matches) else []

        steps = wait_for(look, f"the jobs to finish; see the logs in {self._sandbox.folder}")
        listing = f"squeue -h -j {','.join(jobs)}"
        wait_for(lambda: not self._quietly(listing), "the jobs to leave the queue")
        return steps

    def _submit(self, command: str) -> str:
        return self._type(command).split()[3]

    def _type(self, command: str) -> str:
        output = self._quietly(command)
        self._show(f"$ {' '.join(command.split())}\n{output}")
        return output

    def _quietly(self, command: str) -> str:
        done = self._sandbox.must_run("env", "COLO_NOTICES=1", *shlex.split(command))
        return done.stdout + done.stderr
