"""Servers are placed by the latency that their service has shown."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from placement.placing import declared, fleet_of, joins, server

from slurm_colo.model import Latency, Slo
from slurm_colo.placement.headroom import Headroom, learn


def seen(*sights, load_pct=20):
    """A server with an SLO of p99:200ms. A sight is a latency, the others' load, and training."""
    latencies = [Latency("p99", ms, load_pct, others, trained) for ms, others, trained in sights]
    return replace(server(load_pct), headroom=learn(Slo(200, 99), latencies))


ROOMY, TIGHT = seen((40, 0, False)), seen((170, 0, False))


def test_a_tight_slo_keeps_other_servers_away_whoever_comes_first():
    assert joins(server(10), server(20))
    assert not joins(server(10), TIGHT)
    assert not joins(TIGHT, server(10))
    assert "an SLO would be missed" in fleet_of(TIGHT).decide(server(10)).reason


def test_servers_with_room_share_beyond_the_limit_for_unknown_ones():
    assert joins(ROOMY, ROOMY, ROOMY)
    assert not joins(server(20), ROOMY, ROOMY)
    assert not joins(ROOMY, ROOMY, ROOMY, inference_load_pct=40)
    assert not joins(ROOMY, ROOMY, ROOMY, ROOMY, ROOMY)


def test_latency_while_sharing_corrects_the_guess():
    assert not joins(ROOMY, seen((40, 0, False), (250, 20, False)))
    assert not joins(ROOMY, seen((100, 0, False)))
    assert joins(ROOMY, seen((100, 0, False), (120, 20, False)))


def test_a_miss_beside_training_keeps_training_away():
    hurt = seen((100, 0, False), (250, 0, True))
    assert joins(declared(50), TIGHT)
    assert not joins(declared(50), hurt)
    assert not joins(hurt, declared(50))


def test_an_slo_that_is_missed_alone_or_another_statistic_teaches_nothing():
    assert seen((300, 0, False), (400, 0, True)).headroom == Headroom()
    assert learn(Slo(200), [Latency("p99", 10, 20, 0, False)]) == Headroom()


SIGHTS = st.tuples(st.floats(0, 1e12), st.floats(0, 100), st.booleans())


@settings(deadline=None, derandomize=True, max_examples=60)
@given(st.lists(SIGHTS, max_size=5), st.sampled_from([0, 20, 100]))
@pytest.mark.filterwarnings("error")
def test_any_latencies_give_a_decision(sights, load_pct):
    demand = seen(*sights, load_pct=load_pct)
    assert fleet_of(demand).decide(demand).action in ("join", "open")
