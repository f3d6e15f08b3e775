"""Inference beside training on the emulated GPU, in virtual time, under the real controller.

[outcome] = simulate([Server(slo, 40, poisson(7.5, 600, seed=1))], [Trainer(util_pct=60)], 600)
outcome.latency_ms(99), outcome.late_pct(slo), outcome.mean_training_speed
"""

from slurm_colo.plan.serving.arrivals import read_arrivals
from slurm_colo.plan.serving.jobs import Server, Trainer
from slurm_colo.plan.serving.outcome import Outcome
from slurm_colo.plan.serving.simulation import Simulation, simulate

__all__ = ["Outcome", "Server", "Simulation", "Trainer", "read_arrivals", "simulate"]
