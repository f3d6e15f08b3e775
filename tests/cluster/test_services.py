"""Services on real Slurm: their ports and names, and what their SLOs may cost others."""

import os
import re
import urllib.request

import pytest
from cluster.conftest import Cluster

from slurm_colo.sandbox.lifecycle import temporary_sandbox

SERVER = "--colo --colo-mem=4G --colo-util=10"
SERVE = "colo emulate serve --port"
PROXIED = f"exec colo proxy --listen $COLO_PORT -- {SERVE} {{port}}"


@pytest.fixture(scope="module")
def sandbox():
    """Two pool nodes of one GPU, so that jobs on one node must meet."""
    with temporary_sandbox(2, 1, slurm=os.environ.get("COLO_TEST_SLURM")) as sandbox:
        yield sandbox


def ask(url):
    with urllib.request.urlopen(f"{url}/infer", b"", 30) as answer:
        return answer.status


def url_of(job):
    return job.cluster.wait(lambda: (job.status().get("service") or {}).get("url"), "its address")


def wait_note(job, text):
    job.cluster.wait(lambda: text in ((job.status().get("slo") or {}).get("note") or ""), text)


def test_replicas_get_ports_and_nodes_of_their_own_and_are_found_once_ready(cluster: Cluster):
    options, gate = f"{SERVER} --colo-slo=p99:5s", "until [ -e go ]; do sleep 0.2; done; "
    proxied = cluster.submit(f"{options} --colo-name=chat", gate + PROXIED)
    scraped = cluster.submit(
        f"{options} --colo-name=chat '--colo-metrics=auto{{model!=\"x*\"}}'",
        f"{gate}exec {SERVE} $COLO_PORT",
    )
    silent = cluster.submit(f"{options} --colo-name=other", f"exec {SERVE} $COLO_PORT")
    assert proxied.gpu()[0] != scraped.gpu()[0]
    wait_note(proxied, "the server is starting")
    early = cluster.run("colo", "endpoint", "chat")
    assert (early.returncode, early.stdout) == (1, "")
    assert "is starting" in early.stderr

    (cluster.work / "go").touch()
    assert cluster.out("colo", "endpoint", "chat", "--wait", "60")
    urls = {url_of(proxied), url_of(scraped)}
    assert set(cluster.out("colo", "endpoint", "chat").split()) == urls
    assert len({url.rpartition(":")[2] for url in [*urls, url_of(silent)]}) == 3
    wait_note(silent, "no source of latency")
    assert f"chat is ready at {url_of(proxied)}" in cluster.out("colo-status")
    for job in proxied, scraped:
        wait_note(job, "ready, with no traffic")
        assert ask(url_of(job)) == 200
        cluster.wait(lambda job=job: job.status()["slo"]["state"] == "met", "its SLO to be met")

    proxied.process("serve").kill()
    assert proxied.wait_ended() == "FAILED"
    cluster.wait(lambda: len(cluster.out("colo", "endpoint", "chat").split()) == 1, "one replica")


def test_names_are_per_user(cluster, users):
    alice, bob = users
    job = alice.submit(f"{SERVER} --colo-name=chat", f"exec {SERVE} $COLO_PORT")
    url = alice.run("colo", "endpoint", "chat", "--wait", "60").stdout.strip()
    assert url == url_of(cluster.job(job.id))
    assert "no running job" in bob.run("colo", "endpoint", "chat").stderr
    assert (
        bob.run("colo", "endpoint", "chat", "-u", job.field("UserId").split("(")[0]).stdout.strip()
        == url
    )


def test_credit_is_remembered_across_a_requeue_and_its_end_moves_the_trainer(cluster):
    """Most of the credit is spent by editing its record, to spare the test a minute."""
    server = cluster.submit(f"{SERVER} --colo-slo=mean:1ms -w n1", PROXIED)
    train = "exec colo emulate train --util 30 --seconds 600"
    trainer = cluster.submit("--colo --requeue --colo-mem=8G --colo-util=30 -t 1 -w n1", train)
    trainer.wait_log("training on")
    url = url_of(server)
    cluster.wait(lambda: ask(url) and trainer.field("TimeLimit") == "00:02:00", "a minute's credit")

    record = cluster.folder / f"run/n1/jobs/{trainer.id}/record"
    cluster.wait(lambda: '"credited_min":1' in record.read_text(), "it to be saved")
    with cluster.without("watcher-n1"):
        record.write_text(re.sub(r'"held_s":[^,]+', '"held_s":57', record.read_text()))
    cluster.wait(lambda: ask(url) and "requeued" in trainer.log(), "the trainer to be evicted")
    assert "paused for as long as its time limit can make up for" in trainer.log()
    trainer.wait_state("PENDING")
    assert "colo-credit/1?min=1" in trainer.show()
    assert trainer.field("TimeLimit") == "00:02:00"
