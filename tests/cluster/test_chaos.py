from slurm_colo.lab.bench.chaos import Chaos


def test_a_short_chaos_run_does_no_lasting_harm(cluster):
    result = Chaos(cluster.sandbox, seed=1).run(jobs=30, faults=10, advance=lambda: None)
    assert not {check: found for check, found in result.violations.items() if found}
    assert result.endings["COMPLETED"] > 15
    assert result.faults.total() == 10
