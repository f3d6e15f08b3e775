"""Between the watcher and its scraping process. Root takes nothing else from a job's metrics."""

from msgspec import Struct

from slurm_colo.model import Endpoint, Slo
from slurm_colo.slo import Window

MAX_MESSAGE_BYTES = 100_000  # room for a window of page.MAX_SAMPLES buckets


class Order(Struct, frozen=True, array_like=True):
    number: int  # one for all scrapes of a job
    slo: Slo
    endpoint: Endpoint
    url: str = ""  # empty: forget the job
    key: str | None = None


class Result(Struct, frozen=True, array_like=True):
    number: int
    window: Window | None = None
    fault: str | None = None  # why there is no window
    warning: str | None = None
    refused: bool = False  # the server wants a key
    hurry: bool = False  # another scrape at once would tell whether the metric counts scrapes
    page_bytes: int = 0
