from types import SimpleNamespace

import pytest

from slurm_colo.daemon.problems import Problems
from slurm_colo.model import ProfileKey, Run
from slurm_colo.rpc.messages import NodeReport, Receipt
from slurm_colo.watcher.uplink import Uplink


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_run_is_sent_until_the_dispatcher_has_stored_it(tmp_path, on_disk):
    sent, replies = [], [Receipt([]), Receipt(["a"]), Receipt(["b"]), Receipt([])]

    def call(route, report, reply_type):
        sent.append([run.run_id for run in report.finished])
        return replies.pop(0)

    uplink = Uplink(SimpleNamespace(call=call), tmp_path / "spool", Problems())
    if not on_disk:
        (tmp_path / "spool").rmdir()
    for run_id in "ab":
        uplink.queue(Run(run_id, ProfileKey(0, "train.sh"), 0, 60, 15, [], None))
    while replies:
        uplink.send(NodeReport("n1", []))
    assert sent == [["a", "b"], ["a", "b"], ["b"], []]
