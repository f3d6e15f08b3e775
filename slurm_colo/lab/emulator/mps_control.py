"""`python -m slurm_colo.lab.emulator.mps_control`: stands in for nvidia-cuda-mps-control."""

import sys

from slurm_colo.lab.emulator import wire

_MULTIUSER = {"-M", "-multiuser-server", "--multiuser-server"}
_USAGE = "Usage: nvidia-cuda-mps-control [-d | -f] [-multiuser-server]; commands go on stdin"


def main(arguments: list[str]) -> None:
    flags = set(arguments) - _MULTIUSER
    if not arguments:
        _send_commands()
    elif flags in ({"-d"}, {"-f"}):
        from slurm_colo.lab.emulator.mps_process import start  # sending a command needs none of it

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
    for line in sys.stdin.buffer:
        if not (words := line.decode(errors="replace").split()):
            continue
        try:
            reply = daemon.ask(command=words)
        except ConnectionError as error:
            if words[0] == "quit":
                return
            raise wire.EmulatorError("Cannot send command to MPS control daemon process") from error
        for text in reply["lines"]:
            print(text, flush=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except wire.EmulatorError as failure:
        sys.exit(str(failure))
