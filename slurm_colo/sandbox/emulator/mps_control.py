"""`python -m slurm_colo.sandbox.emulator.mps_control`: stands in for nvidia-cuda-mps-control."""

import contextlib
import sys
from pathlib import Path

from slurm_colo.sandbox.emulator import wire

_MULTIUSER = {"-M", "-multiuser-server", "--multiuser-server"}
_USAGE = "Usage: nvidia-cuda-mps-control [-d | -f] [-multiuser-server]; commands go on stdin"


def main(arguments: list[str]) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/comm").write_text("nvidia-cuda-mps-control")
    flags = set(arguments) - _MULTIUSER
    if not arguments:
        _send_commands()
    elif flags in ({"-d"}, {"-f"}):
        from slurm_colo.sandbox.emulator.mps_process import (
            start,  # sending a command needs none of it
        )

        start(detach="-d" in flags, multiuser=flags != set(arguments))
    elif flags in ({"-h"}, {"--help"}):
        print(_USAGE)
    else:
        raise wire.EmulatorError(_USAGE)


def _send_commands() -> None:
    path = wire.mps_directory("PIPE") / "control"
    try:
        daemon = wire.Channel.connect(path)
    except OSError as error:
        raise wire.EmulatorError("Cannot find MPS control daemon process") from error
    with contextlib.suppress(ConnectionError):  # a daemon that is busy, or has quit, just hangs up
        reply = daemon.ask(session=True)
        for line in sys.stdin.buffer:
            reply = daemon.ask(command=line.decode(errors="replace").split())
            for text in reply["lines"]:
                print(text, flush=True)
            if line.split()[:1] == [b"quit"]:
                break
        if reply["quitting"]:
            daemon.receive()


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except wire.EmulatorError as failure:
        sys.exit(str(failure))
