"""The pool's lines in slurm.conf and gres.conf, for clusters as people write them."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.admin.setup.plan import install
from slurm_colo.admin.setup.record import read_scans
from slurm_colo.gpu.inventory import Gpu
from slurm_colo.model import ColoError
from slurm_colo.slurm.hostlist import compress, expand

HEAD = "ClusterName=Lab\nSlurmctldHost=head\nSelectType=select/cons_tres\n"
ACCOUNTED = "AccountingStorageType=accounting_storage/slurmdbd\n"
TYPED = "gpu:g0:1,shard:g0:100,gpu:g1:1,shard:g1:100"


def lines(site, name, start):
    return [line for line in site.ours(name) if line.startswith(start)]


def test_a_gpus_number_is_its_nvml_index_and_its_file_its_minor(site):
    site.write("gres.conf", "AutoDetect=nvml\n")
    gpus = [Gpu("A100", 81920, 1, (1,), (0, 12)), Gpu("A100", 81920, 0, (0,), (12, 0))]
    site.install("gpu01", "gpu02", gpus=gpus)
    assert [line.removeprefix("NodeName=gpu[01-02] ") for line in site.ours("gres.conf")] == [
        "AutoDetect=off",
        "Name=gpu Type=g0 File=/dev/nvidia1 Cores=16-31 Links=-1,12 Flags=nvidia_gpu_env",
        "Name=shard Type=g0 Count=100 File=/dev/nvidia1",
        "Name=gpu Type=g1 File=/dev/nvidia0 Cores=0-15 Links=12,-1 Flags=nvidia_gpu_env",
        "Name=shard Type=g1 Count=100 File=/dev/nvidia0",
    ]


@pytest.mark.parametrize(
    ("before", "flags", "after"),
    [
        ("", "", ""),
        ("", "Flags=nvidia_gpu_env,opencl_env", "nvidia_gpu_env,opencl_env"),
        ("AutoDetect=nvml", "Flags=no_gpu_env", "no_gpu_env"),
        ("NodeName=gpu01 AutoDetect=nvidia", "Flags=env_uuid", "nvidia_gpu_env"),
        ("AutoDetect=nvml\nNodeName=gpu01 AutoDetect=off", "", ""),
    ],
)
def test_jobs_get_the_device_variables_that_they_got_before(site, before, flags, after):
    site.write("gres.conf", f"{before}\nName=gpu File=/dev/nvidia[0-1] {flags}\n")
    site.install("gpu01")
    written = lines(site, "gres.conf", "NodeName=gpu01 Name=gpu")
    assert [line.partition("Flags=")[2] for line in written] == [after] * 2


def test_the_sites_links_follow_their_gpus_or_it_is_told(site):
    site.write("slurm.conf", HEAD + "NodeName=gpu01 Gres=gpu:3\n")
    rows = enumerate(["-1,4,0", "4,-1,2", "0,2,-1"])
    site.write("gres.conf", "".join(f"Name=gpu File=/dev/nvidia{n} Links={r}\n" for n, r in rows))
    gpus = [Gpu("A100", 81920, minor) for minor in (2, 0, 1)]
    site.install("gpu01", gpus=gpus)
    written = lines(site, "gres.conf", "NodeName=gpu01 Name=gpu")
    assert [line.partition("Links=")[2] for line in written] == ["-1,0,2", "0,-1,4", "2,4,-1"]
    site.write("gres.conf", "Name=gpu File=/dev/nvidia[0-2] Links=-1,1,1\n")
    assert "gpu01 gets its Links from its scan" in site.install("gpu01", gpus=gpus).notes[0]


def test_a_gpu_that_cannot_share_is_refused_by_name(site):
    gpus = [Gpu("P100", 1, minor, unfit="Tesla P100 is older than Volta") for minor in range(2)]
    with pytest.raises(ColoError, match="gpu01 cannot share: Tesla P100"):
        site.install("gpu01", gpus=gpus)


def test_cores_are_the_sites_or_else_only_whole_declared_sockets(site):
    site.write("slurm.conf", HEAD + "NodeName=gpu01 CPUs=64 Gres=gpu:2\n")
    site.write("gres.conf", "Name=gpu File=/dev/nvidia0 Cores=0-7\nName=gpu File=/dev/nvidia1\n")
    site.install("gpu01", gpus=[Gpu("NVIDIA H100 PCIe", 81559, n, (n,)) for n in range(2)])
    assert lines(site, "gres.conf", "NodeName=gpu01 Name=gpu") == [
        "NodeName=gpu01 Name=gpu Type=g0 File=/dev/nvidia0 Cores=0-7",
        "NodeName=gpu01 Name=gpu Type=g1 File=/dev/nvidia1",
    ]
    assert lines(site, "slurm.conf", "NodeName")[0].endswith(" Features=h100")


def test_a_line_of_nodes_is_split_in_the_file_that_has_it(site):
    site.write("slurm.conf", HEAD + "Include %c/nodes.conf\n")
    site.write(
        "lab/nodes.conf",
        "NodeName=DEFAULT Gres=gpu:a100:2,nic:1 Feature=ib\n"
        'NodeName=gpu[08-10] NodeAddr=10.0.1.[8-10] Port=7001-7003 Reason="a b"\n',
    )
    site.install("gpu09")
    assert site.ours("lab/nodes.conf") == [
        'NodeName=gpu[08,10] NodeAddr=10.0.1.[8,10] Port=[7001,7003] Reason="a b"',
        f'NodeName=gpu09 NodeAddr=10.0.1.9 Port=7002 Reason="a b" Gres={TYPED},nic:1 '
        "Feature=ib,a100",
    ]
    assert (
        site.ours("gres.conf")[0] == "NodeName=gpu[08,10] Name=gpu Type=a100 File=/dev/nvidia[0-1]"
    )


def test_the_sites_partitions_stay_as_they_are_and_ours_is_closed(site):
    theirs = "PartitionName=lab Nodes=gpu01 AllowGroups=lab PriorityTier=9\n"
    theirs += "PartitionName=all Nodes=large PriorityTier=3\n"
    nodes = "NodeName=gpu[01-02] Gres=gpu:a100:2 Features=big\nNodeSet=large Feature=big\n"
    site.write("slurm.conf", HEAD + nodes + theirs)
    plan = site.install("gpu01")
    (ours,) = lines(site, "slurm.conf", "PartitionName")
    assert {"PartitionName=colo", "RootOnly=YES", "PriorityTier=3"} < set(ours.split())
    assert "Partition lab is left with no GPUs for jobs without --colo." in plan.notes


def test_a_shared_gpu_is_priced_at_its_partitions_and_its_models_weight(site):
    weights = "CPU=1,GRES/gpu=50,GRES/gpu:a100=0.001,GRES/gpu:t4=3"
    site.add(f'{ACCOUNTED}PartitionName=paid Nodes=ALL TRESBillingWeights="{weights},GRES/shard=1"')
    site.install("gpu01")
    assert lines(site, "slurm.conf", "PartitionName=paid")[0].endswith(
        f"={weights},GRES/colo=0.5,GRES/colo:a100=0.00001"
    )
    assert site.ours("gres.conf")[-1].endswith("Name=colo Type=a100 Count=20000 Flags=CountOnly")


def test_an_upgrade_keeps_an_open_partition_and_gives_busy_nodes_no_new_gres(site):
    site.add(f"{ACCOUNTED}PartitionName=paid Nodes=ALL TRESBillingWeights=GRES/gpu=50\n")
    site.install("gpu01")
    earlier = "PartitionName=colo Nodes=gpu01 Default=NO MaxTime=90"
    text = re.sub("PartitionName=colo .* #", f"{earlier} #", site.read("slurm.conf"))
    site.write("slurm.conf", text.replace("shard,colo", "shard"))

    def upgrade(**choices):
        host = site.host()
        host.tree.apply(install(host, "colo", host.record.pool, anew=False, **choices).changes)

    upgrade()
    assert lines(site, "slurm.conf", "PartitionName=colo") == [earlier]
    assert lines(site, "slurm.conf", "PartitionName=paid")[0].endswith("GRES/shard=0.5")
    assert "colo:" not in site.read("slurm.conf")
    upgrade(keep_open=False)
    assert "RootOnly=YES" in lines(site, "slurm.conf", "PartitionName=colo")[0]


def test_the_sites_own_pool_partition_is_kept(site):
    site.add("PartitionName=colo Nodes=gpu01 MaxTime=60\n")
    site.install("gpu01")
    assert not lines(site, "slurm.conf", "PartitionName=colo")


def test_shards_are_accounted_only_where_there_is_a_database(site):
    site.install("gpu01")
    assert not lines(site, "slurm.conf", "Accounting")
    site.add("AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageTRES=gres/gpu\n")
    site.install("gpu01")
    assert lines(site, "slurm.conf", "Accounting") == [
        "AccountingStorageTRES=gres/gpu,gres/shard,gres/colo,gres/colo:a100"
    ]


def test_a_node_with_mig_is_refused(site):
    with pytest.raises(ColoError, match="MIG"):
        site.install("gpu01", gpus=[Gpu("A100", 1, 0, mig=True), Gpu("A100", 1, 1)])


def test_scans_are_read_as_pdsh_prints_them():
    scan = '{"node":"n1","gpus":[{"model":"A100","total_mib":9,"minor":0}]}'
    assert [found.node for found in read_scans([f"n1: {scan}\r\n", "\n", scan], "f")] == ["n1"] * 2
    with pytest.raises(ColoError, match="f, line 2"):
        read_scans([scan, "n2: colo: NVML cannot start"], "f")


def test_host_lists():
    assert expand("r[1-2]n[09-10],x") == ["r1n09", "r1n10", "r2n09", "r2n10", "x"]
    assert compress(["n9", "n10", "n12", "m"]) == "n[9-10,12],m"
    for bad in ("n[1", "n[3-1]", "n[a]", "n[1-70000]", "n[1-999999999]"):
        with pytest.raises(ColoError):
            expand(bad)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.from_regex(r"[ab][019]{0,3}a?", fullmatch=True)))
def test_a_compressed_list_expands_to_the_same_names_in_order(names):
    assert expand(compress(names)) == names


def test_what_changes_in_meaning_is_said(site):
    text = site.read("slurm.conf").replace("gpu:a100:2", "gpu:a100:2,mps:200")
    site.write("slurm.conf", text)
    said = "\n".join(site.install("gpu01").notes)
    for words in ("a100 a feature", "loses the gres/mps", "PrologFlags"):
        assert words in said
    site.add("PrologFlags=Contain\n")
    assert "PrologFlags" not in str(site.install("gpu01").notes)
