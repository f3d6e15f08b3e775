"""The checks by which a node proves that it can swap."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from slurm_colo.admin.selftest.choice import choose
from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError, expect_soon
from slurm_colo.admin.selftest.preload_rig import JOB, OTHER, PreloadRig
from slurm_colo.model import ColoError
from slurm_colo.watcher.sessions.mover import Mover

_MIB = 514  # two whole chunks and a part of one
_FILL_MIB = 256
_SLACK_MIB = 64
_LIMIT_MIB = 4096
_STEPS = 6
_CGROUPS = Path("/sys/fs/cgroup")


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


def _job(
    lab: Lab, start: Callable[..., Client] | None = None, mib: int = _MIB, **variables: str
) -> tuple[PreloadRig, Client, _Swapper]:
    """`start` is given what to put before the command."""
    if lab.setting.nvml.read(lab.setting.device).memory_mib is None:
        raise NotRunError("this GPU has no memory of its own")
    rig = PreloadRig(lab)
    prefix = rig.prefix(JOB, None, COLO_SWAP_MIB=2**20, **variables)
    job = rig.governed(JOB, (start or lab.any_client)(prefix))
    swapper = _Swapper(lab, rig)
    job.ask("mark", mib)
    if swapper.movable_mib() < _MIB:
        raise NotRunError("this driver or GPU cannot map the host's memory in place of the GPU's")
    return rig, job, swapper


def _charged_mib(pid: int) -> float | None:
    """To its cgroup. None without cgroup v2's accounting of memory."""
    try:
        group = Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::/")[2].strip()
        return int((_CGROUPS / group / "memory.current").read_text()) / 2**20
    except OSError:
        return None


def moves(lab: Lab) -> str:
    def used_mib() -> int:
        return lab.setting.nvml.read(lab.setting.device).memory_mib or 0

    _, job, swapper = _job(lab)
    job.ask("verify")
    before_mib, charged = used_mib(), [_charged_mib(job.pid)]
    job.ask("start", *lab.work(0.1))  # which must end before anything moves
    out = lab.figures["out_gib_s"] = swapper.must_move(out=True)
    most_mib = before_mib - _MIB + _SLACK_MIB
    expect_soon(lambda: used_mib() <= most_mib, "NVML does not show the memory as freed")
    lab.figures["residue_mib"] = used_mib()
    charged.append(_charged_mib(job.pid))
    job.ask("finish")
    job.ask("verify")
    back = lab.figures["back_gib_s"] = swapper.must_move(out=False)
    job.ask("verify")
    grown_mib = None
    if len(known := [mib for mib in (*charged, _charged_mib(job.pid)) if mib is not None]) == 3:
        # Other processes may share its cgroup, so only what comes and goes with the move counts.
        grown_mib = known[1] - max(known[0], known[2])
    lab.figures["charged_mib"] = grown_mib
    if grown_mib and grown_mib > _MIB / 2:
        raise ColoError("swapped memory is charged to the job's cgroup, so --mem would kill it")
    return (
        f"memory moves out at {out:.1f} GiB/s and back at {back:.1f}; its contents survive, and "
        "a kernel's and a graph's atomics are right in both places; its cgroup "
        + ("could not be read" if grown_mib is None else "is not charged")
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
    expect_soon(lambda: swapper.move(out=False)[0], "memory did not come back once there was room")
    job.ask("verify")
    return "on a full GPU a job runs from the host's memory beside a neighbour, and returns later"


def limited(lab: Lab) -> str:
    """It holds over half of its limit, so nothing may count twice."""
    mib = _LIMIT_MIB // 2 + _MIB
    _, job, swapper = _job(lab, lambda pre: lab.mps_client(limit_mib=_LIMIT_MIB, prefix=pre), mib)
    for out in (True, False) * 2:
        if (moved_mib := swapper.move(out=out)[0]) < mib:
            way = "out" if out else "back"
            raise ColoError(f"under MPS's limit, {moved_mib:.0f} of {mib} MiB moved {way}")
    job.ask("verify")
    return f"{mib} MiB move out and back twice under MPS's limit of {_LIMIT_MIB}"


def peer(lab: Lab) -> str:
    setting = lab.setting
    try:
        second = choose(setting.nvml, setting.allowed, besides=setting.device)
    except ColoError as error:
        raise NotRunError("it needs a second idle GPU, as with --gpu 0,1") from error
    both = f"{setting.device.uuid},{second.uuid}"
    _, job, swapper = _job(lab, lab.plain_client, CUDA_VISIBLE_DEVICES=both)
    if not job.ask("peer"):
        raise NotRunError(f"GPU {second.index} has no peer access to this one")
    for out in True, False:
        job.ask("verify")
        swapper.must_move(out=out)
    job.ask("verify")
    return f"GPU {second.index} keeps its peer access to memory that moves out and back"


def pytorch(lab: Lab) -> str:
    def weights(trainer: Client, between: Callable[[int], object] = lambda _: None) -> str:
        with closing(trainer):
            trainer.ask("seed")
            lab.load(trainer)
            for step in range(_STEPS):
                trainer.ask("advance")
                between(step)
            return str(trainer.ask("weights"))

    def swap(step: int) -> None:
        """The second step runs from the host's memory."""
        lab.figures["movable_mib"] = swapper.movable_mib() - _MIB
        for out in [True] * (step != 1) + [False] * (step != 0):
            swapper.must_move(out=out)

    lab.use_pytorch()
    if (expected := weights(lab.any_client())) != weights(lab.any_client()):
        raise NotRunError("two runs end on different weights even without the preload")
    _, job, swapper = _job(lab, PYTORCH_CUDA_ALLOC_CONF="", PYTORCH_ALLOC_CONF="")
    if weights(job, swap) != expected:
        raise ColoError("PyTorch ends on other weights when it is swapped")
    if not lab.figures["movable_mib"]:
        raise NotRunError("the weights are the same, but none of PyTorch's memory could move")
    return f"PyTorch ends on the same weights through {_STEPS - 1} swaps"
