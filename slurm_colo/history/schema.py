"""The database file: its tables, its version, and opening it without ever harming it."""

import os
import sqlite3
import struct
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from slurm_colo.model import ColoError, ProfileKey, Run
from slurm_colo.placement.profile import mean_load_pct

_APPLICATION_ID = 0x636F6C6F  # "colo"
_UNKNOWN = 0xFFFF  # samples are stored as 16-bit hundredths of a percent

# Entry N takes a database from version N to N + 1. Append; never edit a released entry.
MIGRATIONS: list[list[str]] = [
    [
        f"PRAGMA application_id = {_APPLICATION_ID}",
        """CREATE TABLE runs (
            id INTEGER PRIMARY KEY,
            stored_s REAL NOT NULL,
            run_id TEXT NOT NULL,
            uid INTEGER NOT NULL,
            script TEXT NOT NULL,
            arguments TEXT NOT NULL,
            gpu_model TEXT NOT NULL,
            started_s REAL NOT NULL,
            duration_s REAL NOT NULL,
            interval_s REAL NOT NULL,
            peak_mem_mib INTEGER,
            source TEXT NOT NULL,
            job_id TEXT,
            submitted_s REAL,
            gpus INTEGER NOT NULL,
            out_of_memory_mib INTEGER,
            mean_util_pct REAL,
            util_pct BLOB NOT NULL,
            UNIQUE (uid, run_id)
        )""",
        "CREATE INDEX by_profile ON runs (uid, script, arguments, started_s)",
        "CREATE INDEX by_script ON runs (uid, script, started_s)",
        "CREATE INDEX by_user ON runs (uid)",
        "CREATE INDEX by_age ON runs (source, stored_s)",
    ],
    [
        "ALTER TABLE runs ADD COLUMN sharing TEXT",  # JSON
        "CREATE INDEX by_job ON runs (job_id)",
        "CREATE INDEX by_end ON runs (started_s + duration_s) WHERE sharing IS NOT NULL",
    ],
    [
        "UPDATE runs SET mean_util_pct = own_mean_pct(util_pct) "
        "WHERE source = 'watcher' AND instr(util_pct, x'ffff')",
        # The figures that `colo report` sums, away from the samples and in the order of its sum.
        "DROP INDEX by_end",
        """CREATE VIEW new_shares AS SELECT
            coalesce(nullif(json_extract(sharing, '$.placed_s'), 0), -id) AS placed_s,
            coalesce(job_id, '') AS job_id,
            id, uid, started_s + duration_s AS ended_s, duration_s, gpus,
            coalesce(json_extract(sharing, '$.shared_s'), 0) > 0 AS shared,
            coalesce(json_extract(sharing, '$.used_gpu_s'), 0) AS used_gpu_s,
            coalesce(json_extract(sharing, '$.paused_s'), 0) AS paused_s,
            coalesce(json_extract(sharing, '$.slowed_s'), 0) AS slowed_s,
            coalesce(json_extract(sharing, '$.guessed_s'), 0) AS guessed_s,
            json_extract(sharing, '$.slowdown') AS slowdown,
            json_extract(sharing, '$.requeued') IS NOT NULL AS requeued,
            coalesce(json_extract(sharing, '$.resumes'), 0) AS resumes
            FROM runs WHERE json_valid(sharing)""",
        """CREATE TABLE shares (
            placed_s INTEGER, job_id TEXT, id INTEGER, uid INTEGER, ended_s REAL, duration_s REAL,
            gpus INTEGER, shared INTEGER, used_gpu_s REAL, paused_s REAL, slowed_s REAL,
            guessed_s REAL, slowdown REAL, requeued INTEGER, resumes INTEGER,
            PRIMARY KEY (placed_s, job_id, id)
        ) WITHOUT ROWID""",
        "INSERT INTO shares SELECT * FROM new_shares",
        """CREATE TRIGGER share_added AFTER INSERT ON runs WHEN new.sharing IS NOT NULL BEGIN
            INSERT INTO shares SELECT * FROM new_shares WHERE id = new.id;
        END""",
        """CREATE TRIGGER share_removed BEFORE DELETE ON runs WHEN old.sharing IS NOT NULL BEGIN
            DELETE FROM shares WHERE (placed_s, job_id, id) =
                (SELECT placed_s, job_id, id FROM new_shares WHERE id = old.id);
        END""",
    ],
]


def pack(util_pct: Sequence[float | None]) -> bytes:
    samples = [_UNKNOWN if value is None else round(value * 100) for value in util_pct]
    return struct.pack(f"<{len(samples)}H", *samples)


def unpack(packed: bytes) -> list[float | None]:
    samples = struct.unpack(f"<{len(packed) // 2}H", packed)
    return [None if value == _UNKNOWN else value / 100 for value in samples]


def connect(path: Path) -> sqlite3.Connection:
    """Open the history at today's version, making it if there is none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():  # SQLite gives its journal files this mode too
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        _migrate(db, path)
        path.chmod(0o600)
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA secure_delete = ON")  # a forgotten run leaves the file
    except BaseException:
        db.close()
        raise
    db.row_factory = sqlite3.Row
    return db


def _migrate(db: sqlite3.Connection, path: Path) -> None:
    current = db.execute("PRAGMA user_version").fetchone() == (len(MIGRATIONS),)
    with db:
        db.execute("BEGIN" if current else "BEGIN IMMEDIATE")  # readers need no other's lock
        (version,) = db.execute("PRAGMA user_version").fetchone()
        (owner,) = db.execute("PRAGMA application_id").fetchone()
        empty = not version and not db.execute("SELECT 1 FROM sqlite_master").fetchone()
        if owner != _APPLICATION_ID and not empty:
            raise ColoError(f"{path} is another program's database; change history.path")
        if version > len(MIGRATIONS):
            raise ColoError(
                f"{path} has schema version {version}, and this release reads up to "
                f"{len(MIGRATIONS)}; upgrade slurm-colo, or change history.path"
            )
        if 0 < version < len(MIGRATIONS):
            _keep_copy(path, version)
        db.create_function("own_mean_pct", 1, _own_mean_pct)
        for number, statements in enumerate(MIGRATIONS[version:], version + 1):
            for statement in statements:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {number}")


def _keep_copy(path: Path, version: int) -> None:
    """For the release before, which cannot open the new version. The caller keeps writers out."""
    draft = path.with_name(f"{path.name}.copying")
    try:
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
        with closing(sqlite3.connect(path)) as old, closing(sqlite3.connect(draft)) as copy:
            old.backup(copy)
        draft.replace(path.with_name(f"{path.name}.schema-{version}"))
    finally:
        draft.unlink(missing_ok=True)


def _own_mean_pct(packed: bytes) -> float | None:
    return mean_load_pct(Run("", ProfileKey(0, ""), 0, 0, 1, unpack(packed), None))
