"""A site that swaps, with one GPU."""

import json
import os

from cluster.conftest import Cluster

from slurm_colo.sandbox.lifecycle import temporary_sandbox, wait_for
from slurm_colo.sandbox.traffic import free_ports, infer_ms


def memory_mib(sandbox, job):
    gpus = status.gpus if (status := sandbox.status()) else []
    return sum(each.memory_mib or 0 for gpu in gpus for each in gpu.jobs if each.job_id == job.id)


def test_an_idle_server_lends_its_gpu_and_has_it_back_when_asked(tmp_path):
    slurm, port = os.environ.get("COLO_TEST_SLURM"), next(free_ports())
    with temporary_sandbox(1, 1, slurm=slurm, swap_mib=80 * 1024) as sandbox:
        cluster = Cluster(sandbox, tmp_path)
        options = "--colo=infer --colo-mem=50G --colo-swap=5s"
        server = cluster.submit(options, f"exec colo emulate serve --port {port} --mem 48G")
        wait_for(lambda: infer_ms(port), "the server")
        train = "colo emulate train --util 90 --mem 36G --seconds 600"
        trainer = cluster.submit("--colo --time=10", f"echo began; exec {train}")
        cluster.wait(lambda: memory_mib(sandbox, trainer) > 35 * 1024, "the trainer's memory")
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
        report = "colo", "report", "--json", trainer.id
        assert json.loads(wait_for(lambda: sandbox.run(*report).stdout, "its report"))["swaps"]
        cluster.drain()
