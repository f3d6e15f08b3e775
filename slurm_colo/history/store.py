"""Every user's runs, in one SQLite file of bounded size."""

import os
import re
import shutil
import sqlite3
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from slurm_colo.config import HistorySettings
from slurm_colo.history import schema
from slurm_colo.history.remote import PAGE_RUNS, Page, Selection, Summary, Upload
from slurm_colo.history.savings import TOTAL_SQL, Savings
from slurm_colo.history.series import thin
from slurm_colo.model import ColoError, ProfileKey, Run, Sharing, printable
from slurm_colo.placement.profile import mean_load_pct, runs_that_count

_PACKED = "key", "util_pct", "sharing"
_KEY_COLUMNS = ProfileKey.__struct_fields__
_RUN_COLUMNS = tuple(name for name in Run.__struct_fields__ if name not in _PACKED)
_COLUMNS = (*_KEY_COLUMNS, *_RUN_COLUMNS, "stored_s", "mean_util_pct", "sharing", "util_pct")
_NAMES = ", ".join(_COLUMNS)
_VALUES = ", ".join(f":{name}" for name in _COLUMNS)
_INSERT = f"INSERT INTO runs ({_NAMES}) VALUES ({_VALUES}) ON CONFLICT (uid, run_id) DO NOTHING"
_KEEP_FREE_BYTES = 256 << 20
_DEFAULTS = HistorySettings()


@dataclass
class _Staged:
    """An import whose last part is yet to come."""

    token: str
    runs: Counter[int] = field(default_factory=Counter)  # by uid


class Store:
    """Safe to call from any thread. Every fault of the file or the disk is a ColoError."""

    def __init__(self, path: Path, settings: HistorySettings = _DEFAULTS) -> None:
        self._path = path
        self._settings = settings
        self._lock = threading.Lock()
        self._opened: os.stat_result | None = None
        self._staged: dict[int, _Staged] = {}  # by sender
        self.loss: str | None = None  # set if the file went away while it was open

    @cached_property
    def _db(self) -> sqlite3.Connection:
        """Opened at first use, and tried again at each until it opens: jobs run on meanwhile."""
        db = schema.connect(self._path)
        self._opened = self._path.stat()
        self._staged.clear()
        db.execute(f"CREATE TEMP TABLE staged AS SELECT 0 AS sender, {_NAMES} FROM runs WHERE 0")
        db.execute("CREATE INDEX temp.by_sender ON staged (sender)")
        return db

    def apart(self) -> "closing[Store]":
        """Another connection, for a read that may take long. Nothing then waits for it."""
        return closing(Store(self._path, self._settings))

    def check(self) -> None:
        """Raise what keeps the history from being read, if anything does."""
        with self._guard():
            self._count("(SELECT 1 FROM runs LIMIT 1)")

    def add(self, runs: Iterable[Run]) -> list[Run]:
        """Store all of the runs or none. Returns the new ones: a user's run ids are unique."""
        with self._transaction():
            added = [run for run in runs if self._db.execute(_INSERT, _to_row(run)).rowcount]
            self._expire(at_most=2 * len(added))
            for uid in {run.key.uid for run in added}:
                self._db.execute(
                    "DELETE FROM runs WHERE id IN "
                    "(SELECT id FROM runs WHERE uid = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
                    (uid, self._settings.max_runs_per_user),
                )
        return added

    def lookup(self, key: ProfileKey, min_run_s: float) -> list[Run]:
        """The runs that count, newest last."""

        def newest(same_arguments: bool, measured: bool, count: int) -> list[Run]:
            where = (
                "uid = :uid AND script = :script AND gpu_model IN (:gpu_model, '') AND "
                "(duration_s >= :min_run_s OR source = 'import' OR out_of_memory_mib IS NOT NULL)"
                + " AND arguments = :arguments" * same_arguments
                + " AND mean_util_pct IS NOT NULL" * measured
            )
            return self._newest(where, {**asdict(key), "min_run_s": min_run_s}, count)

        with self._guard():
            found = {run.run_id: run for run in runs_that_count(newest)}
        return sorted(found.values(), key=lambda run: run.started_s)

    def summaries(self, selection: Selection) -> list[Summary]:
        """One for each key, the most recently run last."""
        key = ", ".join(_KEY_COLUMNS)
        with self._guard():
            where, values = self._where(selection)
            rows = self._db.execute(
                f"SELECT {key}, count(*), avg(mean_util_pct), max(peak_mem_mib), max(started_s) "
                f"FROM runs WHERE {where} GROUP BY {key} ORDER BY max(started_s)",
                values,
            )
            return [Summary(ProfileKey(*row[:-4]), *row[-4:]) for row in rows]

    def recent(self, selection: Selection, count: int) -> list[Run]:
        with self._guard():
            where, values = self._where(selection)
            return self._newest(where, values, count)

    def of_job(self, selection: Selection, job_id: str) -> list[Run]:
        """The recorded runs of a job, or of all of an array's tasks, oldest first."""
        with self._guard():
            where, values = self._where(selection)
            rows = self._db.execute(
                f"SELECT * FROM runs WHERE {where} AND source = 'watcher' AND "
                "(job_id = :job OR job_id BETWEEN :job || '_' AND :job || '`') ORDER BY started_s",
                {**values, "job": job_id},
            )
            return [_to_run(row) for row in rows]

    def savings(self, selection: Selection, since_s: float) -> Savings:
        """Of the runs that ended since then."""
        with self._guard():
            where, values = self._where(Selection(selection.uid, selection.all_users))
            query = TOTAL_SQL.format(where=f"{where} AND ended_s >= :since_s")
            return Savings(*self._db.execute(query, {**values, "since_s": since_s}).fetchone())

    def troubled(self, selection: Selection, since_s: float) -> list[Run]:
        """The latest runs that ended since then, and that sharing may have harmed."""
        with self._guard():
            where, values = self._where(Selection(selection.uid, selection.all_users))
            where += (
                " AND id IN (SELECT id FROM shares WHERE ended_s >= :since_s) AND"
                " (json_extract(sharing, '$.failed') OR id IN (SELECT id FROM shares WHERE requeued"
                " OR duration_s > slowdown * (duration_s - paused_s - slowed_s) + 5))"
            )
            return self._newest(where, {**values, "since_s": since_s}, PAGE_RUNS)

    def page(self, selection: Selection, after: int) -> Page:
        """The next runs in the order stored."""
        with self._guard():
            where, values = self._where(selection)
            rows = self._db.execute(
                f"SELECT * FROM runs WHERE {where} AND id > :after ORDER BY id LIMIT {PAGE_RUNS}",
                {**values, "after": after},
            ).fetchall()
            return Page([_to_run(row) for row in rows], rows[-1]["id"] if rows else after)

    def forget(self, selection: Selection) -> int:
        with self._transaction():
            where, values = self._where(selection)
            return self._db.execute(f"DELETE FROM runs WHERE {where}", values).rowcount

    def receive(self, sender: int, upload: Upload) -> int:
        """Hold an import's parts aside and store them with the last. Returns how many are new."""
        if shutil.disk_usage(self._path.parent).free < _KEEP_FREE_BYTES:
            raise ColoError("the history's disk is nearly full; ask your admin to make room")
        with self._transaction():
            staged = self._staged.pop(sender, None)  # so that a fault below ends the import
            if upload.offset == 0:
                self._db.execute("DELETE FROM staged WHERE sender = ?", (sender,))
                staged = _Staged(upload.token)
            if not staged or (staged.token, staged.runs.total()) != (upload.token, upload.offset):
                self._staged |= {sender: staged} if staged else {}
                raise ColoError(
                    "another import of yours began, or the dispatcher restarted; "
                    "nothing was stored, so import again"
                )
            self._db.executemany(
                f"INSERT INTO staged VALUES (:sender, {_VALUES})",
                ({**_to_row(run), "sender": sender} for run in upload.runs),
            )
            staged.runs.update(run.key.uid for run in upload.runs)
            self._check_room(staged.runs.values())
            if upload.is_last:
                return self._commit_staged(sender, staged)
            self._staged[sender] = staged
            return 0

    def close(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        self._opened = None
        if db := vars(self).pop("_db", None):
            db.close()

    def _was_replaced(self) -> bool:
        """SQLite would go on writing to a file that was deleted, where all is lost at the end."""
        try:
            return bool(self._opened and not os.path.samestat(self._opened, self._path.stat()))
        except FileNotFoundError:
            return self._opened is not None

    def _commit_staged(self, sender: int, staged: _Staged) -> int:
        before = self._count("runs")
        # A log imported again may come with better options. A recorded run is never replaced.
        self._db.execute(
            "DELETE FROM runs WHERE +source = 'import' AND (uid, run_id) IN "
            "(SELECT uid, run_id FROM staged WHERE sender = ?)",
            (sender,),
        )
        self._db.execute(
            f"INSERT INTO runs ({_NAMES}) SELECT {_NAMES} FROM staged WHERE sender = ? "
            "ON CONFLICT (uid, run_id) DO NOTHING",
            (sender,),
        )
        self._check_room(self._count("runs WHERE uid = ?", uid) for uid in staged.runs)
        self._db.execute("DELETE FROM staged WHERE sender = ?", (sender,))
        return self._count("runs") - before

    def _check_room(self, counts: Iterable[int]) -> None:
        limit = self._settings.max_runs_per_user
        if max(counts, default=0) > limit:
            raise ColoError(
                f"a user's history holds at most {limit} runs; make room with "
                "`colo history forget`, or ask your admin to raise history.max_runs_per_user"
            )

    def _count(self, rows: str, *values: object) -> int:
        count: int = self._db.execute(f"SELECT count(*) FROM {rows}", values).fetchone()[0]
        return count

    def _newest(self, where: str, values: dict[str, Any], count: int) -> list[Run]:
        rows = self._db.execute(
            f"SELECT * FROM runs WHERE {where} ORDER BY started_s DESC, id DESC LIMIT {count}",
            values,
        ).fetchall()
        return [_to_run(row) for row in reversed(rows)]

    def _where(self, selection: Selection) -> tuple[str, dict[str, Any]]:
        where, values = "1" if selection.all_users else "uid = :uid", asdict(selection)
        if selection.run is not None:
            where += " AND :run IN (run_id, job_id)"
        if selection.name is not None:
            rows = self._db.execute(f"SELECT DISTINCT script FROM runs WHERE {where}", values)
            values["name"] = _full_name(selection.name, [row["script"] for row in rows])
            where += " AND script = :name"
        return where, values

    def _expire(self, at_most: int) -> None:
        # A few at a time, so that a clock that jumps ahead cannot empty the history.
        self._db.execute(
            "DELETE FROM runs WHERE id IN (SELECT id FROM runs "
            "WHERE source = 'watcher' AND stored_s < ? ORDER BY stored_s LIMIT ?)",
            (time.time() - self._settings.keep_days * 86400, at_most),
        )

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._guard():
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                yield
            self._db.execute("PRAGMA wal_checkpoint")  # so that the file is whole if it is moved
            if self._was_replaced():
                raise OSError("it was removed during a write")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with self._lock:
                if self._was_replaced():
                    self._close()
                    self.loss = (
                        f"the history {self._path} was removed or replaced while in use, so its "
                        "earlier runs may be gone; if you have a backup, stop the dispatcher and "
                        "put it in place"
                    )
                yield
        except (OSError, sqlite3.OperationalError) as error:
            raise ColoError(
                f"cannot use the history {self._path} ({error}); check that its disk has room, "
                "that the dispatcher may write there and that no other program holds it"
            ) from error
        except (sqlite3.DatabaseError, struct.error, msgspec.MsgspecError) as error:
            raise ColoError(
                f"the history {self._path} is damaged ({error}); stop the dispatcher and put a "
                "backup in its place, or move it aside to start with an empty history"
            ) from error


def _full_name(name: str, scripts: list[str]) -> str:
    if name in scripts:
        return name
    word = re.compile(rf"(?:^|[/\s]){re.escape(name.removeprefix('./'))}(?:$|\s)")  # as in --wrap
    matches = [script for script in scripts if word.search(script)]
    if len(matches) > 1:
        raise ColoError(
            printable(f"{name} could be {matches[0]} or {matches[1]}; give more of the name")
        )
    return matches[0] if matches else name


def _to_row(run: Run) -> dict[str, Any]:
    run = thin(run)
    return {
        **asdict(run),
        **asdict(run.key),
        "stored_s": time.time(),
        "mean_util_pct": mean_load_pct(run),
        "sharing": run.sharing and msgspec.json.encode(run.sharing).decode(),
        "util_pct": schema.pack(run.util_pct),
    }


def _to_run(row: sqlite3.Row) -> Run:
    return Run(
        key=ProfileKey(*(row[name] for name in _KEY_COLUMNS)),
        util_pct=schema.unpack(row["util_pct"]),
        sharing=row["sharing"] and msgspec.json.decode(row["sharing"], type=Sharing),
        **{name: row[name] for name in _RUN_COLUMNS},
    )
