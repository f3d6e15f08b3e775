"""A site that swaps, with one GPU."""

import json
import os
import pty
import re
import select
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from cluster.conftest import Cluster

from slurm_colo.sandbox.lifecycle import temporary_sandbox, wait_for
from slurm_colo.sandbox.traffic import free_port, infer_ms

SAVER = f"{sys.executable} {Path(__file__).with_name('saver.py')}"


@pytest.fixture(scope="module")
def sandbox():
    slurm = os.environ.get("COLO_TEST_SLURM")
    with temporary_sandbox(1, 1, slurm=slurm, swap_mib=80 * 1024) as sandbox:
        yield sandbox


def report(job):
    look = "colo", "report", "--json", job.id
    return json.loads(wait_for(lambda: job.cluster.run(*look).stdout, "its report"))


def metric(job, name):
    targets = (job.cluster.folder / "run/targets").glob("*n1*")
    address = json.loads(next(targets).read_text())[0]["targets"][0]
    with urllib.request.urlopen(f"http://{address}/metrics") as page:
        return float(
            re.search(rf'colo_job_{name}.*job_id="{job.id}".* (.+)', page.read().decode())[1]
        )


def busy(job):
    return job.cluster.work / f"busy.{job.id}"


def start(cluster: Cluster, gib, options=""):
    options += f" --colo --colo-mem={gib + 1}G --colo-util=5 --time=10"
    job = cluster.submit(options, f"exec {SAVER} {gib}")
    job.wait_log("began")
    return job


@pytest.fixture
def lent(cluster):
    """An idle owner that is swapped out, and its busy borrower."""
    owner = start(cluster, 48, "--colo-swap=2s")
    busy(borrower := start(cluster, 40)).touch()
    owner.wait_log("since it is idle")
    return owner, borrower


def test_an_idle_server_lends_its_gpu_and_has_it_back_when_asked(cluster):
    port = free_port()
    options = "--colo=infer --colo-mem=50G --colo-swap=5s"
    server = cluster.submit(options, f"exec colo emulate serve --port {port} --mem 48G")
    wait_for(lambda: infer_ms(port), "the server")
    train = "colo emulate train --util 90 --mem 36G --seconds 600"
    trainer = cluster.submit("--colo --time=10", f"echo began; exec {train}")
    cluster.wait(
        lambda: (trainer.status().get("memory_mib") or 0) > 35 * 1024, "the trainer's memory"
    )
    server.wait_log("since it is idle")

    cluster.out("scontrol", "suspend", server.id)
    cluster.out("scontrol", "resume", server.id)
    assert infer_ms(port)
    server.wait_log("back on its GPU")
    trainer.wait_log("back on its GPU")
    cluster.wait(lambda: trainer.field("TimeLimit") > "00:10:00", "its time to be made up")

    cluster.out("scancel", server.id, trainer.id)
    assert server.wait_ended() == trainer.wait_ended() == "CANCELLED"
    assert trainer.log().count("began") == 1
    assert report(server)["swaps"]


def test_a_waiting_borrower_may_be_suspended_and_saves_its_work_when_cancelled(cluster, lent):
    owner, borrower = lent
    busy(owner).touch()
    owner.wait_log(r"back on its GPU after \d+ s; it waited [\d.]+ s, of which moving took")
    borrower.wait_log("since another job needs the room")
    cluster.wait(lambda: borrower.field("TimeLimit") > "00:10:00", "its time to be made up")

    cluster.out("scontrol", "suspend", borrower.id)
    saver = borrower.process(SAVER.split()[1])
    cluster.wait(lambda: saver.status() == "stopped", "it to stop")
    cluster.out("scontrol", "resume", borrower.id)
    # The node resumes it up to 2 s later, and until then would cancel it with SIGKILL.
    cluster.wait(lambda: saver.status() != "stopped", "it to go on")
    waited_s = metric(borrower, "swap_wait_seconds")
    cluster.wait(lambda: metric(borrower, "swap_wait_seconds") > waited_s, "it to wait on")
    assert metric(borrower, "memory_swapped_bytes") > 8 * 2**30
    assert "GiB swapped out" in cluster.out("colo-status")
    assert re.search(
        r"on the host now; 1 time, for \d+ s", cluster.out("colo-status", "-j", borrower.id)
    )

    borrower.cancel()
    assert "saved" in borrower.log() and "back on its GPU" not in borrower.log()
    assert report(borrower)["swap_wait_s"] >= waited_s
    assert re.search(
        r"Swapped out: +1 time, .* it waited", cluster.out("colo", "report", borrower.id)
    )
    owner.cancel()
    assert "saved" in owner.log()


def test_a_job_that_times_out_while_swapped_out_saves_its_work(cluster, lent):
    owner, borrower = lent
    cluster.out("scontrol", "update", f"JobId={owner.id}", "EndTime=now+1")
    assert owner.wait_ended() == "TIMEOUT"
    owner.wait_log("saved")
    borrower.cancel()
    assert "saved" in borrower.log()


def test_a_job_that_waits_to_allocate_says_so_and_is_recorded_at_that_size(cluster):
    owner = start(cluster, 48, "--colo-swap=2s")
    script = f"until [ -e go ]; do sleep 0.1; done; exec {SAVER} 60"
    waiter = cluster.submit("--colo --colo-mem=61G --colo-util=5", script).wait_running()
    busy(owner).touch()
    cluster.wait(lambda: not owner.status()["dormant"], "the owner to wake")
    (cluster.work / "go").touch()
    waiter.wait_log("waiting for GPU memory")
    cluster.wait(lambda: waiter.status()["swap_wait_s"] > 3, "it to be seen waiting")
    shown = cluster.out("colo-status", "-j", waiter.id)
    assert "never; it waited" in shown and "to allocate" in shown
    held_mib = waiter.status()["memory_mib"]
    cluster.out("scancel", "--full", "--signal=KILL", waiter.id)
    assert report(waiter)["peak_mem_mib"] > held_mib + 8 * 1024
    assert "never; it waited" in cluster.out("colo", "report", waiter.id)


def test_a_session_starts_on_a_full_gpu_and_its_terminal_is_told_when_it_waits(cluster):
    busy(trainer := start(cluster, 48)).touch()
    srun = "srun", "--colo", "--gres=gpu:1", "-wn1", "--pty", *SAVER.split(), "44"
    terminal, theirs = pty.openpty()
    shown = bytearray()

    def shows(text):
        if select.select([terminal], [], [], 0)[0]:
            shown.extend(os.read(terminal, 4096))
        return text in shown

    with subprocess.Popen(
        cluster.sandbox.command(*srun), stdin=theirs, stdout=theirs, stderr=theirs
    ) as session:
        try:
            cluster.wait(lambda: shows(b"colo: waiting for GPU memory"), "the notice")
            cluster.wait(lambda: shows(b"began"), "the session's memory")
        finally:
            session.terminate()
            os.close(terminal)
            os.close(theirs)
    trainer.wait_log("since another job needs the room")
