"""Jobs of several nodes."""

import random

import pytest
from scheduler.queueing import NOW_S, Site, job, node, running

from slurm_colo.scheduler.snapshot import Site as Facts
from slurm_colo.slurm.request import read_binding
from slurm_colo.slurm.topology import Switch

NAMES = "n1", "n2", "n3", "n4"
PAIR = "mem=30G&gpus=2&node_count=2"
LEAVES = [Switch(0, frozenset(NAMES[:2])), Switch(0, frozenset(NAMES[2:]))]
TREE = [Switch(1, frozenset(NAMES)), *LEAVES]


def site(tenants, *waiting, gpus=4, **facts):
    """`tenants`: each one's options, node and GPUs."""
    jobs = [running(job(100 + n, each[0]), *each[1:], shards=40) for n, each in enumerate(tenants)]
    return Site([node(name, gpus) for name in NAMES], [*jobs, *waiting], **facts)


def test_it_joins_others_on_the_same_gpus_of_each_node():
    tenants = [("mem=30G", "n2", 1, 3), ("mem=30G", "n3", 0, 1), ("mem=30G", "n4", 1, 3)]
    pool = site(tenants, job(1, PAIR))
    assert "shares n[2,4] GPUs 1, 3" in pool.tick().placed["1"].binding.why
    assert pool.place(1) == ("n2,n4", 1, 3)


def test_it_lends_its_room_and_counts_on_every_node():
    pool = site([("mem=30G&node_count=4", ",".join(NAMES), 0)], gpus=1)
    for number in range(5):
        pool.submit(job(number, "mem=40G"))
    assert sorted(each.binding.node for each in pool.tick().placed.values()) == list(NAMES)


def test_nodes_below_one_switch_go_before_cheaper_ones():
    tenants = [("mem=30G", "n2", 0, 1), ("mem=30G", "n3", 0, 1)]
    pool = site(tenants, job(1, PAIR), site=Facts(switches=TREE))
    assert pool.tick().placed["1"].binding.node in ("n1,n2", "n3,n4")


def test_of_two_switches_of_one_level_it_takes_the_cheaper_and_not_the_smaller():
    switches = [Switch(0, frozenset(NAMES[:2])), Switch(0, frozenset([*NAMES[2:], "n5"]))]
    tenants = [running(job(9, PAIR), "n3,n4", 0, 1, shards=40), job(1, PAIR)]
    pool = Site([node(name) for name in (*NAMES, "n5")], tenants, site=Facts(switches=switches))
    assert pool.tick().placed["1"].binding.node == "n3,n4"


@pytest.mark.parametrize(("switches", "places"), [(TREE, ["n2,n3"]), (LEAVES, [])])
def test_it_crosses_switches_only_where_another_joins_them(switches, places):
    tenants = [("mem=70G", "n1", 0), ("mem=70G", "n4", 0)]
    pool = site(tenants, job(1, "mem=30G&node_count=2"), gpus=1, site=Facts(switches=switches))
    assert [each.binding.node for each in pool.tick().placed.values()] == places


def test_the_gpus_that_are_kept_for_it_lie_below_one_switch():
    ends = {"n1": 10, "n2": 600, "n3": 20, "n4": 30}
    jobs = [running(job(n, time_limit_min=ends[name]), name, 0) for n, name in enumerate(NAMES, 5)]
    jobs += [job(1, "mem=60G&node_count=2", waited_s=10**5), job(2, "mem=10G"), job(3, "mem=10G")]
    jobs += [job(number, "mem=10G") for number in range(10, 14)]
    pool = Site([node(name, 1) for name in NAMES], jobs, site=Facts(switches=LEAVES))
    assert {each.binding.node for each in pool.tick().placed.values()} == {"n1", "n2"}


def test_a_silent_watcher_is_blamed_only_if_the_job_gets_its_node():
    tenants = [("mem=70G", "n1", 1), ("mem=70G", "n2", 0), ("mem=70G", "n3", 0)]
    pool = site([*tenants, ("mem=70G", "n4", 0, 1)], job(2, "mem=70G&node_count=2"), gpus=2)
    del pool.states["n1"]
    pool.states["n2"].gpus[1].usable = False
    assert not pool.tick().placed
    del pool.jobs["102"]
    assert "silent" in pool.tick().placed["2"].binding.why
    assert pool.place(2) == ("n1,n3", 0)


def test_it_runs_beside_an_slo_on_one_gpu_at_most():
    servers = [("mem=8G&role=infer&slo=p99:1s", name, 0) for name in NAMES[:3]]
    assert not site(servers, job(1, "mem=8G&node_count=3"), gpus=1).tick().placed
    assert (
        "n4" in site(servers, job(1, "mem=8G&node_count=2"), gpus=1).tick().placed["1"].binding.node
    )


def test_slurm_picks_where_the_empty_gpus_have_other_numbers():
    tenants = [("mem=70G", "n1", 0), ("mem=70G", "n2", 1), ("mem=70G&node_count=2", "n3,n4", 0, 1)]
    assert site(tenants, job(1, "mem=30G&node_count=2"), gpus=2).tick().placed["1"].any_gpu


@pytest.mark.parametrize("seed", range(10))
def test_small_jobs_do_not_starve_it(seed):
    rng = random.Random(seed)
    pool = site([], gpus=3)
    for number in range(100, 400):
        pool.submit(job(number, waited_s=-pool.elapsed_s))
        if number == 115:
            pool.submit(job(1, "mem=70G&gpus=2&node_count=3", waited_s=-pool.elapsed_s))
        pool.tick(60)
        if "1" in pool.jobs and pool.place(1):
            return
        if number > 115:
            del pool.jobs[rng.choice([key for key, each in pool.jobs.items() if not each.pending])]
    raise AssertionError("it never started")


def test_a_binding_of_the_released_format_has_one_node():
    binding = read_binding(f"colo-bound/1?node=n1&gpus=0-2&shards=9&bound_s={NOW_S}&why=x")
    assert (binding.places, binding.restarts) == ([("n1", 0), ("n1", 2)], 0)
