import http.client
import json
import re
import signal
import socket

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from sandbox.emulator.rig import UUIDS, wait_for

from slurm_colo.cli.main import main
from slurm_colo.sandbox.emulator import wire
from slurm_colo.sandbox.emulator.train import Trainer


def test_fixed_work_on_the_named_gpu_without_a_daemon_is_uncapped(rig):
    job = rig.job(
        "train --steps 7 --queue-ms 0",
        CUDA_VISIBLE_DEVICES="1",
        CUDA_MPS_ACTIVE_THREAD_PERCENTAGE="10",
        CUDA_MPS_PINNED_DEVICE_MEM_LIMIT="0=1G",
    )
    assert f"GPU 1 ({UUIDS[1]}), without MPS, 100% of threads, no memory limit" in job.greeting
    assert (job.communicate()[0], job.returncode) == ("steps=7\n", 0)


def test_a_stopped_trainer_frees_the_device_and_keeps_its_memory(rig):
    job = rig.job("train --mem 3G --seconds 999")
    rig.wait_until_busy()
    job.send_signal(signal.SIGSTOP)
    wait_for(lambda: rig.read("utilization") == [0])
    assert rig.read("compute") == [job.pid, 3072]
    job.send_signal(signal.SIGCONT)
    rig.wait_until_busy()
    job.terminate()
    assert re.fullmatch(r"steps=[1-9]\d*\n", job.communicate()[0])
    wait_for(lambda: rig.read("compute") == [])


def test_queued_work_runs_on_after_sigstop(rig):
    rig.launch_and_signal(signal.SIGSTOP)
    rig.wait_until_busy()
    stamps_us = set()
    wait_for(lambda: stamps_us.add(rig.read("activity")[1]) or len(stamps_us) > 3)
    assert rig.read("utilization") == [100]


def test_running_out_of_memory(rig):
    job = rig.job("train --mem 81G")
    assert "CUDA out of memory" in job.stderr.read()
    assert job.wait() == 1


def test_a_job_that_loses_its_gpu_says_so(rig):
    job = rig.job("train")
    rig.wait_until_busy()
    rig.server.terminate()
    assert (rig.server.wait(), rig.server.stderr.read(), rig.socket.exists()) == (0, "", False)
    assert "the emulated GPU has gone" in job.stderr.read()
    assert job.wait() == 1


def test_a_job_given_no_gpu_says_so(rig):
    assert "names no GPU" in rig.job("train", CUDA_VISIBLE_DEVICES="").greeting


def test_a_second_server_and_a_bad_request_leave_the_first_serving(rig):
    assert "already serves" in rig.spawn_server().communicate()[1]
    channel = rig.connect()
    with channel.socket, pytest.raises(wire.EmulatorError, match="no GPU is open"):
        channel.ask(op="launch", work_s=1, width=1)
    assert rig.read("count") == [2]


def fetch(port, method, path):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(method, path)
    return connection


def metrics(port):
    text = fetch(port, "GET", "/metrics").getresponse().read().decode()
    return {s.name: s.value for f in text_string_to_metric_families(text) for s in f.samples}


def serve(rig, service_ms):
    job = rig.job(f"serve --port 0 --service-ms {service_ms}")
    return job, int(re.search(r"127\.0\.0\.1:(\d+)", job.greeting)[1])


def test_serve_reports_the_latency_it_gave(rig):
    job, port = serve(rig, 20)
    requests = [fetch(port, "POST", "/infer") for _ in range(3)]
    latencies_ms = [json.load(request.getresponse())["latency_ms"] for request in requests]
    assert min(latencies_ms) >= 20
    seen = metrics(port)
    assert (seen["request_latency_seconds_count"], seen["requests_waiting"]) == (3, 0)
    assert seen["request_latency_seconds_sum"] * 1000 == pytest.approx(sum(latencies_ms), abs=0.01)
    job.terminate()
    assert job.wait() == 0


def test_serve_shows_its_queue_and_fails_it_when_the_gpu_goes(rig):
    job, port = serve(rig, 999_000)
    requests = [fetch(port, "POST", "/infer") for _ in range(3)]
    wait_for(lambda: metrics(port)["requests_waiting"] == 2)
    rig.server.kill()
    assert [request.getresponse().status for request in requests] == [500] * 3
    assert job.wait() == 1


def test_serve_on_a_taken_port(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another" in rig.job(f"serve --port {taken.getsockname()[1]}").greeting


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("train", "colo sandbox up"),
        ("train --util 30,x", "from 0 to 100"),
        ("train --seconds nan", "not a number"),
        ("train --util 0 --steps 1", "give --seconds"),
        ("serve --port 0 --mem lots", "such as 12G"),
    ],
)
def test_mistakes_get_a_next_step(arguments, advice):
    result = CliRunner().invoke(main, f"emulate {arguments}", env={"COLO_EMULATOR": None})
    assert result.exit_code != 0
    assert advice in result.stderr


class VirtualContext:
    """A GPU to itself, on a clock that only waiting moves."""

    def __init__(self):
        self.now_s, self.ends_s, self.longest_queue_s = 0.0, [], 0.0

    @property
    def pending(self):
        return len(self.ends_s)

    def launch(self, work_s, width):
        self.ends_s.append(max([self.now_s, *self.ends_s]) + work_s)
        self.longest_queue_s = max(self.longest_queue_s, self.ends_s[-1] - self.now_s)

    def collect(self, timeout_s):
        self.now_s = min([self.now_s + timeout_s, *self.ends_s]) + 1e-7
        self.ends_s = [end_s for end_s in self.ends_s if end_s > self.now_s]


@pytest.mark.parametrize(
    ("utils_pct", "queue_s", "steps", "longest_queue_s"),
    [
        ([30], 0.02, 300, 0.01),
        ([70, 10], 0.02, 400, 0.01),
        ([0, 50], 0.02, 250, 0.01),
        ([100], 0.02, 1000, 0.02),
        ([100], 0.5, 1050, 0.5),
        ([100], 0, 1000, 0.002),
    ],
)
def test_the_trainer_keeps_its_pace_and_its_queue(utils_pct, queue_s, steps, longest_queue_s):
    context = VirtualContext()
    trainer = Trainer(context, utils_pct, phase_s=2.5, queue_s=queue_s)
    trainer.run(seconds=10, steps=1e9, clock=lambda: context.now_s)
    assert trainer.steps == pytest.approx(steps, abs=2)
    assert context.longest_queue_s == pytest.approx(longest_queue_s, abs=1e-5)
