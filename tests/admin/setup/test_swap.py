"""The host's memory that setup sets aside for swapping."""

import pytest

from slurm_colo.admin.setup.plan import install
from slurm_colo.admin.setup.swap import proposed_gib, set_aside
from slurm_colo.model import ColoError
from slurm_colo.slurm.conf import Pairs


def test_it_is_added_to_what_the_site_has_set_aside():
    node = Pairs("NodeName=a RealMemory=512000 MemSpecLimit=2000")
    assert set_aside("a", node, 81920) == {"MemSpecLimit": "83920"}
    assert [proposed_gib(node, gpus, 81559) for gpus in (1, 4)] == [80, 31]


@pytest.mark.parametrize(
    ("line", "words"), [("CPUs=4", "no RealMemory"), ("RealMemory=99", "smaller")]
)
def test_a_node_must_have_that_memory(line, words):
    with pytest.raises(ColoError, match=words):
        set_aside("a", Pairs(f"NodeName=a {line}"), 1024)


def test_it_stays_until_it_is_turned_off(site):
    site.install("gpu01")
    pool, conf = site.host().record.pool, site.path(site.host().slurm_conf)
    conf.write_text(f"NodeName=DEFAULT RealMemory=500000\n{conf.read_text()}")
    for given, mib in (1024, 1024), (None, 1024), (0, 0):
        site.host().tree.apply(install(site.host(), "colo", pool, swap_mib=given).changes)
        assert site.host().settings().watcher.swap_mib == mib
        aside = f"MemSpecLimit={1024 * len(pool[0].gpus)} "
        assert sum(aside in path.read_text() for path in conf.parent.glob("*.conf")) == bool(mib)
