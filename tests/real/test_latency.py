"""`transformers serve` holds its SLO beside `torchrun`. One CPU core stands in for their GPU.

The latency verdict needs a quiet machine with a second core, for the client and the daemons.
"""

import asyncio
import os
import re
import socket
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import aiohttp
import psutil
import pytest

from slurm_colo.admin.selftest.load import poisson, statistic

TRAIN = Path(__file__).with_name("train.py")
MODEL = f"{os.environ.get('COLO_TEST_REAL')}/SmolLM2-135M-Instruct"
TRIAL_S = float(os.environ.get("COLO_TEST_TRIAL_S", 40))
LOAD, HEADROOM = 0.3, 1.5
PROXY_PORT, SERVER_PORT = 21010, 21011
*OTHER_CORES, CORE = sorted(os.sched_getaffinity(0))
QUESTION = {
    "model": MODEL,
    "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}],
    "max_tokens": 1,
}


async def _offer(port, arrivals_s):
    async def request(session, due_s):
        await asyncio.sleep(due_s - time.monotonic())
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        async with session.post(url, json=QUESTION) as response:
            assert response.ok, await response.text()
            assert (await response.json())["usage"]["completion_tokens"] > 0
        return 1000 * (time.monotonic() - due_s)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        began_s = time.monotonic()
        return await asyncio.gather(*(request(session, began_s + at_s) for at_s in arrivals_s))


def latencies_ms(arrivals_s, port=PROXY_PORT):
    """Each counts from when its request was due, whether or not earlier ones were answered."""
    return asyncio.run(_offer(port, arrivals_s))


def wait_until(job, is_ready):
    """It looks seldom, since real programs need the CPU to start."""
    while (state := job.field("JobState")) and not is_ready():
        assert state in ("PENDING", "RUNNING", "COMPLETING"), job.log()
        time.sleep(1)


def completed(job):
    wait_until(job, lambda: job.field("JobState") == "COMPLETED")
    return job.log()


def server_listens():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", SERVER_PORT)) == 0


def serve(cluster, options=""):
    """The job, once it has warmed up, and the time that it takes for a request."""
    job = cluster.submit(
        f"--gres=gpu:1 --colo=infer --colo-mem=4G --colo-util=30 {options}",
        f"colo proxy --listen {PROXY_PORT} --to {SERVER_PORT} & exec taskset -c {CORE} "
        f"transformers serve {MODEL} --host 127.0.0.1 --port {SERVER_PORT} --dtype float32",
    )
    wait_until(job, server_listens)
    return job, median(latencies_ms([0])[0] for _ in range(7))


def train(cluster, options, steps=10**9):
    return cluster.submit(
        f"--gres=gpu:1 {options}",
        f"exec taskset -c {CORE} torchrun --standalone {TRAIN} --steps {steps}",
    )


def train_beside(cluster, server):
    trainer = train(cluster, "--colo --colo-mem=8G --colo-util=100 --colo-slowdown=50")
    wait_until(trainer, lambda: "training" in trainer.log())
    assert trainer.gpu() == server.gpu()
    return trainer


def trial_beside(trainer, arrivals_s):
    """The p99 in ms, and the share of the core that the trainer got meanwhile."""
    rank = trainer.process(str(TRAIN))
    began_s, cpu_s = time.monotonic(), sum(rank.cpu_times()[:2])
    p99_ms = statistic(latencies_ms(arrivals_s), 99)
    return p99_ms, (sum(rank.cpu_times()[:2]) - cpu_s) / (time.monotonic() - began_s)


@pytest.fixture
def off_the_core(cluster):
    """On a GPU node, neither clients nor daemons compute on the GPU."""
    if not OTHER_CORES:
        pytest.skip("it needs two cores")

    def confine(cores):
        for process in psutil.Process(), *cluster.processes():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, cores)

    confine(OTHER_CORES)
    yield
    confine([*OTHER_CORES, CORE])


@pytest.mark.timeout(3 * TRIAL_S + 600)
def test_latency_is_held_and_the_weights_are_the_same(cluster, off_the_core):
    server, service_ms = serve(cluster)
    arrivals_s = poisson(LOAD * 1000 / service_ms, TRIAL_S, seed=1)
    alone_ms = statistic(latencies_ms(arrivals_s), 99)
    target_ms = HEADROOM * alone_ms
    print(f"\nCPU stand-in: {len(arrivals_s)} requests of {service_ms:.0f} ms in {TRIAL_S:g} s")
    print(f"p99 alone: {alone_ms:.0f} ms, so the SLO is {target_ms:.0f} ms")

    trainer = train_beside(cluster, server)
    free_ms, free_share = trial_beside(trainer, arrivals_s)
    print(f"p99 beside training, without an SLO: {free_ms:.0f} ms ({free_ms / alone_ms:.2f} x)")
    trainer.cancel()
    server.cancel()

    server, _ = serve(cluster, f"--colo-slo=p99:{int(target_ms)}ms")
    trainer = train_beside(cluster, server)
    held_ms, held_share = trial_beside(trainer, arrivals_s)
    print(f"p99 beside training, with the SLO: {held_ms:.0f} ms ({held_ms / alone_ms:.2f} x)")
    print(f"training's share of the core: {free_share:.0%} without the SLO, {held_share:.0%} with")
    (cluster.work / "stop").touch()
    log = completed(trainer)
    server.cancel()
    print(*re.findall("colo: (?:SLO|paused).*", server.log() + log), sep="\n")

    (cluster.work / "stop").unlink()
    ending = re.search(r"steps=(\d+) weights=\w+", log)
    assert ending[0] in completed(train(cluster, "", ending[1]))
    print(f"the same weights as alone, after {ending[1]} steps")
    assert "colo: paused for" in log
    assert held_ms <= target_ms
    assert held_share > (1 - LOAD) / 2, "training got under half of the server's idle time"
    assert free_ms > target_ms, "there was nothing to hold"
