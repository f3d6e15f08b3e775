"""A server beside training on the real GPU, through `colo proxy` and the watcher's own loop."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab
from slurm_colo.admin.selftest.load import offer, poisson, statistic, warm_up
from slurm_colo.admin.selftest.preload_rig import preloading
from slurm_colo.admin.selftest.rig import running_node
from slurm_colo.config.control import ControlSettings
from slurm_colo.model import ColoError, Options, Role, Slo

_SERVICE_S, _STEP_S = 0.02, 0.01
_RATE_PER_S = 10
_HEADROOM = 1.5  # the SLO, over the server's p99 alone
_GATE_AIM = 1.05  # times the p99 alone
_LEAST_TRAINING_SPEED = 0.05


class _Trials:
    """Each offers the same requests to the same server."""

    def __init__(
        self,
        lab: Lab,
        server: Client,
        trainer: Client,
        preload_socket: Path | None = None,
        *,
        one_server: bool = False,
    ) -> None:
        self._socket, self._one_server = preload_socket, one_server
        self._lab, self._server, self._trainer = lab, server, trainer
        self._port = self._server.ask("serve", *lab.work(_SERVICE_S))
        self._arrivals_s = poisson(_RATE_PER_S, lab.setting.trial_s, seed=1)
        lab.figures["requests"] = len(self._arrivals_s)

    def p99_alone_ms(self) -> float:
        return asyncio.run(self._load(ControlSettings(), None))[0]

    def steps_alone_per_s(self) -> float:
        self._trainer.ask("train", *self._lab.work(_STEP_S))
        began_s = time.monotonic()
        time.sleep(self._lab.setting.trial_s / 10)
        return _steps_per_s(self._trainer, began_s, time.monotonic())

    def together(self, settings: ControlSettings, slo: Slo | None) -> tuple[float, float]:
        """The p99 in ms, and training steps a second."""
        self._trainer.ask("train", *self._lab.work(_STEP_S))
        p99_ms, began_s, ended_s = asyncio.run(self._load(settings, slo))
        return p99_ms, _steps_per_s(self._trainer, began_s, ended_s)

    async def _load(self, settings: ControlSettings, slo: Slo | None) -> tuple[float, float, float]:
        left_s = self._lab.deadline_s - time.monotonic()
        try:
            async with asyncio.timeout(left_s), running_node(settings, None, self._socket) as node:
                proxy, port = await node.start_proxy(self._port)
                gpu, gated = self._lab.setting.device.uuid, bool(self._socket)
                serving, other = Options(Role.INFER, slo=slo), "a" if self._one_server else "b"
                node.add_job(serving, self._server.pid, proxy.pid, gpu=gpu, server="a")
                job = node.add_job(Options(), self._trainer.pid, gpu=gpu, server=other, gated=gated)
                while (gates := node.keeper.preloads) and not gates.governs(
                    job, {self._trainer.pid}
                ):
                    await asyncio.sleep(0.1)  # it calls a new watcher within a second
                await warm_up(port)
                began_s = time.monotonic()
                load = asyncio.create_task(offer(port, self._arrivals_s))
                while not (await asyncio.wait([load], timeout=1))[0]:
                    node.sync()  # as the watcher does with each sample
                return statistic(load.result(), 99), began_s, time.monotonic()
        except TimeoutError as error:
            raise ColoError("the server did not answer its requests before the deadline") from error
        except ColoError:
            self._server.ask("steps")  # raises the server's own error, which says more
            raise


def _steps_per_s(trainer: Client, began_s: float, ended_s: float) -> float:
    ends_s = trainer.ask("steps")
    return sum(began_s < end_s <= ended_s for end_s in ends_s) / (ended_s - began_s)


def slo(lab: Lab) -> str:
    return _judge(lab, _Trials(lab, lab.any_client(), lab.any_client()))


def slo_pytorch(lab: Lab) -> str:
    lab.use_pytorch()
    server, trainer = lab.any_client(), lab.any_client()
    version, _ = lab.load(server), lab.load(trainer)
    return f"with PyTorch {version}, {_judge(lab, _Trials(lab, server, trainer))}"


def latency(lab: Lab) -> str:
    """A PyTorch server beside PyTorch training, under each way of sharing in turn."""
    lab.use_pytorch()
    socket = Path(lab.enter_context(tempfile.TemporaryDirectory()), "preload.sock")
    ours, figures = preloading(lab, socket), lab.figures
    ways: dict[str, tuple[Callable[[], Client], bool]] = {  # how a process starts; is it paused?
        "time_slicing": (lab.plain_client, False),
        "mps": (lab.mps_client, False),
        "sigstop": (lab.any_client, True),
        "gate": (lambda: lab.any_client(ours), True),
        "gate_mps": (lambda: lab.mps_client(prefix=ours), True),
    }
    texts, faults, alone_ms, alone_per_s, passes = [], [], 0.0, 0.0, 0
    for name, (start, paused) in ways.items():
        if "mps" in name and lab.setting.no_mps:
            continue
        try:
            with closing(start()) as server, closing(start()) as trainer:
                lab.load(server), lab.load(trainer)
                passes = server.ask("passes", passes)  # so that each serves the same requests
                gated = socket if "gate" in name else None
                trials = _Trials(lab, server, trainer, gated, one_server="mps" in name)
                if not alone_per_s:
                    alone_ms = figures["alone_p99_ms"] = trials.p99_alone_ms()
                    alone_per_s = trials.steps_alone_per_s()
                if not alone_per_s:
                    raise ColoError("training made no step, even alone")
                target = Slo(_GATE_AIM * alone_ms, 99) if paused else None
                p99_ms, steps_per_s = trials.together(ControlSettings(), target)
        except ColoError as error:
            if name == "time_slicing":  # which the others are compared with
                raise
            faults.append(f"{name}: {error}")
            continue
        ratio, speed = p99_ms / alone_ms, steps_per_s / alone_per_s
        figures[f"{name}_p99_ms"], figures[f"{name}_ratio"] = p99_ms, ratio
        figures[f"{name}_training_speed"] = speed
        texts.append(f"{name}: {ratio:.2f} times that, with training at {speed:.0%}")
        if name == "gate" and (ratio > _GATE_AIM or speed < _LEAST_TRAINING_SPEED):
            faults.append(f"the gate misses its aim of {_GATE_AIM} times alone, with training")
    text = "; ".join([*faults, f"p99 is {alone_ms:.0f} ms alone", *texts])
    if faults:
        raise ColoError(text)
    return text


def _judge(lab: Lab, trials: _Trials) -> str:
    alone_ms = trials.p99_alone_ms()
    target = Slo(_HEADROOM * alone_ms, 99)
    lab.figures.update(alone_p99_ms=alone_ms, target_ms=target.target_ms)
    if not (alone_per_s := trials.steps_alone_per_s()):
        raise ColoError("training made no step, even alone")
    texts = [f"p99 is {alone_ms:.0f} ms alone, and the SLO {target.target_ms:.0f} ms"]
    for name, settings, objective in (
        ("uncontrolled", ControlSettings(), None),
        ("gpucolo", ControlSettings("gpucolo"), target),
        ("auto", ControlSettings("auto"), target),
    ):
        p99_ms, steps_per_s = trials.together(settings, objective)
        speed = steps_per_s / alone_per_s
        lab.figures.update({f"{name}_p99_ms": p99_ms, f"{name}_training_speed": speed})
        texts.append(f"{name}: {p99_ms:.0f} ms with training at {speed:.0%}")
        if not objective and p99_ms <= target.target_ms:
            texts[-1] += ", which meets the SLO already, so control is hardly tested"
    text = "; ".join(texts) + (" (without MPS)" if lab.setting.no_mps else "")
    if p99_ms > target.target_ms or speed < _LEAST_TRAINING_SPEED:  # of the last, the default
        raise ColoError(f"auto did not both hold the SLO and let training advance: {text}")
    return text
