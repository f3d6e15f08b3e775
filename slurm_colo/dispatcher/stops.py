"""Where operators have stopped new sharing.

That lasts through a restart, but for a stop of submissions, which would outlive an uninstall.
"""

from pathlib import Path

import msgspec

from slurm_colo.atomic import write_whole
from slurm_colo.model import ColoError
from slurm_colo.rpc.messages import Stops, StopSharing


def read_stops(path: Path) -> Stops:
    """A file that cannot be read may have stopped anything."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=Stops)
    except (FileNotFoundError, NotADirectoryError):
        return Stops()
    except (OSError, ValueError):
        return Stops(everywhere=True)


def change_stops(path: Path, before: Stops, request: StopSharing) -> Stops:
    """Resuming everywhere lifts every stop."""
    given = request.stops
    if not request.resume:
        after = Stops(
            before.everywhere or given.everywhere,
            before.nodes | given.nodes,
            before.accounts | given.accounts,
            before.submissions or given.submissions,
        )
    elif given.everywhere:
        after = Stops()
    else:
        after = Stops(
            before.everywhere,
            before.nodes - given.nodes,
            before.accounts - given.accounts,
            before.submissions and not given.submissions,
        )
    try:
        write_whole(path, msgspec.json.encode(msgspec.structs.replace(after, submissions=False)))
    except OSError as error:
        raise ColoError(f"cannot write {path} ({error.strerror}); nothing changed") from error
    return after
