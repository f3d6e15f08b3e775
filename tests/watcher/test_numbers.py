"""Which GPU a number means: to Slurm, and to CUDA with MPS and without it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_colo.gpu.nvml import Device
from slurm_colo.watcher.jobs.environment import memory_fraction
from slurm_colo.watcher.jobs.naming import Naming
from slurm_colo.watcher.observe import gres
from slurm_colo.watcher.site import Site

GPUS = tuple(Device(n, f"GPU-{n}", "a100", 81920, minor=m) for n, m in enumerate([2, 3, 0, 1]))


@pytest.mark.parametrize(
    ("text", "indexes"),
    [
        ("Name=gpu File=/dev/nvidia[0-3]", [2, 3, 0, 1]),
        ("name=gpu file=/dev/nvidia3 # File=/dev/nvidia1\nName=gpu \\\n File=/dev/nvidia0", [1, 2]),
        ("NodeName=n[2-9] Name=gpu File=/dev/nvidia0\nNodeName=n1 Name=gpu File=/dev/nvidia2", [0]),
        ("Name=shard Count=100 File=/dev/nvidia0\nInclude more.conf", [3]),
        ("AutoDetect=nvml", [0, 1, 2, 3]),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0,2]", [0, 2]),
        ("AutoDetect=nvml\nNodeName=n1 AutoDetect=off Name=gpu File=/dev/nvidia[0,2]", [2, 0]),
        ("", [0, 1, 2, 3]),
    ],
)
def test_slurm_counts_device_files(tmp_path, monkeypatch, text, indexes):
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    (tmp_path / "slurm.conf").touch()
    (tmp_path / "gres.conf").write_text(text)
    (tmp_path / "more.conf").write_text('Name=gpu File="/dev/nvidia1"')
    assert gres.numbered("n1", GPUS) == {n: GPUS[index] for n, index in enumerate(indexes)}


@given(st.lists(st.sampled_from(GPUS), min_size=1, unique=True), st.booleans())
def test_a_number_means_the_same_gpu_once_mps_is_lost(own, fenced):
    own.sort(key=GPUS.index)
    naming = Naming.choose("numbers", fenced=fenced, mixed=False)
    served = naming.served(own, GPUS)
    for counted in served, own if fenced else GPUS:
        assert [counted[int(name)] for name in naming.names(own, served)] == own


def test_no_daemon_opens_an_ordinary_jobs_gpu():
    assert Naming.choose("numbers", fenced=False, mixed=True).served(GPUS[2:3], GPUS) == [GPUS[2]]


@pytest.mark.parametrize(("tasks", "fenced"), [("task/cgroup,task/affinity", True), ("", False)])
def test_constrain_devices_needs_the_cgroup_task_plugin(tasks, fenced):
    config = {"constraindevices": "yes", "taskplugin": tasks, "killwait": "12 sec"}
    assert Site.read(config) == Site(fenced, kills_orphans=True, kill_wait_s=12)


def test_the_memory_fraction_leaves_room_for_cuda():
    fractions = [memory_fraction(mib, 81920) for mib in (1, 1024, 20480, 81920)]
    assert fractions == ["0.001", "0.006", "0.237", "0.95"]
