import os

from colo_bench.chaos.run import Chaos
from colo_bench.chaos.site import chaos_cluster


def test_a_short_chaos_run_does_no_lasting_harm():
    with chaos_cluster(os.environ.get("COLO_TEST_SLURM")) as cluster:
        result = Chaos(cluster, seed=1, say=print).run(jobs=8, faults=8)
    assert not {check: found for check, found in result.violations.items() if found}
    assert result.endings["COMPLETED"] >= 4
    assert result.faults.total() == 8
