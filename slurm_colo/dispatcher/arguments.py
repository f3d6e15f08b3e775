"""The arguments of waiting jobs, which etc/colo_state.lua leaves in files that only we can read."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slurm_colo.slurm.request import Request

_KEPT_S = 3600  # after its job was last seen, since a job that has ended can still be requeued


class Arguments:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "arguments"
        with suppress(OSError):  # the history, which lies beside it, will report that
            self._folder.mkdir(0o700, parents=True, exist_ok=True)

    def fill_in(self, request: Request) -> Request:
        """If the file is gone, they are taken to be like those of no other job."""
        if not re.fullmatch("[0-9a-f]{16}", name := request.args_file):
            return request
        try:
            return replace(request, args=(self._folder / name).read_text(errors="replace"))
        except OSError:
            return replace(request, args=f"(lost {name})")

    def sweep(self, requests: Iterable[Request | None]) -> None:
        """Remove the files of all other jobs."""
        wanted = {request.args_file for request in requests if request}
        with suppress(OSError):
            for file in self._folder.iterdir():
                age_s = time.time() - file.stat().st_mtime
                if file.name not in wanted and age_s > _KEPT_S:
                    file.unlink()
                elif file.name in wanted and age_s > _KEPT_S / 2:
                    file.touch()
