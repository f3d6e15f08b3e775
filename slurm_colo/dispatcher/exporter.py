"""The dispatcher's metrics: the pool as a whole. They name no job and no user."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractAsyncContextManager

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from slurm_colo.config.export import ExportSettings
from slurm_colo.daemon.prometheus import gauge, serving
from slurm_colo.history.savings import Savings
from slurm_colo.model import Cause
from slurm_colo.rpc.messages import GpuStatus, Status, Totals

_SUBJECTS = ("slurm", "history")


def totals(pool: list[GpuStatus], waiting: int) -> Totals:
    """From the pool's GPUs, before any job is hidden."""
    tenants = [len(gpu.jobs) for gpu in pool if gpu.jobs]
    return Totals(len(pool), len(tenants), sum(tenants), sum(tenants) - len(tenants), waiting)


def exporting(
    settings: ExportSettings,
    status: Callable[[], Status],
    pool_nodes: Callable[[], Collection[str]],
    faults: Callable[[], Collection[str]],
    savings: Savings,
    harms: Counter[tuple[str, str]],
    shows_nodes: Callable[[], bool],
) -> AbstractAsyncContextManager[None]:
    """`faults` gives the subjects that have one now. The functions are called in the loop."""

    def collect() -> Iterator[Metric]:
        now, faulty = status(), faults()
        for name, meaning, value in (
            ("gpus", "GPUs of the pool whose watcher reports.", now.totals.pool_gpus),
            ("gpus_used", "Those of them that have a job.", now.totals.used_gpus),
            ("gpus_saved", "Running jobs less the GPUs they use.", now.totals.saved_gpus),
            ("jobs_running", "Jobs on the pool's GPUs.", now.totals.running_jobs),
            ("jobs_waiting", "Jobs and array tasks that wait.", now.totals.waiting_jobs),
        ):
            yield gauge(f"colo_pool_{name}", meaning, [({}, value)])
        for name, meaning, amount in (
            ("runs", "Runs with --colo that have ended.", savings.runs),
            ("runs_shared", "Those of them that had a neighbour.", savings.shared_runs),
            ("runs_slowed", "Those slowed by more than they accepted.", savings.slowed_runs),
            ("runs_failed", "Those that failed because they shared.", harms["failed", ""]),
            ("paused_seconds", "How long they were paused.", savings.paused_s),
            ("gpu_seconds_alone", "What they would take alone.", 3600 * savings.gpu_hours_alone),
            ("gpu_seconds_used", "What they took.", 3600 * savings.gpu_hours_used),
        ):
            yield CounterMetricFamily(f"colo_{name}", meaning, amount)
        meaning = "Runs that sharing had requeued."
        restarts = CounterMetricFamily("colo_restarts", meaning, labels=["cause"])
        for cause in Cause:
            restarts.add_metric([cause], harms["restarted", cause])
        yield restarts
        heard = {gpu.node for gpu in now.gpus}
        silent = set(pool_nodes()) - heard
        reporting = {node: node in heard for node in sorted(heard | silent)}
        if not (shows_nodes() or settings.job_series == "always"):  # any local user can read this
            reporting = {"any": not silent}
        yield gauge(
            "colo_node_reporting",
            "0 for a node of the pool whose watcher is silent.",
            (({"node": node}, up) for node, up in reporting.items()),
        )
        yield gauge(
            "colo_node_problems",
            "The other problems that colo-status lists, such as a hung driver or a missing GPU.",
            [({}, max(0, len(now.problems) - len(faulty) - len(silent)))],
        )
        yield gauge(
            "colo_dispatcher_fault",
            "1 while it cannot use Slurm, write the history or finish a tick.",
            (({"subject": name}, name in faulty) for name in sorted({*_SUBJECTS, *faulty})),
        )

    return serving(settings, settings.dispatcher_port, "dispatcher", collect)
