import json

import pytest
from click.testing import CliRunner

from slurm_colo.cli.main import main

RUNS = "run,time_s,gpu_util_pct,gpu_mem_mib\n" + "".join(f"r,{s * 60},90,1\n" for s in range(10))


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Replays ten-minute jobs, all submitted at once, one for each letter of `users`."""
    (tmp_path / "colo.toml").write_text("")
    monkeypatch.setenv("COLO_CONFIG", str(tmp_path / "colo.toml"))

    def run(users, *options):
        jobs = "".join(f"{number},{user},p,0,1,r\n" for number, user in enumerate(users))
        (tmp_path / "jobs.csv").write_text(f"job_id,user,name,submit_s,gpu_mem_mib,run\n{jobs}")
        (tmp_path / "runs.csv").write_text(RUNS)
        arguments = ["plan", str(tmp_path), "--policy=exclusive", *options]
        return CliRunner().invoke(main, arguments, catch_exceptions=False).stdout

    return run


def test_a_flood_of_jobs_delays_another_user_only_in_order_of_submission(plan):
    orders = json.loads(plan("a" * 80 + "b", "--gpus=2", "--json"))["orders"]
    assert orders["priority"]["worst_rho"] == 41  # b waits for 40 rounds, and needs one
    assert orders["finish-time-fair"]["worst_rho"] == 1
    assert [each["gpu_use_pct"] for each in orders.values()] == pytest.approx([100 * 81 / 82] * 2)


def test_orders_are_compared_only_on_a_fixed_cluster(plan, tmp_path):
    page = tmp_path / "plan.html"
    assert "finish-time-fair  exclusive     1.00" in plan("ab", "--gpus=2", f"--report={page}")
    assert "<td>finish-time-fair</td>" in page.read_text()
    assert "Worst ρ" not in plan("ab", f"--report={page}") + page.read_text()
