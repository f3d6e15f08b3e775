"""The columns of jobs.csv that make a job an inference job."""

from pathlib import Path

from slurm_colo.model import ColoError, Role, Slo
from slurm_colo.plan.serving import read_arrivals
from slurm_colo.plan.workload import Arrivals, Service, Trace
from slurm_colo.tables.table import Table

COLUMNS = "role", "slo", "service_ms", "arrivals"

_ROLES = {"train": Role.TRAIN, "training": Role.TRAIN, "infer": Role.INFER, "inference": Role.INFER}
_FEWEST_PER_S, _MOST_PER_S = 0.001, 10_000


class Reader:
    def __init__(self, table: Table, folder: Path) -> None:
        self._table, self._folder = table, folder
        self._traces: dict[str, Arrivals] = {}

    def read(
        self, trace: Trace, role: str, slo: str, service_ms: str, arrivals: str
    ) -> tuple[Role, Slo | None, Service | None]:
        table, serves = self._table, bool(slo or service_ms or arrivals)
        chosen = _ROLES.get(role.lower() or ("infer" if serves else "train"))
        if chosen is None:
            raise table.fault(f"role is {role[:40]!r}", "write train or infer")
        if not serves:
            return chosen, None, None
        if chosen is Role.TRAIN:
            raise table.fault("a training job has inference columns", "empty them, or write infer")
        time_ms = table.number("service_ms", service_ms, 0.1, 600_000)
        return chosen, self._slo(slo), self._service(time_ms, arrivals, trace)

    def _slo(self, text: str) -> Slo | None:
        try:
            slo = Slo.parse(text.lower().replace(" ", "")) if text else None
        except ColoError:
            raise self._table.fault(f"slo is {text[:40]!r}", "write p99:200ms or mean:1s") from None
        if slo and slo.signal != "latency":
            raise self._table.fault("a plan has no tokens", "give an SLO on the whole request")
        return slo

    def _service(self, service_ms: float, arrivals: str, trace: Trace) -> Service:
        if not arrivals:  # as many requests as explain its load, to the percent
            return Service(service_ms, max(round(100 * trace.load.mean()), 1) * 10 / service_ms)
        if not arrivals.strip("0123456789.,+-eE"):
            rate = self._table.number("arrivals", arrivals, _FEWEST_PER_S, _MOST_PER_S)
            return Service(service_ms, rate)
        if arrivals not in self._traces:
            try:
                self._traces[arrivals] = Arrivals(arrivals, read_arrivals(self._folder / arrivals))
            except ColoError as error:
                raise self._table.fault(
                    str(error), "or write a number of requests a second"
                ) from None
        times_s = self._traces[arrivals].times_s
        return Service(service_ms, len(times_s) / max(times_s[-1], 1), self._traces[arrivals])
