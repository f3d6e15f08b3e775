"""colo-status, with the dispatcher's reply given."""

import json
import os
import subprocess
import sys
import time

import click
import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slurm_colo.cli.status import command
from slurm_colo.cli.status import view as status_view
from slurm_colo.cli.status.filter import job_ids, node_names, spans
from slurm_colo.cli.status.screen import Screen, cells
from slurm_colo.model import ColoError
from slurm_colo.rpc.client import Dispatcher

quick = settings(
    derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

OVERVIEW = """\
Pool: 2 jobs on 1 of 4 GPUs, 1 GPU saved, 5 waiting
Problem: n3 has no watcher reporting

GPU / JOB MEMORY       GiB UTIL PAUSED THREADS ROLE  USER NAME
n1  pool; A100
 GPU 0    ██░░░░░░   22/80  87% ▁?▅█                  shared by MPS
   7      ███████░   18/20    -      -    100% infer ann  chat
     SLO p99:200ms met, now 150 ms
   8_0    ████░░░░   4.5/8    -    38%     50% train bob  a-sweep-over-learning+
 GPU 1                -/80    -
   the GPU is lost
 GPU 2-3 idle
n2  not in the pool; A100
 GPU 0    ████░░░░   40/80  99%
   9                    40  99%      -       - whole ann  big
 GPU 1    ████░░░░   40/80  99%
   9                    40  99%      -       - whole ann  big

WAITING   USER NAME  FOR REASON
8_[1-3,7] bob  sweep 5m  no GPU in use has 70 GiB free, and no GPU that the job
                         may use is empty
10        ann  later 10s it is held
"""


def plain(lines):
    return [click.unstyle(line) for line in lines]


@pytest.fixture
def run(status, monkeypatch):
    monkeypatch.setenv("COLO_CONFIG", os.devnull)
    monkeypatch.setattr(Dispatcher, "call", lambda *_: status)
    return lambda *args: CliRunner().invoke(command, args)


def test_the_overview_at_80_columns(status):
    assert plain(status_view.overview(status, Screen(80), 1000)) == OVERVIEW.splitlines()


def test_a_narrow_terminal_goes_without_bars(status):
    assert max(map(cells, plain(status_view.overview(status, Screen(60), 1000)))) == 60


@quick
@given(
    name=st.text("a 模é\u0301😀\x1b\x9b\n\u202e[", max_size=20).map(lambda text: text * 9),
    encoding=st.sampled_from(["utf-8", "ascii", "latin-1"]),
)
def test_any_name_stays_text_and_within_80_columns(status, name, encoding):
    for job in status.gpus[0].jobs:
        job.name = job.user = job.placement = name
    for job in status.waiting:
        job.name = job.user = job.reason = name
    screen = Screen(80, encoding=encoding)
    lines = status_view.overview(status, screen, 1000)
    lines += status_view.explained(status, screen, ["8"], 1000)
    for line in plain(lines):
        assert cells(line) <= 80
        assert line.isprintable()
        assert line.encode(encoding).decode(encoding) == line


def test_a_pipe_gets_whole_lines_and_no_colour(run):
    screen = run().stdout
    assert "a-sweep-over-learning-rates-and-seeds" in screen
    assert "no GPU in use has 70 GiB free, and no GPU that the job may use is empty" in screen
    assert "\x1b" not in screen


@pytest.mark.parametrize(
    ("env", "colour"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_a_terminal_gets_colour_unless_it_declines(monkeypatch, env, colour):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in ({"TERM": "xterm"} | env).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert Screen.of_stdout().colour == colour


def test_it_loads_nothing_heavy_and_keeps_to_ascii_in_the_c_locale():
    code = (
        "import sys; from slurm_colo.cli.status import Screen; print(Screen.of_stdout().bar(1, 2),"
        "*{'numpy', 'rich', 'aiohttp', 'asyncio', 'psutil'} & set(sys.modules))"
    )
    env = os.environ | {"LC_ALL": "C"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env) == b"####....\n"


def test_a_bar_shows_a_little_as_some_and_nearly_all_as_not_all():
    bars = [Screen(encoding="ascii").bar(part, 100) for part in (None, 0, 1, 99, 100, 150)]
    assert bars == [" " * 8, "........", "#.......", "#######.", "########", "########"]


def test_load_that_has_no_visible_job_is_not_called_idle(status):
    status.gpus[2].util_pct = 60
    assert " GPU 3 idle" in plain(status_view.overview(status, Screen(), 1000))


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ("-u 1001", "7 9 9 10"),
        ("--me", "8_0 8_1 8_2 8_3 8_7"),
        ("-j 8", "8_0 8_1 8_2 8_3 8_7"),
        ("-j 7,8_[2-7]", "7 8_2 8_3 8_7"),
        ("-w n[2-3]", "9 9"),
        ("-w n1 -u 1002", "8_0"),
        ("-j 1", ""),
    ],
)
def test_filters(run, monkeypatch, args, expected):
    monkeypatch.setattr(os, "getuid", lambda: 1002)
    done = run("-hP", *args.split())
    assert [line.partition("|")[0] for line in done.stdout.splitlines()] == expected.split()
    assert done.stderr == "colo: n3 has no watcher reporting\n"
    shown = json.loads(run("--json", *args.split()).stdout)
    jobs = [job for gpu in shown["gpus"] for job in gpu["jobs"]] + shown["waiting"]
    assert [job["job_id"] for job in jobs] == expected.split()
    assert shown["totals"]["saved_gpus"] == 1


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["-u", "no such user"], "give a name or a uid"),
        (["-j", "abc"], "write 12,15_3"),
        (["-j", ""], "write 12,15_3"),
        (["-w", "n[1-"], "write n1,n2"),
        (["-w", "n1,,n2"], "write n1,n2"),
        (["-j", "12 13"], "write 12,15_3"),
        (["-w", "n[4-1]"], "write 1-4"),
        (["-w", "n[0-999999999]"], "give fewer"),
        (["-P", "--json"], "either"),
    ],
)
def test_bad_options_get_advice(run, args, advice):
    done = run(*args)
    assert (done.exit_code, done.stdout) == (2, "")
    assert advice in done.stderr


def test_j_takes_a_part_of_a_heterogeneous_job():
    assert job_ids("12+0,13") == {"12+0", "13"}


def test_host_lists_keep_their_zeros():
    assert node_names("a,r[1,3]n[09-10]") == {"a", "r1n09", "r1n10", "r3n09", "r3n10"}


@quick
@given(st.sets(st.integers(0, 30), min_size=1))
def test_an_array_as_shown_can_be_given_to_j(tasks):
    assert job_ids(f"5_[{spans(tasks)}]") == {f"5_{task}" for task in tasks}


def test_parsable_keeps_its_columns(run, status):
    status.waiting[-1].name = "a|b\nc"
    header, *lines = (line.split("|") for line in run("-P").stdout.splitlines())
    rows = {line[0]: dict(zip(header, line, strict=True)) for line in lines}
    assert rows["10"].items() >= {"name": r"a\x7cb\nc", "reason": "it is held"}.items()
    assert rows["7"].items() >= {"util_pct": "", "slo_state": "met", "gpu": "0"}.items()


def test_a_job_is_explained(run):
    screen = run("-j", "8,9,99").stdout
    assert "Placed    it shares n1 GPU 0 with job 7" in screen
    assert "Paused    37.5%" in screen
    assert "Job 8_[1-3,7] of bob" in screen
    assert "Reason    no GPU in use has 70 GiB free" in screen
    assert screen.count("Job 9 of ann") == 1
    assert "no job 99 " in screen


def test_an_unknown_job_is_an_error(run):
    done = run("-j", "99")
    assert (done.exit_code, done.stdout) == (1, "")
    assert "squeue or sacct" in done.stderr


def test_iterating_outlasts_the_dispatcher_and_ends_quietly(run, status, monkeypatch):
    replies = [status, ColoError("it does not answer"), status, KeyboardInterrupt()]

    def call(*_):
        if isinstance(reply := replies.pop(0), BaseException):
            raise reply
        return reply

    monkeypatch.setattr(Dispatcher, "call", call)
    monkeypatch.setattr(time, "sleep", lambda _: None)
    done = run("--json", "-i", "1")
    assert (done.exit_code, done.stderr) == (0, "colo: it does not answer\n")
    assert [len(json.loads(line)["gpus"]) for line in done.stdout.splitlines()] == [6, 6]


def test_a_frame_never_scrolls_the_terminal(capsys):
    Screen(80, 10).redraw([str(number) for number in range(30)])
    frame = capsys.readouterr().out
    assert frame.count("\n") == 9
    assert "and 22 more lines" in frame
