"""A server beside training on the real GPU, through `colo proxy` and the watcher's own loop."""

import asyncio
import sys
import time
from importlib.util import find_spec

from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError
from slurm_colo.admin.selftest.load import offer, poisson, statistic, warm_up
from slurm_colo.admin.selftest.rig import running_node
from slurm_colo.config.control import ControlSettings
from slurm_colo.model import ColoError, Options, Role, Slo

_SERVICE_S, _STEP_S = 0.02, 0.01
_RATE_PER_S = 10
_HEADROOM = 1.5  # the SLO, over the server's p99 alone
_LEAST_TRAINING_SPEED = 0.05


class _Trials:
    """Each offers the same requests to the same server."""

    def __init__(self, lab: Lab, server: Client, trainer: Client) -> None:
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
            async with asyncio.timeout(left_s), running_node(settings) as node:
                proxy, port = await node.start_proxy(self._port)
                node.add_job(Options(Role.INFER, slo=slo), self._server.pid, proxy.pid)
                node.add_job(Options(), self._trainer.pid)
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
    if not find_spec("torch"):
        raise NotRunError(f"{sys.executable} has no PyTorch; run it with a Python that has")
    lab.worker = lab.setting.pytorch_worker
    server, trainer = lab.any_client(), lab.any_client()
    try:
        version, _ = server.ask("load"), trainer.ask("load")
    except ColoError as error:
        raise NotRunError(f"this PyTorch does not run on the GPU: {error}") from error
    return f"with PyTorch {version}, {_judge(lab, _Trials(lab, server, trainer))}"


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
