"""What `colo history` and `colo report` ask of the dispatcher. Users reach only their own runs."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from slurm_colo.dispatcher.api import Api, Caller
from slurm_colo.history.export import check_run
from slurm_colo.history.remote import (
    JobQuery,
    NextPage,
    Page,
    Recent,
    Selection,
    Since,
    Summary,
    Upload,
)
from slurm_colo.history.savings import Harm, JobReport, Savings, harms, report
from slurm_colo.history.store import Store
from slurm_colo.model import ColoError, Run

Result = TypeVar("Result")


def add_history_routes(api: Api, store: Store, on_change: Callable[[], object]) -> None:
    """The store works in threads, so that placement goes on; `on_change` runs in the event loop."""

    async def read(method: Callable[..., Result], *arguments: object) -> Result:
        def work() -> Result:
            with store.apart() as reader:
                return method(reader, *arguments)

        return await asyncio.to_thread(work)

    async def summaries(caller: Caller, selection: Selection) -> list[Summary]:
        return await read(Store.summaries, _permitted(caller, selection))

    async def recent(caller: Caller, request: Recent) -> list[Run]:
        selection = _permitted(caller, request.selection)
        return await read(Store.recent, selection, request.count)

    async def page(caller: Caller, request: NextPage) -> Page:
        selection = _permitted(caller, request.selection)
        return await read(Store.page, selection, request.after)

    async def job(caller: Caller, query: JobQuery) -> list[JobReport]:
        selection = Selection(caller.uid, all_users=caller.sees_all)
        runs = await read(Store.of_job, selection, query.job_id)
        return [await asyncio.to_thread(report, query.job_id, runs)] if runs else []

    async def savings(caller: Caller, query: Since) -> Savings:
        selection = _permitted(caller, query.selection, reports=True)
        return await read(Store.savings, selection, query.since_s)

    async def harmed(caller: Caller, query: Since) -> list[Harm]:
        selection = _permitted(caller, query.selection, reports=True)
        runs = await read(Store.troubled, selection, query.since_s)
        return [harm for run in runs for harm in harms(run)]

    async def forget(caller: Caller, selection: Selection) -> int:
        count = await asyncio.to_thread(store.forget, _permitted(caller, selection))
        on_change()
        return count

    async def receive(caller: Caller, upload: Upload) -> int:
        for run in upload.runs:
            if run.key.uid != caller.uid and not caller.is_admin:
                raise ColoError(
                    f"only an admin may import runs for uid {run.key.uid}; "
                    f"to make them yours, add --user {caller.uid}"
                )
            check_run(run)
        if not caller.is_admin:  # or a user could write the site's report
            upload.runs = [replace(run, sharing=None) for run in upload.runs]
        new = await asyncio.to_thread(store.receive, caller.uid, upload)
        if upload.is_last:
            on_change()
        return new

    api.add("history/list", Selection, summaries)
    api.add("history/recent", Recent, recent)
    api.add("history/page", NextPage, page)
    api.add("history/job", JobQuery, job)
    api.add("history/savings", Since, savings)
    api.add("history/harmed", Since, harmed)
    api.add("history/forget", Selection, forget)
    api.add("history/import", Upload, receive)


def _permitted(caller: Caller, selection: Selection, *, reports: bool = False) -> Selection:
    """Operators get reports on all jobs, but not the history itself, which has their arguments."""
    uid = caller.uid if selection.uid is None else selection.uid
    if (selection.all_users or uid != caller.uid) and not (
        caller.sees_all if reports else caller.is_admin
    ):
        raise ColoError("only an admin may reach other users' history; drop --user and --all-users")
    return replace(selection, uid=uid)
