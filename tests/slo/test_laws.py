"""The laws in closed loop, on the emulator."""

from dataclasses import replace
from statistics import fmean

import pytest

from colo_bench.slo.sweep import Case, pairing
from slurm_colo.admin.selftest.load import poisson
from slurm_colo.config import ControlSettings
from slurm_colo.model import Slo
from slurm_colo.plan.serving import Server, Simulation, Trainer, simulate

GPUCOLO = ControlSettings(controller="gpucolo")
STEADY = [batch / 5 for batch in range(5 * 600)]


def mean_ms(outcome, from_s, to_s):
    pairs = zip(outcome.arrivals_s, outcome.latencies_ms, strict=True)
    return fmean(ms for at_s, ms in pairs if from_s <= at_s < to_s)


def run(case, requests, **trainer_changes):
    server, trainer, duration_s = pairing(case, requests, seed=200)
    return server.slo, simulate([server], [replace(trainer, **trainer_changes)], duration_s)[0]


def test_the_simulated_trainer_keeps_its_own_speed_when_alone():
    for util_pct in 0, 30, 100:
        [outcome] = simulate([Server(None, 40, [])], [Trainer(util_pct)], 20)
        assert outcome.mean_training_speed == pytest.approx(1, abs=0.02)


def test_auto_gives_training_the_gaps_and_keeps_the_tail():
    slo, outcome = run(Case(30, 10, True), 2000)
    assert outcome.meets(slo)
    assert outcome.mean_training_speed > 0.95 * 0.7
    assert outcome.threads_pct == [(0, 100)]


@pytest.mark.parametrize(("queue_ms", "low", "high"), [(0, 0, 3), (100, 110, 220), (300, 450, 650)])
def test_auto_measures_relief(queue_ms, low, high):
    _, outcome = run(Case(60, queue_ms, False), 1000)
    assert low <= outcome.relief_ms <= high


def test_auto_cuts_threads_when_pauses_come_too_late():
    slo, outcome = run(Case(20, 500, True), 5000)
    assert outcome.meets(slo)
    assert outcome.threads_pct[1][1] < 50
    assert outcome.mean_training_speed > 0.2


@pytest.mark.parametrize("changes", [{"user": 1}, {"can_restart": False}])
def test_auto_reports_an_slo_that_nothing_can_hold(changes):
    _, outcome = run(Case(45, 500, True), 2000, **changes)
    assert outcome.state == "unattainable"
    assert outcome.threads_pct == [(0, 100)]
    assert outcome.paused_pct < 98


def test_auto_does_not_starve_training_for_an_slo_missed_even_alone():
    [outcome] = simulate(
        [Server(Slo(50, 99), 40, poisson(8, 200, 200))], [Trainer(queue_ms=0)], 200
    )
    assert outcome.state == "unattainable"
    assert outcome.mean_training_speed > 0.6


def test_auto_does_not_blame_training_for_heavier_requests():
    arrivals_s = poisson(5, 900, 200)
    server = Server(Slo(150, 99), 40, arrivals_s, [1 if at_s < 100 else 2 for at_s in arrivals_s])
    [outcome] = simulate([server], [Trainer(queue_ms=0)], 900)
    assert fmean(outcome.training_speed[700:]) > 0.55


def test_auto_frees_training_when_requests_stop():
    [outcome] = simulate([Server(Slo(150, 99), 40, poisson(9, 60, 200))], [Trainer(100, 500)], 200)
    assert fmean(outcome.training_speed[40:60]) < 0.5
    assert fmean(outcome.training_speed[130:]) == pytest.approx(1)


def test_auto_cycles_beside_a_server_that_is_never_idle():
    _, outcome = run(Case(None, 10, False), 2500)
    server, _, _ = pairing(Case(None, 10, False), 2500, seed=200)
    assert outcome.latency_ms(99) < 1.03 * server.slo.target_ms
    assert outcome.mean_training_speed > 0.12


@pytest.mark.parametrize("slo", ["p95:160ms", "mean:80ms"])
def test_auto_holds_a_burst_with_scrapes_alone(slo):
    arrivals_s = sorted(poisson(3, 40, 200) + [12 + at_s for at_s in poisson(5, 14, 201)])
    server = Server(Slo.parse(slo), 40, arrivals_s, events=False)
    [outcome] = simulate([server], [Trainer()], 40)
    [uncontrolled] = simulate([replace(server, slo=None)], [Trainer()], 40)
    assert outcome.meets(server.slo)
    assert not uncontrolled.meets(server.slo)
    assert outcome.mean_training_speed > 0.2


def test_the_tightest_of_two_slos_decides_for_two_trainers():
    tight = Server(Slo(150, 95), 40, poisson(4, 200, 200), events=False)
    loose = Server(Slo(5000, 95), 20, poisson(2, 200, 201), events=False)
    first, second = simulate([tight, loose], [Trainer(), Trainer(60)], 200)
    [relaxed] = simulate([loose], [Trainer(), Trainer(60)], 200)
    assert first.meets(tight.slo)
    assert second.meets(loose.slo)
    assert first.paused_pct > 3 * relaxed.paused_pct


@pytest.mark.parametrize(("service_ms", "threads_pct", "target_ms"), [(10, 100, 16), (80, 40, 103)])
def test_gpucolo_finds_the_slope(service_ms, threads_pct, target_ms):
    server = Server(Slo(target_ms), service_ms, STEADY[:1000])
    [outcome] = simulate([server], [Trainer(threads_pct=threads_pct)], 200, GPUCOLO)
    assert mean_ms(outcome, 60, 200) == pytest.approx(target_ms, rel=0.02)


def test_gpucolo_trades_sleep_for_threads_and_back():
    sizes = [1.3 if at_s < 280 else 1 for at_s in STEADY]
    server = Server(Slo(80), 40, STEADY, sizes)
    [outcome] = simulate([server], [Trainer(can_restart=True)], 600, GPUCOLO)
    threads = [pct for _, pct in outcome.threads_pct]
    assert 40 < min(threads) < 70
    assert threads[-1] > 90


def test_gpucolo_does_not_wind_up():
    server = Server(Slo(80), 40, STEADY, [3 if at_s < 400 else 0.5 for at_s in STEADY])
    run = Simulation([server], [Trainer()], GPUCOLO)
    [outcome] = run.finish(600)
    assert fmean(outcome.training_speed[300:400]) < 0.4
    assert fmean(outcome.training_speed[412:430]) > 0.9
    assert any("slope_ms_per_s=-" in str(change) for change in run.controller.take_changes())
