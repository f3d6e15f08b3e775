"""The sandbox itself: it starts anywhere, stays on loopback, and leaves nothing behind."""

import ipaddress
import os
import socket
import subprocess
import sys

import psutil
import pytest
from cluster.conftest import Cluster

from slurm_colo.model import ColoError
from slurm_colo.sandbox import supervisor
from slurm_colo.sandbox.lifecycle import Sandbox

RELEASE = os.environ.get("COLO_TEST_SLURM")
SMALL = "--colo --colo-mem=8G --colo-util=20 --gres=gpu:1"
TRAIN = "colo emulate train --util 20 --seconds 300"


def colo(*argv):
    command = [sys.executable, "-m", "slurm_colo", "sandbox", *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def own(tmp_path):
    """A sandbox to break, in a folder that neither slurm.conf nor a socket address could name."""
    sandbox = Sandbox(tmp_path / "it's a $folder" / ("long" * 30))
    sandbox.up(1, 1, slurm=RELEASE)
    yield Cluster(sandbox, tmp_path)
    sandbox.down()


def start_work(cluster):
    """Every process, once there are a step, MPS, a stopped job, and one that has left its job."""
    shared = cluster.submit(SMALL, f"srun {TRAIN}")
    stray = cluster.submit("--gres=gpu:1", "trap '' TERM; setsid -f sleep 301; sleep 302")
    shared.wait_log("attached to MPS server")
    stray.process("301")
    stray.process("302").suspend()
    return [cluster.daemon("supervisor"), *cluster.processes()]


@pytest.mark.parametrize("killed", [[], ["supervisor"], ["supervisor", "slurmctld", "watcher-n1"]])
def test_down_leaves_no_process(own, killed):
    processes = start_work(own)
    with subprocess.Popen(own.sandbox.command("cat"), stdin=subprocess.PIPE) as bystander:
        for name in killed:
            own.daemon(name).kill()
        assert colo("down", own.folder).returncode == 0
        assert bystander.poll() is None, "it only sourced env.sh"
    assert [p.cmdline() for p in processes if supervisor.alive(p)] == []
    assert colo("down", own.folder).returncode == 0


def test_up_twice_keeps_the_jobs_and_after_down_the_history(own):
    job = own.submit(SMALL, "sleep 300").wait_running()
    controller = own.daemon("slurmctld")
    assert "was up already" in colo("up", own.folder, "--nodes", 3).stdout
    assert (own.daemon("slurmctld"), job.field("JobState")) == (controller, "RUNNING")

    log = own.work / "log.csv"
    log.write_text("utilization.gpu [%], memory.used [MiB]\n" + "40 %, 900 MiB\n" * 30)
    own.out("colo", "history", "import", log, "--profile", "kept", "--interval", 2)
    own.sandbox.down()
    own.sandbox.up(1, 2, slurm=RELEASE)
    assert len(own.status()["gpus"]) == 4
    assert "kept" in own.out("colo", "history", "list")


def test_up_waits_until_a_restarted_watcher_answers_the_prolog(cluster):
    with cluster.without("watcher-n1"):  # whose last report still counts for some seconds
        pass
    with socket.socket(socket.AF_UNIX) as prolog:
        assert prolog.connect_ex(str(cluster.folder / "run/n1/hook.sock")) == 0


def test_everything_listens_on_loopback(cluster):
    cluster.submit(SMALL, f"srun {TRAIN}").wait_log("training on")
    listeners = {
        (process.name(), connection.laddr.ip)
        for process in cluster.processes()
        if supervisor.alive(process)
        for connection in sockets(process)
        if connection.status == psutil.CONN_LISTEN
    }
    assert {"slurmctld", "slurmd", "srun"} <= {name for name, _ in listeners}
    assert [entry for entry in listeners if not ipaddress.ip_address(entry[1]).is_loopback] == []


def sockets(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def test_jobs_keep_the_hosts_libc_whatever_the_release(cluster):
    job = cluster.submit("", "getconf GNU_LIBC_VERSION; sinfo --version")
    assert job.wait_ended() == "COMPLETED"
    libc, slurm = job.log().splitlines()
    assert libc == os.confstr("CS_GNU_LIBC_VERSION")
    assert slurm.split()[1].startswith(RELEASE or "")


def test_a_folder_with_other_contents_is_left_alone(tmp_path):
    (tmp_path / "etc").mkdir()
    with pytest.raises(ColoError, match="has its own etc; choose a new or empty folder"):
        Sandbox(tmp_path).up(slurm=RELEASE)
    assert "is not a sandbox" in colo("down", tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["etc"]
