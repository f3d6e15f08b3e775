"""Every user's runs, in one SQLite file of bounded size."""

import sqlite3
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from slurm_colo.config import HistorySettings
from slurm_colo.history import schema
from slurm_colo.history.series import known_mean, thin
from slurm_colo.model import ColoError, ProfileKey, Run

RECENT_RUNS = 20
_UNKNOWN = 0xFFFF  # samples are stored as 16-bit hundredths of a percent
_KEY_COLUMNS = ProfileKey.__struct_fields__
_RUN_COLUMNS = tuple(name for name in Run.__struct_fields__ if name not in ("key", "util_pct"))
_COLUMNS = (*_KEY_COLUMNS, *_RUN_COLUMNS, "stored_s", "mean_util_pct", "util_pct")
_INSERT = (
    f"INSERT INTO runs ({', '.join(_COLUMNS)}) VALUES (:{', :'.join(_COLUMNS)}) "
    "ON CONFLICT (uid, run_id) DO NOTHING"
)
_DEFAULTS = HistorySettings()


class Store:
    """Safe to call from any thread. Every fault of the file or the disk is a ColoError."""

    def __init__(self, path: Path, settings: HistorySettings = _DEFAULTS) -> None:
        self._path = path
        self._settings = settings
        self._lock = threading.Lock()
        with self._guard():
            self._db = schema.connect(path)

    def add(self, runs: Iterable[Run]) -> None:
        """Store all of the runs or none. One whose user already has its id is left out."""
        with self._transaction():
            added = self._insert(runs)
            self._expire(at_most=2 * added.total())
            for uid in added:
                self._db.execute(
                    "DELETE FROM runs WHERE id IN "
                    "(SELECT id FROM runs WHERE uid = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
                    (uid, self._settings.max_runs_per_user),
                )

    def lookup(self, key: ProfileKey, min_run_s: float) -> tuple[list[Run], bool]:
        """Recent runs, newest last, and whether they had the same arguments."""
        values = {**asdict(key), "min_run_s": min_run_s}
        with self._guard():
            for same_arguments in ("AND arguments = :arguments", ""):
                rows = self._db.execute(
                    f"SELECT * FROM runs WHERE uid = :uid AND script = :script {same_arguments} "
                    "AND gpu_model IN (:gpu_model, '') AND (duration_s >= :min_run_s "
                    "OR source = 'import' OR out_of_memory_mib IS NOT NULL) "
                    f"ORDER BY started_s DESC, id DESC LIMIT {RECENT_RUNS}",
                    values,
                ).fetchall()
                if rows:
                    return [_to_run(row) for row in reversed(rows)], bool(same_arguments)
        return [], False

    def close(self) -> None:
        with self._guard():
            self._db.close()

    def _insert(self, runs: Iterable[Run]) -> Counter[int]:
        """How many of each user's runs were new."""
        added: Counter[int] = Counter()
        for run in runs:
            added[run.key.uid] += self._db.execute(_INSERT, _to_row(thin(run))).rowcount
        return +added

    def _expire(self, at_most: int) -> None:
        # A few at a time, so that a clock that jumps ahead cannot empty the history.
        self._db.execute(
            "DELETE FROM runs WHERE id IN (SELECT id FROM runs "
            "WHERE source = 'watcher' AND stored_s < ? ORDER BY stored_s LIMIT ?)",
            (time.time() - self._settings.keep_days * 86400, at_most),
        )

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._guard(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (OSError, sqlite3.OperationalError) as error:
            raise ColoError(
                f"cannot use the history {self._path} ({error}); check that its disk has room, "
                "that the dispatcher may write there and that no other program holds it"
            ) from error
        except (sqlite3.DatabaseError, struct.error) as error:
            raise ColoError(
                f"the history {self._path} is damaged ({error}); stop the dispatcher and put a "
                "backup in its place, or move it aside to start with an empty history"
            ) from error


def _to_row(run: Run) -> dict[str, Any]:
    samples = [_UNKNOWN if value is None else round(value * 100) for value in run.util_pct]
    return {
        **asdict(run),
        **asdict(run.key),
        "stored_s": time.time(),
        "mean_util_pct": known_mean(run.util_pct),
        "util_pct": struct.pack(f"<{len(samples)}H", *samples),
    }


def _to_run(row: sqlite3.Row) -> Run:
    samples = struct.unpack(f"<{len(row['util_pct']) // 2}H", row["util_pct"])
    return Run(
        key=ProfileKey(*(row[name] for name in _KEY_COLUMNS)),
        util_pct=[None if value == _UNKNOWN else value / 100 for value in samples],
        **{name: row[name] for name in _RUN_COLUMNS},
    )
