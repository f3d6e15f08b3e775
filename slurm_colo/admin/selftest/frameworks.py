"""The preload under real frameworks: that they work as without it, and what it costs them."""

import sys
import time
from contextlib import closing
from importlib.util import find_spec
from statistics import median

from slurm_colo.admin.selftest import framework_worker
from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError
from slurm_colo.admin.selftest.preload_rig import JOB, OTHER, SERVER, PreloadRig, held
from slurm_colo.model import ColoError

_CAP_MIB = 8192
_FRAMEWORK_S = 90.0
_ROUNDS = 5
_MOST_COST_PCT = 1.0


def _exercise(rig: PreloadRig, trainer: Client, library: str) -> bool:
    """False if PyTorch lacks the library."""
    if not trainer.ask("prepare", library):
        return False
    rig.work_s(JOB)
    if library == "NCCL":
        with closing(rig.registry.gate(JOB, trainer.pid)) as gate, held(gate, 5):
            if trainer.ask("exercise") > 3:
                raise ColoError("its kernels waited at the gate, so other ranks would spin")
    else:
        trainer.ask("exercise")
        if not rig.work_s(JOB):
            raise ColoError("its work did not pass through the preload")
    if not trainer.ask("is_right"):
        raise ColoError("its result is wrong")
    return True


def pytorch(lab: Lab) -> str:
    lab.use_pytorch()
    with closing(lab.plain_client()) as plain:
        version = lab.load(plain)
    rig, tried = PreloadRig(lab), []
    faults: list[str] = []
    rig.add_job(OTHER, SERVER)  # so that the bound's events are in use
    trainer = None
    for library in "cuBLAS", "cuDNN", "graphs", "NCCL":
        try:
            if not trainer:
                trainer = rig.client(JOB, None, COLO_MEM_CAP_MIB=_CAP_MIB)
                trainer.ask("load")
                lab.figures["free_mib"] = free_mib = trainer.ask("free_mib")
                if free_mib > _CAP_MIB and not faults:
                    faults.append(f"PyTorch sees {free_mib} MiB free under a cap of {_CAP_MIB}")
            if _exercise(rig, trainer, library):
                tried.append(library)
        except ColoError as error:
            faults.append(f"{library}: {error}")
            if trainer:
                trainer.close()
            trainer = None
    text = f"PyTorch {version} runs {', '.join(tried) or 'nothing'} under the preload"
    if faults:
        raise ColoError("; ".join([*faults, text]))
    return text


def _compare(lab: Lab, rig: PreloadRig, name: str) -> bool:
    """False if it does not run on this GPU even without the preload."""
    command = [sys.executable, "-m", framework_worker.__name__, name]
    try:
        with closing(lab.program(command, _FRAMEWORK_S)) as plain:
            expected = plain.ask("run")
    except ColoError:
        expected = None
    if expected is None:
        return False
    prefix = rig.prefix(JOB, None, COLO_MEM_CAP_MIB=_CAP_MIB)
    with closing(lab.program([*prefix, *command], _FRAMEWORK_S)) as governed:
        if (result := governed.ask("run")) != expected:
            raise ColoError("it finds no GPU" if result is None else f"{result}, not {expected}")
        if not rig.governs(JOB, governed):
            raise ColoError("its kernels did not pass through the preload")
    return True


def frameworks(lab: Lab) -> str:
    rig = PreloadRig(lab)
    rig.add_job(OTHER, SERVER)
    alike: list[str] = []
    idle: list[str] = []
    faults = []
    for name, (module, _) in framework_worker.FRAMEWORKS.items():
        if not find_spec(module):
            continue
        try:
            runs = _compare(lab, rig, name)
            (alike if runs else idle).append(name)
            lab.figures[name] = runs or None
        except ColoError as error:
            faults.append(f"{name} under the preload: {error}")
            lab.figures[name] = False
    texts = [f"the same result with and without the preload: {', '.join(alike)}"] * bool(alike)
    texts += [f"not running on this GPU even without it: {', '.join(idle)}"] * bool(idle)
    if faults:
        raise ColoError("; ".join([*faults, *texts]))
    if not alike:
        raise NotRunError(texts[0] if texts else f"{sys.executable} has no framework")
    return "; ".join(texts)


def _steps_per_s(trainer: Client, seconds: float) -> float:
    """From an empty queue to an empty queue, since PyTorch runs far ahead of the GPU."""
    trainer.ask("train", 0, 0)
    time.sleep(seconds)
    ends_s = trainer.ask("steps")
    began_s, ended_s = trainer.ask("span")
    return float(len(ends_s) / (ended_s - began_s))


def cost(lab: Lab) -> str:
    """The variants take turns, so that a drifting clock or temperature meets them all."""
    lab.use_pytorch()
    rig, seconds = PreloadRig(lab), lab.setting.trial_s / 10
    plain, governed = lab.any_client(), rig.client(JOB)
    version, _ = lab.load(plain), lab.load(governed)
    speeds: dict[str, list[float]] = {"plain": [], "open": [], "bound": []}
    launches_us: dict[str, list[float]] = {"plain": [], "open": []}
    for _ in range(_ROUNDS):
        for name, client in ("plain", plain), ("open", governed):
            speeds[name].append(_steps_per_s(client, seconds))
            launches_us[name].append(1e6 * client.ask("launch_s"))
        rig.add_job(OTHER, SERVER)
        speeds["bound"].append(_steps_per_s(governed, seconds))
        rig.drop_job(OTHER)
    if not (plain_per_s := median(speeds["plain"])):
        raise ColoError("training made no step, even alone")
    cost_pct, bound_pct = (100 * (1 - median(speeds[n]) / plain_per_s) for n in ("open", "bound"))
    noise_pct = 50 * (max(speeds["plain"]) - min(speeds["plain"])) / plain_per_s
    added_us = min(launches_us["open"]) - min(launches_us["plain"])
    lab.figures.update(
        cost_pct=cost_pct, beside_slo_cost_pct=bound_pct, noise_pct=noise_pct, launch_us=added_us
    )
    text = (
        f"the preload costs PyTorch {version} {cost_pct:.1f}% ± {noise_pct:.1f} of its training "
        f"speed, and {bound_pct:.1f}% beside an idle SLO; it adds {added_us:.2f} µs to a launch"
    )
    if cost_pct > _MOST_COST_PCT + noise_pct:
        raise ColoError(f"{text}; the aim is {_MOST_COST_PCT:g}%")
    if cost_pct > _MOST_COST_PCT or noise_pct > _MOST_COST_PCT:
        raise NotRunError(f"{text}; that varies too much to judge, so repeat it on a quiet node")
    return text
