import os

from colo_bench.chaos.results import Results
from colo_bench.chaos.site import chaos_cluster


def test_under_a_few_faults_shared_jobs_leave_the_results_of_their_twins():
    with chaos_cluster(os.environ.get("COLO_TEST_SLURM")) as cluster:
        found = Results(cluster, seed=1, say=print).run(faults=18, sharing=6)
    assert found.differences == []
    assert found.pairs >= 6
