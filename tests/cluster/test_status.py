"""colo-status, and a real Prometheus that scrapes the sandbox."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml

from slurm_colo.sandbox.traffic import free_port

MONITORING = Path(__file__).parents[2] / "etc/monitoring"
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
(GROUP,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, route, **parameters):
        url = f"http://{self._address}/api/v1/{route}?{urlencode(parameters)}"
        try:
            with build_opener(ProxyHandler({})).open(url) as reply:
                return json.load(reply)["data"]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, error.read()  # it is still starting
            return {}

    def values(self, query):
        found = self.get("query", query=query).get("result", [])
        return [float(series["value"][1]) for series in found]

    def alerts(self):
        alerts = self.get("alerts").get("alerts", [])
        assert not re.search("error expanding|no value", str(alerts))
        return {alert["labels"]["alertname"] for alert in alerts}


@pytest.fixture
def prometheus(cluster, tmp_path):
    if not shutil.which("prometheus"):
        pytest.skip("Prometheus is not installed")
    targets = [{"files": [f"{cluster.folder}/run/targets/*.json"]}]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(MONITORING / "alerts.yml")],
        "scrape_configs": [{"job_name": "slurm-colo", "file_sd_configs": targets}],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(
        ["prometheus", f"--web.listen-address={address}", *options], cwd=tmp_path
    ) as server:
        try:
            prometheus = Prometheus(address)
            cluster.wait(lambda: prometheus.values("up") == [1] * 4, "all services to be scraped")
            yield prometheus
        finally:
            server.kill()


def test_jobs_are_counted_and_explained(cluster):
    options = "--colo --colo-mem=4G --colo-util=10 --gres=gpu:1 -w n1"
    array = cluster.submit(f"{options} --array=0-5%2", "sleep 300")
    summary = "Pool: 2 jobs on 1 of 8 GPUs, 1 GPU saved, 4 waiting"
    cluster.wait(lambda: summary in cluster.out("colo-status"), summary)
    screen = cluster.out("colo-status", "--me")
    assert re.search(rf"{array.id}_\[2-5\] .* \d+[sm] +its array runs 2 at a time", screen)
    node, gpu = cluster.job(f"{array.id}_1").gpu()
    assert f"it shares {node} GPU {gpu}" in cluster.out("colo-status", "-j", f"{array.id}_1")
    assert not cluster.out("colo-status", "-hP", "-w", "n[2-3]")


def test_every_query_of_the_dashboard_has_data(cluster, prometheus, paused_trainer):
    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    for query in queries:
        # A subquery's steps fall on the clock's minutes, which would make us wait for one.
        filled = query.replace("$node", "n1|n2").replace("$__range:1m", "1h:1s")
        cluster.wait(lambda query=filled: prometheus.values(query), query)
    cluster.wait(lambda: prometheus.values("colo_pool_gpus_saved") == [1], "one GPU saved")
    paused = f'colo_job_paused_ratio{{job_id="{paused_trainer.job.id}"}} > 0'
    cluster.wait(lambda: prometheus.values(paused), "the trainer's pauses")
    for rule in GROUP["rules"]:
        (name,) = re.findall(r"colo_\w+", rule["expr"])
        assert not name.startswith("colo_job_"), "PrivateData would silence this alert"
        assert prometheus.values(name)


def test_alerts_follow_faults(cluster, prometheus):
    def expect(*names):
        cluster.wait(lambda: prometheus.alerts() == set(names), f"the alerts {names}")

    expect()
    with cluster.without("watcher-n2"):
        expect("ColoWatcherSilent")
        cluster.daemon("dispatcher").kill()
        expect("ColoDispatcherDown")
    expect()
