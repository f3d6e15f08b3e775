"""A check for each thing that the preload does."""

import time
from contextlib import closing
from statistics import median

import psutil

from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError, expect_soon
from slurm_colo.admin.selftest.preload_rig import JOB, OTHER, SERVER, PreloadRig, held
from slurm_colo.model import ColoError
from slurm_colo.watcher.apply.hold.gate import Gate
from slurm_colo.watcher.sessions.registry import Shortage

_REQUEST_S, _QUEUE_S = 0.04, 0.5
_MOST_DELAY = 1.25  # beside a whole queue of training, a request takes about twice as long
_CAP_MIB = 512
_CHUNK_MIB = 1024
_LOAD_ERROR = 0.2


def _await_work(rig: PreloadRig, fault: str) -> float:
    return expect_soon(lambda: rig.work_s(JOB), fault)


def _check_held(rig: PreloadRig, trainer: Client, gate: Gate, seconds: float) -> None:
    with held(gate):
        time.sleep(0.3)
        rig.work_s(JOB)
        time.sleep(seconds)
        if rig.work_s(JOB) or psutil.Process(trainer.pid).status() == psutil.STATUS_STOPPED:
            raise ColoError("the trainer did not wait at the gate")


def hold(lab: Lab) -> str:
    """What `gate` shows that needs no quiet node."""
    rig = PreloadRig(lab)
    rig.add_job(OTHER, SERVER)  # so that the bound's events are in use
    trainer = rig.client(JOB)
    trainer.ask("train", *lab.work(_REQUEST_S))
    with closing(rig.registry.gate(JOB, trainer.pid)) as method:
        _check_held(rig, trainer, method, 0.3)
    _await_work(rig, "the trainer did not go on once the gate was open")
    trainer.ask("steps")  # fails if a kernel was lost
    return "a trainer waits at the gate, goes on when it opens, and loses no kernel"


def gate(lab: Lab) -> str:
    rig = PreloadRig(lab)
    server, trainer = rig.client(OTHER, SERVER), rig.client(JOB)
    request = lab.work(_REQUEST_S)
    alone_ms = 1000 * median(server.ask("run", *request)[1] for _ in range(7))
    trainer.ask("train", *lab.work(_QUEUE_S))
    gated_ms = []
    with closing(rig.registry.gate(JOB, trainer.pid)) as method:
        for _ in range(7):
            time.sleep(0.13)
            method.engage()
            gated_ms.append(1000 * server.ask("run", *request)[1])
            method.release()
        lab.figures.update(alone_ms=alone_ms, gated_ms=median(gated_ms))
        _check_held(rig, trainer, method, 1.5)
        opened_s = lab.figures["opened_s"] = _await_work(rig, "the gate did not open by itself")
    text = (
        f"a request takes {alone_ms:.1f} ms alone, and {median(gated_ms):.1f} ms as the gate "
        f"closes on {_QUEUE_S} s of training; left shut, it opens after {opened_s:.1f} s"
    )
    if median(gated_ms) > _MOST_DELAY * alone_ms:
        raise ColoError(f"too much work was queued: {text}")
    return text


def cap(lab: Lab) -> str:
    rig = PreloadRig(lab)
    first, second = (rig.client(JOB, None, COLO_MEM_CAP_MIB=_CAP_MIB) for _ in range(2))
    granted = [first.ask("allocate", 320), second.ask("allocate", 320)]
    free_mib, total_mib = second.ask("memory")
    lab.figures.update(free_mib=free_mib, total_mib=total_mib)
    if [*granted, second.ask("allocate", 128)] != [True, False, True]:
        raise ColoError(f"two processes of one job were not held to {_CAP_MIB} MiB between them")
    if total_mib <= _CAP_MIB or free_mib > _CAP_MIB - 320:
        raise ColoError(f"a capped process saw {free_mib} MiB free of {total_mib}")
    return f"two processes share a cap of {_CAP_MIB} MiB, and see only what is left of it as free"


def room(lab: Lab) -> str:
    if lab.setting.nvml.read(lab.setting.device).memory_mib is None:
        raise NotRunError("this GPU has no memory of its own, and the check would fill the host's")
    rig = PreloadRig(lab)
    owner, borrower = rig.client(JOB), rig.client(OTHER)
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
    job, step = rig.client(JOB), lab.work(0.1)
    steps_s = [job.ask("run", *step)[0] for _ in range(5)]
    counted = {}
    for company in "alone", "shared":
        if company == "shared":
            rig.client(OTHER).ask("train", *step)
        rig.work_s(JOB)
        for _ in range(10):
            job.ask("run", *step)
        counted[company] = lab.figures[f"{company}_ratio"] = rig.work_s(JOB) / 10 / min(steps_s)
    text = "the work counted is {alone:.0%} of the GPU's own time alone, and {shared:.0%} shared"
    if any(abs(ratio - 1) > _LOAD_ERROR for ratio in counted.values()):
        raise ColoError(text.format(**counted))
    return text.format(**counted)


def busy(lab: Lab) -> str:
    rig = PreloadRig(lab)
    rig.client(OTHER)
    server = rig.client(JOB, SERVER)

    def await_idle() -> None:
        fault = "a server did not say that it had been busy, and was idle again"
        expect_soon(lambda: [busy for _, busy in rig.signals[-1:]] == [False], fault)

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
