"""Latency and training speed over time, one row of panels for each run."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from slurm_colo.model import ColoError, Slo
from slurm_colo.plan.serving import Outcome


def check(path: Path) -> None:
    """Fail now, not after the runs."""
    if find_spec("matplotlib") is None:
        raise ColoError("a plot needs matplotlib; in a clone, pip install '.[plot]'")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ColoError(f"cannot plot to {path}; end the name with .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ColoError(f"cannot plot to {path}; create {path.parent} first")


def draw(path: Path, title: str, slo: Slo, runs: Mapping[str, Outcome]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1 + 1.5 * len(runs)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(runs), 2, sharex=True, sharey="col", squeeze=False)
    for (name, run), (latency, training) in zip(runs.items(), panels, strict=True):
        latency.plot(run.arrivals_s, run.latencies_ms, ".", markersize=2, rasterized=True)
        latency.axhline(slo.target_ms, color="tab:red", linewidth=1, label=f"{slo.statistic} SLO")
        latency.set(ylabel=name, yscale="log")
        training.stairs([100 * speed for speed in run.training_speed], fill=True, color="tab:green")
        training.set_ylim(0, 105)
    panels[0][0].set_title("request latency (ms)")
    panels[0][0].legend(loc="upper right")
    panels[0][1].set_title("training speed (% of alone)")
    figure.supxlabel("seconds")
    try:
        figure.savefig(path)
    except OSError as error:
        raise ColoError(f"cannot write {path} ({error.strerror}); choose another --plot") from error
