import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from placement.placing import GIB, SHARING, declared, fleet_of, joins, recorded, run, server, wave

from colo_bench.optimal import fewest_gpus
from slurm_colo.config import PlacementSettings
from slurm_colo.model import Options
from slurm_colo.placement import Demand, Fleet, build_profile
from slurm_colo.placement.demand import Lends

UNKNOWN = Demand.of(Options())


def test_a_job_of_unknown_memory_gets_a_whole_gpu():
    decision = fleet_of(declared(1)).decide(UNKNOWN)
    assert (decision.gpu, decision.shards, decision.memory_mib) == (1, 100, 80 * GIB)
    assert "--colo-mem" in decision.reason


@pytest.mark.parametrize(
    ("so_far", "shards", "action"),
    [
        ([], None, "open"),
        ([20] * 5, None, "open"),
        ([None] * 30, None, "open"),
        ([20] * 30, 100, "open"),
        ([20] * 30, None, "join"),
    ],
)
def test_nobody_joins_an_unknown_job_until_it_is_observed(so_far, shards, action):
    fleet = Fleet([80 * GIB] * 2, PlacementSettings(), shards=100, min_run_s=20)
    fleet.add("1", 0, UNKNOWN, run=run(so_far, interval_s=2), shards=shards, lends=Lends.GUESSED)
    borrower = replace(declared(60), may_borrow=True)
    assert fleet.decide(borrower).action == action


def test_an_unknown_load_counts_as_full_and_the_reason_says_so():
    decision = fleet_of(declared(30)).decide(declared(None))
    assert decision.action == "open"
    assert "counts as 100% busy" in decision.reason


@pytest.mark.parametrize(("was", "now", "action"), [(10, 95, "open"), (95, 10, "join")])
def test_own_samples_replace_the_profile(was, now, action):
    fleet = fleet_of()
    fleet.add("1", 0, recorded([was] * 200), run=run([now] * 150))
    assert fleet.decide(declared(60)).action == action


@pytest.mark.parametrize("policy", SHARING)
def test_samples_one_by_one_equal_the_run_so_far(policy):
    samples, tenant = [*wave(50, 45, 70), None, 0, 12, 0], recorded(wave(30, 20, 200))
    at_once, stepwise = fleet_of(policy=policy), fleet_of(policy=policy)
    at_once.add("1", 0, tenant, run=run(samples))
    handles = np.array([stepwise.add("1", 0, tenant)])
    for sample in samples:
        stepwise.advance(handles, np.array([sample], float) / 100, 15)
    job = recorded(wave(35, 20))
    assert at_once.decide(job) == stepwise.decide(job)


def test_memory_decides_what_fits_and_shards_only_who_pays():
    third = declared(1, mem_mib=80 * GIB // 3)
    assert fleet_of(third).decide(third).shards == 34
    assert fleet_of(third, third).decide(third).shards <= 32
    decision = fleet_of(third, third, third).decide(third)
    assert (decision.action, decision.reason) == ("open", "no GPU in use has 26.7 GiB free")
    assert joins(declared(1, mem_mib=40 * GIB), declared(1, mem_mib=40 * GIB))


def test_a_tenant_that_outgrew_its_reservation_counts_at_its_real_size():
    fleet = fleet_of()
    fleet.add("1", 0, recorded([10] * 50), run=run([10] * 5, peak_mem_mib=78 * GIB))
    assert fleet.decide(declared(10)).action == "open"


def test_gpus_of_different_sizes():
    fleet = Fleet([80 * GIB, 16 * GIB, 40 * GIB], PlacementSettings(), shards=100)
    decision = fleet.decide(declared(50, mem_mib=20 * GIB))
    assert (decision.gpu, decision.shards) == (2, 50)
    assert fleet.decide(UNKNOWN).gpu == 0
    decision = fleet.decide(declared(50, mem_mib=20 * GIB), eligible=[1])
    assert (decision.action, decision.reason) == ("wait", "no GPU available to it has 20 GiB")


@pytest.mark.parametrize("peak_gib", [79, 120])
def test_a_learned_size_never_keeps_a_job_from_an_empty_gpu(peak_gib):
    demand = Demand.of(Options(), build_profile([run([50] * 50, peak_mem_mib=peak_gib * GIB)]))
    decision = fleet_of().decide(demand)
    assert (decision.action, decision.shards, decision.memory_mib) == ("open", 100, 80 * GIB)


def test_eligibility_waiting_and_removal():
    fleet = fleet_of(declared(90))
    assert fleet.decide(declared(10)).neighbours == ("0",)
    assert fleet.decide(declared(10), {1}).gpu == 1
    assert fleet.decide(declared(10), np.array([False, True])).gpu == 1
    assert fleet.decide(declared(10), set()).action == "wait"
    assert fleet.decide(declared(90), {0}).reason.endswith("and no GPU is empty")
    fleet.remove("0", 0)
    assert fleet.decide(declared(90), {0}).action == "open"
    assert Fleet([], PlacementSettings()).decide(UNKNOWN).action == "wait"


_MEMORY = st.integers(1, 50 * GIB)
_DEMANDS = st.one_of(
    st.builds(declared, st.none() | st.integers(0, 100), st.none() | _MEMORY),
    st.builds(recorded, st.lists(st.none() | st.integers(0, 100), max_size=30), mem_mib=_MEMORY),
    st.builds(server, st.none() | st.integers(0, 100)),
)


@pytest.mark.filterwarnings("error")
@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(SHARING),
    st.lists(st.tuples(_DEMANDS, st.sets(st.integers(0, 2)), st.booleans()), max_size=20),
)
def test_no_sequence_overbooks_a_gpu_or_waits_beside_an_empty_one(policy, events):
    sizes = [80 * GIB, 40 * GIB, 81559]
    fleet, placed = Fleet(sizes, PlacementSettings(policy), shards=100), {}
    for number, (demand, excluded, one_ends) in enumerate(events):
        if one_ends and placed:
            job = next(iter(placed))
            fleet.remove(job, placed.pop(job).gpu)
        eligible = {0, 1, 2} - excluded
        decision = fleet.decide(demand, eligible)
        assert decision.reason
        assert "nan" not in decision.reason
        if decision.action == "wait":
            empty = eligible - {each.gpu for each in placed.values()}
            assert all(sizes[gpu] < demand.memory_mib for gpu in empty)
            continue
        beside = {job: each for job, each in placed.items() if each.gpu == decision.gpu}
        assert decision.gpu in eligible
        assert decision.neighbours == tuple(beside)
        assert decision.shards + sum(each.shards for each in beside.values()) <= 100
        assert sum(each.memory_mib for each in (decision, *beside.values())) <= sizes[decision.gpu]
        fleet.add(str(number), decision.gpu, demand, shards=decision.shards)
        placed[str(number)] = decision


@pytest.mark.parametrize("seed", range(6))
def test_the_integer_program_agrees_with_trying_everything(seed):
    random = np.random.default_rng(seed)
    phases, means = random.choice([0, 1 / 3, 2 / 3], 5), random.integers(25, 55, 5) + 0.3
    sizes = random.integers(10, 50, 5)
    demands = [
        recorded(wave(mean, 20, phase=phase), mem_mib=int(size) * GIB)
        for mean, phase, size in zip(means, phases, sizes, strict=True)
    ]

    def allowed(gpus):
        return all(
            sizes[on].sum() <= 80
            and sum(demands[job].load.mean for job in on.nonzero()[0]) < 1
            and len(set(phases[on])) == on.sum()
            for on in (np.array(gpus) == gpu for gpu in set(gpus))
        )

    best = fewest_gpus(demands, 80 * GIB, PlacementSettings("corrgpu"))
    every = itertools.product(*(range(job + 1) for job in range(5)))
    assert allowed(best)
    assert len(set(best)) == min(len(set(gpus)) for gpus in every if allowed(gpus))


def test_a_tenant_is_not_taken_for_idle_by_the_moments_in_which_its_gpu_is():
    fleet = fleet_of()
    fleet.add("1", 0, recorded([80] * 200), run=run([None, None, 0] * 200))
    assert fleet.decide(declared(60)).action == "open"
