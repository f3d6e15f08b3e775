"""The latency that we report of real servers is the one that their clients measure."""

import json
import os
import random
import re
import shutil
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest

from slurm_colo.admin.selftest.load import statistic
from slurm_colo.sandbox.traffic import free_port

CACHE = Path(os.environ.get("COLO_TEST_REAL", ""))
MODEL = CACHE / "SmolLM2-135M-Instruct"
GGUF, WEB = f"{MODEL}.gguf", CACHE / "web/bin"
SERVERS = Path(__file__).with_name("servers")
GUIDE = Path(__file__).parents[2] / "docs/guides/serve-under-an-slo.md"
SERVER = "--gres=gpu:1 --colo --colo-name=chat --colo-mem=4G --colo-util=10"
SECONDS = [random.Random(n).uniform(0.2, 0.9) for n in range(20)]


@pytest.fixture
def llama(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{CACHE}/llama/bin")
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    if not shutil.which("llama-server"):
        pytest.skip("it needs llama-server, or micromamba to install it")


@pytest.fixture
def web(cluster, monkeypatch):
    """The job's own environment, in which slurm-colo is not installed."""
    monkeypatch.setenv("PATH", str(WEB), prepend=":")
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.delenv("PYTHONPATH")
    shutil.copy(SERVERS / "app.py", cluster.work)


def recipe(cluster, word):
    """The guide's job script that has this word."""
    [text] = [b for b in re.findall(r"```sh\n(#!.*?)```", GUIDE.read_text(), re.S) if word in b]
    (cluster.work / "serve.sh").write_text(text)
    return "serve.sh"


def ready(job, name="chat"):
    while (found := job.cluster.run("colo", "endpoint", name, "--wait", "10")).returncode:
        assert job.field("JobState") in ("PENDING", "RUNNING"), job.log()
    return found.stdout.strip()


def post(url, body):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer s3cret"}
    return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers))


def chat(url, number):
    """Milliseconds from asking until each piece of text."""
    words = f"Tell story {number} about " + "a very long river and " * (5 + 3 * (number % 5))
    question = {"messages": [{"role": "user", "content": words}], "max_tokens": 12}
    began_s, times_ms = time.monotonic(), []
    with post(
        f"{url}/v1/chat/completions", question | {"model": str(MODEL), "stream": True}
    ) as got:
        for line in got:
            choices = json.loads(line[6:]).get("choices") if line.startswith(b"data: {") else None
            if choices and choices[0]["delta"].get("content"):
                times_ms.append(1000 * (time.monotonic() - began_s))
    assert times_ms
    return times_ms


def gaps_ms(streams):
    return [later - earlier for stream in streams for earlier, later in pairwise(stream)]


def embed(url, seconds):
    urllib.request.urlopen(f"{url}/health").read()
    began_s = time.monotonic()
    post(f"{url}/embed", {"seconds": seconds}).read()
    return 1000 * (time.monotonic() - began_s)


def click(url, seconds):
    """As the page does in a browser."""
    began_s = time.monotonic()
    post(f"{url}/gradio_api/queue/join", {"data": [seconds], "fn_index": 0, "session_hash": "tab"})
    with urllib.request.urlopen(f"{url}/gradio_api/queue/data?session_hash=tab") as events:
        assert b'"success":true' in next(line for line in events if b"process_completed" in line)
        took_s = time.monotonic() - began_s
        events.read()
    return 1000 * took_s


def reported(job, count=r"\d+"):
    """The verdict and the figure in the job's log, once it has counted so many."""
    summary = job.cluster.folder / f"run/n1/jobs/{job.id}/summary"
    pattern = rf"SLO \S+ (\w+): \S+ was (?:about )?([\d.]+) ms; \S+ of {count} "
    time.sleep(3)  # for a scrape, and then a summary, after the last request
    assert re.search(pattern, summary.read_text()), summary.read_text()
    job.cancel()
    verdict, figure = job.wait_log(pattern).groups()
    return verdict, float(figure)


def compare(what, ours_ms, clients_ms):
    print(f"\n{what}: reported {ours_ms:.1f} ms, the client's own {clients_ms:.1f} ms")
    assert ours_ms == pytest.approx(clients_ms, rel=0.1, abs=5)


def test_llama_cpp_by_the_guide(cluster, llama):
    job = cluster.submit(f"{recipe(cluster, 'llama-server')} {GGUF}")
    url = ready(job)
    with ThreadPoolExecutor(2) as clients:
        firsts_ms = [each[0] for each in clients.map(lambda n: chat(url, n), range(20))]
    compare("llama.cpp, proxy, ttft-p95", reported(job, 20)[1], statistic(firsts_ms, 95))


def test_llama_cpp_between_tokens(cluster, llama):
    serve = f"exec colo proxy -- llama-server --model {GGUF} --port {{port}}"
    job = cluster.submit(f"{SERVER} --colo-slo=itl-p90:50ms", serve)
    url = ready(job)
    gaps = gaps_ms([chat(url, n) for n in range(12)])
    compare("llama.cpp, proxy, itl-p90", reported(job, len(gaps))[1], statistic(gaps, 90))


def test_llama_cpp_by_its_counters_with_a_key(cluster, llama):
    serve = f"LLAMA_API_KEY=s3cret exec llama-server --model {GGUF} --port $COLO_PORT --metrics"
    job = cluster.submit(f"{SERVER} --colo-slo=itl-mean:50ms --colo-metrics=auto", serve)
    url = ready(job)
    cluster.wait(lambda: "no traffic" in job.status()["slo"]["note"], "a first scrape")
    gaps = gaps_ms([chat(url, n) for n in range(12)])
    compare("llama.cpp, metrics, itl-mean", reported(job)[1], statistic(gaps, None))


def test_transformers_serve(cluster):
    serve = f"transformers serve {MODEL} --host 127.0.0.1 --port {{port}} --dtype float32"
    job = cluster.submit(f"{SERVER} --colo-slo=ttft-p90:50ms", f"exec colo proxy -- {serve}")
    url = ready(job)
    firsts_ms = [chat(url, n)[0] for n in range(10)]
    verdict, ours_ms = reported(job, 10)
    compare("transformers serve, proxy, ttft-p90", ours_ms, statistic(firsts_ms, 90))
    assert verdict == "missed"


def test_fastapi_by_the_guide(cluster, web):
    job = cluster.submit(recipe(cluster, "uvicorn"))
    url = ready(job, "embed")
    with ThreadPoolExecutor(3) as clients:
        times_ms = list(clients.map(lambda seconds: embed(url, seconds), SECONDS))
    compare("FastAPI, middleware, p95", reported(job, 20)[1], statistic(times_ms, 95))


@pytest.mark.parametrize("metric", ["", "#http_request_duration_highr_seconds"])
def test_fastapis_metrics_count_our_scrapes_but_we_do_not(cluster, web, metric):
    options = f"{SERVER} --colo-slo=p80:100ms --colo-metrics=auto{metric}"
    job = cluster.submit(options, "APP_METRICS=1 exec uvicorn app:app --port $COLO_PORT")
    url = ready(job)
    cluster.wait(lambda: "no traffic" in job.status()["slo"]["note"], "a first scrape")
    clients_ms = statistic([embed(url, seconds) for seconds in SECONDS], 80)
    verdict, ours_ms = reported(job, r"\d+" if metric else 20)
    print(
        f"\nFastAPI, metrics{metric}, p80: {ours_ms:.1f} ms, the client's own {clients_ms:.1f} ms"
    )
    assert verdict == "missed"
    assert 500 < clients_ms <= 1000  # one bucket
    assert 500 < ours_ms <= 1000


def test_gradio_with_a_tab_left_open(cluster, web):
    serve = f"exec colo proxy -- python {SERVERS}/page.py {{port}}"
    job = cluster.submit(f"{SERVER} --colo-slo=p90:2s", serve)
    url = ready(job)
    argv = [WEB / "python", SERVERS / "page.py", url, "0", "0"]
    with (
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as visitor,
        urllib.request.urlopen(f"{url}/gradio_api/heartbeat/tab"),
    ):
        for path in "/", "/config", "/theme.css":
            urllib.request.urlopen(url + path).read()
        times_ms = [float(visitor.stdout.readline()) for _ in range(2)]
        times_ms += [click(url, seconds) for seconds in SECONDS]
        train = "exec colo emulate train --util 50 --seconds 8"
        trainer = cluster.submit("--gres=gpu:1 --colo --colo-mem=8G --colo-util=50", train)
        assert trainer.gpu() == job.gpu()
        assert trainer.wait_ended() == "COMPLETED"
        assert "paused" not in trainer.log()
        compare("Gradio, proxy, p90", reported(job, 22)[1], statistic(times_ms, 90))


STREAMER = """
import sys, time, pathlib, openai
client, count = openai.OpenAI(base_url=sys.argv[1], api_key="s3cret", max_retries=0), 0
while not pathlib.Path("enough").exists():
    messages = [{"role": "user", "content": f"Count to {count}"}]
    stream = client.chat.completions.create(model="", messages=messages, max_tokens=9, stream=True)
    assert [chunk.choices[0].finish_reason for chunk in stream if chunk.choices][-1]
    count += 1
print(count)
"""


def through_litellm(cluster, service_port):
    """With the manual's own settings."""
    manual = GUIDE.parents[1] / "reference/serving.md"
    [settings] = re.findall(r"```yaml\n(model_list.*?)```", manual.read_text(), re.S)
    (cluster.work / "litellm.yaml").write_text(settings.replace("8080", str(service_port)))
    port, question = free_port(), {"model": "chat", "messages": [{"role": "user", "content": "Hi"}]}
    command = [CACHE / "litellm/bin/litellm", "-c", "litellm.yaml", "--host", "127.0.0.1"]
    keys = dict.fromkeys(("COLO_API_KEY", "LITELLM_MASTER_KEY"), "s3cret")
    env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "PATH": os.defpath, **keys}

    def answer():
        with suppress(urllib.error.URLError):
            url = f"http://127.0.0.1:{port}/v1/chat/completions"
            return json.load(post(url, question | {"max_tokens": 4}))

    with subprocess.Popen([*command, "--port", str(port)], cwd=cluster.work, env=env) as gateway:
        try:
            return cluster.wait(answer, "an answer through LiteLLM", 180)
        finally:
            gateway.terminate()


def test_the_openai_client_streams_through_colo_serve_across_two_time_limits(cluster, llama):
    script = cluster.work / recipe(cluster, "llama-server")
    script.write_text(re.sub(r"--time=\S+", "--time=2", script.read_text()))
    trainer = cluster.submit(
        "--colo --colo-mem=8G --colo-util=30 -w n1",
        "exec colo emulate train --util 30 --seconds 900",
    )
    port, log = free_port(), cluster.work / "serve.log"
    serve = "env", "COLO_API_KEY=s3cret", "colo", "serve", "--name=chat", f"--listen={port}"
    command = cluster.sandbox.command(*serve, str(script), GGUF)
    with log.open("w") as file, subprocess.Popen(command, cwd=cluster.work, stderr=file) as service:
        try:
            cluster.wait(lambda: "chat is at" in log.read_text(), "the service")
            streamer = [WEB / "python", "-c", STREAMER, f"http://127.0.0.1:{port}/v1"]
            client = subprocess.Popen(streamer, cwd=cluster.work, stdout=subprocess.PIPE)
            cluster.wait(lambda: log.read_text().count("is cancelled") >= 2, "two successors", 400)
            (cluster.work / "enough").touch()
            assert int(client.communicate(timeout=120)[0]) > 20 and client.returncode == 0
            assert through_litellm(cluster, port)["choices"][0]["message"]["content"]
        finally:
            service.terminate()
    assert trainer.field("JobState") == "RUNNING"
    assert any(f"with job {trainer.id}" in line for line in cluster.log("dispatcher").splitlines())
