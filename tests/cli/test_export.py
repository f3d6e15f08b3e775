"""The services' Prometheus pages, over real sockets."""

import asyncio
import json
import socket
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from slurm_colo.config.export import ExportSettings
from slurm_colo.daemon import prometheus as export
from slurm_colo.dispatcher import exporter as dispatcher
from slurm_colo.history.savings import Savings
from slurm_colo.model import ColoError
from slurm_colo.rpc.messages import Totals
from slurm_colo.watcher import exporter as watcher

GET = b"GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n"


async def until(look):
    while not (found := look()):
        await asyncio.sleep(0.01)
    return found


class Site:
    def __init__(self, folder):
        self.folder = folder

    def settings(self, **values):
        usual = {"dispatcher_port": 0, "watcher_port": 0, "targets_dir": str(self.folder)}
        return ExportSettings(**usual | values)

    async def connect(self):
        (path,) = await until(lambda: list(self.folder.glob("*.json")))
        host, port = json.loads(path.read_text())[0]["targets"][0].split(":")
        assert host == "127.0.0.1"
        return await asyncio.open_connection(host, int(port))

    async def ask(self, request=GET):
        reader, writer = await self.connect()
        writer.write(request)
        try:
            return (await reader.read()).decode()
        except ConnectionError:
            return ""
        finally:
            writer.close()

    async def samples(self):
        families = text_string_to_metric_families((await self.ask()).partition("\r\n\r\n")[2])
        return {family.name: [(s.labels, s.value) for s in family.samples] for family in families}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "targets")


def one():
    return [export.gauge("one", "One.", [({}, 1)])]


def test_the_watchers_page(site, status):
    status.gpus[0].jobs[0].name = 'a"} 1\nfake{b="\\'
    settings = site.settings(job_series="always")

    async def main():
        async with watcher.exporting(settings, "n1", lambda: status.gpus[:2], lambda: True):
            return await site.samples()

    page = asyncio.run(main())
    first, lost = ({"node": "n1", "gpu": gpu} for gpu in "01")
    assert page["colo_gpu_utilization_ratio"] == [(first, 0.87)]  # and none that is unknown
    assert page["colo_gpu_problem"] == [(first, 0), (lost, 1)]
    assert page["colo_gpu_paused_ratio"] == [(first, 0.375)]
    assert page["colo_gpu_slo_latency_ratio"] == [(first, 0.75)]
    assert page["colo_gpu_slos"] == [(first | {"state": "met"}, 1)]
    ((labels, latency_s),) = page["colo_job_slo_latency_seconds"]
    assert (labels["job_name"], latency_s) == ('a"} 1\\nfake{b="\\', 0.15)


@pytest.mark.parametrize(
    ("series", "hides", "shown"),
    [
        ("auto", False, True),
        ("auto", True, False),
        ("auto", ColoError("slurmctld is away"), False),
        ("never", False, False),
    ],
)
def test_jobs_are_named_only_where_slurm_would(site, status, monkeypatch, series, hides, shown):
    monkeypatch.setattr(watcher, "_ASK_AGAIN_S", 0)
    monkeypatch.setattr(watcher, "_ASK_SOON_S", 0)
    asked = []

    def hides_jobs():
        asked.append(True)
        if isinstance(hides, ColoError):
            raise hides
        return hides

    async def main():
        settings = site.settings(job_series=series)
        async with watcher.exporting(settings, "n1", lambda: status.gpus, hides_jobs):
            await until(lambda: series != "auto" or asked[1:])  # the first answer has been taken
            return await site.ask()

    page = asyncio.run(main())
    assert "colo_gpu_slos{" in page
    assert [word in page for word in ("job_id", '"ann"', "chat")] == [shown] * 3


def test_the_dispatchers_page(site, status):
    status.problems += ["the history is full", "n1: NVML hangs"]

    async def main():
        sources = lambda: status, lambda: ["n1", "n3"], lambda: {"history"}
        async with dispatcher.exporting(
            site.settings(),
            *sources,
            Savings(3, gpu_hours_used=2),
            Counter({("restarted", "slo"): 2}),
            lambda: True,
        ):
            return await site.samples()

    page = asyncio.run(main())
    assert page["colo_pool_gpus_saved"] == [({}, 1)]
    assert [labels for labels, up in page["colo_node_reporting"] if not up] == [{"node": "n3"}]
    assert [value for _, value in page["colo_dispatcher_fault"]] == [1, 0]
    assert ({"cause": "slo"}, 2) in page["colo_restarts"]
    assert page["colo_runs"] == [({}, 3)]
    assert page["colo_gpu_seconds_used"] == [({}, 7200)]
    assert page["colo_node_problems"] == [({}, 1)]
    assert dispatcher.totals(status.gpus[:4], 5) == Totals(4, 1, 2, 1, 5)


def test_a_taken_port_is_logged_once_and_used_when_free(site, monkeypatch, caplog):
    monkeypatch.setattr(export, "_RETRY_S", 0.01)

    async def main():
        taken = socket.create_server(("127.0.0.1", 0))
        async with export.serving(site.settings(), taken.getsockname()[1], "test", one):
            await until(lambda: caplog.records)
            taken.close()
            return await site.samples()

    assert asyncio.run(main()) == {"one": [({}, 1)]}
    assert caplog.text.count("change [export]") == 1


def test_idle_and_garbled_callers_keep_nobody_out(site, caplog):
    async def main():
        async with export.serving(site.settings(), 0, "test", one):
            idlers = [await site.connect() for _ in range(40)]
            assert await idlers[0][0].read() == b""
            assert "400 Bad Request" in await site.ask(b"\xff" * 200)
            assert "404" in await site.ask(b"POST /metrics HTTP/1.1\r\nHost: node\r\n\r\n")
            assert await site.samples() == {"one": [({}, 1)]}
        for reader, writer in idlers:
            assert await reader.read() == b""
            writer.close()

    asyncio.run(main())
    assert not caplog.records


def test_many_callers_share_one_page(site, monkeypatch):
    monkeypatch.setattr(export, "_FRESH_S", 1000)
    pages = [one()]

    async def main():
        async with export.serving(site.settings(), 0, "test", pages.pop):
            return await asyncio.gather(*(site.samples() for _ in range(8)))

    assert asyncio.run(main()) == [{"one": [({}, 1)]}] * 8
