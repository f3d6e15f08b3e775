"""The policies' outcomes side by side, as the terminal, the JSON and the report show them."""

import csv
import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from slurm_colo.model import format_size, printable
from slurm_colo.plan.cluster import Cluster
from slurm_colo.plan.order_figures import Orders
from slurm_colo.plan.outcome import Outcome
from slurm_colo.plan.sizing import Sizing
from slurm_colo.plan.workload import Workload


@dataclass(frozen=True, slots=True)
class Plan:
    source: str
    workload: Workload
    cluster: Cluster
    outcomes: dict[str, Outcome]
    gpu_price: float | None = None
    orders: Orders | None = None
    sizing: Sizing | None = None

    @property
    def bound_gpu_hours(self) -> float:
        return self.workload.bound_gpu_hours(self.cluster.gpu_mem_mib)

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
        return (
            f"{jobs:,} job{'s' * (jobs != 1)} from {printable(self.source)}, replayed on "
            f"{gpus}{'s' * (self.cluster.gpus != 1)} of {format_size(self.cluster.gpu_mem_mib)}"
            f", with memory {self.cluster.memory}{emulated if self.workload.serves else ''}"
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
        }

    def tables(self) -> list[list[list[str]]]:
        return [table for table in (self.table(), self.order_table()) if table]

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

    def _order_figures(self) -> dict[str, dict[str, Any]]:
        gpus = self.cluster.gpus
        return self.orders.figures(self.workload, gpus) if self.orders and gpus else {}

    def _figures(self, outcome: Outcome) -> dict[str, Any]:
        bought = self.cluster.gpus or outcome.peak_gpus
        return {
            "gpu_hours": outcome.gpu_hours,
            "gpu_hours_saved_pct": 100 * (1 - outcome.gpu_hours / self.workload.gpu_hours_alone),
            "slowed_pct": 100 * float(outcome.slowed.mean()),
            "failed_pct": 100 * float(outcome.failed.mean()),
            "restarted_pct": 100 * float(outcome.restarted.mean()),
            "redone_pct": outcome.redone_pct,
            "peak_gpus": outcome.peak_gpus,
            "late_pct": outcome.late_pct,
            "gpus_saved_pct": 100 * (1 - outcome.peak_gpus / self.workload.peak_gpus_unshared()),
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
