"""The API key for a job's metrics, from the job's environment, which others cannot read."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from slurm_colo.model import ColoError

_VARIABLES = "COLO_METRICS_KEY", "COLO_API_KEY", "VLLM_API_KEY", "LLAMA_API_KEY"
_FILE_VARIABLE = "COLO_METRICS_KEY_FILE"
_MAX_BYTES = 8192


def find_key(pids: Iterable[int], uid: int) -> str | None:
    """Any of the job's processes may have it, since a server that sets its title erases its own."""
    for pid in pids:
        with suppress(psutil.Error):
            variables = psutil.Process(pid).environ()
            if path := variables.get(_FILE_VARIABLE):
                return _checked(_read_own_file(pid, path, uid))
            if key := next(filter(None, map(variables.get, _VARIABLES)), None):
                return _checked(key)
    return None


def _checked(text: str) -> str:
    if match := re.fullmatch(r"\s*([!-~]+)(\s.*)?", text, re.DOTALL | re.ASCII):
        return match[1]
    raise ColoError("the key for the metrics is empty or not plain ASCII; correct it")


def _read_own_file(pid: int, path: str, uid: int) -> str:
    """We are root, so nothing is opened for reading until it is known to be the user's own file."""
    try:
        start = "root" if path.startswith("/") else "cwd"
        handle = os.open(f"/proc/{pid}/{start}/{path}", os.O_PATH)
        try:
            found = os.fstat(handle)
            if not (stat.S_ISREG(found.st_mode) and found.st_uid == uid and found.st_size):
                raise ColoError(f"{_FILE_VARIABLE} must name a file of your own that holds the key")
            with Path(f"/proc/self/fd/{handle}").open(
                encoding="utf-8-sig", errors="replace"
            ) as file:
                return file.read(_MAX_BYTES)
        finally:
            os.close(handle)
    except OSError as error:
        raise ColoError(
            f"the watcher cannot read {_FILE_VARIABLE} ({error.strerror}); "
            "put the key in COLO_METRICS_KEY instead"
        ) from error
