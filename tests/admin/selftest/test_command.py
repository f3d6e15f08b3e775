"""`colo selftest` itself: its choice of GPU, its refusals, its report and its probe."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from click.testing import CliRunner
from sandbox.emulator.rig import UUIDS

from slurm_colo.admin.selftest.choice import choose
from slurm_colo.admin.selftest.probe import probe
from slurm_colo.admin.selftest.run import exit_status
from slurm_colo.cli import selftest as cli
from slurm_colo.gpu.cuda_types import Attachment
from slurm_colo.gpu.nvml import Device, Reading
from slurm_colo.gpu.report import Report, Result
from slurm_colo.model import ColoError

IDLE = Reading(0, 600, {}, {})


def nvml(*readings):
    devices = [Device(index, f"GPU-{index}abc", "X", 81920) for index in range(len(readings))]
    return SimpleNamespace(
        driver="595.45", devices=devices, read=lambda device: readings[device.index]
    )


@pytest.mark.parametrize(
    ("busy", "words"),
    [
        (Reading(0, 900, {77: 300}, {}), "pid 77"),
        (Reading(60, 900, {}, {}), "60% busy"),
        (Reading(0, 30720, {}, {}), "30 GiB in use"),
        (Reading(None, 0, {}, {}, "MIG is on"), "MIG"),
    ],
)
def test_a_gpu_in_use_is_passed_over_or_refused(busy, words):
    assert choose(nvml(busy, IDLE), None).index == 1
    with pytest.raises(ColoError, match=f"no idle GPU.*{words}"):
        choose(nvml(busy, IDLE), "0")


def test_only_a_named_gpu_is_chosen():
    assert choose(nvml(IDLE, IDLE, IDLE), "2, 1").index == 2
    assert choose(nvml(IDLE, IDLE), "GPU-1a").index == 1
    for names in "", "2", "NoDevFiles", "-1":
        with pytest.raises(ColoError, match="names no GPU"):
            choose(nvml(IDLE, IDLE), names)


def test_without_a_gpu_it_fails():
    with pytest.raises(ColoError, match="finds no GPU"):
        choose(nvml(), None)


@pytest.mark.parametrize(("node", "words"), [("n1", "emulated"), ("absent", "nothing was tested")])
def test_an_emulated_or_missing_gpu_never_passes(machine, node, words):
    report = machine.folder / "report.json"
    arguments = "-m", "slurm_colo", "selftest", "--report", report
    process = machine.python(*arguments, SLURMD_NODENAME=node)
    out, err = process.communicate()
    assert (process.returncode, out, report.exists()) == (2, "", False)
    assert words in err


@pytest.fixture
def invoke(monkeypatch):
    """The command, with results given to it."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(cli, "share_import_path", lambda: None)
    monkeypatch.setattr(cli, "Nvml", lambda: nvml(IDLE))
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def invoke(verdicts, path):
        results = [Result("check", verdict, "word " * 40) for verdict in verdicts]
        monkeypatch.setattr(cli, "run_checks", lambda *_: results)
        return CliRunner().invoke(cli.command, ["--report", str(path)])

    return invoke


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [(["pass"], 0), (["pass", "not run"], 1), (["pass", "fail"], 2), (["not run"], 2)],
)
def test_the_report_and_the_exit_status(invoke, tmp_path, verdicts, status):
    done = invoke(verdicts, tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.exit_code == status
    assert [check["verdict"] for check in report["checks"]] == verdicts
    assert report["gpu_uuid"] == "GPU-0abc" and "cuda-bindings" in report["versions"]
    assert max(map(len, done.stdout.splitlines()[:-1])) <= 80


@pytest.mark.parametrize(("verdict", "status"), [("not run", 0), ("fail", 2)])
def test_an_optional_check_counts_only_if_it_fails(verdict, status):
    results = [Result("kernels", "pass", ""), Result("slo-pytorch", verdict, "")]
    assert exit_status(Report("", "", "", "", {}, results)) == status


def test_only_the_named_checks_run_after_the_one_that_sizes_their_work(
    invoke, monkeypatch, tmp_path
):
    monkeypatch.setattr(cli, "run_checks", lambda _, all: [Result(c.name, "pass", "") for c in all])
    path = tmp_path / "report.json"
    CliRunner().invoke(cli.command, ["--report", str(path), "--only", "pause, attach"])
    assert [each.name for each in Report.read(path).checks] == ["kernels", "attach", "pause"]
    done = CliRunner().invoke(cli.command, ["--only", "paws"])
    assert done.exit_code == 2 and "no check 'paws'; choose from kernels," in done.stderr


def test_a_report_becomes_a_table_that_hides_no_miss(tmp_path):
    figures = {"alone_p99_ms": 40, "gate_p99_ms": 48, "gate_ratio": 1.2, "gate_training_speed": 0.5}
    results = [Result("latency", "fail", "a|b", figures=figures)]
    report = Report("2027-01-02T", "", "H100", "", {"driver": "595.45"}, results)
    (tmp_path / "r.json").write_bytes(msgspec.json.encode(report))
    lines = (
        CliRunner().invoke(cli.command, ["--table", str(tmp_path / "r.json")]).stdout.split("\n")
    )
    assert lines[0] == "Real GPU: H100, 2027-01-02; driver 595.45."
    assert "| The gate | 48 ms, 1.20 × alone; training at 50% | 1.05 × |" in lines
    assert "| Plain MPS | not measured |  |" in lines
    assert "| The check latency | fail: a\\|b | pass |" in lines
    assert CliRunner().invoke(cli.command, ["--table", __file__]).exit_code


def test_a_report_that_cannot_be_written_is_refused_before_any_check(invoke, tmp_path):
    done = invoke(["pass"], tmp_path / "missing/report.json")
    assert (done.exit_code, done.stdout) == (2, "")
    assert "--report" in done.stderr


@pytest.mark.parametrize("flaws", ["", "old-driver"])
def test_the_probe_tells_whether_the_daemon_is_reached(machine, monkeypatch, flaws):
    for name, value in (machine.env | {"FLAWS": flaws}).items():
        monkeypatch.setenv(name, value)
    worker = sys.executable, str(Path(__file__).with_name("emulated_worker.py"))
    assert probe(worker, str(machine.mps_control))[1] is False
    machine.start_mps()
    monkeypatch.setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "50")
    seen, attached = probe(worker, str(machine.mps_control))
    assert (seen.uuid, seen.sms, attached) == (UUIDS[0], 54, True)
    assert probe(worker, "no-such-program")[1] is (None if flaws else True)
    machine.say("quit")


@pytest.mark.parametrize(
    ("attached", "status", "start"),
    [(True, 0, "attached"), (None, 1, "cannot tell"), (False, 2, "not attached")],
)
def test_the_probe_exits_with_its_answer(monkeypatch, attached, status, start):
    monkeypatch.setattr(cli, "share_import_path", lambda: None)
    seen = Attachment("X", "GPU-0", "12.2", 54, attached)
    monkeypatch.setattr(cli, "probe", lambda *_: (seen, attached))
    done = CliRunner().invoke(cli.command, ["--probe"])
    assert done.exit_code == status and done.stdout.startswith(start)
