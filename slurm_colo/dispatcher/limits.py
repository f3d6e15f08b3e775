"""Tells job_submit what it must know of GPU limits and stops. etc/colo_state.lua reads it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from slurm_colo.atomic import write_whole
from slurm_colo.scheduler.snapshot import Snapshot
from slurm_colo.slurm.accounting import Limit

log = logging.getLogger(__name__)

_HOLDS_S = 120  # so that nothing is held back for a dispatcher that is gone


class LimitsFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "limits"
        self._said: object = None
        self._lines: list[str] = []
        self._until_s = 0.0

    def update(self, snapshot: Snapshot, shared: Sequence[Limit]) -> None:
        """`shared`: the limits of which shared jobs use a part."""
        books, now_s, closed = snapshot.books, snapshot.now_s, snapshot.stops.submissions
        most = books.rules.most_shared if books else {}
        owners = {(each.uid, each.account) for each in shared}
        fresh = not self._lines or now_s < self._until_s - _HOLDS_S / 2
        if (most, owners, closed) == self._said and fresh:
            return
        self._said, self._until_s = (most, owners, closed), now_s + _HOLDS_S
        accounts = books.accounts_under({name for _, name in owners if name}) if books else ()
        self._lines = [
            *(f"most {qos} {gpus}" for qos, gpus in most.items()),
            *(f"shares user {uid} 1" for uid, _ in owners if uid is not None),
            *(f"shares account {account} 1" for account in accounts),
            *["shares all 1"] * ((None, "") in owners),
            *["closed 1"] * closed,
        ]
        try:
            text = "\n".join([f"until {self._until_s:.0f}", *self._lines, ""])
            write_whole(self._path, text.encode())
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error)
