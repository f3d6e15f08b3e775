"""When parts fail, jobs still run, and no node is drained."""

import signal

import psutil
import pytest

SMALL = "--colo --colo-mem=8G --colo-util=30 --gres=gpu:1 -w n1"
TRAIN = "colo emulate train --util 30 --mem 4G --seconds 300"


def test_a_job_is_told_when_mps_cannot_start_and_gets_no_neighbour(cluster):
    with cluster.fault("n1", "no-start"):
        job = cluster.submit(SMALL, TRAIN)
        job.wait_log("colo: MPS could not start .* no thread or memory limit")
    job.wait_log("without MPS")
    cluster.wait(lambda: "MPS cannot start" in cluster.out("colo-status"), "the problem to show")
    assert cluster.submit(SMALL, TRAIN).gpu() != job.gpu()


def test_a_restarted_watcher_adopts_jobs_and_mps(cluster):
    together = f"{SMALL} --colo-mps=shared"
    staying, leaving = (cluster.submit(together, TRAIN) for _ in range(2))
    server = staying.wait_log(r"MPS server \d+")[0]
    leaving.wait_log(server)
    with cluster.without("watcher-n1"):
        leaving.cancel()
    cluster.wait(lambda: not leaving.status(), "the watcher to notice the end")
    cluster.wait(lambda: staying.status().get("memory_mib") == 4096, "the job to be adopted")
    cluster.submit(together, TRAIN).wait_log(server)


def test_a_job_is_told_when_the_watcher_is_away(cluster):
    with cluster.without("watcher-n1"):  # the dispatcher takes some seconds to miss it
        job = cluster.submit(SMALL, TRAIN)
        if "waits" in job.stderr:
            pytest.skip("the dispatcher had already missed the watcher")
        job.wait_log("colo: this node's watcher did not answer")
        job.wait_log("training on")


def test_jobs_and_runs_wait_for_the_dispatcher(cluster):
    script = cluster.script("colo emulate train --util 30 --mem 4G --seconds 2")
    with cluster.without("dispatcher"):
        parked = cluster.submit(SMALL, "sleep 300")
        assert "is queued but not yet placed" in parked.stderr
        assert cluster.submit(f"--gres=gpu:1 {script}").wait_ended() == "COMPLETED"
        assert "does not answer" in cluster.run("colo-status").stderr
    assert parked.gpu()[0] == "n1"
    cluster.wait(lambda: script.name in cluster.out("colo", "history", "list"), "the run")


def test_a_drained_node_gets_no_jobs(cluster):
    cluster.out("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
    try:
        job = cluster.submit(SMALL, "sleep 300")
        job.wait_reason("n1: drained")
    finally:
        cluster.out("scontrol", "update", "NodeName=n1", "State=RESUME")
    job.wait_running()


def test_a_requeued_job_is_parked_and_frees_its_gpu(cluster):
    job = cluster.submit(SMALL, "sleep 300").wait_running()
    cluster.out("scontrol", "requeue", job.id)
    job.wait_reason("requeued")
    cluster.submit(f"{SMALL} --colo-mem=80G", "sleep 300").wait_running()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_stays_stopped_when_the_watcher_ends(cluster, ending, paused_trainer):
    watcher = cluster.daemon("watcher-n1")
    try:
        # Freeze the watcher at a moment when the trainer is stopped, so that it ends in a pause.
        while True:
            cluster.wait(lambda: paused_trainer.status() == psutil.STATUS_STOPPED, "a pause")
            watcher.suspend()
            cluster.wait(lambda: watcher.status() == psutil.STATUS_STOPPED, "the watcher to stop")
            if paused_trainer.status() == psutil.STATUS_STOPPED:
                break
            watcher.resume()
        watcher.send_signal(ending)
        if ending != signal.SIGKILL:
            watcher.resume()
        cluster.wait(lambda: not cluster.daemon("watcher-n1"), "the watcher to end")
        cluster.wait(lambda: paused_trainer.status() != psutil.STATUS_STOPPED, "training to run")
    finally:
        cluster.sandbox.up()
