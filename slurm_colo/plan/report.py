"""One self-contained page, for whoever buys the GPUs."""

from html import escape
from importlib.resources import files
from string import Template

import numpy as np

from slurm_colo.model import SLOWDOWN_BESIDE_TRAINING
from slurm_colo.plan.charts import Line, chart
from slurm_colo.plan.plan import Plan, format_wait

# Okabe and Ito's colours, which people with colour blindness can tell apart.
_POLICIES = {
    "exclusive": ("#222222", "Every job has its GPUs to itself."),
    "shards": ("#8c6d31", "Slurm's own shards: every user declares memory, and load is ignored."),
    "peak": ("#999999", "Jobs share if their peak loads fit (Harmony)."),
    "first": ("#cc79a7", "Jobs share if their first samples fit."),
    "mean": ("#e69f00", "Jobs share if their mean loads fit."),
    "corrgpu": ("#d55e00", "Jobs share if their means fit and they are busy at different times."),
    "cbp": ("#009e73", "Jobs share if their 80th percentiles fit and they correlate little."),
    "pp": ("#56b4e9", "As cbp, or if a forecast of the GPU's load leaves room (Kube-Knots)."),
    "joint": ("#0060a8", "Jobs share if the slowdown expected of their summed load is acceptable."),
}
_KNOWLEDGE = {
    "learned": "A policy knows only what the dispatcher would: each job's name, the runs that came "
    "before, and what it has been seen to use. A job that runs out of memory is run again if it "
    "is restartable, and otherwise fails.",
    "declared": "A policy is told each job's true peak memory, which flatters it, since real users "
    "seldom know theirs.",
}
_TIME_BINS = 240
_UNITS = [("days", 86400), ("hours", 3600), ("minutes", 60)]


def render(plan: Plan, site_policy: str) -> str:
    """The page leads with the site's policy, or else with the last one replayed."""
    chosen = site_policy
    if chosen not in plan.outcomes or chosen == "exclusive":
        chosen = list(plan.outcomes)[-1]
    page = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return Template(page).substitute(
        subject=escape(plan.subject),
        finding=_finding(plan, chosen),
        table=_table(plan.table(), chosen),
        orders=_models(plan) + _orders(plan),
        caveat=escape(" ".join(filter(None, [plan.range_finding, plan.caveat]))),
        gpus=_gpus_over_time(plan, chosen),
        slowdowns=_slowdowns(plan),
        correlations=_correlations(plan),
        knowledge=_KNOWLEDGE[plan.cluster.memory],
        step_s=f"{plan.workload.step_s:g}",
        policies="".join(
            f'<tr><td>{name}</td><td class="about">{_POLICIES[name][1]}</td></tr>'
            for name in plan.outcomes
        ),
    )


def _finding(plan: Plan, chosen: str) -> str:
    ours = plan.outcomes[chosen]
    alone = None if chosen == "exclusive" else plan.outcomes.get("exclusive")
    text = f"Under the <b>{chosen}</b> policy these jobs "
    if plan.finding:
        text = f"<b>{escape(plan.finding.removesuffix('.'))}</b>"
    elif plan.cluster.gpus:
        text += f"wait <b>{format_wait(ours.wait_s.mean())}</b> on average"
    else:
        text += f"need <b>{ours.peak_gpus:,} GPU{'s' * (ours.peak_gpus != 1)}</b> at their peak"
        if alone:
            text += f", against {alone.peak_gpus:,} without sharing"
            if plan.gpu_price and alone.peak_gpus > ours.peak_gpus:
                saved = (alone.peak_gpus - ours.peak_gpus) * plan.gpu_price
                text += f". At {plan.gpu_price:,.0f} a GPU, that saves <b>{saved:,.0f}</b>"
    return f"{text}. {ours.late_pct:.1f}% of jobs finish late."


def _models(plan: Plan) -> str:
    if not (table := plan.model_table()):
        return ""
    rows = _table(table, None)
    return f'<section><h2>GPU models</h2><div class="scroll"><table>{rows}</table></div></section>'


def _orders(plan: Plan) -> str:
    if not (table := plan.order_table()):
        return ""
    return (
        "<section><h2>Orders of waiting jobs</h2><p>A user's ρ is the time that their jobs took, "
        "over the time on a private, equal share of the GPUs. Lower is better.</p>"
        f'<div class="scroll"><table>{_table(table, None)}</table></div></section>'
    )


def _table(table: list[list[str]], chosen: str | None) -> str:
    heading, *rows = table
    html = "<tr>" + "".join(f"<th>{cell}</th>" for cell in heading) + "</tr>"
    for row in rows:
        html += '<tr class="chosen">' if row[0] == chosen else "<tr>"
        html += "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>"
    return html


def _gpus_over_time(plan: Plan, chosen: str) -> str:
    """Eight jagged lines hide each other, so this shows the choice and its two yardsticks."""
    names = [name for name in plan.outcomes if name in ("exclusive", "corrgpu", chosen)]
    start_s = min(plan.outcomes[name].times_s[0] for name in names)
    span_s = max(plan.outcomes[name].times_s[-1] for name in names) - start_s
    unit, unit_s = next((each for each in _UNITS if span_s >= 4 * each[1]), ("seconds", 1))
    edges_s = np.linspace(0, span_s, _TIME_BINS + 1)
    lines = []
    for name in names:
        outcome = plan.outcomes[name]
        times_s = outcome.times_s - start_s
        most = outcome.in_use[np.searchsorted(times_s, edges_s, side="right") - 1]
        np.maximum.at(most, np.searchsorted(edges_s, times_s, side="right") - 1, outcome.in_use)
        lines.append(Line(name, _POLICIES[name][0], edges_s / unit_s, most.astype(float)))
    return chart(lines, f"{unit} since the first job", "GPUs")


def _slowdowns(plan: Plan) -> str:
    worst = max(np.percentile(each.slowdown, 90) for each in plan.outcomes.values())
    x = np.linspace(1, max(2, worst), 201)
    lines = [
        Line(name, _POLICIES[name][0], x, np.array([100 * (each.slowdown > at).mean() for at in x]))
        for name, each in plan.outcomes.items()
    ]
    mark = SLOWDOWN_BESIDE_TRAINING, "late"
    return chart(lines, "time from submit to end ÷ time alone", "% of jobs slower", mark)


def _correlations(plan: Plan) -> str:
    edges = np.linspace(-1, 1, 21)
    lines = [
        Line(
            name,
            _POLICIES[name][0],
            edges.repeat(2)[1:-1],
            np.histogram(each.correlations, edges)[0].repeat(2).astype(float),
        )
        for name, each in plan.outcomes.items()
        if each.correlations.size
    ]
    if not lines:
        return '<p class="quiet">No job with a varying load joined another.</p>'
    return chart(lines, "correlation when joining", "jobs")
