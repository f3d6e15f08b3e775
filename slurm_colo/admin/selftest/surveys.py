"""Checks of what differs between drivers. Sharing works either way, so most only measure."""

import os
import subprocess
import time
from contextlib import suppress
from statistics import fmean, median

import pynvml

from slurm_colo.admin.selftest.client import Client
from slurm_colo.admin.selftest.fixtures import Lab, NotRunError
from slurm_colo.gpu.nvml import ask
from slurm_colo.model import ColoError

_WORK_S = 0.02
_NOISE = 1.2  # two timings closer than this are the same
_SAMPLED_S = 3.0
_IDLE_PCT = 10
_ATTACH_S = 15.0
_CHECKPOINT_MIB = 1024


def _median_s(lab: Lab, client: Client) -> float:
    return float(median(client.ask("run", *lab.work(_WORK_S))[1] for _ in range(15)))


def _need_cuda(client: Client, least: tuple[int, int], what: str) -> None:
    has = client.attachment.driver_cuda
    if tuple(map(int, has.split("."))) < least:
        raise NotRunError(f"{what} needs a driver with CUDA {least[0]}.{least[1]}; this has {has}")


def priority(lab: Lab) -> str:
    server = lab.mps_client(priority=0)
    _need_cuda(server, (12, 2), "client priority")
    alone_s, slowdowns = _median_s(lab, server), []
    for level in 0, 1:
        trainer = lab.mps_client(priority=level)
        trainer.ask("train", *lab.work(_WORK_S))
        slowdowns.append(_median_s(lab, server) / alone_s)
        trainer.ask("steps")
    equal, lower = slowdowns
    lab.figures.update(equal_slowdown=equal, lower_slowdown=lower)
    text = (
        f"work takes {equal:.1f} times as long beside training of equal priority, and "
        f"{lower:.1f} times beside training of lower priority"
    )
    if lower > _NOISE * equal:
        raise ColoError(f"{text}, so the priority that training jobs get harms inference")
    return text if equal > _NOISE * lower else f"{text}, so priority hardly helps here"


def utilization(lab: Lab) -> str:
    nvml, device = lab.setting.nvml, lab.setting.device
    busy, idle = lab.mps_client(), lab.mps_client()
    pids = {"busy": {busy.pid}, "idle": {idle.pid}, "server": set(lab.daemon().servers)}
    busy.ask("train", *lab.work(_WORK_S))
    nvml.read(device)  # the next reading starts here
    since_us = time.time_ns() // 1000
    time.sleep(_SAMPLED_S)
    handle = ask(pynvml.nvmlDeviceGetHandleByUUID, device.uuid)
    samples = handle and ask(pynvml.nvmlDeviceGetProcessUtilization, handle, since_us)
    recorded_pct = nvml.read(device).process_util_pct.get(idle.pid, 0)
    busy.ask("steps")
    if not samples:
        raise NotRunError("NVML gives no utilization for single processes on this GPU")
    texts = []
    for name, whom in ("busy", "a busy client"), ("idle", "an idle one"), ("server", "the server"):
        own = [sample.smUtil for sample in samples if sample.pid in pids[name]]
        lab.figures[f"{name}_pct"] = fmean(own) if own else None
        texts.append(f"{fmean(own):.0f}% for {whom}" if own else f"nothing for {whom}")
    text = f"under MPS, NVML reports {', '.join(texts)}"
    if recorded_pct > _IDLE_PCT:
        raise ColoError(f"{text}, so a job's history would hold its neighbour's load")
    return text


def _with_private_shm(lab: Lab) -> list[str]:
    """What to put before a command, as job_container/tmpfs would run it."""
    user = ["--user", "--map-current-user", "--keep-caps"] if os.geteuid() else []
    script = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", *user, "--mount", "--propagation=private", "sh", "-c", script, "sh"]
    try:
        command = [*prefix, lab.setting.worker[0], "-c", "import slurm_colo"]
        subprocess.run(command, cwd="/", check=True, capture_output=True, timeout=15)
    except (OSError, subprocess.SubprocessError) as error:
        raise NotRunError(
            "`unshare` cannot give a process its own /dev/shm; run it with sudo, outside a "
            "container, from an installation that is not in /dev/shm"
        ) from error
    return prefix


def private_shm(lab: Lab) -> str:
    neighbour, prefix = lab.mps_client(), _with_private_shm(lab)
    try:
        cut_off = lab.mps_client(prefix=prefix, patience_s=_ATTACH_S)
        attached = cut_off.attachment.mps or cut_off.pid in lab.daemon().clients()
        fate = "still attaches to MPS" if attached else "silently runs without MPS"
    except ColoError as error:
        attached, fate = False, f"fails under MPS ({error})"
    lab.figures["attached"] = attached
    text = f"with its own /dev/shm a client {fate}"
    try:
        lab.plain_client(prefix)
        neighbour.ask("run", *lab.work(_WORK_S))
    except ColoError as error:
        raise ColoError(f"{text}, and cannot work beside MPS either: {error}") from error
    return f"{text}; told not to use MPS, as such a job is, it works beside an MPS client"


def checkpoint(lab: Lab) -> str:
    nvml, device = lab.setting.nvml, lab.setting.device
    tool = lab.plain_client()
    _need_cuda(tool, (12, 8), "cuda-checkpoint's interface")
    job = lab.plain_client()
    if not job.ask("allocate", _CHECKPOINT_MIB):
        raise NotRunError("too little memory is free")
    before_mib, began_s = nvml.read(device).memory_mib or 0, time.monotonic()
    try:
        for step in "Lock", "Checkpoint":
            tool.ask("checkpoint", step, job.pid)
    except ColoError as error:
        raise NotRunError(f"the driver does not checkpoint a process here: {error}") from error
    save_ms = 1000 * (time.monotonic() - began_s)
    freed_mib, began_s = before_mib - (nvml.read(device).memory_mib or 0), time.monotonic()
    lab.figures.update(checkpoint_ms=save_ms, freed_mib=freed_mib)
    for step in "Restore", "Unlock":
        tool.ask("checkpoint", step, job.pid)
    restore_ms = lab.figures["restore_ms"] = 1000 * (time.monotonic() - began_s)
    job.ask("run", *lab.work(_WORK_S))  # fails if its count of blocks, on the GPU, was lost
    text = (
        f"a checkpoint freed {freed_mib} MiB in {save_ms:.0f} ms; the process was restored in "
        f"{restore_ms:.0f} ms and worked on"
    )
    if lab.setting.no_mps:
        return text
    client, lab.figures["under_mps"] = lab.mps_client(), False
    with suppress(ColoError):
        for step in "Lock", "Checkpoint", "Restore", "Unlock":
            tool.ask("checkpoint", step, client.pid)
        client.ask("run", *lab.work(_WORK_S))
        lab.figures["under_mps"] = True
    return f"{text}; with an MPS client that {'works too' if lab.figures['under_mps'] else 'fails'}"
