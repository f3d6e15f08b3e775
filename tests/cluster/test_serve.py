"""`colo serve` keeps one address alive over real jobs."""

import os
import re
import signal
import stat
import subprocess
import threading
import urllib.request
from contextlib import contextmanager

from slurm_colo.sandbox.traffic import free_port

HEAD = "#SBATCH --gres=gpu:1 --colo-mem=4G --time=60 -w n1"


@contextmanager
def serving(cluster, script, port):
    """Yields a function that waits for words in its output."""
    log = cluster.work / "serve.log"
    command = "colo", "serve", "--name=chat", f"--listen={port}", script
    env = os.environ | {"XDG_CONFIG_HOME": str(cluster.work)}
    with log.open("w") as file:
        process = subprocess.Popen(
            cluster.sandbox.command(*map(str, command)), cwd=cluster.work, stderr=file, env=env
        )
    try:
        yield lambda words: cluster.wait(lambda: re.search(words, log.read_text()), repr(words))
    finally:
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0, log.read_text()


def test_no_request_is_lost_over_a_time_limit_and_a_restart_adopts_the_replica(cluster):
    script = cluster.script(f"{HEAD}\nexec colo proxy -- colo emulate serve --port {{port}}")
    port, outcomes, stop = free_port(), [], threading.Event()

    def ask():
        headers = {"Authorization": f"Bearer {key.read_text().strip()}"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/infer", b"{}", headers)
        try:
            return urllib.request.urlopen(request, timeout=90).status
        except OSError as error:
            return error

    def keep_asking():
        while not stop.wait(0.05):
            outcomes.append(ask())

    with serving(cluster, script, port) as said:
        key = cluster.work / said(r"the key is in (\S+)")[1]
        assert stat.S_IMODE(key.stat().st_mode) == 0o600
        old = cluster.job(said(r"submitted job (\d+)")[1])
        said("chat is at")
        (client := threading.Thread(target=keep_asking)).start()
        try:
            cluster.wait(lambda: outcomes, "the first answer")
            cluster.out("scontrol", "update", f"JobId={old.id}", "TimeLimit=1")
            assert old.wait_ended() == "CANCELLED"
            count = len(outcomes)
            cluster.wait(lambda: len(outcomes) > count + 5, "answers from its successor")
        finally:
            stop.set()
            client.join()
        assert set(outcomes) == {200}
    new = cluster.job(said(r"To end them: scancel (\d+)\n")[1])
    assert re.search(
        rf"chat +{new.id} +ready +http://\S+ .* 0:5\d:", cluster.out("colo", "endpoint")
    )

    with serving(cluster, script, port) as said:
        said(rf"(?s)adopting job {new.id}\n.*chat is at")
        assert ask() == 200
        new.cancel()
        assert ask() == 200


def test_a_script_that_fails_shows_its_log_and_is_tried_later(cluster):
    with serving(cluster, cluster.script(f"{HEAD}\necho no such model; exit 1"), 0) as said:
        said(r"(?s)has ended; the next in \d+ s.*no such model")
    refused = cluster.script("#SBATCH --gres=gpu:1\ntrue")
    done = cluster.run("env", "COLO_API_KEY=k", "colo", "serve", "--name=x", "--listen=0", refused)
    assert done.returncode == 1 and "--colo-mem" in done.stderr
