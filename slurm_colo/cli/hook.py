"""What the prolog and the epilog run: `python -m slurm_colo.cli.hook prolog|epilog RUN_DIR`."""

import os
import socket
import sys
import time
from contextlib import suppress

from slurm_colo.watcher.jobs.jobdir import NodeDir

_WAIT_S, _RETRY_S = 20, 0.2


def _call(folder: NodeDir, raw_id: int, until_s: float) -> None:
    with socket.socket(socket.AF_UNIX) as watcher:
        watcher.settimeout(max(until_s - time.monotonic(), _RETRY_S))
        watcher.connect(str(folder.hook_socket))
        watcher.sendall(b"%d\n" % raw_id)
        watcher.recv(1)


def main(event: str, run_dir: str) -> None:
    env = os.environ
    folder, raw_id = NodeDir(run_dir, env["SLURMD_NODENAME"]), int(env["SLURM_JOB_ID"])
    if event == "prolog":
        folder.begin(raw_id, env.get("SLURM_JOB_GPUS") or env["CUDA_VISIBLE_DEVICES"])
    else:
        folder.end(raw_id)
    # Other jobs never wait for the watcher, which finds their folders by itself.
    if "SPANK_COLO_role" not in env and "SPANK_COLO_default" not in env:
        return
    until_s = time.monotonic() + _WAIT_S
    # A borrower without the preload would fail on a full GPU, so it waits for a watcher's restart.
    while event == "prolog" and folder.swaps.exists() and time.monotonic() < until_s:
        with suppress(OSError):
            _call(folder, raw_id, until_s)
        if (folder.job(raw_id) / "record").exists() or not folder.job(raw_id).exists():
            return
        time.sleep(_RETRY_S)
    _call(folder, raw_id, until_s)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"colo: {sys.argv[1]}: {error}; check that colo-watcher runs")
