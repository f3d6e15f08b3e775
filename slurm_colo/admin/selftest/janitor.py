"""Ends the selftest's processes and MPS daemons, and deletes their folder, however it ends."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from slurm_colo.gpu.mps import MpsDaemon

_MARK = "COLO_SELFTEST_FOLDER"


@contextmanager
def private_folder(mps_control: str, gpu_uuid: str) -> Iterator[Path]:
    """A folder for pipe directories, whose names begin with their daemon's uid.

    Processes started meanwhile inherit a mark, by which the janitor knows them.
    """
    # TMPDIR may be too long for a socket, or closed to the second user.
    folder = Path(tempfile.mkdtemp(prefix="colo-selftest-", dir="/tmp"))
    folder.chmod(0o711)
    command = [sys.executable, "-m", __name__, mps_control, str(folder), gpu_uuid]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd="/", start_new_session=True):
        os.environ[_MARK] = str(folder)
        try:
            yield folder
        finally:
            del os.environ[_MARK]


def _main(mps_control: str, folder: str, gpu_uuid: str) -> None:
    sys.stdin.read()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == folder:
                process.kill()
    for directory in Path(folder).iterdir():
        MpsDaemon(mps_control, directory, gpu_uuid, int(directory.name.partition("-")[0])).stop()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
