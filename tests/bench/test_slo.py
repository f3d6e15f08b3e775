import json

import pytest
from click.testing import CliRunner

from colo_bench.cli.slo import command
from colo_bench.slo import sweep
from slurm_colo.admin.selftest.load import poisson
from slurm_colo.model import ColoError
from slurm_colo.plan.serving.arrivals import read_arrivals, window


def bench(*arguments):
    return CliRunner().invoke(command, [str(argument) for argument in arguments])


@pytest.mark.parametrize(
    "data",
    [
        b"TIMESTAMP,Tokens\n2024-01-31 23:59:59.5000000,7\n2024-02-01 00:00:01.0000000,9\n",
        b"\xef\xbb\xbfid; Time_s \r\n\r\n1;11,5\r\n2;10\r\n;\r\n",
        b"Monday\n\ntimestamp\tuser\n2024-01-01T01:00:00+01:00\t\xe9\n2024-01-01T00:00:01.5Z\tb",
        "# no header\n3\n4.5\n".encode("utf-16"),
    ],
)
def test_traces_are_read_as_people_save_them(tmp_path, data):
    (tmp_path / "trace.csv").write_bytes(data)
    assert read_arrivals(tmp_path / "trace.csv") == [0, 1.5]


@pytest.mark.parametrize(
    ("text", "fault"),
    [("", "no requests"), ("time_s\n1\nnan\n", "line 3"), ("TIMESTAMP\n01/02/2024\n", "line 2")],
)
def test_a_bad_trace_names_its_fault(tmp_path, text, fault):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(ColoError, match=fault):
        read_arrivals(tmp_path / "trace.csv")


def test_a_seed_picks_a_window_that_has_requests():
    trace = [0, *(1000 + at_s for at_s in poisson(5, 300, 1)), 3000]
    start_s, arrivals_s = window(trace, 120, seed=3)
    assert window(trace, 120, seed=3)[0] == start_s != window(trace, 120, seed=4)[0]
    assert len(arrivals_s) >= 100
    assert 0 <= arrivals_s[0] < arrivals_s[-1] < 120


def test_the_comparison_as_json_and_a_plot(tmp_path):
    result = bench("--seconds", 40, "--seed", 200, "--json", "--plot", tmp_path / "slo.svg")
    runs = {run["control"]: run for run in json.loads(result.stdout)["runs"]}
    assert len(runs) == 6
    assert [runs[name]["met"] for name in ("alone", "no control", "auto")] == [True, False, True]
    assert runs["auto"]["training_pct"] > runs["gpucolo"]["training_pct"]
    assert "<svg" in (tmp_path / "slo.svg").read_text()


def test_the_papers_figures_stand_beside_ours():
    lines = bench("paper").stdout.splitlines()
    assert any("98 ms" in line and "98.0 ms" in line for line in lines)
    assert sum(line.startswith("sweep") for line in lines) == 5


def test_the_sweep_finds_a_fixed_setting_only_where_there_is_one(monkeypatch):
    monkeypatch.setattr(sweep, "CASES", [sweep.Case(45, 0, True), sweep.Case(45, 500, False)])
    easy, hard = json.loads(bench("sweep", "--requests", 700, "--json").stdout)["cases"]
    assert (easy["fixed"], easy["verdict"]) == ("gate", "met")
    assert (hard["fixed"], hard["verdict"]) == (None, "unattainable")


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        ("--slo fast", "not an SLO"),
        ("--slo ttft-p95:1s", "no tokens"),
        ("--load nan", "not a number"),
        ("--load 0.1 --seconds 1", "no request arrives"),
        ("--arrivals /nowhere.csv", "cannot read"),
        ("--plot out.txt", ".png"),
        ("sweep --on cpu", "--on would have no effect"),
    ],
)
def test_bad_options_get_a_next_step(arguments, fault):
    result = bench(*arguments.split())
    assert result.exit_code != 0
    assert fault in result.stderr
