"""A --colo job waits by Slurm's rules, and trouble in one part stays there."""

import getpass
import sqlite3
from contextlib import closing, contextmanager

SMALL = "--colo --colo-mem=8G --colo-util=10"
FOREVER = "exec sleep 300"


@contextmanager
def reservation(cluster, name, terms):
    cluster.out("scontrol", "create", f"ReservationName={name}", *terms.split())
    try:
        yield
    finally:
        cluster.drain()
        cluster.out("scontrol", "delete", f"ReservationName={name}")


def test_jobs_share_in_their_reservation_and_keep_clear_of_maintenance(cluster):
    me = f"Users={getpass.getuser()} Duration=60"
    with (
        reservation(cluster, "mine", f"{me} Nodes=n2 StartTime=now"),
        reservation(cluster, "works", f"{me} Nodes=n1 StartTime=now+30minutes Flags=maint"),
    ):
        long = cluster.submit(f"{SMALL} -t 60", FOREVER)
        inside = [cluster.submit(f"{SMALL} --reservation=mine -t 50", FOREVER) for _ in range(2)]
        assert inside[0].gpu() == inside[1].gpu() == ("n2", "0")
        assert cluster.submit(f"{SMALL} -t 5", FOREVER).gpu()[0] == "n1"
        long.wait_reason("n1, n2: closed to it by a reservation")
        cluster.wait(lambda: "colo-waits: 1 GPU; n1, n2: closed" in long.show(), "the reason")


def test_an_arrays_limit_can_be_raised_and_its_waiting_tasks_stay_one_record(cluster):
    array = cluster.submit(f"{SMALL} --array=0-9%1", FOREVER)

    def tasks(*options):
        return cluster.out("squeue", "-hr", *options).splitlines()

    def told(count):
        comments = tasks("-t", "PD", "-O", "admin_comment:300")
        return sum("its array runs" in comment for comment in comments) == count

    cluster.wait(lambda: told(9), "every waiting task to show its reason")
    assert len(set(tasks("-o", "%A"))) == 2
    cluster.out("scontrol", "update", f"JobId={array.id}", "ArrayTaskThrottle=3")
    cluster.wait(lambda: len(tasks("-t", "R")) == 3, "three tasks to run")


def test_a_powered_down_node_is_woken(cluster, reconfigure):
    woken = cluster.work / "woken"
    resume = cluster.script(f'echo "$1" >> {woken}')
    resume.chmod(0o755)
    reconfigure(
        f"SuspendProgram=/bin/true\nResumeProgram={resume}\nSuspendTime=3600\nSuspendTimeout=1"
    )
    cluster.out("scontrol", "update", "NodeName=n1", "State=POWER_DOWN")
    cluster.wait(lambda: "idle~" in cluster.out("sinfo", "-hn", "n1", "-o", "%T"), "n1 to sleep")
    job = cluster.submit(f"{SMALL} -w n1", FOREVER)
    assert "runs unshared on n1 GPU 0: the node is powered down" in job.stderr
    cluster.wait(lambda: woken.exists() and "n1" in woken.read_text(), "Slurm to wake n1")
    assert (job.field("JobState"), job.field("JOB_GRES")) == ("CONFIGURING", "shard:g0:100")
    job.cancel()
    with cluster.without("slurmd-n1"):  # which stands for its boot
        pass


def test_jobs_are_placed_and_no_run_is_lost_while_the_history_is_locked_or_gone(cluster):
    path = cluster.folder / "state/history.db"

    def run():
        script = cluster.script("colo emulate train --util 30 --mem 4G --seconds 1")
        assert cluster.submit(f"--colo {script}").wait_ended() == "COMPLETED"
        return script.name

    def wait_problem(words):
        cluster.wait(lambda: words in " ".join(cluster.status()["problems"]), words)

    def wait_stored(name):
        cluster.wait(lambda: name in cluster.out("colo", "history", "list"), "the run")

    with closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        first = run()
        wait_problem("no other program holds it")
        second = run()
    wait_stored(first)
    wait_stored(second)

    for file in path.parent.glob("history.db*"):
        file.unlink()
    third = run()
    wait_problem("was removed or replaced")
    with cluster.without("dispatcher"):
        pass
    wait_stored(third)
