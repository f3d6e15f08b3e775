"""The policies from the literature: CorrGPU and its baselines, and Kube-Knots' two."""

import numpy as np

from slurm_colo.config import PlacementSettings
from slurm_colo.placement.arrays import Floats, Mask
from slurm_colo.placement.candidates import Candidates, Verdict
from slurm_colo.placement.demand import Demand

_CBP_CORRELATION = 0.5


def peak(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    """Harmony: the peaks sum to under q."""
    return _first_fit("peak loads", gpus.total(gpus.tenants.peak) + demand.load.peak, settings)


def first(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    return _first_fit("first samples", gpus.total(gpus.tenants.first) + demand.load.first, settings)


def mean(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    return _first_fit("mean loads", gpus.total(gpus.tenants.mean) + demand.load.mean, settings)


def corrgpu(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    """The lowest correlation under alpha, then the lowest mean. A flat load counts as 0."""
    by_mean = mean(gpus, demand, settings)
    fits = by_mean.admitted | (not settings.mean_test)
    correlation = _correlation_where(fits, gpus, demand)
    correlated = correlation >= settings.alpha

    def explain(index: int) -> str:
        if correlated[index]:
            return f"correlation {correlation[index]:.2f} is not under {settings.alpha:g}"
        if settings.mean_test:
            return by_mean.explain(index)
        return f"no correlation of {settings.alpha:g} or more"

    cost = np.nan_to_num(correlation) + 1e-6 * gpus.total(gpus.tenants.mean) + 2 * ~fits
    return Verdict(fits & ~correlated, cost, explain)


def cbp(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    """Correlation-based provisioning: jobs sized at their 80th percentile, first fit."""
    sizes = gpus.total(gpus.tenants.p80) + demand.load.p80
    by_size = _first_fit("80th-percentile loads", sizes, settings)
    correlation = _correlation_where(by_size.admitted, gpus, demand)
    correlated = correlation >= _CBP_CORRELATION

    def explain(index: int) -> str:
        if correlated[index]:
            return f"correlation {correlation[index]:.2f} is not under {_CBP_CORRELATION:g}"
        return by_size.explain(index)

    return Verdict(by_size.admitted & ~correlated, by_size.cost, explain)


def pp(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    """Peak prediction: where CBP refuses, try the GPU's load as AR(1) forecasts it."""
    by_cbp, tenants = cbp(gpus, demand, settings), gpus.tenants
    if by_cbp.admitted.any():
        return by_cbp
    variance = np.maximum(gpus.total(tenants.variance), 1e-9)
    persistence = np.minimum(gpus.total(tenants.autocovariance) / variance, 1)
    usual = gpus.total(tenants.mean)
    forecast = usual + persistence * (gpus.total(tenants.last) - usual)
    by_forecast = _first_fit("forecast loads", forecast + demand.load.p80, settings)
    admitted = by_forecast.admitted & (persistence > 0)
    return by_forecast._replace(admitted=admitted) if admitted.any() else by_cbp


def _first_fit(what: str, sums: Floats, settings: PlacementSettings) -> Verdict:
    admitted = (sums * 100).round(6) < settings.q_pct

    def explain(index: int) -> str:
        relation = "under" if admitted[index] else "not under"
        return f"{what} sum to {sums[index]:.0%}, {relation} {settings.q_pct:g}%"

    return Verdict(admitted, np.where(admitted, 0, sums), explain)


def _correlation_where(wanted: Mask, gpus: Candidates, demand: Demand) -> Floats:
    """Correlation is the dear part, so it is left NaN on GPUs that have failed already."""
    correlation = np.full(wanted.size, np.nan)
    if wanted.any():
        correlation[wanted] = gpus.only(wanted).correlation(demand.load)
    return correlation


def shards(gpus: Candidates, demand: Demand, settings: PlacementSettings) -> Verdict:
    """Slurm's own shards, to compare with: the best fit in memory, whatever the load."""
    return Verdict(np.ones(gpus.gpus.size, bool), gpus.spare, lambda index: "its shards are free")
