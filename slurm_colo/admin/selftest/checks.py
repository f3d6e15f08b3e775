"""The checks. Each returns what it saw, or raises ColoError to fail or NotRunError to abstain."""

import os
import pwd
import subprocess
import time
from contextlib import closing

from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import KERNEL_S, Lab, NotRunError
from slurm_colo.gpu.mps import as_user
from slurm_colo.model import ColoError, format_size
from slurm_colo.watcher.apply.hold.signals import Signals

_TIMED_S = 0.02
_CAP_PCT = 25
_LEAST_SLOWDOWN = 2.0  # not 4: a GPU at its power limit clocks fewer SMs higher
LIMIT_MIB, _PIECE_MIB = 2048, 64
_QUEUES_MS = 20, 200
_STOPPED_S = 0.6
_FREE_SLOWDOWN = 1.3  # a neighbour slower than this has not got the GPU to itself


def _best_s(lab: Lab, client: Client) -> tuple[float, float]:
    """The least time that a fixed piece of work takes: by the GPU's clock, and by the wall's."""
    gpu_s, wall_s = zip(*(client.ask("run", *lab.work(_TIMED_S)) for _ in range(8)), strict=True)
    return min(gpu_s), min(wall_s)


def kernels(lab: Lab) -> str:
    client = lab.plain_client()
    rounds = 256
    for _ in range(12):  # long enough for an idle GPU to raise its clocks
        kernel_s = client.ask("run", rounds, 20)[0] / 20
        rounds = max(1, round(rounds * min(8.0, KERNEL_S / max(kernel_s, 1e-9))))
        if rounds >= 2**31:
            raise ColoError("kernels take no time however much work they are given")
    lab.setting.rounds = rounds
    seen = client.attachment
    lab.figures.update(sms=seen.sms, kernel_ms=1000 * kernel_s)
    return f"a compiled kernel runs on {seen.sms} SMs; the driver supports CUDA {seen.driver_cuda}"


def attach(lab: Lab) -> str:
    client = lab.mps_client()
    says, listed = client.attachment.mps, client.pid in lab.daemon().clients()
    in_nvml = client.pid in lab.setting.nvml.read(lab.setting.device).process_mib
    lab.figures.update(client_says=says, daemon_lists=listed, nvml_lists=in_nvml)
    if says is False or not (says or listed):
        raise ColoError("a client ran without its MPS daemon, so no limit would apply to a job")
    witnesses = {"CUDA": says, "the daemon": listed}
    text = "a client attaches, according to " + " and ".join(k for k in witnesses if witnesses[k])
    if in_nvml:
        return text
    return f"{text}; NVML does not list its pid, which the watcher needs (is this a container?)"


def threads(lab: Lab) -> str:
    whole, capped = lab.mps_client(), lab.mps_client(_CAP_PCT)
    slowdown = _best_s(lab, capped)[0] / _best_s(lab, whole)[0]
    sms, all_sms = capped.attachment.sms, whole.attachment.sms
    lab.figures.update(threads_pct=_CAP_PCT, sms=sms, all_sms=all_sms, slowdown=slowdown)
    text = (
        f"at {_CAP_PCT}% of threads a client sees {sms} of {all_sms} SMs, and its kernels take "
        f"{slowdown:.1f} times as long"
    )
    if slowdown < _LEAST_SLOWDOWN:
        raise ColoError(f"{text}, so --colo-threads would not hold")
    return text


def fill(client: Client, order: str) -> int:
    """The MiB that it gets by `allocate` or `create`, going just past LIMIT_MIB at most."""
    taken_mib = 0
    while taken_mib <= LIMIT_MIB and client.ask(order, _PIECE_MIB):
        taken_mib += _PIECE_MIB
    return taken_mib


def memory(lab: Lab) -> str:
    nvml, device = lab.setting.nvml, lab.setting.device
    client = lab.mps_client(limit_mib=LIMIT_MIB)
    reading = nvml.read(device)
    if device.total_mib - (reading.memory_mib or 0) < 3 * LIMIT_MIB:
        raise NotRunError("too little memory is free to tell a limit from a full GPU")
    free_mib, total_mib = client.ask("memory")
    context_mib = reading.process_mib.get(client.pid)
    lab.figures.update(free_mib=free_mib, total_mib=total_mib, context_mib=context_mib)
    taken_mib = fill(client, "allocate")
    lab.figures.update(limit_mib=LIMIT_MIB, allocated_mib=taken_mib)
    created_mib = fill(lab.mps_client(limit_mib=LIMIT_MIB), "create") or None
    lab.figures["created_mib"] = created_mib
    text = f"under a limit of {format_size(LIMIT_MIB)} a client allocated {taken_mib} MiB"
    if not 0 < taken_mib <= LIMIT_MIB:
        raise ColoError(f"{text}, so --colo-mem would not work")
    if created_mib and created_mib > LIMIT_MIB:
        raise ColoError(f"{text}, but by cuMemCreate more, so only the preload would hold PyTorch")
    return f"{text}, and was then refused; it saw {free_mib} MiB free of {total_mib}"


def pause(lab: Lab) -> str:
    trainer, neighbour = lab.any_client(), lab.any_client()
    alone_s = _best_s(lab, neighbour)[1]
    texts, slowdown = [], 0.0
    for queue_ms in _QUEUES_MS:
        with closing(Signals(trainer.pid)) as process:
            began_s = trainer.ask("start", *lab.work(queue_ms / 1000))
            process.engage()
            stopped_s = time.monotonic()
            time.sleep(_STOPPED_S)
            slowdown = max(slowdown, _best_s(lab, neighbour)[1] / alone_s)
            resumed_s = time.monotonic()
        ended_s = began_s + trainer.ask("finish")
        run_on_ms = 1000 * max(0.0, ended_s - stopped_s) if ended_s < resumed_s else None
        lab.figures[f"run_on_{queue_ms}_ms"] = run_on_ms
        fate = "waited for SIGCONT" if run_on_ms is None else f"ran on for {run_on_ms:.0f} ms"
        texts.append(f"{queue_ms} ms of queued work {fate}")
    lab.figures["neighbour_slowdown"] = slowdown
    text = f"after SIGSTOP, {' and '.join(texts)}; a neighbour then took {slowdown:.2f} times"
    text += " its time alone" + (" (without MPS)" if lab.setting.no_mps else "")
    if slowdown > _FREE_SLOWDOWN:
        raise ColoError(f"{text}, so pausing would not protect an SLO")
    return text


def _second_user(lab: Lab) -> pwd.struct_passwd:
    if os.geteuid():
        raise NotRunError("only root can act as a second user; run it with sudo")
    try:
        uid = int(os.environ.get("SUDO_UID", 0))
        user = pwd.getpwuid(uid) if uid else pwd.getpwnam("nobody")
        command = [lab.setting.worker[0], "-c", "import slurm_colo.admin.selftest.worker"]
        subprocess.run(
            command, cwd="/", check=True, capture_output=True, timeout=15, **as_user(user.pw_uid)
        )
    except (KeyError, ValueError, OSError, subprocess.SubprocessError) as error:
        raise NotRunError(
            "no second user can run this installation; run it with sudo from your own account, "
            "or install it where all users can read it"
        ) from error
    return user


def two_users(lab: Lab) -> str:
    first = lab.mps_client()
    user = _second_user(lab)
    alone_s = _best_s(lab, first)[1]
    try:
        second = lab.mps_client(uid=user.pw_uid)
    except ColoError as error:
        raise ColoError(f"{user.pw_name} could not work beside root's client: {error}") from error
    if not (second.attachment.mps or second.pid in lab.daemon(user.pw_uid).clients()):
        raise ColoError(f"{user.pw_name}'s client ran without its MPS daemon")
    second.ask("train", *lab.work(_TIMED_S))
    slowdown = lab.figures["slowdown"] = _best_s(lab, first)[1] / alone_s
    second.ask("steps")
    return (
        f"root and {user.pw_name} work at once, each under an MPS daemon of their own; beside the "
        f"other's training, root's work takes {slowdown:.1f} times as long"
    )


def termination(lab: Lab) -> str:
    daemon, neighbour, victim = lab.daemon(), lab.mps_client(), lab.mps_client()
    if victim.pid not in daemon.clients():
        raise NotRunError("the daemon does not list its client's pid; run it outside a container")
    for client in neighbour, victim:
        client.ask("train", *lab.work(_TIMED_S))
    began_s = time.monotonic()
    try:
        if not daemon.end_clients({victim.pid}):
            raise ColoError("it did not answer 0")
    except ColoError as error:
        raise ColoError(f"terminate_client failed ({error}), so ending a job is unsafe") from error
    took_ms = lab.figures["terminate_ms"] = 1000 * (time.monotonic() - began_s)
    victim.kill()
    try:
        neighbour.ask("run", *lab.work(10 * _TIMED_S))
        lab.mps_client()
        if problem := daemon.problem():
            raise ColoError(problem)
    except ColoError as error:
        raise ColoError(f"ending a client harmed the others: {error}") from error
    return (
        f"a busy client was ended through MPS in {took_ms:.0f} ms and then killed; its neighbour "
        "ran on, and a new client started"
    )
