"""`colo report`: what sharing did for a job that has ended, for a user, or for the site."""

import math
import time
from datetime import datetime, timedelta

import click

from slurm_colo.cli.common import json_option, print_json, user_option
from slurm_colo.cli.history.display import percent, size, user_name
from slurm_colo.config import load_settings
from slurm_colo.history.remote import JobQuery, Selection, Since
from slurm_colo.history.savings import Harm, JobReport, Savings
from slurm_colo.model import ColoError, Slo, printable
from slurm_colo.placement.profile import with_margin
from slurm_colo.plan.gpu_sizes import smallest_mib
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.slurm.job_id import JobId

_ARRIVAL_S = 3.0  # a run reaches the dispatcher a moment after Slurm shows its job as ended
_NAMED = 12


@click.command("report")
@click.argument("job_id", metavar="[JOB]", required=False)
@click.option("--since", type=click.DateTime(), metavar="DATE", help="Sum the jobs since then.")
@user_option
@click.option("--all-users", is_flag=True, help="With --since, the whole site (operators only).")
@click.option(
    "--harmed",
    is_flag=True,
    help="With --since, list the jobs that sharing slowed, restarted or failed.",
)
@json_option
def command(
    job_id: str | None,
    since: datetime | None,
    uid: int | None,
    all_users: bool,
    harmed: bool,
    as_json: bool,
) -> None:
    """Show what sharing did to a job that has ended, and the options to give next time.

    JOB is a job, an array or one of its tasks. With --since, such as --since 2026-01-31, it sums
    your jobs that have ended since that local time.
    """
    if (job_id is None) == (since is None):
        raise click.UsageError("give either a JOB, or --since DATE")
    if all_users and uid is not None:
        raise click.UsageError("give --user or --all-users, not both")
    if harmed and not since:
        raise click.UsageError("--harmed lists the jobs of a period; add --since DATE")
    dispatcher = Dispatcher(load_settings())
    if harmed and since:
        query = Since(Selection(uid, all_users), since.timestamp())
        _list(dispatcher.call("history/harmed", query, list[Harm]), as_json)
        return
    found: JobReport | Savings
    if since:
        query = Since(Selection(uid, all_users), since.timestamp())
        found = dispatcher.call("history/savings", query, Savings)
        facts = _sums(found)
    else:
        found = _fetch(dispatcher, str(job_id))
        facts = _job(found)
    if as_json:
        print_json(found)
    else:
        click.echo("\n".join(f"{name + ':':<17}{printable(value)}" for name, value in facts))


def _list(harms: list[Harm], as_json: bool) -> None:
    if as_json:
        print_json(harms)
        return
    for each in harms:
        ended = datetime.fromtimestamp(each.ended_s)
        start = f"{each.job_id:<12} {user_name(each.uid):<10} {ended:%Y-%m-%d %H:%M} {each.kind:<9}"
        click.echo(printable(f"{start} {each.text}"))
    if not harms:
        click.echo("Sharing has slowed, restarted or failed no job since then.")


def _fetch(dispatcher: Dispatcher, job_id: str) -> JobReport:
    if not JobId.read(job_id):
        raise ColoError(f"{job_id[:40]!r} is not a job id; write one such as 12, 12_3 or 12+0")
    until_s = time.monotonic() + _ARRIVAL_S
    while True:
        found = dispatcher.call("history/job", JobQuery(job_id), list[JobReport])
        if time.monotonic() > until_s or (found and found[0].ended):
            break
        time.sleep(0.3)
    if not found:
        raise ColoError(
            f"no GPU job {job_id} of yours has ended; while it runs, see `colo-status -j {job_id}`"
        )
    return found[0]


def _job(job: JobReport) -> list[tuple[str, str]]:
    state = "ended" if job.ended else "requeued, and has yet to end"
    tasks = f"; {job.tasks} tasks together" * (job.tasks > 1)
    memory = f"{size(job.peak_mem_mib)} at its peak"
    if job.reserved_mib:
        memory += f", of {size(job.reserved_mib)} {'borrowed' if job.borrowed else 'reserved'}"
    facts = [
        ("Job", f"{job.job_id}, {state}{tasks}{'' if job.colo else '; it ran without --colo'}"),
        ("Waited", "unknown" if job.waited_s is None else _clock(job.waited_s)),
        ("Run time", _clock(job.elapsed_s)),
        ("GPU load", percent(job.util_pct)),
        ("GPU memory", memory + "; it ran out" * job.out_of_memory),
    ]
    if job.colo:
        named = ", ".join(job.neighbours[:_NAMED]) + ", ..." * (len(job.neighbours) > _NAMED)
        whole = f"{job.gpu_hours_whole:.3g}"
        slowdown = "unknown" if job.slowdown is None else f"{job.slowdown:.2f} x its time alone"
        if job.accepted_slowdown:
            slowdown += f"; it accepted {job.accepted_slowdown:g}"
        facts += [
            ("Shared", f"{job.shared_pct:g}% of the time" + f", with {named}" * bool(named)),
            ("Paused", _clock(job.paused_s)),
            ("Slowdown", slowdown),
            ("Restarts", "; ".join([str(job.restarts), *job.restart_reasons])),
            ("GPU-hours saved", f"{job.gpu_hours_saved:.3g}"),
            ("Billed", f"{job.gpu_hours_billed:.3g} GPU-hours, against {whole} on whole GPUs"),
        ]
    if job.swaps or job.swap_wait_s:
        times = f"{job.swaps} time{'s' * (job.swaps > 1)}, for {_clock(job.swapped_s)} in all"
        waited = f"it waited {_clock(job.swap_wait_s)} for GPU memory"
        facts.append(("Swapped out", f"{times if job.swaps else 'never'}; {waited}"))
    if job.slo:
        facts.append(("SLO", _slo(job.slo, job.latencies_ms)))
    return [*facts, ("Next time", _advice(job))]


def _slo(slo: str, latencies_ms: list[float]) -> str:
    if not latencies_ms:
        return f"{slo}; too few requests were seen to judge it"
    met = sum(each <= Slo.parse(slo).target_ms for each in latencies_ms)
    return (
        f"{slo}, met in {met} of {len(latencies_ms)} periods; at worst {max(latencies_ms):.0f} ms"
    )


def _advice(job: JobReport) -> str:
    if job.out_of_memory:
        return "raise --colo-mem, or leave it out"
    options = ["--colo=infer", f"--colo-slo={job.slo}"] if job.slo else ["--colo"]
    if peak_mib := job.peak_mem_mib:
        gib = math.ceil(with_margin(peak_mib) / 1024)
        # More than its GPU has would be refused, and a run does not record that size.
        if 1024 * gib <= max(smallest_mib("", [peak_mib]), job.reserved_mib or 0):
            options.append(f"--colo-mem={gib}G")
    if job.util_pct is not None:
        options.append(f"--colo-util={max(math.ceil(job.util_pct), 1)}")
    return " ".join(options)


def _sums(sums: Savings) -> list[tuple[str, str]]:
    share = f" ({sums.gpu_hours_saved / sums.gpu_hours_alone:.0%})" if sums.gpu_hours_alone else ""
    return [
        ("Runs", f"{sums.runs} with --colo, of which {sums.shared_runs} shared a GPU"),
        ("GPU-hours alone", f"{sums.gpu_hours_alone:,.2f}"),
        ("GPU-hours used", f"{sums.gpu_hours_used:,.2f}"),
        ("GPU-hours saved", f"{sums.gpu_hours_saved:,.2f}{share}"),
        ("Paused", _clock(sums.paused_s)),
        ("Slowed", f"{sums.slowed_runs} by more than they accepted"),
        ("Restarts", str(sums.restarts)),
    ]


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
