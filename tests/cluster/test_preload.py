"""A site with the preload on. Each test has a node with one GPU to itself."""

import json
import os
import re
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import psutil
import pytest
from cluster.conftest import Cluster

from slurm_colo.atomic import write_whole
from slurm_colo.sandbox.lifecycle import temporary_sandbox

TRAIN = "colo emulate train --util {} --mem {}G --seconds {}"
SHOW = "env | grep -e ^LD_PRELOAD -e ^COLO_PRELOAD -e COLO_MEM_; echo shown"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with temporary_sandbox(3, 1, slurm=os.environ.get("COLO_TEST_SLURM"), preload=True) as sandbox:
        cluster = Cluster(sandbox, tmp_path_factory.mktemp("preload"))
        wakes = f"until [ -e wake ]; do sleep 0.2; done; {TRAIN.format(10, 70, 1)}"
        yield SimpleNamespace(
            cluster=cluster, sleeper=cluster.submit("--colo --requeue -w n1", wakes)
        )
        cluster.drain()


@pytest.fixture
def cluster(site):
    return site.cluster


def variables(job):
    job.wait_log("shown")
    return dict(re.findall(r"^(\w+)=(.*)", job.log(), re.M))


def test_only_colo_jobs_get_it_and_a_fraction_keeps_its_meaning(cluster):
    options, library = (
        "--colo --colo-mem=20G --colo-util=5",
        f"{cluster.folder}/lib/colo-preload.so",
    )
    show = cluster.script(SHOW)
    nested = f"sbatch -o nested.out --gpus=1 --wrap 'sh {show}'"
    capped = cluster.submit(
        f"{options} -w n2 --export=ALL,LD_PRELOAD=libm.so.6", f"{nested}; {SHOW}"
    )
    declined = cluster.submit(f"{options} -w n3 --colo-preload=no", SHOW)
    seen = variables(capped)
    assert seen["LD_PRELOAD"] == f"libm.so.6:{library}"
    assert (seen["COLO_MEM_CAP_MIB"], seen["COLO_MEM_FRACTION"]) == ("20480", "0.237")
    assert variables(declined) == {"COLO_MEM_MIB": "20480", "COLO_MEM_FRACTION": "0.237"}
    path = cluster.work / "nested.out"
    cluster.wait(lambda: path.exists() and "shown" in path.read_text(), "the job's own job")
    assert path.read_text() == "LD_PRELOAD=libm.so.6\nshown\n"


def test_the_cap_holds_over_a_job_s_processes(cluster):
    both = f"{TRAIN.format(10, 6, 8)} & {TRAIN.format(10, 6, 8)}; wait"
    job = cluster.submit("--colo --colo-mem=10G --colo-util=20 -w n2", both)
    job.wait_ended()
    assert (job.log().count("CUDA out of memory"), job.log().count("steps=")) == (1, 1)


def test_loads_are_told_apart_under_mps(cluster):
    jobs = {
        util: cluster.submit(
            f"--colo --colo-mem=5G --colo-util={util} -w n2", f"exec {TRAIN.format(util, 4, 120)}"
        )
        for util in (10, 40)
    }
    for job in jobs.values():
        job.wait_log("through the preload, attached to MPS")
    for util, job in jobs.items():
        cluster.wait(lambda j=job, u=util: abs((j.status().get("util_pct") or 0) - u) < 5, "a load")
    for job in jobs.values():
        job.cancel()


def test_a_server_with_no_proxy_holds_training_without_stopping_it(cluster):
    serve = "exec colo emulate serve --port $COLO_PORT --service-ms 500"
    server = cluster.submit("--colo-slo=p99:900ms --colo --colo-mem=5G --colo-util=20 -w n3", serve)
    url = server.wait_log(r"http://\S+")[0]
    train = f"exec {TRAIN.format(100, 4, 300)} --queue-ms 500"
    trainer = cluster.submit("--colo --colo-mem=5G --colo-util=20 -w n3", train)
    trainer.wait_log("training on")
    process, states = trainer.process(), set()

    def request():
        with urllib.request.urlopen(f"{url}/infer", b"") as answer:
            return json.load(answer)["latency_ms"]

    with ThreadPoolExecutor() as pool:

        def quick():
            answer = pool.submit(request)
            while not answer.done():
                states.add(process.status())
                wait([answer], 0.02)
            return answer.result() < 600  # by the model, it takes 975 ms beside the trainer

        cluster.wait(quick, "a request at the server's own speed")
        states.clear()
        cluster.wait(lambda: quick() and trainer.status().get("paused_pct", 0) > 5, "pauses")
    assert psutil.STATUS_STOPPED not in states
    trainer.cancel()
    assert re.search(r"steps=[1-9]", trainer.log())
    server.cancel()


def test_an_owner_s_allocation_waits_for_the_borrower_to_leave(cluster, site):
    borrower = cluster.submit(
        "--colo --requeue --colo-mem=30G --colo-util=10 -w n1", TRAIN.format(10, 29, 300)
    )
    borrower.wait_log("training on")
    cluster.wait(lambda: (borrower.status().get("memory_mib") or 0) > 20_000, "its memory")
    (cluster.work / "wake").touch()
    assert site.sleeper.wait_ended() == "COMPLETED"
    assert "steps=" in site.sleeper.log() and site.sleeper.field("Restarts") == "0"
    borrower.wait_log("that it borrowed needs it, so it is requeued")
    borrower.cancel()


def test_a_changed_library_is_used_only_once_an_idle_gpu_has_proved_it(cluster):
    options = "--colo --colo-mem=5G --colo-util=5 -w n2"
    cluster.drain()
    tenant = cluster.submit(options, "sleep 300").wait_running()
    library = cluster.folder / "lib/colo-preload.so"
    write_whole(library, library.read_bytes() + b"newer", 0o644)
    problem = "n2: jobs run without the preload"
    cluster.wait(lambda: problem in cluster.out("colo-status"), "the node to say so")
    assert "LD_PRELOAD" not in variables(cluster.submit(options, SHOW))
    tenant.cancel()
    cluster.wait(lambda: "without the preload" not in cluster.out("colo-status"), "new proofs")
    assert variables(cluster.submit(options, SHOW))["LD_PRELOAD"] == str(library)
