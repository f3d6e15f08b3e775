import sqlite3
import time
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

from slurm_colo.config import HistorySettings
from slurm_colo.history import schema
from slurm_colo.history.remote import Selection, Upload
from slurm_colo.history.savings import Savings, total
from slurm_colo.history.store import Store
from slurm_colo.model import ColoError, ProfileKey, Run, Sharing
from slurm_colo.placement.profile import RECENT_RUNS

KEY = ProfileKey(1000, "/home/a/train.sh", "--lr 1", "A100")
EVERYONE = Selection(all_users=True)

# What the first release wrote. Every later one must open it: never edit this.
VERSION_1 = """
PRAGMA application_id = 1668246639;
PRAGMA user_version = 1;
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, stored_s REAL NOT NULL, run_id TEXT NOT NULL, uid INTEGER NOT NULL,
    script TEXT NOT NULL, arguments TEXT NOT NULL, gpu_model TEXT NOT NULL,
    started_s REAL NOT NULL, duration_s REAL NOT NULL, interval_s REAL NOT NULL,
    peak_mem_mib INTEGER, source TEXT NOT NULL, job_id TEXT, submitted_s REAL,
    gpus INTEGER NOT NULL, out_of_memory_mib INTEGER, mean_util_pct REAL, util_pct BLOB NOT NULL,
    UNIQUE (uid, run_id)
);
CREATE INDEX by_profile ON runs (uid, script, arguments, started_s);
CREATE INDEX by_script ON runs (uid, script, started_s);
CREATE INDEX by_user ON runs (uid);
CREATE INDEX by_age ON runs (source, stored_s);
INSERT INTO runs VALUES (1, 1700000700, 'old', 1000, '/home/a/train.sh', '--lr 1', 'A100',
    1700000000, 600, 200, 4096, 'watcher', '12_3', 1699999990, 2, 4000, 56.25, x'e204ffff1027');
"""
VERSION_2 = f"""{VERSION_1}
PRAGMA user_version = 2;
PRAGMA journal_mode = WAL;
ALTER TABLE runs ADD COLUMN sharing TEXT;
CREATE INDEX by_job ON runs (job_id);
CREATE INDEX by_end ON runs (started_s + duration_s) WHERE sharing IS NOT NULL;
UPDATE runs SET mean_util_pct = 0, util_pct = x'0000ffffffff',
    sharing = '{{"placed_s":1700000000,"shared_s":600.0,"used_gpu_s":300.0,"requeued":null}}';
"""
VERSION_1_RUN = Run(
    "old",
    KEY,
    1700000000,
    600,
    200,
    [12.5, None, 100],
    4096,
    "watcher",
    "12_3",
    1699999990,
    2,
    4000,
)


def run(run_id, key=KEY, **changes):
    return replace(Run(str(run_id), key, 1000.0, 600.0, 15.0, [30.0, None, 0.0], 2048), **changes)


def ids(store):
    return [each.run_id for each in store.page(EVERYONE, 0).runs]


def write(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.db"


@pytest.fixture
def store(path):
    with closing(Store(path, HistorySettings(max_runs_per_user=30))) as store:
        yield store


def test_a_run_sent_twice_is_stored_once_and_survives_a_restart(store, path):
    store.add([VERSION_1_RUN])
    store.add([replace(VERSION_1_RUN, peak_mem_mib=1)])
    store.close()
    with closing(Store(path)) as again:
        assert again.lookup(KEY, 300) == [VERSION_1_RUN]


def test_only_the_owner_can_read_the_files(store, path):
    store.add([run(1)])
    assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}


def test_a_failed_add_stores_nothing(store):
    def runs():
        yield run(1)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        store.add(runs())
    assert ids(store) == []


def test_lookup_gives_the_recent_runs_with_the_newest_last(store):
    store.add(run(n, started_s=n) for n in reversed(range(25)))
    assert [r.started_s for r in store.lookup(KEY, 300)] == list(range(25))[-RECENT_RUNS:]


def test_lookup_falls_back_to_the_script_but_not_to_another_user_or_model(store):
    store.add([run(1)])
    assert store.lookup(replace(KEY, arguments="--lr 2"), 300) == [run(1)]
    for change in ({"uid": 7}, {"gpu_model": "H100"}, {"script": "other.sh"}):
        assert store.lookup(replace(KEY, **change), 300) == []


def test_runs_of_unknown_load_do_not_push_out_the_measured_ones(store):
    other = replace(KEY, arguments="--lr 2")
    store.add([run("alone", started_s=0), run("shared", other, util_pct=[None])])
    store.add(run(n, util_pct=[None]) for n in range(25))
    runs = store.lookup(KEY, 300)
    assert (runs[0].run_id, len(runs)) == ("alone", RECENT_RUNS + 1)
    runs = store.lookup(other, 300)
    assert [r.run_id for r in runs] == ["alone", "shared"]


def test_a_run_without_a_model_stands_for_any(store):
    store.add([run(1, replace(KEY, gpu_model=""))])
    assert [each.run_id for each in store.lookup(KEY, 300)] == ["1"]


def test_short_runs_count_only_if_imported_or_out_of_memory(store):
    short = {"duration_s": 5}
    store.add([run(1, **short), run(2, source="import", **short)])
    store.add([run(3, out_of_memory_mib=900, **short)])
    assert [r.run_id for r in store.lookup(KEY, 300)] == ["2", "3"]


def test_a_long_run_takes_a_few_kilobytes(store, path):
    store.add(run(n, util_pct=[10.0, 90.0, 50.0] * 3000) for n in range(20))
    store.close()
    assert path.stat().st_size < 20 * 5000 + 49152


def test_a_full_history_drops_only_that_users_oldest(store):
    store.add([run("other", replace(KEY, uid=7))])
    store.add(run(n) for n in range(32))
    assert ids(store) == ["other", *map(str, range(2, 32))]


def test_old_runs_expire_a_few_at_a_time_and_imports_stay(store, monkeypatch):
    store.add([run("log", source="import"), run(1), run(2), run(3)])
    later = time.time() + 91 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    store.add([run(4)])
    assert ids(store) == ["log", "3", "4"]


def test_an_import_in_parts_is_stored_with_its_last(store):
    store.receive(1000, Upload("a", 0, [run(1)], is_last=False))
    assert ids(store) == []
    assert store.receive(1000, Upload("a", 1, [run(2)], is_last=True)) == 2
    assert ids(store) == ["1", "2"]


def test_an_interrupted_import_stores_nothing(store):
    store.receive(1000, Upload("a", 0, [run(1)], is_last=False))
    store.receive(1000, Upload("b", 0, [run(2)], is_last=False))
    with pytest.raises(ColoError, match="import again"):
        store.receive(1000, Upload("a", 1, [run(3)], is_last=True))
    assert ids(store) == []


def test_an_import_that_does_not_fit_is_refused_whole(store):
    store.add([run("kept")])
    with pytest.raises(ColoError, match="at most 30 runs"):
        store.receive(1000, Upload("a", 0, [run(n) for n in range(30)], is_last=True))
    assert ids(store) == ["kept"]


def test_an_import_replaces_an_import_but_never_a_recorded_run(store):
    store.add([run(1), run(2, source="import")])
    again = [run(n, source="import", peak_mem_mib=1) for n in (1, 2)]
    assert store.receive(1000, Upload("a", 0, again, is_last=True)) == 0
    assert [r.peak_mem_mib for r in store.lookup(KEY, 0)] == [2048, 1]


def test_a_name_may_be_the_end_of_one_path(store):
    wrapped = replace(KEY, script="python eval.py (in /home/a)")
    store.add([run(1), run(2, replace(KEY, script="/home/b/train.sh")), run(3, wrapped)])
    with pytest.raises(ColoError, match="could be"):
        store.forget(Selection(1000, name="train.sh"))
    assert [store.forget(Selection(1000, name=name)) for name in ("rain.sh", "a", "%", "")] == [
        0
    ] * 4
    assert store.forget(Selection(1000, name="b/train.sh")) == 1
    assert store.forget(Selection(1000, name="eval.py")) == 1
    assert ids(store) == ["1"]


def test_a_version_1_database_opens(path):
    write(path, VERSION_1)
    with closing(Store(path)) as store:
        assert store.lookup(KEY, 300) == [VERSION_1_RUN]
        assert store.receive(1000, Upload("a", 0, [run(1)], is_last=True)) == 1


def test_a_version_2_database_opens_and_a_private_copy_of_it_is_kept(path):
    write(path, VERSION_2)
    with closing(Store(path)) as store:
        assert store.savings(EVERYONE, 0).gpu_hours_saved == pytest.approx(900 / 3600)
        assert store.summaries(EVERYONE)[0].mean_util_pct is None
        assert store.lookup(KEY, 300)[0].util_pct == [0, None, None]
        store.forget(EVERYONE)
        assert store.savings(EVERYONE, 0) == Savings()
    copy = path.with_name("history.db.schema-2")
    assert copy.stat().st_mode & 0o777 == 0o600
    with closing(sqlite3.connect(copy)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        assert db.execute("SELECT run_id FROM runs").fetchall() == [("old",)]


_SECONDS = st.sampled_from([0, 10, 200, 700])
_SHARING = st.builds(
    Sharing,
    placed_s=st.integers(0, 2),
    slowdown=st.just(1.25),
    requeued=st.sampled_from([None, "evicted"]),
    resumes=st.booleans(),
    **dict.fromkeys(["shared_s", "used_gpu_s", "paused_s", "slowed_s", "guessed_s"], _SECONDS),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("12"), st.integers(1, 4), st.none() | _SHARING)))
def test_the_stores_sums_are_those_of_the_runs(tmp_path_factory, facts):
    runs = [run(n, job_id=job, gpus=gpus, sharing=s) for n, (job, gpus, s) in enumerate(facts)]
    with closing(Store(tmp_path_factory.mktemp("sums") / "h.db")) as store:
        store.add(runs)
        assert astuple(store.savings(EVERYONE, 0)) == pytest.approx(astuple(total(runs)))


def test_migrations_run_once_and_a_failed_one_changes_nothing(path, monkeypatch):
    write(path, VERSION_1)
    step = ["UPDATE runs SET peak_mem_mib = peak_mem_mib + 1"]
    released = schema.MIGRATIONS
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, [*step, "SELECT no_such_column"]])
    with pytest.raises(ColoError):
        Store(path).check()
    monkeypatch.setattr(schema, "MIGRATIONS", [*released, step])
    for _ in range(2):
        with closing(Store(path)) as store:
            assert store.lookup(KEY, 0)[0].peak_mem_mib == 4097


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: write(path, VERSION_1 + "PRAGMA user_version = 99"), "upgrade slurm-colo"),
        (lambda path: write(path, "CREATE TABLE theirs (a)"), "another program"),
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged.*move it aside"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_as_it_is(path, make, message):
    make(path)
    before = path.read_bytes()
    with pytest.raises(ColoError, match=message):
        Store(path).check()
    assert path.read_bytes() == before
