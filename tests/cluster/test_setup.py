"""`colo setup` and `colo doctor` on a live cluster that has its own prolog and Lua files."""

import json
import os
import re
import signal
import struct
from contextlib import contextmanager

import msgspec
import pytest

from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import temporary_sandbox

JOB_SUBMIT = """\
function slurm_job_submit(job)
    job.comment = "seen " .. tostring(job.tres_per_node)
    return job.name == "banned" and slurm.ERROR or slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
return slurm.SUCCESS
"""
CLI_FILTER = """\
function slurm_cli_setup_defaults() return slurm.SUCCESS end
function slurm_cli_post_submit() return slurm.SUCCESS end
function slurm_cli_pre_submit(options)
    return options["job-name"] == "filtered" and slurm.ERROR or slurm.SUCCESS
end
"""
TRAIN = "colo emulate train --util 30 --mem 4G --seconds {}"
SHARE = "--colo --colo-mem=5G --colo-util=30 --gres=gpu:1"


@pytest.fixture
def sandbox():
    """Each test changes its cluster, so it has its own: pool node n1 and the ordinary n2."""
    with temporary_sandbox(1, 2, slurm=os.environ.get("COLO_TEST_SLURM")) as sandbox:
        yield sandbox


def restart(cluster):
    """As an admin would after `colo setup --apply`. Slurm keeps its state."""
    names = ["slurmctld", "slurmd-n1", "slurmd-n2", "dispatcher", "watcher-n1", "watcher-n2"]
    supervisor.end(list(filter(None, map(cluster.daemon, names))), grace_s=30)
    cluster.daemon("supervisor").send_signal(signal.SIGHUP)

    def up():
        states = cluster.run("sinfo", "-hN", "-pgpu", "-o", "%T").stdout.split()
        assert not re.search("drain|inval", str(states)), cluster.out("sinfo", "-R")
        return states == ["idle"] * 2 and (s := cluster.sandbox.status()) and len(s.gpus) == 4

    cluster.wait(up, "the cluster to come back")


def on_n1(cluster):
    driver = f"{cluster.folder}/lib/nvml:$LD_LIBRARY_PATH"
    return "sh", "-c", f'SLURMD_NODENAME=n1 LD_LIBRARY_PATH="{driver}" "$@"', "sh"


def doctor(cluster):
    """Its exit status on n1, and its faults by check."""
    done = cluster.run(*on_n1(cluster), "colo", "doctor", "--node=n1", "--json")
    findings = json.loads(done.stdout)["findings"]
    faults = {f["check"]: f for f in findings if f["level"] in ("warning", "broken")}
    assert all(fault["fix"] for fault in faults.values())
    assert done.returncode == max(
        (1 + (f["level"] == "broken") for f in faults.values()), default=0
    )
    for of_this_machine in ("ownership", "database", "remove-ipc"):
        faults.pop(of_this_machine, None)
    return faults


def files(cluster):
    return {path: path.read_bytes() for path in cluster.folder.glob("etc/**/*") if path.is_file()}


@pytest.mark.timeout(400)
def test_from_observing_to_sharing_and_back(cluster):
    etc, ran = cluster.folder / "etc", cluster.work / "prolog.log"
    cluster.out("colo", "setup", "--uninstall", "--apply")
    own = {
        "prolog": f"#!/bin/sh\necho $SLURM_JOB_ID >>{ran}\n",
        "job_submit.lua": JOB_SUBMIT,
        "cli_filter.lua": CLI_FILTER,
    }
    for name, text in own.items():
        (etc / name).write_text(text)
    (etc / "prolog").chmod(0o755)
    with (etc / "slurm.conf").open("a") as conf:
        conf.write(f"Prolog={etc}/prolog\nJobSubmitPlugins=lua\nCliFilterPlugins=lua\n")
    plain = files(cluster)
    assert f"+Prolog={etc}/colo-prolog-chain" in cluster.out("colo", "setup")
    assert files(cluster) == plain

    cluster.out("colo", "setup", "--apply")
    restart(cluster)
    assert not doctor(cluster)
    assert cluster.out("sinfo", "-h", "-o", "%R %G") == "gpu gpu:a100:2\n"
    job = cluster.submit(f"{SHARE} --colo-profile=x", TRAIN.format(12))
    assert "does not share GPUs yet" in job.stderr
    cluster.out("srun", "--gres=gpu:1", *TRAIN.format(12).split())
    assert job.wait_ended() == "COMPLETED"
    assert job.id in ran.read_text().split()
    listing = "colo", "history", "list"
    cluster.wait(lambda: cluster.out(*listing).count("A100") == 2, "both runs in the history")

    assert "--scan" in cluster.run("colo", "setup", "--pool=n1").stderr
    scan = cluster.out(*on_n1(cluster), "colo", "setup", "--scan", "--node=n1")
    (cluster.work / "gpus.json").write_text(scan)
    said = cluster.out("colo", "setup", "--pool=n1", "--no-mixed", "--gpus=gpus.json", "--apply")
    assert {name: (etc / name).read_text() for name in own} == own
    restart(cluster)
    assert doctor(cluster).keys() == {"job-submit", "cli-filter"}
    submit_line, filter_line = re.findall(r"pcall\(.*\)", said)
    (etc / "job_submit.lua").write_text(JOB_SUBMIT.replace("\nreturn", f"\n{submit_line}\nreturn"))
    (etc / "cli_filter.lua").write_text(CLI_FILTER + filter_line)
    restart(cluster)
    assert not doctor(cluster)
    assert "nothing to change" in cluster.out("colo", "setup", "--apply")
    first, second = (cluster.submit(SHARE, TRAIN.format(300)) for _ in range(2))
    assert first.gpu() == second.gpu()
    assert re.search(r"Comment=seen gres.gpu", second.show())
    assert second.id in ran.read_text().split()
    for name in ("banned", "filtered"):
        assert cluster.run("sbatch", "--colo", "-J", name, "--wrap=true").returncode
    cluster.drain()

    cluster.out("colo", "setup", "--uninstall", "--apply")
    assert cluster.submit("-w n2", "true").wait_ended() == "COMPLETED"  # on the old prolog
    restart(cluster)
    cluster.out("colo", "setup", "--uninstall", "--apply")
    assert not [*etc.glob("colo[-_]*"), *etc.glob("systemd/*"), *etc.glob("../lib/colo.so")]
    for path in (etc / "slurm.conf", etc / "gres.conf", etc / "prolog"):
        assert path.read_bytes() == plain[path]
    assert cluster.submit("--gres=gpu:a100:2 -w n1", "true").wait_ended() == "COMPLETED"


def test_uninstall_restores_waiting_jobs_and_waits_for_them(cluster):
    supervisor.end([cluster.daemon("dispatcher")])
    job = cluster.submit(SHARE, "sleep 300")
    before = files(cluster)
    done = cluster.run("colo", "setup", "--uninstall", "--apply")
    assert "restored to whole GPUs: 1" in done.stdout
    assert f"await shared GPUs ({job.id})" in done.stderr
    assert files(cluster) == before
    job.wait_running().cancel()
    cluster.wait(lambda: not cluster.out("squeue", "-h"), "the job to leave")
    staged = cluster.work / "staged"
    cluster.out("env", f"DESTDIR={staged}", "colo", "setup", "--observe-only", "--apply")
    assert files(cluster) == before
    assert "observe_only" in next(staged.rglob("plugstack.conf")).read_text()


def test_a_backup_controller_restores_jobs_when_the_first_host_is_gone(cluster):
    """Nothing listens at the first controller's address, and this host takes over."""
    supervisor.end([cluster.daemon("dispatcher")])
    job = cluster.submit(SHARE, "true")
    supervisor.end([cluster.daemon("slurmctld")], grace_s=30)
    conf, settings = cluster.folder / "etc/slurm.conf", cluster.folder / "etc/colo.toml"
    # A first controller that had a backup would have left this: a time, and its own index.
    (cluster.folder / "state/slurmctld/heartbeat").write_bytes(struct.pack(">QQ", 10**9, 0))
    first = "SlurmctldTimeout=3\nSlurmctldHost=first(127.0.0.2)\nSlurmctldHost="
    conf.write_text(conf.read_text().replace("SlurmctldHost=", first))
    text = settings.read_text().replace('host = "127.0.0.1"', 'host = "127.0.0.2"')
    settings.write_text(text.replace("[dispatcher]", "[dispatcher]\nrestore_after_s = 1"))
    daemons = [d for d in supervisor.read_daemons(cluster.folder) if d.name != "dispatcher"]
    supervisor.daemons_file(cluster.folder).write_bytes(msgspec.json.encode(daemons))
    cluster.daemon("supervisor").send_signal(signal.SIGHUP)
    timer = "colo", "restore", "--if-down"
    cluster.wait(lambda: "whole GPUs: 1" in cluster.run(*timer).stdout, "the timer to restore it")
    assert "taking over" in cluster.log("slurmctld")
    assert job.wait_ended() == "COMPLETED"


@contextmanager
def edited(path, old, new):
    text = path.read_bytes()
    path.write_bytes(text.replace(old, new))
    yield
    path.write_bytes(text)


def test_doctor_finds_each_fault(cluster):
    etc = cluster.folder / "etc"
    assert not doctor(cluster)
    with edited(etc / "colo.toml", b"report_s", b"report"):
        assert "watcher.report_s" in doctor(cluster)["settings"]["message"]
    with (
        edited(etc / "plugstack.conf", b"optional", b"# optional"),
        edited(etc / "colo.toml", b"[watcher]", b"[watcher]\nmps_control = 'absent'"),
        edited(etc / "colo-setup.json", b"emulated", b"replaced"),
    ):
        assert doctor(cluster).keys() == {"plugin", "files", "mps", "nvml"}
    cluster.out("scontrol", "update", "PartitionName=colo", "Nodes=n[1-2]")
    with cluster.without("dispatcher"):
        assert doctor(cluster).keys() == {"pool", "dispatcher"}
