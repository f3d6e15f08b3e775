"""The history's messages to and from the dispatcher, and the calls that take several."""

import secrets
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated

from msgspec import Meta, Struct

from slurm_colo.config import Settings
from slurm_colo.model import ProfileKey, Run
from slurm_colo.rpc.client import Dispatcher

PAGE_RUNS = 250  # well within a request's size, even at the longest series
_IMPORT_S = 600  # the last part stores them all

_Id = Annotated[int, Meta(ge=0, lt=2**62)]
_Name = Annotated[str, Meta(max_length=8192)]


class Selection(Struct, frozen=True):
    """Which runs. Routes: history/list, history/forget."""

    uid: _Id | None = None  # None: the caller
    all_users: bool = False
    name: _Name | None = None  # a profile's name, a script's path, or the end of that path
    run: _Name | None = None  # a run's id or a job's


class Summary(Struct):
    key: ProfileKey
    runs: int
    mean_util_pct: float | None
    peak_mem_mib: int | None
    last_started_s: float


class Recent(Struct):
    """Route: history/recent."""

    selection: Selection
    count: Annotated[int, Meta(ge=1, le=PAGE_RUNS)]


class JobQuery(Struct):
    """Route: history/job. The reply lists the job's report, or nothing."""

    job_id: _Name


class Since(Struct):
    """Route: history/savings."""

    selection: Selection
    since_s: float


class NextPage(Struct):
    """Route: history/page."""

    selection: Selection
    after: _Id = 0


class Page(Struct):
    runs: list[Run]
    last: int


class Upload(Struct):
    """A part of an import. The reply to the last counts the new runs. Route: history/import."""

    token: Annotated[str, Meta(max_length=32)]
    offset: _Id
    runs: Annotated[list[Run], Meta(max_length=PAGE_RUNS)]
    is_last: bool


def stream_runs(settings: Settings, selection: Selection) -> Iterator[Run]:
    dispatcher = Dispatcher(settings)
    after = 0
    while (page := dispatcher.call("history/page", NextPage(selection, after), Page)).runs:
        yield from page.runs
        after = page.last


def fetch_runs(settings: Settings, all_users: bool = False) -> list[Run]:
    return list(stream_runs(settings, Selection(all_users=all_users)))


def upload_runs(settings: Settings, runs: Iterable[Run]) -> int:
    """Store all of the runs or none. Returns how many were new."""
    dispatcher = Dispatcher(settings, _IMPORT_S)
    token, rest, offset = secrets.token_hex(8), iter(runs), 0
    while True:
        part = list(islice(rest, PAGE_RUNS))
        upload = Upload(token, offset, part, is_last=len(part) < PAGE_RUNS)
        new = dispatcher.call("history/import", upload, int)
        if upload.is_last:
            return new
        offset += PAGE_RUNS
