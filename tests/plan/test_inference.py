import json

import pytest
from click.testing import CliRunner

from slurm_colo.cli.main import main

RUNS = "run,time_s,gpu_util_pct,gpu_mem_mib\n" + "".join(
    f"{name},{step * 15},{util},4096\n"
    for name, util in [("serve", 20), ("fit", 100)]
    for step in range(40)
)
TRAINER = "9,fit,0,4096,fit,,,,"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    (tmp_path / "colo.toml").write_text("[placement]\ninference_load_pct = 70")
    monkeypatch.setenv("COLO_CONFIG", str(tmp_path / "colo.toml"))
    (tmp_path / "runs.csv").write_text(RUNS)
    (tmp_path / "history.csv").write_text("name,run\nserve,serve\nother,serve\nfit,fit\n")
    (tmp_path / "steady.csv").write_text("time_s\n" + "".join(f"{n / 5}\n" for n in range(3000)))

    def run(*jobs):
        header = "job_id,name,submit_s,gpu_mem_mib,run,role,slo,service_ms,arrivals"
        (tmp_path / "jobs.csv").write_text("\n".join([header, *jobs]))
        arguments = ["plan", str(tmp_path), "--policy=exclusive", "--policy=joint", "--json"]
        arguments += ["--requeue-pct=100"]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        return result.stderr if result.exit_code else json.loads(result.stdout)

    return run


@pytest.mark.parametrize("arrivals", ["", "5", "steady.csv"])
def test_training_shares_with_a_server_at_the_pace_that_the_controller_leaves(plan, arrivals):
    policies = plan(f"1,serve,0,4096,serve,infer,p99:200ms,40,{arrivals}", TRAINER)["policies"]
    joint, alone = policies["joint"], policies["exclusive"]
    assert (joint["gpus_saved_pct"], joint["violations_pct"], joint["late_pct"]) == (50, 0, 0)
    assert (alone["gpus_saved_pct"], alone["violations_pct"]) == (0, 0)
    assert 1.05 < joint["gpu_hours"] / (alone["gpu_hours"] / 2) < 1.5


def test_two_servers_can_break_a_tight_slo_that_each_meets_alone(plan):
    result = plan(
        "1,serve,0,4096,serve,,p99:45ms,40,steady.csv", "2,other,0,4096,serve,infer,,40,5"
    )
    assert result["missed_alone"] == 0
    joint = result["policies"]["joint"]
    assert joint["restarted_pct"] == 50  # the later one is moved after 150 of the 600 s
    assert joint["violations_pct"] == pytest.approx(25, abs=3)


def test_an_slo_that_is_missed_alone_is_told_apart(plan):
    result = plan("1,serve,0,4096,serve,infer,p99:10ms,40,5", TRAINER)
    assert (result["missed_alone"], result["policies"]["joint"]["violations_pct"]) == (1, 0)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("both,,,", "write train or infer"),
        ("train,p99:1s,40,", "a training job"),
        ("infer,200,40,", "write p99:200ms"),
        ("infer,ttft-p99:1s,40,", "no tokens"),
        ("infer,p99:1s,,", "service_ms is ''"),
        ("infer,p99:1s,40,-3", "arrivals is '-3'"),
        ("infer,p99:1s,40,gone.csv", "gone.csv"),
    ],
)
def test_a_bad_cell_is_named_with_its_line(plan, cells, cause):
    message = plan(TRAINER, f"1,serve,0,4096,serve,{cells}")
    assert "jobs.csv, line 3: " in message
    assert cause in message
