"""Neither an odd job nor a fault of ours stops the dispatcher."""

import asyncio
from types import SimpleNamespace

from slurm_colo.config import Settings
from slurm_colo.dispatcher.demands import Demands
from slurm_colo.dispatcher.service import DispatcherService
from slurm_colo.dispatcher.status import Outcome
from slurm_colo.model import ProfileKey


def test_no_id_that_a_node_reports_is_taken_for_another_jobs():
    demands = Demands(None, SimpleNamespace(version=0), min_run_s=60)
    run = SimpleNamespace(key=ProfileKey(0, "train"), duration_s=1)
    job = SimpleNamespace(array_id=12, batch=True)
    request = SimpleNamespace(options=SimpleNamespace(profile=None))
    for job_id, known in ("12+1", False), ("None", False), ("12+0", True):
        states = {"n1": SimpleNamespace(runs={job_id: run})}
        demands.refresh(SimpleNamespace(jobs=[SimpleNamespace(job=job)], states=states))
        assert demands.knows(job, request) == known


def test_a_fault_in_one_tick_is_reported_and_the_next_tick_runs():
    async def run():
        service, shown, done = DispatcherService(Settings(), None), [], asyncio.Event()
        loop = asyncio.get_running_loop()

        def tick(*_):
            shown.append(service._problems.current().get("tick", ""))
            loop.call_soon_threadsafe((done if len(shown) == 3 else service._wake).set)
            if len(shown) == 1:
                raise ValueError("odd")
            return Outcome()

        service.tick = tick
        task = asyncio.create_task(service._loop())
        await done.wait()
        task.cancel()
        return shown

    before, faulty, after = asyncio.run(run())
    assert "ValueError('odd')" in faulty and before == after == ""
