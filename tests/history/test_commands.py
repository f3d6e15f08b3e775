"""The commands, through the real routes and store. Only the transport is replaced."""

import asyncio
import json
import os
from contextlib import closing

import msgspec
import pytest
from click.testing import CliRunner

from slurm_colo.cli.main import main
from slurm_colo.cli.sparkline import sparkline
from slurm_colo.dispatcher.api import Caller
from slurm_colo.dispatcher.history_routes import add_history_routes
from slurm_colo.history.remote import PAGE_RUNS
from slurm_colo.history.store import Store
from slurm_colo.model import ProfileKey, Run
from slurm_colo.rpc.client import Dispatcher

ADMIN, ANN, BOB = os.geteuid(), 70001, 70002
LOG = "time_s,gpu,util,mem_mib\n0,0,0,1024\n0,1,0,3\n5,0,100,2048\n5,1,0,3\n"


class Site:
    def __init__(self, store):
        self.store = store
        self.changes = 0
        self._routes = {}
        self._uid = None
        add_history_routes(self, store, self._changed)

    def _changed(self):
        self.changes += 1

    def add(self, route, request_type, handler):
        self._routes[route] = request_type, handler

    def call(self, route, request, reply_type):
        request_type, handler = self._routes[route]
        request = msgspec.json.decode(msgspec.json.encode(request), type=request_type)
        reply = asyncio.run(handler(Caller(self._uid), request))
        return msgspec.json.decode(msgspec.json.encode(reply), type=reply_type)

    def run(self, uid, line, status=0, stdin=None, command="history"):
        self._uid = uid
        result = CliRunner().invoke(main, f"{command} {line}", stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.csv").write_text(LOG)
    (tmp_path / "colo.toml").touch()
    monkeypatch.setenv("COLO_CONFIG", "colo.toml")
    with closing(Store(tmp_path / "history.db")) as store:
        site = Site(store)
        monkeypatch.setattr(Dispatcher, "call", site.call)
        yield site


def recorded(uid, job_id, script="/home/x/train.sh"):
    key = ProfileKey(uid, script, "--lr 1", "A100")
    return Run(f"n1/{job_id}", key, 1.7e9, 600, 200, [10, None, 90], 4096, job_id=str(job_id))


def test_a_dry_run_needs_no_settings_and_stores_nothing(site, monkeypatch):
    monkeypatch.setenv("COLO_CONFIG", "/no/such/file")
    assert json.loads(site.run(ANN, "import log.csv --profile a --dry-run --json"))["runs"] == [
        {"gpu": "0", "samples": 2, "mean_util_pct": 50, "peak_mem_mib": 2048},
        {"gpu": "1", "samples": 2, "mean_util_pct": 0, "peak_mem_mib": 3},
    ]
    reply = json.loads(site.run(ANN, "import - --dry-run --json", stdin="util\n50\n"))
    assert reply["runs"] == [{"gpu": "0", "samples": 1, "mean_util_pct": 50, "peak_mem_mib": None}]
    assert "--interval" in reply["notes"][-1]
    assert site.changes == 0


def test_an_import_is_found_under_its_profile_and_stored_once(site):
    assert "--colo-profile=net" in site.run(ADMIN, "import log.csv --profile net")
    assert "1 there before" in site.run(ADMIN, "import - --profile net", stdin=LOG)
    (run,) = site.store.lookup(ProfileKey(ADMIN, "net", gpu_model="H100"), 300)
    assert (run.util_pct, run.peak_mem_mib, site.changes) == ([0, 100], 2048, 2)


def test_a_failed_import_stores_nothing(site):
    assert "--profile" in site.run(ADMIN, "import log.csv", 1)
    assert "No such file" in site.run(ADMIN, "import missing.csv --profile a", 1)
    assert "line 6" in site.run(ADMIN, "import - --profile a", 1, LOG + "9,0,lots,1\n")
    assert "No runs yet" in site.run(ADMIN, "list")


def test_list_show_and_forget(site):
    site.store.add([recorded(ANN, 1), recorded(ANN, 2), recorded(ANN, 3, "evil\x1b[2J\n")])
    (profile,) = json.loads(site.run(ANN, "list train.sh --json"))["profiles"]
    assert (profile["runs"], profile["mean_util_pct"], profile["peak_mem_mib"]) == (2, 50, 4096)
    assert site.run(ANN, "show train.sh").count("▁?█") == 2
    assert "evil\\x1b[2J\\n" in site.run(ANN, "list")
    assert "evil\\x1b[2J\\n" in site.run(ANN, "show")
    assert "say what to forget" in site.run(ANN, "forget", 2)
    assert site.run(ANN, "forget --run 3") == "Forgot 1 run(s).\n"
    assert site.run(ANN, "forget train.sh") == "Forgot 2 run(s).\n"
    assert site.changes == 2
    for command in ("list", "show", "export", "forget"):
        assert "no run of train.sh" in site.run(ANN, f"{command} train.sh", 1)


def test_users_reach_only_their_own_history(site):
    site.store.add([recorded(ANN, 1)])
    for command in ("list", "show", "export -o out", "forget --all"):
        for other in (f"--user {ANN}", "--all-users"):
            assert "only an admin" in site.run(BOB, f"{command} {other}", 1)
    assert "only an admin" in site.run(BOB, f"import log.csv --profile a --user {ANN}", 1)
    assert "no run of 1" in site.run(BOB, "forget --run 1", 1)
    assert site.run(BOB, "forget --all") == "Forgot 0 run(s).\n"
    assert "train.sh" in site.run(ADMIN, f"list --user {ANN}")


def test_anothers_export_can_be_copied_but_overwrites_nothing(site):
    site.store.add([recorded(ANN, 1)])
    export = site.run(ANN, "export").replace("4096", "1")
    assert f"--user {BOB}" in site.run(BOB, "import -", 1, export)
    site.run(BOB, f"import - --user {BOB}", stdin=export)
    site.run(ADMIN, "import - --profile copy", stdin=export)
    runs = json.loads(site.run(ADMIN, "show --all-users --json"))["runs"]
    assert {r["key"]["uid"]: r["peak_mem_mib"] for r in runs} == {ANN: 4096, BOB: 1, ADMIN: 1}


def test_an_export_of_several_pages_is_restored_whole(site):
    site.store.add(recorded(ANN + n % 2, n) for n in range(2 * PAGE_RUNS + 1))
    before = site.run(ADMIN, "export --all-users")
    assert "501 run(s)" in site.run(ADMIN, "export --all-users -o all.jsonl.gz")
    site.run(ADMIN, "forget --all --all-users")
    site.run(ADMIN, "import all.jsonl.gz")
    assert site.run(ADMIN, "export --all-users") == before


def test_sparklines_have_a_fixed_scale():
    assert sparkline([0, 50, 100, None]) == "▁▅█?"
    assert sparkline([5] * 1000, ascii_only=True) == "_" * 32
