"""The pool's lines in slurm.conf and gres.conf, for clusters as people write them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_colo.admin.setup.record import read_scans
from slurm_colo.gpu.inventory import Gpu
from slurm_colo.model import ColoError
from slurm_colo.slurm.hostlist import compress, expand

HEAD = "ClusterName=Lab\nSlurmctldHost=head\nSelectType=select/cons_tres\n"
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


@pytest.mark.parametrize(
    ("first", "second", "limits"),
    [
        ("MaxTime=90", "MaxTime=1-0", "MaxTime=1-0 DefaultTime=90"),
        ("MaxTime=2:00:00 DefaultTime=5", "", "MaxTime=UNLIMITED DefaultTime=5"),
        ("MaxTime=0-2", "MaxTime=119:59", "MaxTime=0-2"),
        ("MaxMemPerNode=9 MinNodes=2", "MaxMemPerNode=10", "MaxMemPerNode=10 MinNodes=1"),
        ("", "MaxTime=5", ""),
    ],
)
def test_a_job_that_fitted_any_partition_of_the_pools_nodes_fits_it(site, first, second, limits):
    partitions = f"PartitionName=a Nodes=gpu01 {first}\nPartitionName=b Nodes=gpu01 {second}\n"
    site.write("slurm.conf", f"{HEAD}NodeName=gpu01 Gres=gpu:2\n{partitions}")
    notes = site.install("gpu01").notes
    (line,) = lines(site, "slurm.conf", "PartitionName=colo")
    assert line.split()[2:-1] == limits.split()
    assert any("every job of a, b fits" in note for note in notes) == (limits != first)


def test_a_partition_that_later_nodes_no_longer_join_is_named(site):
    site.add("NodeSet=fixed Nodes=gpu01\nPartitionName=listed Nodes=fixed,cpu1\n")
    (note,) = (note for note in site.install("gpu01").notes if "dynamic" in note)
    assert note.startswith("Partition main")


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


def test_pool_nodes_leave_every_partition_and_keep_their_access_rules(site):
    site.write(
        "slurm.conf",
        HEAD + "NodeName=gpu[01-02] Gres=gpu:a100:2 Features=big\nNodeSet=large Feature=big\n"
        "PartitionName=lab Nodes=gpu01 Default=YES AllowGroups=lab DefMemPerGPU=9 "
        'OverSubscribe=FORCE TRESBillingWeights="CPU=1,GRES/gpu=50"\n'
        "PartitionName=all Nodes=large\n",
    )
    plan = site.install("gpu01")
    assert lines(site, "slurm.conf", "PartitionName")[1:] == [
        "PartitionName=colo Nodes=gpu01 Default=NO AllowGroups=lab "
        "TRESBillingWeights=CPU=1,GRES/gpu=50,GRES/shard=0.5",
        "PartitionName=all Nodes=gpu02",
    ]
    assert 'PartitionName=lab Nodes="" ' in site.read("slurm.conf")
    assert "Partition lab is left with no nodes." in plan.notes


def test_the_sites_own_pool_partition_is_kept(site):
    site.add("PartitionName=colo Nodes=gpu01 MaxTime=60\n")
    site.install("gpu01")
    assert not lines(site, "slurm.conf", "PartitionName=colo")


def test_shards_are_accounted_only_where_there_is_a_database(site):
    site.install("gpu01")
    assert not lines(site, "slurm.conf", "Accounting")
    site.add("AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageTRES=gres/gpu\n")
    site.install("gpu01")
    assert lines(site, "slurm.conf", "Accounting") == ["AccountingStorageTRES=gres/gpu,gres/shard"]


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
    site.write("slurm.conf", text.replace("Default=YES", "Default=YES ExclusiveUser=YES"))
    said = "\n".join(site.install("gpu01").notes)
    for words in ("a100 a feature", "loses the gres/mps", "PrologFlags", "without ExclusiveUser"):
        assert words in said
    site.add("PrologFlags=Contain\n")
    assert "PrologFlags" not in str(site.install("gpu01").notes)
