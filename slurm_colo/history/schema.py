"""The database file: its tables, its version, and opening it without ever harming it."""

import os
import sqlite3
from pathlib import Path

from slurm_colo.model import ColoError

_APPLICATION_ID = 0x636F6C6F  # "colo"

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
]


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
        for number, statements in enumerate(MIGRATIONS[version:], version + 1):
            for statement in statements:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {number}")
