"""Who may borrow where memory is swapped."""

import pytest
from placement.placing import GIB, run
from scheduler.queueing import Site, gpu, job, node, restartable, running, settings

from slurm_colo.model import SHARDS_PER_GPU, Sharing
from slurm_colo.placement import Demand
from slurm_colo.placement.profile import build_profile
from slurm_colo.rpc.messages import JobStatus
from slurm_colo.scheduler.needs import adapted
from slurm_colo.scheduler.snapshot import NodeState, PoolJob

SWAPPING = settings(watcher={"preload": True, "swap_gib": 80})
SERVER = job(1, "mem=50G&role=infer")


def limit_gib(tenant, newcomer, *, used_gib=48, load=0, swap_gib=80, **status):
    """The newcomer's limit, if it is placed."""
    site = Site([node("n1", 1)], [running(tenant, "n1", 0, shards=63), newcomer], SWAPPING)
    so_far = {"1": run([load] * 40, peak_mem_mib=used_gib * GIB)}
    site.states["n1"] = NodeState([only := gpu("n1", 0)], so_far)
    only.swap_mib = swap_gib * GIB
    only.jobs = [JobStatus(job_id="1", uid=1000, preload=True, **{"swappable": True} | status)]
    placed = site.tick().placed
    return placed["2"].binding.limit_mib / GIB if placed else None


def test_a_dormant_job_lends_its_gpu_and_a_wrong_guess_at_a_size_cannot_fail():
    assert limit_gib(SERVER, job(2, ""), dormant=True) == 80
    assert limit_gib(SERVER, restartable(2), dormant=True, residue_mib=6 * GIB) == 74
    assert limit_gib(SERVER, job(2, "mem=60G"), dormant=True) == 60


def test_the_host_must_hold_what_the_claims_exceed_the_gpu_by_and_have_room_to_move():
    assert limit_gib(SERVER, restartable(2), dormant=True, swap_gib=45) == 74


@pytest.mark.parametrize(
    ("newcomer", "facts"),
    [
        (job(2, ""), {}),
        (job(2, ""), {"dormant": True, "swappable": False}),
        (job(2, ""), {"dormant": True, "swap_gib": 0}),
        (job(2, "mem=60G"), {"dormant": True, "swap_gib": 20}),
        (job(2, "mem=60G"), {"dormant": True, "residue_mib": 30 * GIB}),
        (job(2, ""), {"dormant": True, "swap_gib": 30}),
        (job(2, "swap=no"), {"dormant": True}),
        (job(2, "preload=no"), {"dormant": True}),
    ],
)
def test_nothing_is_promised_that_could_not_be_undone(newcomer, facts):
    assert limit_gib(SERVER, newcomer, **facts) is None


def test_a_session_starts_beside_a_busy_job_unless_that_fills_the_gpu():
    def beside_trainer(newcomer, used_gib):
        return limit_gib(job(1, "slowdown=2"), newcomer, used_gib=used_gib, load=95)

    assert beside_trainer(job(2, "", batch=False), 60) == 80
    assert beside_trainer(job(2, ""), 60) is beside_trainer(job(2, "", batch=False), 79) is None


@pytest.mark.parametrize(
    ("newest_first", "swaps"),
    [([None], True), ([False, True], False), ([None, False], False), ([True, False], True)],
)
def test_a_program_that_has_proved_unswappable_does_not_borrow_so(newest_first, swaps):
    runs = [
        run([50] * 9, started_s=-age, sharing=Sharing(swappable=able))
        for age, able in enumerate(newest_first)
    ]
    each = PoolJob.of(job(2, ""))
    demand = Demand.of(each.request.options, build_profile(runs))
    assert adapted(demand, each.job, each.request, 0, SWAPPING).swaps == swaps


def test_a_server_that_declares_the_whole_gpu_leaves_shards_for_borrowers():
    site = Site([node("n1", 1)], [job(1, "mem=80G&role=infer")], SWAPPING)
    assert site.tick().placed["1"].binding.shards < SHARDS_PER_GPU
