import pytest
from placement.placing import SHARING, declared, fleet_of, joins, recorded, run, server

from slurm_colo.model import Role

pytestmark = pytest.mark.parametrize("policy", SHARING)


@pytest.mark.parametrize("load_pct", [None, 0, 30, 50])
@pytest.mark.parametrize("trainer_pct", [None, 100])
def test_a_busy_trainer_and_an_slo_job_join_each_other(policy, load_pct, trainer_pct):
    assert joins(declared(trainer_pct), server(load_pct), policy=policy)
    assert joins(server(load_pct), declared(trainer_pct), policy=policy)


def test_the_capacity_left_must_meet_the_trainers_slowdown(policy):
    assert not joins(declared(100), server(60), policy=policy)
    assert joins(declared(100, slowdown=3), server(60), policy=policy)
    assert not joins(server(30), declared(100, slowdown=1.25), policy=policy)
    reason = fleet_of(server(60), policy=policy).decide(declared(100)).reason
    assert "leaves 40%" in reason


@pytest.mark.parametrize(("seen_pct", "action"), [(5, "join"), (90, "open")])
def test_a_servers_own_samples_replace_the_guess(policy, seen_pct, action):
    fleet = fleet_of(policy=policy)
    fleet.add("1", 0, server(), run=run([seen_pct] * 40))
    assert fleet.decide(declared(100, slowdown=1.25)).action == action


def test_servers_share_only_when_their_load_is_known_to_be_safe(policy):
    assert joins(server(15), server(20), policy=policy)
    assert not joins(server(20), server(30), policy=policy)
    assert joins(server(40), server(40), policy=policy, inference_load_pct=80)
    assert not joins(server(), server(5), policy=policy)
    assert not joins(server(5), server(), policy=policy)
    assert not joins(recorded([100, 0, 0] * 30, role=Role.INFER), server(5), policy=policy)


def test_a_new_server_joins_idle_ones_rather_than_wait(policy):
    assert fleet_of(server(2), server(2), policy=policy, gpus=1).decide(server()).gpu == 0
    assert fleet_of(server(2), server(2), policy=policy).decide(server()).gpu == 1
    for tenant in server(30), server():
        assert fleet_of(tenant, policy=policy, gpus=1).decide(server()).action == "wait"


def test_two_trainers_beside_a_server_still_answer_to_each_other(policy):
    assert joins(declared(40), server(0), declared(40), policy=policy)
    assert not joins(declared(100), server(0), declared(100), policy=policy)


def test_inference_without_an_slo_is_protected_by_placement(policy):
    unguarded = declared(40, role=Role.INFER)
    assert joins(declared(50), unguarded, policy=policy)
    assert not joins(declared(100), unguarded, policy=policy)
    assert not joins(unguarded, declared(100), policy=policy)


def test_a_closed_gpu_takes_no_training(policy):
    fleet = fleet_of(server(10), policy=policy)
    fleet.close_to_training(0)
    decision = fleet.decide(declared(10))
    assert decision.gpu == 1
    assert "SLO" in decision.reason
    fleet.close_to_training(0, closed=False)
    assert fleet.decide(declared(10)).gpu == 0


def test_training_goes_beside_training_first(policy):
    fleet = fleet_of(server(10), policy=policy)
    fleet.add("trainer", 1, declared(30))
    assert fleet.decide(declared(30)).gpu == 1
    assert fleet.decide(declared(100)).gpu == 0
