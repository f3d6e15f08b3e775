"""Jobs of several nodes, leases, and a pipeline's bubbles."""

import json
import re

import psutil
import pytest

LIGHT = "--colo --colo-mem=10G --colo-util=10"
TRAIN = "colo emulate train --util 10 --seconds"
STAGE = """
import time
from slurm_colo import client
from slurm_colo.sandbox.emulator.cuda import Context
context = Context()
while True:
    time.sleep(0.2)
    with client.idle():
        time.sleep(0.3)
"""


def test_a_job_of_two_nodes_shares_on_both(cluster):
    hosts = [cluster.submit(f"{LIGHT} -w {node}", f"exec {TRAIN} 300") for node in ("n1", "n2")]
    for host in hosts:
        host.wait_log("training on")
    job = cluster.submit(f"{LIGHT} -N2 --gres=gpu:1", f"srun {TRAIN} 3")
    assert job.wait_ended() == "COMPLETED"
    used = {re.search(r"GPU-[\w-]+\), attached to MPS", h.log())[0] for h in hosts}
    assert set(re.findall(r"GPU-[\w-]+\), attached to MPS", job.log())) == used

    def report():
        found = json.loads(cluster.out("colo", "report", job.id, "--json"))
        return set(found["neighbours"]) == {host.id for host in hosts} and found

    assert cluster.wait(report, "both nodes' runs")["restarts"] == 0


def test_a_job_of_two_nodes_is_restored_without_the_dispatcher(cluster):
    with cluster.without("dispatcher"):
        job = cluster.submit(f"{LIGHT} -N2 --gres=gpu:2", "srun printenv SLURM_GPUS_ON_NODE")
        cluster.out("colo", "restore")
        assert job.wait_ended() == "COMPLETED"
    assert re.findall(r"(?m)^\d+$", job.log()) == ["2", "2"]


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ("-N3 --gres=gpu:1", "fewer than 3 shared nodes"),
        ("-N2-3 --gres=gpu:1", "jobs whose nodes may differ"),
        ("-N2 --gpus=3", "jobs whose nodes may differ"),
        ("-N2 --gres=gpu:1 --switches=1", "jobs with --switches"),
    ],
)
def test_what_cannot_be_placed_on_equal_nodes_is_left_to_slurm(cluster, options, notice):
    assert notice in cluster.run("sbatch", "--colo", *options.split(), "--wrap", "true").stderr
    assert "colo" not in cluster.out("squeue", "-h", "-o", "%P")


def test_a_job_whose_lease_has_run_out_saves_its_work_and_gives_way(cluster):
    assert (
        "add one, such as" in cluster.run("sbatch", "--colo", "--colo-lease=1h", "--wrap=:").stderr
    )
    whole = "--colo --colo-mem=70G --colo-util=100 --gres=gpu:4 -w n1"
    long = cluster.submit(
        f"{whole} --colo-lease=3s --signal=B:USR1@30 --time=1-0",
        "[ -e saved ] && exec touch resumed\n"
        "trap 'sleep 1; touch saved; exit 0' USR1; sleep 300 & wait",
    ).wait_running()
    after = cluster.submit(f"-d afterok:{long.id}", "test -e resumed")
    short = cluster.submit(f"{whole} --time=1", "test -e saved")
    assert short.wait_ended() == "COMPLETED"
    cluster.wait(lambda: long.field("JobState") == "COMPLETED", "it to resume")
    assert "its lease has run out" in long.log()
    assert after.wait_ended() == "COMPLETED"
    assert "recalls=1" in long.show()
    assert "setbacks=0" in long.show()


def test_a_filler_runs_in_a_protected_trainers_bubbles(cluster):
    (cluster.work / "stage.py").write_text(STAGE)
    options = "--colo --colo-mem=8G -w n1 --colo-slowdown="
    host = cluster.submit(f"{options}1.02 --colo-util=40", f"exec {cluster.python} stage.py")
    cluster.wait(lambda: host.status().get("protected"), "it to be protected")
    filler = cluster.submit(f"{options}10 --colo-util=100", "exec colo emulate train --seconds 300")
    assert filler.gpu() == host.gpu()
    filler.wait_log("training on")
    process = filler.process()
    for stopped in True, False, True, False:
        cluster.wait(lambda s=stopped: (process.status() == psutil.STATUS_STOPPED) == s, "its turn")
    assert host.status()["paused_pct"] == 0
    host.cancel()
    cluster.wait(lambda: process.status() != psutil.STATUS_STOPPED, "it to run freely")
