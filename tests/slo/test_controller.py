import math
from bisect import bisect_left
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.config import ControlSettings
from slurm_colo.model import Slo
from slurm_colo.slo import Controller, Window
from slurm_colo.slo.latency import latencies
from slurm_colo.slo.pause_budget import PauseBudget
from slurm_colo.slo.tracker import MOST_IN_FLIGHT

QUICK = settings(max_examples=60, derandomize=True, deadline=None)
FINE = Window(1, 40.0)


def controller(slo="p99:200ms", **changes):
    control = Controller(ControlSettings(**changes))
    control.add_slo(1, Slo.parse(slo), 0)
    control.set_trainer(9, 100, False, 0)
    return control


def serve(control, at_s, took_s=0.04, job_id=1):
    control.request_started(job_id, "r", at_s)
    control.request_ended(job_id, "r", at_s + took_s)


def paused_share(control, from_s, to_s):
    now_s, paused_s = from_s, 0
    while now_s < to_s:
        decision = control.decide(now_s)
        next_s = min(decision.next_s, to_s)
        paused_s += decision.paused * (next_s - now_s)
        now_s = next_s
    return paused_s / (to_s - from_s)


def test_control_starts_at_the_first_completed_request():
    control = controller()
    control.scraped(1, Window(0, 0, queue_depth=5), 0)
    control.request_started(1, "a", 1)
    assert paused_share(control, 1, 20) == 0
    assert control.status(1, 20).state == "waiting"
    assert control.attainment(1).met is None
    control.request_ended(1, "a", 20)
    control.request_started(1, "b", 21)
    assert control.decide(21).paused


def test_any_slo_closes_the_gate_and_its_removal_opens_it():
    control = controller()
    control.add_slo(2, Slo(5000), 0)
    serve(control, 0)
    serve(control, 0, job_id=2)
    assert not control.decide(1).paused
    control.request_started(1, "a", 1)
    control.request_started(2, "a", 1)
    control.request_ended(2, "a", 1.01)
    assert control.decide(1.01).paused
    control.remove(1, 1.02)
    assert not control.decide(1.02).paused


def test_nothing_is_paused_without_trainers():
    control = controller()
    serve(control, 0)
    control.remove(9, 1)
    control.request_started(1, "a", 1)
    assert not control.decide(1).paused


def test_a_ttft_slo_opens_the_gate_at_the_first_token():
    control = controller("ttft-p95:200ms")
    serve(control, 0)
    control.request_started(1, "a", 5)
    assert control.decide(5).paused
    control.first_token(1, "a", 5.06)
    assert not control.decide(5.06).paused
    control.request_ended(1, "a", 9)
    assert (control.attainment(1).requests, control.attainment(1).met) == (2, True)


def test_an_itl_slo_leaves_training_alone_between_streams():
    control = controller("itl-p99:50ms")
    control.request_started(1, "a", 0)
    control.scraped(1, FINE, 0)
    assert paused_share(control, 0, 2) > 0.8
    control.request_ended(1, "a", 2)
    assert paused_share(control, 2, 4) == 0


def test_a_request_that_never_ends_is_given_up():
    control = controller()
    serve(control, 0)
    control.request_started(1, "leak", 1)
    assert paused_share(control, 1, 6) > 0.9
    assert paused_share(control, 8, 60) < 0.01
    paused_share(control, 60, 70)
    assert control.attainment(1).within_pct == 50


@pytest.mark.parametrize("slo", ["p99:200ms", "mean:200ms"])
@pytest.mark.parametrize("ending, requests", [("request_failed", 1), ("request_ended", 2)])
def test_a_subscription_frees_training_and_counts_only_if_it_ends_well(slo, ending, requests):
    control = controller(slo)
    serve(control, 0)
    control.request_started(1, "tab", 1)
    control.request_may_be_endless(1, "tab")
    assert paused_share(control, 1, 50) < 0.15
    getattr(control, ending)(1, "tab", 50)
    assert control.attainment(1).requests == requests


def shares_by_minute(control, took_s, minutes):
    """Four requests a second, which take `took_s(number, free)`. `free`: training is not held."""
    shares = []
    for number in range(240 * minutes):
        at_s = number / 4
        control.request_started(1, "r", at_s)
        paused = control.decide(at_s).paused
        control.request_ended(1, "r", at_s + took_s(number, not paused))
        shares.append(paused)
    return [sum(shares[at : at + 240]) / 240 for at in range(0, len(shares), 240)]


@pytest.mark.parametrize(
    "took_s",
    [
        lambda number, free: 0.08 if free else 0.04,
        lambda number, free: 0.005 if number % 4 else 0.04,
    ],
    ids=["always late", "as often late with training as without"],
)
def test_pausing_stops_when_it_does_not_help(took_s):
    control = controller("p99:10ms")
    shares = shares_by_minute(control, took_s, 10)
    assert shares[0] > 0.4
    assert sum(shares[2:]) / 8 < 0.15
    assert control.status(1, 600).state == "unattainable"


def test_pausing_goes_on_when_it_helps_without_being_enough():
    control = controller("p99:10ms")
    shares = shares_by_minute(control, lambda n, free: 0.04 if free or n % 5 == 0 else 0.005, 10)
    assert min(shares) > 0.8
    assert control.status(1, 600).state == "unattainable"


def test_a_server_that_met_its_slo_keeps_its_protection_through_an_overload():
    shares = shares_by_minute(controller("p99:10ms"), lambda n, _: 0.005 if n < 240 else 0.04, 6)
    assert min(shares[2:]) > 0.8


def test_requests_in_flight_are_bounded():
    control = controller()
    for request in range(MOST_IN_FLIGHT + 50):
        control.request_started(1, request, 0)
    for request in range(MOST_IN_FLIGHT + 50):
        control.request_ended(1, request, 0.1)
    assert control.attainment(1).requests == MOST_IN_FLIGHT


@pytest.mark.parametrize("law", ["auto", "gpucolo"])
def test_stale_metrics_hold_training_to_the_stated_share_until_they_return(law):
    control = controller(controller=law)
    control.scraped(1, FINE, 0)
    assert paused_share(control, 11, 31) == pytest.approx(0.75, abs=0.02)
    assert control.status(1, 31).state == "stale"
    control.scraped(1, FINE, 31)
    assert control.status(1, 31).state == "met"


def test_silent_events_are_not_stale_until_their_source_goes():
    control = controller()
    serve(control, 0)
    assert paused_share(control, 1, 50) == 0
    control.scraped(1, Window(0, 0), 50)
    assert paused_share(control, 50, 100) == 0
    control.events_lost(1, 100)
    assert control.status(1, 111).state == "stale"


def test_an_idle_server_that_is_only_scraped_frees_training_bit_by_bit():
    control = controller()
    control.scraped(1, FINE, 0)
    shares = []
    for second in range(200):
        control.scraped(1, Window(0, 0, queue_depth=0), second)
        shares.append(paused_share(control, second, second + 1))
    assert shares[0] > 0.85
    assert shares[-1] == 0


def test_a_queue_pauses_training_before_any_request_is_late():
    control = controller()
    for tick in range(400):
        control.scraped(1, FINE, tick / 4)
    assert paused_share(control, 99.75, 100) == 0
    control.scraped(1, Window(0, 0, queue_depth=3), 100)
    assert paused_share(control, 100, 100.25) == 1


def test_requests_seen_both_ways_count_once():
    control = controller()
    for second in range(100):
        serve(control, second, 0.3 if second < 2 else 0.04)
        control.scraped(1, FINE, second + 0.5)
    attainment = control.attainment(1)
    assert (attainment.requests, attainment.within_pct) == (100, 98)
    assert attainment.latency_ms == pytest.approx(300, rel=0.01)
    assert (attainment.met, attainment.estimated) == (False, False)


def test_a_bucket_far_wider_than_the_target_does_not_fake_a_miss():
    control = controller("p99:100ms")
    control.scraped(1, Window(50, 2000, ((300, 50), (math.inf, 0))), 0)
    assert control.attainment(1).met is None
    assert control.attainment(1).estimated
    assert control.status(1, 0).state == "unknown"


@pytest.mark.parametrize(
    "slo, window, met",
    [
        ("p99:100ms", Window(50, 2000), None),  # one request of 1.5 s would fit in that sum
        ("p99:100ms", Window(2, 80), True),
        ("p99:100ms", Window(50, 9000), False),
        ("mean:100ms", Window(50, 2000), True),
        ("p99:100ms", Window(50, 2000, ((100, 50), (math.inf, 0))), True),
        ("p99:100ms", Window(50, 4600, ((90, 0), (110, 50))), True),
        ("mean:100ms", Window(50, 2000, flatters=True), None),
        ("mean:100ms", Window(50, 9000, flatters=True), False),
    ],
)
def test_met_is_said_only_where_the_metrics_show_it(slo, window, met):
    control = controller(slo)
    control.scraped(1, window, 0)
    assert control.attainment(1).met is met


@QUICK
@given(st.lists(st.floats(0.1, 5000), min_size=1, max_size=40))
def test_guessed_latencies_keep_the_count_and_the_sum(values):
    edges = 10, 100, 1000, math.inf
    counts = [sum(bisect_left(edges, v) == index for v in values) for index in range(4)]
    window = Window(len(values), sum(values), tuple(zip(edges, counts, strict=True)))
    guessed = list(latencies(window))
    assert sum(count for _, count in guessed) == pytest.approx(len(values))
    assert sum(ms * count for ms, count in guessed) == pytest.approx(sum(values))


@QUICK
@given(
    st.lists(st.tuples(st.booleans(), st.floats(0.001, 40)), min_size=5, max_size=20),
    st.floats(0.1, 20),
    st.floats(0, 100),
)
def test_limits_hold_whatever_is_wished(wishes, max_pause_s, share_pct):
    window_s = 30
    limits = PauseBudget(
        ControlSettings(max_pause_s=max_pause_s, min_share_pct=share_pct, min_share_window_s=30)
    )
    now_s, pause_s, marks = 0.0, 0.0, [(0.0, 0.0)]
    for pause, length_s in wishes:
        end_s = now_s + length_s
        while now_s < end_s:
            next_s = min(limits.apply(pause, now_s), end_s)
            assert pause or not limits.paused
            pause_s = pause_s + next_s - now_s if limits.paused else 0
            assert pause_s <= max_pause_s + 1e-5
            marks.append((next_s, marks[-1][1] + (not limits.paused) * (next_s - now_s)))
            now_s = next_s
    times = [at_s for at_s, _ in marks]
    for start_s, ran_s in marks:
        if (index := bisect_left(times, start_s + window_s)) < len(marks):
            (t0, r0), (t1, r1) = marks[index - 1 : index + 1]
            by_then_s = r0 + (r1 - r0) * (start_s + window_s - t0) / (t1 - t0)
            assert by_then_s - ran_s >= window_s * share_pct / 100 - 1e-4


def test_a_burst_may_borrow_and_a_blink_does_not_end_a_pause():
    limits, breaths = PauseBudget(ControlSettings()), []
    for tick in range(9000):
        limits.apply(True, tick / 100)
        if not limits.paused:
            breaths.append(tick / 100)
        elif tick % 100 == 50:
            limits.apply(False, tick / 100 + 0.001)
            limits.apply(True, tick / 100 + 0.002)
    assert len(breaths) < 0.015 * 9000
    assert max(b - a for a, b in pairwise([0, *breaths, 90])) < 10.2


ODD = st.one_of(st.floats(), st.floats(0, 500), st.integers(0, 20))
WINDOWS = st.builds(
    Window, ODD, ODD, st.none() | st.lists(st.tuples(ODD, ODD)).map(tuple), st.none() | ODD
)
REQUESTS = st.tuples(st.integers(1, 3), st.integers(0, 3))
CALLS = st.one_of(
    st.tuples(st.sampled_from(["request_started", "first_token", "request_ended"]), REQUESTS),
    st.tuples(st.just("scraped"), st.tuples(st.integers(1, 2), WINDOWS)),
    st.tuples(st.just("set_trainer"), st.tuples(st.just(9), st.integers(1, 100), st.booleans())),
    st.tuples(st.just("events_lost"), st.just((1,))),
    st.tuples(st.just("remove"), st.just((9,))),
)


@settings(QUICK, max_examples=150)
@given(
    st.sampled_from(["auto", "gpucolo"]),
    st.sampled_from(["p99:200ms", "mean:1ms", "itl-p50:20ms", "ttft-p99.9:600s"]),
    st.lists(st.tuples(CALLS, st.sampled_from([-0.001, 0, 0.01, 1, 70])), min_size=10),
)
def test_any_sequence_of_calls_gives_a_sound_decision(law, slo, calls):
    control, now_s = controller(slo, controller=law), 1e6
    control.add_slo(2, Slo(50, 95), 0)
    for (name, arguments), step_s in calls:
        getattr(control, name)(*arguments, now_s + step_s)
        now_s += max(step_s, 0)
        decision = control.decide(now_s)
        assert now_s < decision.next_s <= now_s + 1
        assert decision.threads_pct is None or 1 <= decision.threads_pct <= 100
        assert math.isfinite(control.status(1, now_s).latency_ms or 0)
        assert 0 <= (control.attainment(2).within_pct or 0) <= 100
    assert all(str(change).startswith("job ") for change in control.take_changes())


def test_scrapes_steer_by_few_turns():
    control, now_s, turns, paused = controller("p99:250ms"), 0.0, 0, None
    for tick in range(1, 61):
        control.scraped(1, FINE, now_s)
        while now_s < tick / 4:
            decision = control.decide(now_s)
            turns, paused = turns + (decision.paused != paused), decision.paused
            now_s = min(decision.next_s, tick / 4)
    assert 100 < turns <= 2 * 8 * 15 + 1
