"""Each alert rule, run by promtool on series that should fire it and on series that should not."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

RULES = Path(__file__).parents[2] / "etc/monitoring/alerts.yml"

# The alert: a series, its value when well, and its values a minute apart when not.
CASES = {
    "ColoDispatcherDown": ("colo_pool_gpus", 8, "stale"),
    "ColoDispatcherFault": ('colo_dispatcher_fault{subject="slurm"}', 0, "1x40"),
    "ColoWatcherSilent": ('colo_node_reporting{node="n1"}', 1, "0x40"),
    "ColoNodeProblem": ("colo_node_problems", 0, "1x40"),
    "ColoGpuProblem": ('colo_gpu_problem{node="n1",gpu="0"}', 0, "1x40"),
    "ColoSloMissed": ('colo_gpu_slos{node="n1",gpu="0",state="unattainable"}', 0, "1x40"),
    "ColoSloUnmeasured": ('colo_gpu_slos{node="n1",gpu="0",state="stale"}', 0, "1x40"),
    "ColoTrainingStarved": ('colo_gpu_paused_ratio{node="n1",gpu="0"}', 0.6, "0.95x40"),
    "ColoJobsFailed": ("colo_runs_failed_total", 3, "4x40"),
    "ColoJobsRestarted": ('colo_restarts_total{cause="memory"}', 3, "4x40"),
    "ColoJobsSlowed": ("colo_runs_slowed_total", 3, "4x40"),
}


@pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")
def test_each_alert_fires_on_a_lasting_fault_only(tmp_path):
    tests = []
    for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]:
        series, well, ill = CASES[rule["alert"]]
        query = f'count(ALERTS{{alertname="{rule["alert"]}",alertstate="firing"}})'
        checks = [
            {"expr": query, "eval_time": at, "exp_samples": [{"value": 1}] * fires}
            for at, fires in (("39m", False), ("43m", False), ("75m", True))
        ]
        inputs = [{"series": series, "values": f"{well}x40 {ill}"}]
        tests.append({"interval": "1m", "input_series": inputs, "promql_expr_test": checks})
    path = tmp_path / "tests.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", path], check=True)
