"""The dispatcher's use of the history. Whatever happens to that file, no caller waits long."""

import asyncio
import concurrent.futures
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from slurm_colo.config import HistorySettings
from slurm_colo.daemon.problems import Problems
from slurm_colo.history.savings import Savings, harms
from slurm_colo.history.store import Store
from slurm_colo.model import ColoError, ProfileKey, Run

Result = TypeVar("Result")

_PATIENCE_S = 2.0


class _Lane:
    """A connection with a thread of its own, which takes no new work while it is stuck."""

    def __init__(self, settings: HistorySettings) -> None:
        self.store = Store(Path(settings.path), settings)
        self.stuck = (
            f"the history {settings.path} does not answer; check its disk, and that no other "
            "program holds it"
        )
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._began_s: float | None = None

    def submit(self, work: Callable[[], Result]) -> concurrent.futures.Future[Result]:
        if (began_s := self._began_s) and time.monotonic() > began_s + _PATIENCE_S:
            raise ColoError(self.stuck)
        return self._thread.submit(self._timed, work)

    def _timed(self, work: Callable[[], Result]) -> Result:
        self._began_s = time.monotonic()
        try:
            return work()
        finally:
            self._began_s = None


class History:
    def __init__(self, settings: HistorySettings, problems: Problems) -> None:
        self._min_run_s, self._problems = settings.min_run_s, problems
        self._reader, self._writer = _Lane(settings), _Lane(settings)
        self.store = self._writer.store
        self.savings = Savings()  # of the runs stored since the start
        self.harms: Counter[tuple[str, str]] = Counter()  # of those runs, by kind and cause
        self.version = 0  # it grows whenever the runs change

    def changed(self) -> None:
        self.version += 1

    def lookup(self, key: ProfileKey) -> list[Run] | None:
        """As the store's. None if it cannot be read, and then the fault is reported."""
        lane = self._reader
        try:
            found = lane.submit(lambda: lane.store.lookup(key, self._min_run_s)).result(_PATIENCE_S)
        except (ColoError, TimeoutError) as error:
            self._problems.note("history", str(error) or lane.stuck)
            return None
        return found

    async def add(self, runs: Sequence[Run]) -> bool:
        """Whether they are safely stored. If not, the fault is reported."""
        lane = self._writer

        def write() -> None:
            for run in lane.store.add(runs):
                self.savings.add(run)
                self.harms.update((each.kind, each.cause) for each in harms(run))
            self.changed()

        try:
            work = lane.submit(write if runs else lane.store.check)
            await asyncio.wait_for(asyncio.wrap_future(work), _PATIENCE_S)
        except (ColoError, TimeoutError) as error:
            self._problems.note("history", str(error) or lane.stuck)
            return False
        self._problems.note("history", None)
        self._problems.note("history file", lane.store.loss)
        return True

    def close(self) -> None:
        for lane in self._reader, self._writer:
            lane.store.close()
