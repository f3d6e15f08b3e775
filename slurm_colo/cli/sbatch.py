"""`colo-sbatch`: runs the real sbatch, and for a --colo job prints the placement on stderr.

Every job on the cluster passes through here, so until the SPANK plugin says that this one has
--colo, nothing is imported beyond what Python has loaded anyway.
"""

import os
import signal
import sys

_TIMEOUT_S = 5
_PARKED = "squeue gives BeginTime as its reason; colo-status tells why it waits"
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def _real_sbatch() -> str:
    """The next sbatch on PATH after this wrapper."""
    me = os.path.realpath(sys.argv[0])
    found = [f"{folder}/sbatch" for folder in os.get_exec_path()]
    found = [path for path in found if os.access(path, os.X_OK)]
    ours = [index for index, path in enumerate(found) if os.path.realpath(path) == me]
    later = found[ours[-1] + 1 :] if ours else found
    if not later:
        sys.exit("colo: Slurm's sbatch is not on PATH; add its folder, after this wrapper's")
    return later[0]


def _environment() -> dict[bytes, bytes]:
    """As we were given it: Python adds LC_CTYPE to its own, and sbatch would export that."""
    with open("/proc/self/environ", "rb") as file:  # noqa: PTH123
        return dict(
            entry.partition(b"=")[::2] for entry in file.read().split(b"\0") if b"=" in entry[1:]
        )


def _announce(output: bytes) -> None:
    import re

    from slurm_colo.config import load_settings
    from slurm_colo.model import ColoError, printable
    from slurm_colo.rpc.client import Dispatcher, DispatcherBusyError
    from slurm_colo.rpc.messages import Decide

    # A job sent to another cluster has that cluster's name after its id.
    if match := re.fullmatch(rb"(?:Submitted batch job )?(\d+)\n", output):
        try:
            dispatcher = Dispatcher(load_settings(), _TIMEOUT_S)
            line = dispatcher.call("decide", Decide(int(match[1])), str)
        except DispatcherBusyError:
            line = f"job {int(match[1])} waits: the dispatcher is busy, and will come to it"
        except ColoError as error:
            line = f"colo: job {int(match[1])} is queued but not yet placed: {error}"
        if " waits" in line or line.startswith("colo: "):
            line += f" ({_PARKED})"
        # Launchers take any text on stderr for a failure.
        if line and (os.isatty(2) or "COLO_NOTICES" in os.environ):
            print(printable(line), file=sys.stderr, flush=True)


def main() -> None:
    output, output_end = os.pipe()
    flag, flag_end = os.pipe()
    os.set_inheritable(flag_end, True)
    os.set_blocking(flag, False)
    child = os.posix_spawn(
        _real_sbatch(),
        ["sbatch", *sys.argv[1:]],
        _environment() | {b"COLO_WRAPPER_FD": b"%d" % flag_end},
        file_actions=[(os.POSIX_SPAWN_DUP2, output_end, 1)],
        setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores them
    )
    os.close(output_end)
    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: os.kill(child, number))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)

    # Under --wait the job's id comes long before the end.
    while chunk := os.read(output, 65536):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        try:
            os.read(flag, 64)
        except BlockingIOError:
            continue
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # the dispatcher may hang up on us
        _announce(chunk)

    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        if -status in (*_FORWARDED, signal.SIGPIPE):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)
