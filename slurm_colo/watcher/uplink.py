"""Reports to the dispatcher. Finished runs wait on disk until it has confirmed them."""

import logging
from pathlib import Path

import msgspec

from slurm_colo.model import ColoError, Run
from slurm_colo.protocol import Dispatcher, NodeReport
from slurm_colo.watcher.jobdir import write_whole

log = logging.getLogger(__name__)

_RUNS_PER_REPORT = 50


class Uplink:
    def __init__(self, dispatcher: Dispatcher, spool: Path) -> None:
        self._dispatcher, self._spool = dispatcher, spool
        self._fault: str | None = None
        spool.mkdir(mode=0o700, parents=True, exist_ok=True)

    def queue(self, run: Run) -> None:
        try:
            write_whole(self._spool / f"{run.run_id}.json", msgspec.json.encode(run))
        except OSError as error:
            log.error("job %s goes unrecorded: %s: %s", run.job_id, self._spool, error.strerror)

    def send(self, report: NodeReport) -> bool:
        """Blocks. The history stores a run once however often it arrives."""
        files = []
        for file in sorted(self._spool.glob("[!.]*.json"))[:_RUNS_PER_REPORT]:
            try:
                report.finished.append(msgspec.json.decode(file.read_bytes(), type=Run))
                files.append(file)
            except ValueError as error:
                log.error("setting aside %s: %s", file, error)
                file.rename(file.with_suffix(".bad"))
        try:
            self._dispatcher.call("report", report, type(None))
        except ColoError as error:
            if str(error) != self._fault:
                log.warning("%s; runs wait on this node meanwhile", error)
            self._fault = str(error)
            return False
        if self._fault:
            log.info("the dispatcher answers again")
        self._fault = None
        for file in files:
            file.unlink()
        return True
