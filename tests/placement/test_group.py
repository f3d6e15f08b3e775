import numpy as np
import pytest
from placement.placing import SHARING, declared, fleet_of, recorded, server

NODE_OF = np.array([0, 0, 0, 0, 1, 1, 1, 1])
BURSTY = recorded(([100] + [0] * 9) * 20)


def fleet_with(tenants, policy="joint"):
    fleet = fleet_of(gpus=8, policy=policy)
    for gpu, demand in tenants.items():
        fleet.add(f"on {gpu}", gpu, demand)
    return fleet


def group(fleet, demand, count, eligible=None, links=lambda gpu: ()):
    return [each.gpu for each in fleet.decide_group(demand, count, eligible, NODE_OF, links)]


@pytest.mark.parametrize("policy", SHARING)
def test_a_group_lies_on_the_node_where_it_opens_the_fewest_gpus(policy):
    fleet = fleet_with(dict.fromkeys([0, 5, 7], declared(30)), policy)
    decisions = fleet.decide_group(declared(30), 3, None, NODE_OF, lambda gpu: ())
    assert [(each.gpu, each.action) for each in decisions] == [
        (4, "open"),
        (5, "join"),
        (7, "join"),
    ]
    assert decisions[1].neighbours == ("on 5",)


def test_links_go_before_sharing():
    fleet = fleet_with(dict.fromkeys([5, 7], declared(30)))
    assert group(fleet, declared(30), 2) == [5, 7]
    assert group(fleet, declared(30), 2, links=lambda gpu: [gpu ^ 1]) == [4, 5]


def test_it_waits_when_no_one_node_has_enough():
    fleet = fleet_with(dict.fromkeys([0, 1, 4, 5], declared(90)))
    (decision,) = fleet.decide_group(declared(90), 3, None, NODE_OF, lambda gpu: ())
    assert (decision.action, decision.reason) == ("wait", "no node has 3 GPUs with room for it")
    assert group(fleet, declared(90), 2, eligible=[2, 6, 7]) == [6, 7]
    assert group(fleet, declared(90), 2, eligible=[]) == [None]


def test_bursts_on_several_gpus_add_up_and_steady_loads_do_not():
    assert group(fleet_with(dict.fromkeys(range(4), declared(10))), declared(100), 4) == [
        0,
        1,
        2,
        3,
    ]
    fleet = fleet_with(dict.fromkeys(range(4), BURSTY))
    assert group(fleet, declared(100), 2) == [0, 1]
    assert group(fleet, declared(100), 4) == [4, 5, 6, 7]


def test_a_tenant_of_several_gpus_is_guarded_the_same_way():
    fleet = fleet_with({})
    for gpu in [0, 1, 2, 3, 3]:
        fleet.add("wide", gpu, declared(100))
    assert fleet.decide(declared(10)).action == "join"
    assert fleet.decide(BURSTY).action == "open"
    for gpu in 1, 2, 3:
        fleet.remove("wide", gpu)
    assert fleet.decide(BURSTY).action == "join"


def test_training_yields_to_inference_on_one_gpu_at_most():
    fleet = fleet_with({4: server(30), 5: server(10)})
    assert group(fleet, declared(100), 2) == [5, 6]


def test_a_kept_fleet_reuses_what_it_frees():
    fleet = fleet_with({})
    assert len({fleet.add("1", 0, declared(10)) for _ in range(100)}) == 1
    fleet.remove("1", 0)
    assert fleet.decide(declared(10)) == fleet_with({}).decide(declared(10))
