"""A check for each thing that the preload does."""

import sys
import time
from contextlib import closing
from importlib.util import find_spec
from statistics import median

import psutil

from slurm_colo.admin.selftest.fixtures import Lab, NotRunError
from slurm_colo.admin.selftest.preload_rig import PreloadRig
from slurm_colo.model import ColoError, Options, Role, Slo
from slurm_colo.watcher.apply.hold.gate import Gate
from slurm_colo.watcher.sessions.registry import Shortage

_JOB, _OTHER = 1, 2
_SERVER = Options(Role.INFER, slo=Slo(1000, 99))
_REQUEST_S, _QUEUE_S = 0.04, 0.5
_MOST_DELAY = 1.25  # beside a whole queue of training, a request takes about twice as long
_CAP_MIB, _SHOWN_MIB = 2048, 1536
_CHUNK_MIB = 1024
_LOAD_ERROR = 0.2


def _hold(gate: Gate, seconds: float) -> None:
    """As the watcher's patrol does."""
    for _ in range(round(seconds / 0.1)):
        gate.check()
        time.sleep(0.1)


def gate(lab: Lab) -> str:
    rig = PreloadRig(lab)
    server, trainer = rig.client(_OTHER, _SERVER), rig.client(_JOB)
    request = lab.work(_REQUEST_S)
    alone_ms = 1000 * median(server.ask("run", *request)[1] for _ in range(7))
    trainer.ask("train", *lab.work(_QUEUE_S))
    gated_ms = []
    with closing(rig.registry.gate(_JOB, trainer.pid)) as method:
        for _ in range(7):
            time.sleep(0.13)
            method.engage()
            gated_ms.append(1000 * server.ask("run", *request)[1])
            method.release()
        lab.figures.update(alone_ms=alone_ms, gated_ms=median(gated_ms))
        method.engage()
        _hold(method, 0.3)
        rig.work_s(_JOB)
        _hold(method, 1.5)
        if rig.work_s(_JOB) or psutil.Process(trainer.pid).status() == psutil.STATUS_STOPPED:
            raise ColoError("the trainer did not wait at the gate")
        left_s = time.monotonic()
        while not rig.work_s(_JOB):
            if time.monotonic() > left_s + 10:
                raise ColoError("the gate did not open by itself")
            time.sleep(0.01)
        opened_s = lab.figures["opened_s"] = time.monotonic() - left_s
    text = (
        f"a request takes {alone_ms:.1f} ms alone, and {median(gated_ms):.1f} ms as the gate "
        f"closes on {_QUEUE_S} s of training; left shut, it opens after {opened_s:.1f} s"
    )
    if median(gated_ms) > _MOST_DELAY * alone_ms:
        raise ColoError(f"too much work was queued: {text}")
    return text


def cap(lab: Lab) -> str:
    rig, limits = PreloadRig(lab), {"COLO_MEM_CAP_MIB": _CAP_MIB, "COLO_MEM_SHOWN_MIB": _SHOWN_MIB}
    first, second = (rig.client(_JOB, None, **limits) for _ in range(2))
    granted = [first.ask("allocate", 1280), second.ask("allocate", 1280)]
    free_mib, total_mib = second.ask("memory")
    lab.figures.update(free_mib=free_mib, total_mib=total_mib)
    if [*granted, second.ask("allocate", 512)] != [True, False, True]:
        raise ColoError(f"two processes of one job were not held to {_CAP_MIB} MiB between them")
    if total_mib != _SHOWN_MIB or free_mib > _SHOWN_MIB - 1280:
        raise ColoError(f"a capped process saw {free_mib} MiB free of {total_mib}")
    return f"two processes share a cap of {_CAP_MIB} MiB, and see a GPU of {total_mib} MiB"


def room(lab: Lab) -> str:
    if lab.setting.nvml.read(lab.setting.device).memory_mib is None:
        raise NotRunError("this GPU has no memory of its own, and the check would fill the host's")
    rig = PreloadRig(lab)
    owner, borrower = rig.client(_JOB), rig.client(_OTHER)
    while borrower.ask("allocate", _CHUNK_MIB):
        pass
    asked_s: list[float] = []

    def evict(shortage: Shortage) -> bool:
        asked_s.append(time.monotonic())
        if asked_s[-1] > asked_s[0] + 1:
            borrower.process.kill()  # it has no work queued
        return True

    rig.registry.make_room = evict
    if not owner.ask("allocate", 2 * _CHUNK_MIB):
        raise ColoError("an owner's allocation failed, although room was being made")
    if not asked_s:
        raise ColoError("an allocation succeeded on a GPU that another process had filled")
    waited_s = lab.figures["waited_s"] = time.monotonic() - asked_s[0]
    return (
        f"on a full GPU an allocation waited {waited_s:.1f} s for a borrower to end, and succeeded"
    )


def load(lab: Lab) -> str:
    rig = PreloadRig(lab)
    job, step = rig.client(_JOB), lab.work(0.1)
    steps_s = [job.ask("run", *step)[0] for _ in range(5)]
    counted = {}
    for company in "alone", "shared":
        if company == "shared":
            rig.client(_OTHER).ask("train", *step)
        rig.work_s(_JOB)
        for _ in range(10):
            job.ask("run", *step)
        counted[company] = lab.figures[f"{company}_ratio"] = rig.work_s(_JOB) / 10 / min(steps_s)
    text = "the work counted is {alone:.0%} of the GPU's own time alone, and {shared:.0%} shared"
    if any(abs(ratio - 1) > _LOAD_ERROR for ratio in counted.values()):
        raise ColoError(text.format(**counted))
    return text.format(**counted)


def busy(lab: Lab) -> str:
    rig = PreloadRig(lab)
    rig.client(_OTHER)
    server = rig.client(_JOB, _SERVER)

    def await_idle() -> None:
        until_s = time.monotonic() + 10
        while [busy for _, busy in rig.signals[-1:]] != [False]:
            if time.monotonic() > until_s:
                raise ColoError("a server did not say that it had been busy, and was idle again")
            time.sleep(0.01)

    await_idle()
    starts_ms, ends_ms = [], []
    for _ in range(7):
        rig.signals.clear()
        began_s = server.ask("start", *lab.work(0.2))
        ended_s = began_s + server.ask("finish")
        await_idle()
        starts_ms.append(1000 * (rig.signals[0][0] - began_s))
        ends_ms.append(1000 * (rig.signals[-1][0] - ended_s))
    start_ms, end_ms = median(starts_ms), median(ends_ms)
    lab.figures.update(busy_after_ms=start_ms, idle_after_ms=end_ms)
    text = f"busy {start_ms:.1f} ms after its first launch, and idle {end_ms:.1f} ms after its work"
    if end_ms < 0:
        raise ColoError(f"a server was called idle while its kernels ran: {text}")
    return f"a server is known to be {text}"


def pytorch(lab: Lab) -> str:
    if not find_spec("torch"):
        raise NotRunError(f"{sys.executable} has no PyTorch; run it with a Python that has")
    lab.worker = lab.setting.pytorch_worker
    try:
        with lab.plain_client() as plain:
            version = plain.ask("load")
    except ColoError as error:
        raise NotRunError(f"this PyTorch does not run on the GPU: {error}") from error
    rig = PreloadRig(lab)
    rig.client(_OTHER, _SERVER)  # so that the bound's events are in use
    trainer = rig.client(_JOB, None, COLO_MEM_CAP_MIB=8192, COLO_MEM_SHOWN_MIB=7680)
    trainer.ask("load")
    if (total_mib := trainer.ask("total_mib")) != 7680:
        raise ColoError(f"PyTorch sees a GPU of {total_mib} MiB, and not the job's 7680")
    tried = []
    for library in "cuBLAS", "cuDNN", "graphs", "NCCL":
        if not trainer.ask("prepare", library):
            continue
        rig.work_s(_JOB)
        if not trainer.ask("exercise"):
            raise ColoError(f"{library} gave a wrong result under the preload")
        if library != "NCCL" and not rig.work_s(_JOB):  # collectives are let through uncounted
            raise ColoError(f"the work of {library} did not pass through the preload")
        tried.append(library)
    return f"PyTorch {version} sees the cap, and runs {', '.join(tried)} under the preload"
