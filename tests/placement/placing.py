"""Small builders shared by the placement and replay tests."""

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.config.placement import POLICY_NAMES
from slurm_colo.model import Options, ProfileKey, Role, Run, Slo
from slurm_colo.placement import Demand, Fleet, build_profile

GIB = 1024
SHARING = [name for name in POLICY_NAMES if name != "exclusive"]


def run(util_pct, interval_s=15.0, peak_mem_mib=4 * GIB, started_s=0.0, key=None, **rest):
    samples = [None if each is None else float(each) for each in util_pct]
    key = key or ProfileKey(1000, "train.sh")
    duration_s = len(samples) * interval_s
    return Run(
        f"at-{started_s}", key, started_s, duration_s, interval_s, samples, peak_mem_mib, **rest
    )


def recorded(util_pct, interval_s=15.0, **options):
    return Demand.of(Options(**options), build_profile([run(util_pct, interval_s)]))


def declared(util_pct, mem_mib=4 * GIB, **options):
    return Demand.of(Options(util_pct=util_pct, mem_mib=mem_mib, **options))


def server(util_pct=None):
    return declared(util_pct, role=Role.INFER, slo=Slo(200, 99))


def wave(mean, swing, samples=64, period=16, phase=0.0):
    return mean + swing * np.sin(2 * np.pi * (np.arange(samples) / period + phase))


def fleet_of(*tenants, policy="joint", gpus=2, **settings):
    """The tenants are all on GPU 0, as jobs "0", "1" and so on."""
    fleet = Fleet([80 * GIB] * gpus, PlacementSettings(policy, **settings), shards=100)
    for number, demand in enumerate(tenants):
        fleet.add(str(number), 0, demand)
    return fleet


def joins(demand, *tenants, **settings):
    return fleet_of(*tenants, **settings).decide(demand).action == "join"
