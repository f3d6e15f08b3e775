"""The checks that a sandbox cannot be made to fail, on facts as Slurm and NVML give them."""

import os
from types import SimpleNamespace

import psutil
import pytest

from slurm_colo.admin.doctor import CHECKS, examine, services
from slurm_colo.admin.doctor.facts import Facts
from slurm_colo.admin.setup.record import Record
from slurm_colo.config import DispatcherSettings, Settings
from slurm_colo.gpu import inventory
from slurm_colo.gpu.inventory import Gpu, Inventory
from slurm_colo.slurm.conf import Pairs


def check(name, *, config=(), partition="", ours="RootOnly=YES", gpus=(), settings=None):
    facts, found = Facts("n1"), Inventory("n1", gpus)
    facts.known = {
        "colo.toml": settings or Settings(),
        "slurmctld": {"selecttypeparameters": "CR_CORE_MEMORY", **dict(config)},
        "Slurm's commands": SimpleNamespace(record=Record(pool=(found,)), release=(22, 5)),
        "Slurm's partitions": {
            "colo": Pairs(f"PartitionName=colo Nodes=n1 {ours}"),
            "gpu": Pairs(f"PartitionName=gpu Nodes=n1 {partition}"),
        },
        "Slurm's nodes": {"n1": Pairs("NodeAddr=192.0.2.1 Gres=gpu:2 State=IDLE+DYNAMIC_NORM")},
        "NVML": found,
    }
    return [f"{finding.level}: {finding.message}" for finding in CHECKS[name](facts)]


def test_a_job_without_mem_must_not_take_the_node():
    assert "takes all" in check("default-memory", partition="DefMemPerNode=UNLIMITED")[0]
    assert check("default-memory", partition="DefMemPerCPU=1000")[0].startswith("ok")
    assert "not count" in check("default-memory", config={"selecttypeparameters": "CR_CORE"})[0]


def test_a_price_that_shared_jobs_escape_is_named():
    config = {"accountingstoragetype": "accounting_storage/slurmdbd"}
    assert "billed by shards" in check("gpu-limits", config=config)[0]
    config["accountingstoragetres"] = "gres/gpu,gres/colo"
    for weights, level in ("GRES/gpu=9", "warning"), ("GRES/gpu=9,GRES/colo=0.09", "ok"):
        found = check("gpu-limits", config=config, partition=f"TRESBillingWeights={weights}")
        assert found[0].startswith(level)


def test_an_open_partition_of_ours_that_passes_a_closed_one_is_named():
    assert "past the rules of gpu" in str(check("pool", partition="AllowGroups=lab", ours=""))
    assert "past the rules" not in str(check("pool", partition="AllowGroups=lab"))


@pytest.mark.parametrize(("version", "level"), [("23.02.1", "warning"), ("23.02.10", "ok")])
def test_a_slurm_that_cancels_shared_jobs_is_named(version, level):
    assert check("slurm-version", config={"slurm_version": version})[0].startswith(level)


def test_slurm_settings_that_shards_need():
    config = {"grestypes": "gpu,mps", "prologflags": "Alloc,NoHold", "selecttype": "select/linear"}
    levels = [text.partition(":")[0] for text in check("slurm-settings", config=config)]
    assert levels == ["broken", "broken", "warning", "warning"]


def test_compute_mode_and_mig():
    gpus = (Gpu("A100", 1, 0, mig=True), Gpu("A100", 1, 1, exclusive=True))
    assert check("mig", gpus=gpus)[0].startswith("broken: GPU 0")
    assert check("compute-mode", gpus=gpus)[0].startswith("broken: GPU 1")


@pytest.mark.parametrize(
    ("kind", "level"), [("nfs4", "broken"), ("tmpfs", "warning"), ("xfs", "ok")]
)
def test_the_databases_file_system(monkeypatch, kind, level):
    kinds = {"/": "ext4", "/var/lib": kind, "/var/lib/slurm": "lustre"}
    mounts = [SimpleNamespace(mountpoint=path, fstype=kind) for path, kind in kinds.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert check("database")[0].startswith(level)


def test_the_dispatcher_must_be_in_reach_and_allowed():
    config = {"slurmuser": "slurm(64030)"}
    assert "loopback" in check("address", config=config)[0]
    settings = Settings(dispatcher=DispatcherSettings(host="192.0.2.9", user="ada"))
    assert "may not update" in check("address", config=config, settings=settings)[0]


def test_code_must_be_safe_from_users_and_open_to_slurm(monkeypatch, tmp_path):
    monkeypatch.setattr(services, "PACKAGE", tmp_path)
    config = {"slurmuser": "slurm(64030)", "slurmduser": f"me({os.getuid()})"}
    for mode, fault in ((0o777, "others can change"), (0o700, "cannot enter")):
        tmp_path.chmod(mode)
        assert f"{fault} {tmp_path}" in check("ownership", config=config)[0]


def test_off_the_cluster_each_fault_is_told_once(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("COLO_CONFIG", str(tmp_path / "absent.toml"))
    faults = [finding for finding in examine(Facts(None)) if finding.level != "skipped"]
    assert [fault.check for fault in faults] == ["settings", "slurm-version"]
    assert all(fault.level == "broken" and fault.fix for fault in faults)


def test_a_scan_counts_nvlinks_and_finds_the_near_socket(monkeypatch):
    def pci(bus):
        return SimpleNamespace(domain=0, bus=bus, device=0)

    nvml = inventory.pynvml
    monkeypatch.setattr(nvml, "nvmlDeviceGetNvLinkState", lambda _, link: link < 3)
    monkeypatch.setattr(nvml, "nvmlDeviceGetNvLinkRemotePciInfo", lambda _, n: pci([2, 2, 9][n]))
    monkeypatch.setattr(nvml, "nvmlDeviceGetCpuAffinity", lambda *_: [0, 0b10])
    assert inventory._links(None, [(0, 1, 0), (0, 2, 0)]) == (0, 2)
    assert inventory._near_sockets(None, {1: 0, 65: 1}) == (1,)
