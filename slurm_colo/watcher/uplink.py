"""Reports to the dispatcher. Finished runs wait on disk until it has confirmed them."""

import logging
from pathlib import Path

import msgspec

from slurm_colo.atomic import write_whole
from slurm_colo.daemon.problems import Problems
from slurm_colo.model import ColoError, Run
from slurm_colo.rpc.client import Dispatcher
from slurm_colo.rpc.messages import PROTOCOL, NodeReport, Receipt
from slurm_colo.watcher.jobs.disk import write_fault

log = logging.getLogger(__name__)

_RUNS_PER_REPORT = 50


class Uplink:
    def __init__(self, dispatcher: Dispatcher, spool: Path, problems: Problems) -> None:
        self._dispatcher, self._spool, self._problems = dispatcher, spool, problems
        self._link = Problems()  # only logged: it would be stale by the time that it arrived
        self._unsaved: list[Run] = []  # held in memory while the disk is full
        self.recalled: dict[str, str] = {}  # as in the last receipt
        spool.mkdir(mode=0o700, parents=True, exist_ok=True)

    def queue(self, run: Run) -> None:
        try:
            write_whole(self._spool / f"{run.run_id}.json", msgspec.json.encode(run))
        except OSError as error:
            self._unsaved.append(run)
            self._problems.note(
                "spool", f"cannot write to {self._spool} ({error.strerror}); runs wait in memory"
            )

    def send(self, report: NodeReport) -> bool:
        """Blocks. The history stores a run once however often it arrives."""
        if "spool" in self._problems.current() and not write_fault(self._spool):
            self._problems.note("spool", None)
        unsaved = self._unsaved[:_RUNS_PER_REPORT]
        report.finished += unsaved
        report.protocol = PROTOCOL
        files = {}
        for file in sorted(self._spool.glob("[!.]*.json"))[:_RUNS_PER_REPORT]:
            try:
                report.finished.append(msgspec.json.decode(file.read_bytes(), type=Run))
                files[file] = report.finished[-1].run_id
            except ValueError as error:
                log.error("setting aside %s: %s", file, error)
                file.rename(file.with_suffix(".bad"))
        try:
            receipt = self._dispatcher.call("report", report, Receipt)
        except ColoError as error:
            self._link.note("the dispatcher", f"{error}; runs wait on this node meanwhile")
            return False
        self._link.note("the dispatcher", None)
        self.recalled = receipt.recalled
        stored = set(receipt.stored)
        self._unsaved[: len(unsaved)] = [run for run in unsaved if run.run_id not in stored]
        for file, run_id in files.items():
            if run_id in stored:
                file.unlink(missing_ok=True)
        return True
