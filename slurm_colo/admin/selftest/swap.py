"""The checks by which a node proves that it can swap."""

import threading
import time
from collections.abc import Callable

from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError
from slurm_colo.admin.selftest.preload_rig import JOB, OTHER, PreloadRig
from slurm_colo.model import ColoError
from slurm_colo.watcher.sessions.mover import Mover

_MIB = 514  # two whole chunks and a part of one
_FILL_MIB = 256
_SLACK_MIB = 64


class _Swapper:
    """Orders a job's moves, and shows it that a watcher lives for as long as the Lab does."""

    def __init__(self, lab: Lab, rig: PreloadRig) -> None:
        self.held, self._lab, self._uuid = False, lab, lab.setting.device.uuid
        mover = rig.call(lambda: rig.registry.mover(JOB))
        assert mover
        self._mover: Mover = mover
        done = threading.Event()

        def beat() -> None:
            while not done.wait(0.1):
                self._mover.keep(held=self.held)

        threading.Thread(target=beat, daemon=True).start()
        lab.callback(done.set)

    def movable_mib(self) -> float:
        return self._mover.amounts()[self._uuid].movable_mib

    def move(self, *, out: bool) -> tuple[float, float]:
        """All that can move. Gives the MiB and the seconds."""
        self._mover.move(self._uuid, 2**20, out=out)
        while not (moved := self._mover.outcome()):
            time.sleep(0.005)
        return moved.mib, moved.took_s

    def must_move(self, *, out: bool) -> float:
        """Gives the speed, in GiB a second."""
        mib, took_s = self.move(out=out)
        if mib < _MIB:
            raise ColoError(f"{mib:.0f} of {_MIB} MiB moved {'out' if out else 'back'}")
        return mib / 1024 / took_s


def _job(lab: Lab) -> tuple[PreloadRig, Client, _Swapper]:
    if lab.setting.nvml.read(lab.setting.device).memory_mib is None:
        raise NotRunError("this GPU has no memory of its own")
    rig = PreloadRig(lab)
    job = rig.client(JOB, None, COLO_SWAP_MIB=2**20)
    swapper = _Swapper(lab, rig)
    job.ask("mark", _MIB)
    if swapper.movable_mib() < _MIB:
        raise NotRunError("this driver or GPU cannot map the host's memory in place of the GPU's")
    return rig, job, swapper


def _soon(is_so: Callable[[], bool]) -> bool:
    until_s = time.monotonic() + 5
    while not (so := is_so()) and time.monotonic() < until_s:
        time.sleep(0.05)
    return so


def moves(lab: Lab) -> str:
    def used_mib() -> int:
        return lab.setting.nvml.read(lab.setting.device).memory_mib or 0

    _, job, swapper = _job(lab)
    job.ask("verify")
    before_mib = used_mib()
    job.ask("start", *lab.work(0.1))  # which must end before anything moves
    out = lab.figures["out_gib_s"] = swapper.must_move(out=True)
    if not _soon(lambda: used_mib() <= before_mib - _MIB + _SLACK_MIB):
        raise ColoError("NVML does not show the memory as freed")
    lab.figures["residue_mib"] = used_mib()
    job.ask("finish")
    job.ask("verify")
    back = lab.figures["back_gib_s"] = swapper.must_move(out=False)
    job.ask("verify")
    return (
        f"memory moves out at {out:.1f} GiB/s and back at {back:.1f}; its contents survive, and "
        "kernels and atomics are right in both places"
    )


def shared(lab: Lab) -> str:
    rig, job, swapper = _job(lab)
    other = rig.client(JOB, None, COLO_SWAP_MIB=2**20)
    other.ask("open", job.ask("export"), _MIB)
    if swapper.move(out=True)[0]:
        raise ColoError("memory moved although another process had opened it")
    other.ask("verify")
    return (
        "a second process opens the memory by CUDA's IPC and sees its contents, and it then stays"
    )


def full(lab: Lab) -> str:
    rig, job, swapper = _job(lab)
    swapper.must_move(out=True)
    neighbour = rig.client(OTHER)
    for mib in 16 * _FILL_MIB, _FILL_MIB // 8:
        while neighbour.ask("allocate", mib):
            pass
    neighbour.ask("train", *lab.work(0.02))
    if swapper.move(out=False)[0] >= _MIB:
        raise ColoError("memory came back to a GPU that another process had filled")
    job.ask("verify")
    neighbour.ask("steps")
    neighbour.close()
    if not _soon(lambda: swapper.move(out=False)[0] > 0):
        raise ColoError("memory did not come back once there was room")
    job.ask("verify")
    return "on a full GPU a job runs from the host's memory beside a neighbour, and returns later"
