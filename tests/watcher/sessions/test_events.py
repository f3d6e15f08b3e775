"""From slurm_colo.client, through the job socket, to the controller and back."""

import os
import socket
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from watcher.sessions.rig import stopped, until

from slurm_colo import client
from slurm_colo.client._link import Link
from slurm_colo.watcher.sessions.job_socket import MAX_PEERS


def connect(rig):
    connection = rig.stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    connection.connect(str(rig.path))
    connection.settimeout(60)
    return connection


def report(connection, latency_s, verb="end"):
    now_s = time.monotonic()
    connection.send(f"start 0 {now_s - latency_s}".encode())
    connection.send(f"{verb} 0 {now_s}".encode())


def settle(connection):
    """Returns when the keeper has heard all that was sent."""
    connection.send(b"supervise")
    while not connection.recv(99).startswith(b"threads"):
        pass


def test_a_request_pauses_training_on_its_own_gpu(rig):
    rig.add(1, os.getpid(), slo="p99:20ms")
    trainer, elsewhere = rig.trainer(), rig.trainer(3, gpu="GPU-1")
    assert rig.slo().state == "waiting"
    assert "nothing reports requests" in rig.slo().note
    with client.request():
        time.sleep(0.03)
    with client.request():
        until(lambda: stopped(trainer))
        assert not stopped(elsewhere)
    until(lambda: not stopped(trainer))
    rig.sync_until(lambda: "0.0% of 2 requests" in rig.summaries[1])
    assert rig.summaries[1].startswith("SLO p99:20ms missed")
    assert 3 not in rig.summaries


def test_slow_failures_count_and_quick_ones_do_not(rig):
    rig.add(1, os.getpid(), slo="mean:1s")
    connection = connect(rig)
    report(connection, 0.001, "fail")
    report(connection, 1.5, "fail")
    report(connection, 0.1)
    settle(connection)
    rig.sync()
    assert "met: mean was 800.0 ms; 50.0% of 2 requests" in rig.summaries[1]


def test_time_between_tokens(rig):
    rig.add(1, os.getpid(), slo="itl-p50:30ms")
    connection = connect(rig)
    connection.send(f"start 0 {time.monotonic()}".encode())
    connection.send(b"itl 10 20 20 90")
    rig.sync_until(lambda: "75.0% of 4 tokens" in rig.summaries[1])
    assert rig.slo().latency_ms == pytest.approx(20, rel=0.03)


def test_time_to_first_token(rig):
    rig.add(1, os.getpid(), slo="ttft-p95:60s")
    with client.request() as request:
        request.token()
        rig.sync_until(lambda: "100.0% of 1 request" in rig.summaries[1])


def test_the_client_finds_a_restarted_watcher(rig):
    rig.add(1, os.getpid(), slo="p99:60s")
    with client.request():
        rig.stop_keeper()
    rig.start_keeper()
    rig.sync()

    def heard():
        with client.request():
            return rig.slo().state == "met"

    until(heard)


@pytest.mark.parametrize("stranger", ["no job", "another uid"])
def test_a_stranger_is_hung_up_on(rig, stranger):
    if stranger == "another uid":
        rig.add(1, os.getpid(), slo="p99:1s", uid=os.getuid() + 1)
    assert connect(rig).recv(99) == b""


def test_a_job_speaks_only_for_itself(rig):
    rig.add(1, rig.spawn("sleep", "600").pid, slo="p99:1ms")
    rig.add(2, os.getpid())
    connection = connect(rig)
    report(connection, 1)
    connection.send(b"step")
    assert connection.recv(99) == b"beside 1"
    assert rig.slo().state == "waiting"


def test_connections_are_limited(rig):
    rig.add(1, os.getpid(), slo="p99:1s")
    connections = [connect(rig) for _ in range(MAX_PEERS + 1)]
    assert connections[-1].recv(99) == b""
    settle(connections[0])


def test_a_flood_is_read_no_faster_than_the_budget(rig):
    rig.add(1, os.getpid(), slo="p99:1s")
    connection, began_s = connect(rig), time.monotonic()
    for _ in range(1000):
        connection.send(bytes(5000))
    settle(connection)
    assert time.monotonic() - began_s > 0.15


VERBS = [b"start", b"token", b"end", b"fail", b"itl", b"step", b"supervise", b"ending"]
VERBS += [b"drop", b"endless", b"source", b"idle", b"busy"]
NUMBERS = [b"0", b"1", b"-1", b"nan", b"inf", b"1e308", b"9" * 400]
WORDS = st.sampled_from([*NUMBERS, b"GPU-0"]) | st.binary()


@pytest.mark.parametrize(
    "options", [{"slo": "p99:1s"}, {"slo": "itl-p99:1s"}, {}, {"slowdown": 1.05}], ids=str
)
@settings(
    deadline=None,
    derandomize=True,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(messages=st.lists(st.tuples(st.sampled_from(VERBS), st.lists(WORDS, max_size=3))))
def test_no_message_breaks_the_keeper(rig, caplog, options, messages):
    rig.add(1, os.getpid(), **options)
    with connect(rig) as connection:
        for verb, words in messages:
            connection.send(b" ".join([verb, *words]))
        connection.send(b"end-clients 0")
        while connection.recv(99) != b"ended 1":
            pass
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_step_waits_for_the_gpu_only_beside_an_slo(rig, monkeypatch):
    monkeypatch.setattr(client, "_neighbours", client._Neighbours())

    def waits():
        calls = []
        client.step(lambda: calls.append(1))
        return bool(calls)

    rig.add(2, os.getpid())
    assert not waits()
    rig.add(1, rig.spawn("sleep", "600").pid, slo="p99:1s")
    until(waits)
    del rig.jobs[1]
    rig.sync_until(lambda: not waits())


def test_a_watcher_that_does_not_read_never_blocks_the_job(rig):
    rig.stop_keeper()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as deaf:
        deaf.bind(str(rig.path))
        deaf.listen(0)
        link = Link()
        assert {link.send("start 1 0") for _ in range(20_000)} == {True, False}
