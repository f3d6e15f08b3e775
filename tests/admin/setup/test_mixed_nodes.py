"""`colo setup --mixed`."""

from dataclasses import replace

import pytest

from slurm_colo.admin.setup.plan import install
from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.model import ColoError

A100S = tuple(Gpu("NVIDIA A100-SXM4-80GB", 81920, minor) for minor in range(2))


def set_up(site, mixed, release=(24, 11)):
    host = replace(site.host(), release=release)
    host.tree.apply(install(host, "colo", [Inventory("gpu01", A100S, 2)], mixed).changes)


def test_the_nodes_stay_in_their_partitions_and_all_of_the_model_get_its_feature(site):
    set_up(site, True)
    assert "\nPartitionName=main Nodes=ALL Default=YES\n" in site.read("slurm.conf")
    lines = {line.split()[0]: line for line in site.ours("slurm.conf")}
    assert "Nodes=gpu01" in lines["PartitionName=colo"]
    assert "gpu:g1:1" in lines["NodeName=gpu01"]
    assert lines["NodeName=gpu[02-03]"].endswith("Gres=gpu:a100:2 Features=a100")
    assert site.host().settings().slurm.mixed
    assert all("mixed = true" in site.read(f"colo_{name}.lua") for name in ("submit", "filter"))


def test_the_choice_is_kept_until_it_is_undone(site):
    before = site.snapshot()
    set_up(site, True)
    mixed = site.snapshot()
    set_up(site, None)
    assert site.snapshot() == mixed
    site.uninstall()
    assert site.snapshot() == before

    set_up(site, True)
    set_up(site, False)
    assert not site.host().settings().slurm.mixed
    assert not site.path("colo_mixed.lua").exists()


@pytest.mark.parametrize(
    ("line", "release", "mixed"),
    [
        ("", (24, 11), True),
        ("", (24, 5), False),
        ("AccountingStorageTRES=gres/gpu:a100\n", (24, 11), False),
    ],
)
def test_a_new_site_has_mixed_nodes_if_it_can(site, line, release, mixed):
    site.add(line)
    set_up(site, None, release)
    assert site.host().settings().slurm.mixed is mixed


def test_a_mig_node_elsewhere_is_left_alone_and_kept_from_jobs_that_name_the_model(site):
    site.add("NodeName=mig Gres=gpu:a100:1,gpu:1g.10gb:7\n")
    set_up(site, True)
    assert "NodeName=mig" not in str(site.ours("slurm.conf"))
    assert 'unlike = { ["a100"] = "mig" }' in site.read("colo_submit.lua")


@pytest.mark.parametrize(
    ("line", "release", "reason"),
    [
        ("", (24, 5), "need Slurm 24.11 or later, and this is 24.05"),
        ("AccountingStorageTRES=gres/gpu,gres/gpu:a100\n", (24, 11), "would match no job"),
    ],
)
def test_a_site_that_it_would_harm_is_refused(site, line, release, reason):
    site.add(line)
    with pytest.raises(ColoError, match=reason):
        set_up(site, True, release)
