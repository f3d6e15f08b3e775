"""What the prolog and the epilog run: `python -m slurm_colo.cli.hook prolog|epilog RUN_DIR`."""

import os
import socket
import sys

from slurm_colo.watcher.jobs.jobdir import NodeDir

_WAIT_S = 20


def main(event: str, run_dir: str) -> None:
    env = os.environ
    folder, raw_id = NodeDir(run_dir, env["SLURMD_NODENAME"]), int(env["SLURM_JOB_ID"])
    if event == "prolog":
        folder.begin(raw_id, env.get("SLURM_JOB_GPUS") or env["CUDA_VISIBLE_DEVICES"])
    else:
        folder.end(raw_id)
    # Other jobs never wait for the watcher, which finds their folders by itself.
    if "SPANK_COLO_role" in env or "SPANK_COLO_default" in env:
        with socket.socket(socket.AF_UNIX) as watcher:
            watcher.settimeout(_WAIT_S)
            watcher.connect(str(folder.hook_socket))
            watcher.sendall(b"%d\n" % raw_id)
            watcher.recv(1)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"colo: {sys.argv[1]}: {error}; check that colo-watcher runs")
