"""A site's life with the toolkit, from observing to uninstalling, by the admin guide's commands."""

import json
import re
import shlex
import time

import guide

_WAIT_S = 600
_TRAIN = "colo emulate train --util 2 --mem 1G --seconds {}"
_SHARE = "--colo --colo-mem=5G --colo-util=10 --gres=gpu:1"
# The device cgroup answers before the missing driver does.
_OPENS = (
    "for n in 0 1; do cat /dev/nvidia$n 2>&1 | grep -q permitted || printf $n; done | "
    "xargs printf 'opens %s\\n'"
)
_STRICT = 'pdsh() { command pdsh -S "$@"; }\n'  # so that pdsh fails if its command does
_CHECKSUMS = "find /etc/slurm -type f -exec sha256sum {} + | sort"


def wait(look, what):
    deadline = time.monotonic() + _WAIT_S
    while not (found := look()):
        assert time.monotonic() < deadline, f"waited {_WAIT_S} s in vain for {what}"
        time.sleep(2)
    return found


def follow(site, words):
    """Runs a block of the guide on the controller."""
    return site.head.run(_STRICT + guide.block(words))


class Job:
    def __init__(self, site, user, options, script):
        self._site, self._user = site, user
        submit = f"cd; sbatch --parsable {options}"
        said = site.head.run(f"runuser {user} -c {shlex.quote(submit)}", f"#!/bin/sh\n{script}\n")
        self.id = said.splitlines()[-1]

    def log(self):
        return self._site.node.run(f"cat /home/{self._user}/slurm-{self.id}.out || true")

    def wait_log(self, pattern):
        return wait(lambda: re.search(pattern, self.log()), f"{pattern!r} from job {self.id}")

    def wait_ended(self):
        def state():
            return self._site.head.run(f"squeue -h -t all -j {self.id} -o %T")

        wait(lambda: not state().endswith("ING"), f"job {self.id} to end")
        return state()


def _node_state(site):
    return site.head.ask("sinfo -h -N -o %T | sort -u")["output"].strip()


def _settle(site):
    """Ends every job, and checks what must hold at any time."""
    site.head.run("squeue -h -o %i | xargs -r scancel")
    wait(lambda: not site.head.run("squeue -h"), "the queue to empty")
    wait(lambda: not site.node.run("pgrep -f '[m]ps_control' || true"), "MPS to stop")
    assert _node_state(site) == "idle"
    assert "T" not in site.node.run("ps -e -o state=")


def _wait_reporting(site):
    wait(lambda: site.head.ask("colo-status --json")["output"].count('"uuid"') == 2, "the watcher")


def _tenants(site, index):
    gpus = json.loads(site.head.run("colo-status --json"))["gpus"]
    return [job for gpu in gpus if gpu["index"] == index for job in gpu["jobs"]]


def _doctor(site):
    """It may find nothing but what the guests' clocks cause.

    We step them, and while the node runs doctor its clock all but stands, so that its watcher
    seems silent. The controller's doctor must find that watcher reporting.
    """
    said = site.head.ask("set +e\n" + guide.block("colo doctor"))["output"]
    faults = re.findall(r"^(?:gpu01: )?(?:warning|broken) .*", said, re.M)
    assert all(re.search("clock jumped|^gpu01: .*no watcher reports", f) for f in faults), said
    assert re.search(r"^ok +watchers(?s:.*)^gpu01: ok +nvml", said, re.M), said


def _restart(site):
    follow(site, "pdcp -p")
    follow(site, "enable colo-dispatcher")
    _wait_reporting(site)


def boot(site):
    for guest in site.guests:
        wait(guest.boot_id, f"{guest.name} to boot")
    wait(lambda: _node_state(site) == "idle", "the node to register")
    site.node.run("test ! -e /etc/slurm/slurm.conf; test -e /sys/fs/cgroup/cgroup.controllers")
    for guest in site.guests:
        guest.run(f"{_CHECKSUMS} >before")


def _leave(site):
    """Uninstalls, and checks that Slurm's files have their old bytes and none of ours is left."""
    follow(site, "stop --submissions")
    follow(site, "disable --now colo-watcher")
    ours = "find /etc /usr/local/lib -name 'colo*' ! -name 'color*'; pgrep -af '[s]lurm_colo [dw]'"
    for guest in site.guests:
        assert guest.run(_CHECKSUMS) == guest.run("cat before")
        assert not guest.run(f"{ours} || true")
    wait(lambda: _node_state(site) == "idle", "the node to return")


def trial(site):
    """From the deb to a shared job, on hosts without a compiler, and back."""
    for guest in site.guests:
        guest.run("test ! -e /usr/bin/cc; test ! -e /usr/bin/colo; test ! -e /usr/include/slurm")
    install, *commands = guide.block("apt-get install").splitlines()
    assert 1 + len(commands) <= 10
    site.head.run(_STRICT + install)
    assert site.node.run("systemctl is-enabled colo-watcher || true") == "disabled"
    assert site.node.run(_CHECKSUMS) == site.node.run("cat before")
    site.node.run("test -e /usr/share/man/man1/colo.1.gz")
    site.node.run("test -s /opt/slurm-colo/lib/*/*/slurm_colo/share/built/colo-preload.so")
    said = site.head.run(_STRICT + "\n".join(commands))
    assert "0=4096MB" in said.splitlines(), said
    site.head.run("colo setup --check")
    rating = site.node.run("systemd-analyze security colo-watcher | tail -1")
    print(rating)
    assert float(re.search(r": (\d+\.\d)", rating)[1]) < 5
    _settle(site)
    _leave(site)


def observe(site):
    follow(site, "# read the diff")
    _restart(site)
    _doctor(site)
    job = Job(site, "alice", "--gres=gpu:1", f"{_OPENS}; sleep 3000")
    job.wait_log("opens 0\\b")
    assert job.id in site.node.run("cat /var/log/site-prolog.log").split()
    wait(lambda: [each["job_id"] for each in _tenants(site, 0)] == [job.id], "the job's report")
    _settle(site)


def share(site):
    follow(site, "--gpus gpus.json --apply")
    _restart(site)
    follow(site, "State=RESUME")
    wait(lambda: _node_state(site) == "idle", "the node to resume")
    _doctor(site)


def two_users(site):
    """They share GPU 1, while a third job has GPU 0. The watcher restarts under them."""
    alone = Job(site, "bob", "--colo --gres=gpu:1", f"{_OPENS}; sleep 3000")
    alone.wait_log("opens 0\\b")
    script = f'{_OPENS}; echo "sees $CUDA_VISIBLE_DEVICES,$ROCR_VISIBLE_DEVICES."\n'
    jobs = [Job(site, user, _SHARE, script + _TRAIN.format(3000)) for user in ("alice", "bob")]
    for job in jobs:
        job.wait_log("training on")
        assert "opens 1\nsees 0,." in job.log()
    daemons = "ps -ww -o user=,pid=,cgroup= $(pgrep -f '[m]ps_control -d')"
    before = site.node.run(daemons)
    assert {line.split()[0] for line in before.splitlines()} == {"alice", "bob"}
    assert "colo-watcher" not in before
    site.node.run("systemctl restart colo-watcher")

    def adopted():
        return {job["user"] for job in _tenants(site, 1) if job["mps"] and job["memory_mib"]}

    wait(lambda: adopted() == {"alice", "bob"}, "both jobs under MPS on GPU 1")
    assert site.node.run(daemons) == before
    assert "left-over" not in site.node.run("journalctl -u colo-watcher")
    _settle(site)


def slo(site):
    """A trainer is paused for a server. Cancelled then, it still writes its checkpoint."""
    serve = "colo emulate serve --port 8000 --service-ms 40 &\n"
    serve += (
        "while sleep 1; do curl -s -o /dev/null --rate 10/s -d '' 'localhost:8000/infer?[1-99]'"
    )
    options = "--colo --colo-mem=4G --colo-slo=p99:45ms --colo-metrics=8000 --gres=gpu:1"
    Job(site, "alice", options, f"{serve} >/dev/null; done").wait_log("serving at")
    trainer = Job(
        site,
        "bob",
        "--colo --colo-mem=8G --colo-util=100 --colo-slowdown=50 --gres=gpu:1",
        "trap 'kill $!; wait' TERM\n/opt/slurm-colo/bin/python /srv/site/train.py &\nwait",
    )
    trainer.wait_log("(?m)^training$")
    states = "p=$(pgrep -f '[t]rain.py'); for _ in $(seq 20); do cat /proc/$p/stat; sleep .05; done"
    wait(lambda: site.node.run(states).count(") T ") >= 17, "the trainer to be mostly paused")
    assert site.node.run("ps -o user= $(pgrep -f '[s]crape.worker')") == "nobody"
    site.head.run(f"scancel {trainer.id}")
    assert trainer.wait_ended() == "CANCELLED"
    assert "checkpoint written" in trainer.log()
    _settle(site)


def reboot(site):
    before = [guest.boot_id() for guest in site.guests]
    for guest in site.guests:
        guest.ask("systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")
    for guest, old in zip(site.guests, before, strict=True):
        wait(lambda guest=guest, old=old: guest.boot_id() not in (None, old), "a new boot")
    wait(lambda: _node_state(site) == "idle", "the node to return")
    _wait_reporting(site)
    # The watcher started before slurmd had fetched slurm.conf, yet must know how GPUs are numbered.
    script = "echo $CUDA_VISIBLE_DEVICES $CUDA_MPS_PIPE_DIRECTORY; sleep 3000"
    jobs = [Job(site, "alice", "--colo --colo-mps=shared -G 1", script) for _ in range(2)]
    seen = {job.wait_log(r"(\S*) /run/slurm-colo/gpu01/mps/(\d+)").groups() for job in jobs}
    assert seen == {("0", "0"), ("0", "1")}
    site.head.run("systemctl is-active colo-restore.timer")
    _settle(site)


def uninstall(site):
    """A job that waits for a stopped dispatcher is given a whole GPU first."""
    site.head.run("systemctl stop colo-dispatcher")
    waiting = Job(site, "bob", _SHARE, _OPENS)
    refused = site.head.ask("colo setup --uninstall --apply")["output"]
    assert "restored to whole GPUs: 1" in refused, refused
    assert waiting.wait_ended() == "COMPLETED"
    site.head.run("systemctl start colo-dispatcher")
    _leave(site)
    follow(site, "apt-get purge")
    for guest in site.guests:
        guest.run("test ! -e /opt/slurm-colo; test ! -L /usr/bin/colo")
    job = Job(site, "alice", "--gres=gpu:a100:2", _OPENS)
    assert job.wait_ended() == "COMPLETED"
    assert job.log() == "opens 01"
    _settle(site)


STAGES = {
    stage.__name__.replace("_", "-"): stage
    for stage in (boot, trial, observe, share, two_users, slo, reboot, uninstall)
}
