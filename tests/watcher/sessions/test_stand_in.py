from colo_bench.slo.live import run_live
from slurm_colo.config.control import ControlSettings
from slurm_colo.model import Slo


def test_the_cpu_stand_in_serves_every_request_and_pauses_for_it():
    arrivals_s = [0.1, 0.11, 0.5]
    outcome = run_live(arrivals_s, 1, 20, trainers=1, slo=Slo(10, 99), settings=ControlSettings())
    assert len(outcome.latencies_ms) == len(arrivals_s)
    assert min(outcome.latencies_ms) >= 20
    assert len(outcome.training_speed) == 1
    assert outcome.paused_pct > 0
    assert outcome.state == "missed"
