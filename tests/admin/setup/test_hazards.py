"""What setup and doctor say of a site whose settings would harm sharing."""

from dataclasses import replace

import pytest

from slurm_colo.admin.doctor import CHECKS
from slurm_colo.admin.doctor.facts import Facts
from slurm_colo.admin.setup import hazards
from slurm_colo.admin.setup.plan import install

TMPFS, LINUX = "JobContainerType=job_container/tmpfs", "NamespaceType=namespace/linux"


def doctor(site, check):
    facts, host = Facts("gpu01"), site.host()
    facts.known = {"colo.toml": host.settings(), "Slurm's commands": host}
    (finding,) = CHECKS[check](facts)
    return finding


@pytest.mark.parametrize(
    ("plugin", "text", "nodes"),
    [
        (TMPFS, "AutoBasePath=true\nBasePath=/scratch", "gpu[01-02]"),
        (TMPFS, "BasePath=/scratch Dirs=/tmp,/var/tmp", None),
        (TMPFS, "BasePath=/s Dirs=/tmp\nNodeName=gpu02 Dirs=/dev/shm", "gpu02"),
        ("NamespaceType=namespace/tmpfs", "BasePath=/s\nNodeName=gpu[01-02] BasePath=none", None),
        (LINUX, "defaults:\n  base_path: /s\n  # dirs: /tmp", "gpu[01-02]"),
        (LINUX, 'defaults:\n  dirs: "/tmp" # not /dev/shm', None),
        (LINUX, "defaults:\n  dir_confs:\n    - path: /dev/shm", "gpu[01-02]"),
        ("JobContainerType=job_container/none", "BasePath=/s", None),
    ],
)
def test_a_private_dev_shm(site, plugin, text, nodes):
    site.add(f"{plugin}\n")
    site.write("namespace.yaml" if plugin == LINUX else "job_container.conf", text)
    said = [note for note in site.install("gpu01", "gpu02").notes if "/dev/shm" in note]
    assert [f"on {nodes} its own" in note for note in said] == ([True] if nodes else [])
    assert doctor(site, "shared-memory").level == ("warning" if nodes else "ok")


@pytest.mark.parametrize(
    ("answer", "level"), [("echo v b true", "warning"), ("echo v b false", "ok"), ("exit 1", "ok")]
)
def test_logind_is_asked_whether_it_removes_ipc(site, tmp_path, monkeypatch, answer, level):
    site.install("gpu01")
    (tmp_path / "busctl").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "busctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hazards, "_SYSTEMD", tmp_path)
    assert doctor(site, "remove-ipc").level == level


@pytest.mark.parametrize(("size", "level"), [(87, "ok"), (88, "warning")])
def test_a_pipe_folder_may_have_87_bytes(site, size, level):
    run_dir = "/".ljust(size - len("/gpu01/mps/0_1.1-4294967294"), "r")
    site.write("colo.toml", f"[watcher]\nrun_dir = '{run_dir}'\n")
    assert ("shorten" in str(site.install("gpu01").notes)) == (level == "warning")
    assert doctor(site, "pipe-path").level == level


def test_numbers_without_constrained_devices(site):
    site.install("gpu01")
    assert "without ConstrainDevices" in doctor(site, "device-names").message
    host = replace(site.host(), release=(24, 11))
    plan = install(host, "colo", host.record.pool, mixed=True)
    host.tree.apply(plan.changes)
    assert site.host().settings().watcher.device_names == "uuids"
    site.write("colo.toml", site.read("colo.toml").replace("uuids", "numbers"))
    site.write("cgroup.conf", "ConstrainDevices=yes\n")
    assert doctor(site, "device-names").level == "warning"  # only task/cgroup reads that
    site.add("TaskPlugin=task/affinity,task/cgroup\n")
    assert doctor(site, "device-names").level == "ok"


def test_a_backup_controller_and_other_authentication_are_mentioned(site):
    site.add("AuthType=auth/slurm\n")
    backup, munge = site.install().notes
    assert "does not fail over" in backup
    assert "Run munged" in munge
    site.write("slurm.conf", "SlurmctldHost=head\nAuthType=auth/munge\n")
    assert not site.install().notes
