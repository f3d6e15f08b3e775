"""A server that stops finishing requests reports no latency, and must not be called met."""

import pytest
from slo.test_controller import FINE, controller, serve

from slurm_colo.slo import Window


def verdicts(control, now_s):
    return control.status(1, now_s).state, control.attainment(1).met


def test_open_requests_count_as_late_and_stay_unanswered_once_they_are_lost():
    control = controller("p95:200ms")
    for number in range(50):
        serve(control, number / 10)
    for number in range(10):
        control.request_started(1, number, 6)
    assert verdicts(control, 6.1) == ("met", True)
    assert verdicts(control, 8) == ("missed", False)
    assert control.attainment(1).requests == 60
    assert "met" not in {verdicts(control, now_s)[0] for now_s in range(9, 600)}
    serve(control, 600)
    assert verdicts(control, 601) == ("met", False)


def test_a_subscription_to_events_is_not_a_late_request():
    control = controller()
    serve(control, 0)
    control.request_started(1, "feed", 1)
    control.request_may_be_endless(1, "feed")
    assert {verdicts(control, now_s) for now_s in range(2, 200)} == {("met", True)}


@pytest.mark.parametrize(
    ("slo", "hung"), [("p95:200ms", ("missed", False)), ("itl-p95:200ms", ("unknown", None))]
)
def test_a_page_that_shows_requests_but_no_progress(slo, hung):
    control = controller(slo)
    for now_s in range(50):
        control.scraped(1, Window(1, 0.04, unfinished=10), now_s)
    for now_s in range(50, 70):
        control.scraped(1, Window(0, 0, unfinished=10), now_s)
        assert now_s > 60 or verdicts(control, now_s) == ("met", True)  # the page may lag
    assert verdicts(control, 70) == hung
    control.scraped(1, Window(0, 0), 71)  # their clients gave up
    assert verdicts(control, 71) == ("unknown", None)


def test_a_page_that_stops_answering_proves_nothing():
    control = controller("mean:200ms")
    control.scraped(1, FINE, 0)
    assert verdicts(control, 1) == ("met", True)
    assert verdicts(control, 100) == ("stale", None)


def test_requests_that_pile_up_one_by_one_all_count():
    control = controller("p95:200ms")
    control.scraped(1, Window(100, 4000), 0)
    for now_s in range(1, 40):
        control.scraped(1, Window(0, 0, unfinished=min(now_s, 10)), now_s)
    assert verdicts(control, 40) == ("missed", False)
    assert control.attainment(1).requests == 110
