import json

import pytest
from click.testing import CliRunner

from colo_bench.emulator.accuracy import fit_width
from colo_bench.emulator.kernel_accuracy import held_out
from colo_bench.emulator.kernels import Kernel
from colo_bench.emulator.measured import TallyRun
from slurm_colo.cli.main import main

PERCENTS = range(10, 101, 10)
LATENCIES = ",".join(
    f"high_priority_{sharing}_{statistic}_latency"
    for sharing in ("orig", "mps", "time_slicing")
    for statistic in ("avg", "99th")
)
# Made up: two jobs that no cap slows, and which the model therefore expects to run at full speed.
FILES = {
    "kace-solo.csv": f"workload,{','.join(map(str, PERCENTS))}\na{',8' * 10}\nb{',4' * 10}\nc,1\n",
    "kace-pairs.csv": 'workload1,workload2,"(LS10, BE90)","(LS50, BE50)","(LS100, BE100)"\n'
    'a,b,"(None, 4)","(8, 2)","(6.4, 4)"\n',
    "tally-solo.csv": "exp_key,gpu_util\nt,100\n",
    "tally-pairs.csv": f"high_priority_job,best_effort_job,{LATENCIES},"
    "best_effort_mps_throughput,best_effort_time_slicing_throughput\n"
    + "s_load_0.5_1,t,5,5,10,20,15,25,0.8,0.5\n"
    * 2,
}


def bench(folder, *flags, change=str, encoding="utf-8"):
    for name, text in FILES.items():
        (folder / name).write_text(change(text), encoding)
    return CliRunner().invoke(main, ["bench", "emulator", str(folder), *flags])


def test_a_solo_curve_gives_its_width_back():
    assert fit_width({pct: 50 / (0.7 + 30 / pct) for pct in PERCENTS}) == pytest.approx((0.3, 50))


def test_errors_are_relative_to_the_measurement(tmp_path):
    rows = {row["quantity"]: row for row in json.loads(bench(tmp_path, "--json").stdout)["results"]}
    assert {row["points"] for row in rows.values()} == {1}
    errors_pct = [row["worst_error_pct"] for name, row in rows.items() if "KACE" in name]
    assert errors_pct == pytest.approx([0, 25, 100, 0])
    sliced = rows["Tally, time slicing: p99 latency"]
    assert (sliced["measured_median"], sliced["emulated_median"]) == (5, round(2 / 0.95, 3))


def test_a_pair_is_predicted_without_its_own_measurement():
    pairs = [TallyRun("mps", name, 0.5, 0.5, 1, 2, 2, 1) for name in "ab"]
    steps = [[Kernel("wide", 0.05, 80_000)]]
    first, second = held_out(pairs, steps)
    same, moved = held_out([pairs[0]._replace(p99_ratio=6), pairs[1]], steps)
    assert same.p99_ratio == first.p99_ratio
    assert moved.p99_ratio > 2 * second.p99_ratio


def test_files_saved_by_a_spreadsheet_read_the_same(tmp_path):
    expected = bench(tmp_path).stdout
    assert "Tally, MPS: p99 latency" in expected
    saved = bench(tmp_path, change=lambda text: f"Title\r\n\r\n{text},,\r\n", encoding="utf-16")
    assert saved.stdout == expected


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("(8, 2)", "(8, x)", "kace-pairs.csv line 2: ' x' is not a positive number"),
        ("gpu_util", "busy", "has no column gpu_util"),
        ("exp_key", "name", "has no header"),
        ("a,b,", "a,c,", "no full curve for 'c'"),
    ],
)
def test_damaged_files_are_named(tmp_path, old, new, advice):
    result = bench(tmp_path, change=lambda text: text.replace(old, new))
    assert result.exit_code == 1
    assert advice in result.stderr
