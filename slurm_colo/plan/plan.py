"""The policies' outcomes side by side, as the terminal, the JSON and the report show them."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from slurm_colo.model import format_size, printable
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.order_figures import Orders
from slurm_colo.plan.outcome import Outcome, together
from slurm_colo.plan.parts import Part
from slurm_colo.plan.sizing import Sizing
from slurm_colo.plan.workload import MEAN_OF_PEAK, Workload

_NO_IDLE_TIME = (
    "sacct does not say when a job was idle, so only one that never loaded its GPU counts as idle, "
    "and most of what swapping would save cannot be seen. Add jobstats' --series, or let "
    "slurm-colo observe the jobs."
)


@dataclass
class Plan:
    parts: Sequence[Part]
    cluster: Cluster  # but each part has its own size of GPU
    by_part: Sequence[Mapping[str, Outcome]]
    lead: str  # the site's policy, if that was replayed
    lighter: Outcome | None = None  # the lead's, if jobs have the usual mean for their peak load
    orders: Orders | None = None
    sizing: Sizing | None = None
    source: str = ""
    gpu_price: float | None = None
    note: str | None = None  # on the source

    @cached_property
    def workload(self) -> Workload:
        jobs = [job for part in self.parts for job in part.workload.jobs]
        return replace(self.parts[0].workload, jobs=jobs)

    @cached_property
    def outcomes(self) -> dict[str, Outcome]:
        return {name: together([each[name] for each in self.by_part]) for name in self.by_part[0]}

    @cached_property
    def bound_gpu_hours(self) -> float:
        return sum(part.workload.bound_gpu_hours(part.gpu_mem_mib) for part in self.parts)

    @cached_property
    def _hours_alone(self) -> float:
        return sum(part.workload.gpu_hours_alone for part in self.parts)

    @cached_property
    def _peak_unshared(self) -> int:
        return sum(part.workload.peak_gpus_unshared() for part in self.parts)

    @property
    def caveat(self) -> str | None:
        notes = [self.note, *(note for part in self.parts for note in part.notes)]
        if self.cluster.swap_mib and any(job.trace.is_peak for job in self.workload.jobs):
            notes.append(_NO_IDLE_TIME)
        return " ".join(filter(None, notes)) or None

    @property
    def saved_range_pct(self) -> list[float] | None:
        both = self.lighter and (self.outcomes[self.lead], self.lighter)
        return sorted(map(self._saved_pct, both)) if both else None

    @property
    def range_finding(self) -> str | None:
        if not self.lighter:
            return None
        return (
            f"Under {self.lead}, sharing saves {self._saved_pct(self.outcomes[self.lead]):.1f}% of "
            "GPU-hours if jobs are always at their peak load, as in the table, and "
            f"{self._saved_pct(self.lighter):.1f}% if their mean is {MEAN_OF_PEAK:.0%} of it, as "
            "is usual. To narrow this, add jobstats' --series, or let slurm-colo observe the jobs."
        )

    @property
    def missed_alone(self) -> int:
        """How many jobs miss their SLO even on a GPU of their own. No policy is blamed for them."""
        serving = next(iter(self.outcomes.values())).serving
        return serving.missed_alone if serving else 0

    @property
    def subject(self) -> str:
        jobs = len(self.workload.jobs)
        gpus = f"{self.cluster.gpus:,} GPU" if self.cluster.gpus else "GPU"
        emulated = f"; inference emulated, SLOs missed even alone: {self.missed_alone}"
        size = format_size(self.parts[0].gpu_mem_mib)
        kind = f"{len(self.parts)} models" if len(self.parts) > 1 else size
        swap_mib = self.cluster.swap_mib
        swaps = f", swapping to {format_size(swap_mib)} of host memory a GPU" if swap_mib else ""
        return (
            f"{jobs:,} job{'s' * (jobs != 1)} from {printable(self.source)}, replayed on "
            f"{gpus}{'s' * (self.cluster.gpus != 1)} of {kind}, with memory "
            f"{self.cluster.memory} and {self.cluster.requeue_pct:g}% of batch jobs restartable"
            f"{swaps}{emulated if self.workload.serves else ''}"
        )

    @property
    def finding(self) -> str | None:
        """What a site that queues its jobs would gain."""
        if not self.sizing:
            return None
        policy, gpus, unshared_s, wait_s = self.sizing
        return (
            f"Under {policy}, {gpus:,} GPU{'s' * (gpus != 1)} would give the mean wait that "
            f"{self.cluster.gpus:,} give without sharing, {format_wait(unshared_s)}. "
            f"On all {self.cluster.gpus:,}, jobs would wait {format_wait(wait_s)}."
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "jobs": len(self.workload.jobs),
            "memory": self.cluster.memory,
            "same_wait": self.sizing._asdict() if self.sizing else None,
            "missed_alone": self.missed_alone,
            "bound_gpu_hours": self.bound_gpu_hours,
            "policies": {name: self._figures(each) for name, each in self.outcomes.items()},
            "orders": self._order_figures(),
            "requeue_pct": self.cluster.requeue_pct,
            "saved_range_pct": self.saved_range_pct,
            "models": self._model_figures(),
            "caveat": self.caveat,
        }

    def tables(self) -> list[list[list[str]]]:
        return [table for table in (self.table(), self.model_table(), self.order_table()) if table]

    def table(self) -> list[list[str]]:
        """A heading, a row for each policy, and one for the lower bound."""
        bound = self.bound_gpu_hours
        rows = []
        for name, outcome in self.outcomes.items():
            figures = self._figures(outcome)
            row = {
                "Policy": name,
                "Peak GPUs": f"{outcome.peak_gpus:,}",
                "GPU-hours": format_hours(outcome.gpu_hours),
                "× bound": f"{outcome.gpu_hours / bound:.2f}",
                "Late jobs": f"{outcome.late_pct:.1f}%",
            }
            if self.cluster.learns_memory:
                row["Hours saved"] = f"{figures['gpu_hours_saved_pct']:.1f}%"
                for key in "slowed", "failed", "restarted", "redone":
                    row[key.title()] = f"{figures[f'{key}_pct']:.1f}%"
            if self.cluster.swap_mib:
                row["Swapped"] = f"{figures['swapped_pct']:.1f}%"
            if outcome.serving:
                row["GPUs saved"] = f"{figures['gpus_saved_pct']:.1f}%"
                row["Violations"] = f"{figures['violations_pct']:.2f}%"
            if self.gpu_price is not None:
                row["Capital cost"] = f"{figures['capital_cost']:,.0f}"
            if self.cluster.gpus:
                row["Mean wait"] = format_wait(figures["mean_wait_s"])
                row["p95 wait"] = format_wait(figures["p95_wait_s"])
            rows.append(row)
        rows.append({"Policy": "lower bound", "GPU-hours": format_hours(bound), "× bound": "1.00"})
        return [list(rows[0]), *([row.get(column, "") for column in rows[0]] for row in rows)]

    def model_table(self) -> list[list[str]]:
        """Under the lead policy. Empty where there is one model."""
        rows = [
            [
                part.title,
                format_size(part.gpu_mem_mib) + "?" * part.assumed,
                f"{figures['jobs']:,}",
                f"{figures['policies'][self.lead]['peak_gpus']:,}",
                format_hours(figures["policies"][self.lead]["gpu_hours"]),
                f"{figures['policies'][self.lead]['gpu_hours_saved_pct']:.1f}%",
            ]
            for part, figures in zip(self.parts, self._model_figures().values(), strict=True)
        ]
        heading = [f"GPUs, under {self.lead}", "Memory", "Jobs", "Peak GPUs", "GPU-hours"]
        return [[*heading, "Hours saved"], *rows] if len(rows) > 1 else []

    def order_table(self) -> list[list[str]]:
        """A heading and a row for each order of waiting jobs. Empty where none waits."""
        rows = [
            [
                name,
                figures["policy"],
                f"{figures['worst_rho']:,.2f}",
                f"{figures['median_rho']:,.2f}",
                f"{figures['gpu_use_pct']:.1f}%",
                format_wait(figures["mean_wait_s"]),
            ]
            for name, figures in self._order_figures().items()
        ]
        return rows and [["Order", "Policy", "Worst ρ", "Median ρ", "GPU use", "Mean wait"], *rows]

    def placements_csv(self, policy: str) -> str:
        text, outcome = io.StringIO(), self.outcomes[policy]
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["job_id", "gpu", "start_s"])
        for job, gpus, start_s in zip(
            self.workload.jobs, outcome.gpus, outcome.start_s, strict=True
        ):
            job_id = printable(job.request.job_id)
            if job_id.startswith(("=", "+", "-", "@")):  # a spreadsheet would run it
                job_id = f"'{job_id}"
            writer.writerows([job_id, gpu, f"{start_s:.15g}"] for gpu in gpus)
        return text.getvalue()

    def _saved_pct(self, outcome: Outcome, alone_h: float | None = None) -> float:
        # Rounding keeps a sum of floats from reading as -0.0%.
        return round(100 * (1 - outcome.gpu_hours / (alone_h or self._hours_alone)), 9) + 0.0

    def _model_figures(self) -> dict[str, dict[str, Any]]:
        return {
            part.model: {
                "gpu_mem_mib": part.gpu_mem_mib,
                "assumed": part.assumed,
                "jobs": len(part.workload.jobs),
                "policies": {
                    name: {
                        "peak_gpus": outcome.peak_gpus,
                        "gpu_hours": outcome.gpu_hours,
                        "gpu_hours_saved_pct": self._saved_pct(outcome, alone_h),
                    }
                    for name, outcome in outcomes.items()
                },
            }
            for part, outcomes in zip(self.parts, self.by_part, strict=True)
            for alone_h in [part.workload.gpu_hours_alone]
        }

    def _order_figures(self) -> dict[str, dict[str, Any]]:
        gpus = self.cluster.gpus
        return self.orders.figures(self.workload, gpus) if self.orders and gpus else {}

    def _figures(self, outcome: Outcome) -> dict[str, Any]:
        bought = self.cluster.gpus or outcome.peak_gpus
        return {
            "gpu_hours": outcome.gpu_hours,
            "gpu_hours_saved_pct": self._saved_pct(outcome),
            "slowed_pct": 100 * float(outcome.slowed.mean()),
            "failed_pct": 100 * float(outcome.failed.mean()),
            "restarted_pct": 100 * float(outcome.restarted.mean()),
            "swapped_pct": 100 * float(outcome.swapped.mean()),
            "redone_pct": 100 * outcome.redone_gpu_hours / self._hours_alone,
            "peak_gpus": outcome.peak_gpus,
            "late_pct": outcome.late_pct,
            "gpus_saved_pct": 100 * (1 - outcome.peak_gpus / self._peak_unshared),
            "violations_pct": outcome.serving.violations_pct if outcome.serving else None,
            "shared_pct": 100 * float(outcome.shared.mean()),
            "capital_cost": None if self.gpu_price is None else bought * self.gpu_price,
            "mean_wait_s": float(outcome.wait_s.mean()),
            "p95_wait_s": float(np.percentile(outcome.wait_s, 95)),
        }


def format_hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def format_wait(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
