"""Two real, unprivileged users can reach neither each other nor root."""

import json
import re
import shlex
import sys

from cluster.people import ALICE, BOB

SMALL = "--colo --colo-mem=8G --colo-util=20 -w n1"
TRAIN = "colo emulate train --util 20 --mem 4G --seconds 300"


def test_each_user_has_an_mps_daemon_that_runs_as_that_user(cluster, users):
    first, second = (user.submit(SMALL, TRAIN) for user in users)
    assert first.gpu() == second.gpu()
    servers = [int(job.wait_log(r"MPS server (\d+)")[1]) for job in (first, second)]
    uids = {process.pid: process.uids().real for process in cluster.processes()}
    assert [uids[pid] for pid in servers] == [ALICE, BOB]
    cluster.wait(lambda: "time-sliced" in json.dumps(cluster.status()), "the mode to show")
    (alices,) = (path for path in cluster.mps_directories() if path.owner() == "daemon")
    assert users[1].run("ls", alices).returncode


def test_history_is_private_and_samples_cannot_be_forged(cluster, users):
    alice, bob = users
    alice.submit(f"{SMALL} --colo-profile=secret", "sleep 2").wait_ended()
    cluster.wait(lambda: "secret" in alice.run("colo", "history", "list").stdout, "her run")
    assert "secret" not in bob.run("colo", "history", "list").stdout
    for arguments in ("list --user daemon", "list --all-users", "show secret", "forget secret"):
        done = bob.run("colo", "history", *arguments.split())
        assert done.returncode, arguments
        assert "No such option" not in done.stderr
    assert "secret" in alice.run("colo", "history", "list").stdout
    assert bob.run("cat", cluster.folder / "state/history.db").returncode

    assert "only a node's watcher" in bob.call("report", {"node": "n1", "gpus": []}).stderr
    assert len(cluster.status()["gpus"]) == 12


def test_a_parked_job_cannot_be_edited_into_a_gpu(cluster, users):
    alice, _ = users
    job = alice.submit(f"{SMALL} --begin=now+1hour", "true")
    forged = f"AdminComment={job.field('AdminComment')}"
    for changes in ("StartTime=now", "Gres=gpu:1", "Gres=shard:g0:100", f"StartTime=now {forged}"):
        assert alice.run("scontrol", "update", f"JobId={job.id}", *changes.split()).returncode
    ordinary = alice.submit("--hold --gres=gpu:1", "true")
    assert alice.run("scontrol", "update", f"JobId={ordinary.id}", "Partition=colo").returncode
    alice.run("scontrol", "release", job.id)
    job.wait_reason("may begin")
    assert (job.field("JobState"), job.field("TresPerNode")) == ("PENDING", None)


def test_only_the_job_itself_is_heard_by_the_watcher(cluster, users):
    alice, bob = users
    server = alice.submit(f"{SMALL} --colo-slo=p99:1ms", "sleep 300")
    trainer = alice.submit(SMALL, TRAIN)
    assert server.gpu() == trainer.gpu()
    trainer.wait_log("training on")
    report = (
        "import time, slurm_colo.client as c\n"
        "for _ in range(40):\n with c.request(): time.sleep(0.05)"
    )
    forger = f"SLURM_JOB_ID={server.id} {sys.executable} -c {shlex.quote(report)}"
    inside = bob.submit(SMALL, forger)
    outside = bob.run("sh", "-c", f"COLO_SOCKET={cluster.folder}/run/n1/job.sock {forger}")
    assert (outside.returncode, inside.wait_ended()) == (0, "COMPLETED")
    assert server.status()["slo"]["state"] == "waiting"
    assert trainer.status()["paused_pct"] == 0

    hook = f"import socket; socket.socket(1).connect('{cluster.folder}/run/n1/hook.sock')"
    assert "PermissionError" in bob.run(sys.executable, "-c", hook).stderr
    assert bob.run("touch", cluster.folder / f"run/n1/jobs/{trainer.id}/step-1").returncode


def test_root_does_not_follow_a_users_log_path(cluster, users):
    alice, _ = users
    precious = cluster.work / "precious"
    precious.write_text("CUDA out of memory\n")
    job = alice.submit(f"{SMALL} -o mine.log", f"ln -sf {precious} mine.log; sleep 1")
    assert job.wait_ended() == "COMPLETED"
    cluster.drain()
    assert precious.read_text() == "CUDA out of memory\n"


def test_the_admins_rules(cluster, users, reconfigure):
    alice, bob = users
    reconfigure("PrivateData=jobs", '[access]\nshare_with = "user"\nslo_users = ["@daemon"]')
    hers, his = alice.submit(f"{SMALL} -J private", "sleep 300"), bob.submit(SMALL, "sleep 300")
    served = alice.submit(f"{SMALL} --colo-slo=p99:1s", "sleep 300")
    assert hers.gpu() == served.gpu() != his.gpu()
    bob.submit(f"{SMALL} --colo-slo=p99:1s", "true").wait_reason("does not let its user set an SLO")
    waiting = alice.submit(f"{SMALL} --hold -J private", "true")
    waiting.wait_reason("held")
    cluster.wait(lambda: "role" in hers.status() and "role" in his.status(), "both to show")
    seen = bob.run("colo-status", "--json").stdout
    assert f'"job_id": "{his.id}"' in seen
    assert not re.search("private|daemon", seen)
    assert bob.call("decide", {"job_id": int(hers.id)}).stdout == "\n"


def test_names_stay_text(cluster):
    name = "a'b\"c $(touch pwned) `touch pwned`; &x=1 %41 [bold]\\ \u202e"
    script = cluster.script("until [ -e enough ]; do sleep 0.1; done")
    options = (
        f"{SMALL} -J {shlex.quote(name + chr(10) + chr(27))} --colo-profile={shlex.quote(name)}"
    )
    job = cluster.submit(f"{options} {script} {shlex.quote(name + chr(10))}")
    cluster.wait(lambda: job.status().get("role"), "the job in colo-status")
    assert job.status()["name"] == f"{name}\n\x1b"
    screens = cluster.out("colo-status") + cluster.out("colo-status", "-j", job.id)
    (cluster.work / "enough").touch()
    assert job.wait_ended() == "COMPLETED"
    cluster.wait(lambda: "pwned" in cluster.out("colo", "history", "list"), "the run")
    screens += cluster.out("colo", "history", "list")
    assert name[:-1] in screens
    assert not re.search("[\x1b\u202e]", screens)
    assert not list(cluster.folder.rglob("pwned")) + list(cluster.work.rglob("pwned"))


def test_no_other_user_reads_what_a_job_was_given(cluster, users):
    alice, bob = users
    script = cluster.script("echo has $COLO_MEM_MIB; sleep 300")
    done = alice.run("sbatch", "--parsable", "--colo", "--colo-mem=4711M", script, "hush")
    cluster.job(done.stdout.strip()).wait_log("has 4711")
    folders = cluster.folder / "run", cluster.folder / "state/arguments"
    assert bob.run("grep", "-rIlsE", "-Dskip", "MIB=4711|hush", *folders).stdout == ""
