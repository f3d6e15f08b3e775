"""Odd input at the two doors that every user can reach: the options, and the dispatcher."""

import http.client
import json
import random
import re
import socket
import tomllib
from contextlib import ExitStack
from urllib.parse import urlencode

from slurm_colo.cli.common import raise_file_limit
from slurm_colo.model import ColoError
from slurm_colo.slurm.request import read_request

GOOD = {
    "mem": ["12G", "1.5gib", "512MB"],
    "util": ["30", "0.5%", "100"],
    "threads": ["1", "50%"],
    "slowdown": ["1", "2.5"],
    "slo": ["p99:200ms", "ttft-p99.9:1s", "itl-mean:0.5ms"],
    "metrics": ["8000", "80/a/b#x_y", 'auto#m{a="b",c!=d}'],
    "name": ["chat", "a.b-c_d"],
    "mps": ["yes", "no", "shared"],
    "swap": ["10m", "no"],
    "profile": ["a b", "é&=%"],
}
PIECES = [*"0019.%:-/#&= '\"\\$\n\x1bé٣", "", "e9", "inf", "G", "ms", "p", "9" * 12, "x" * 300]
HISTORY = "list", "recent", "page", "forget", "import"
CALLS = """
import json, sys
from slurm_colo.config import load_settings
from slurm_colo.model import ColoError
from slurm_colo.rpc.client import Dispatcher
for route, request in json.loads(sys.argv[1]):
    try:
        Dispatcher(load_settings()).call(route, request, object)
    except ColoError as error:
        print(error)
"""


def mutate(rng, text):
    at = rng.randint(0, len(text))
    return text[:at] + rng.choice(PIECES) + text[at + rng.randint(0, 2) :]


def test_what_the_plugin_accepts_the_dispatcher_reads_unchanged(cluster):
    rng, verdicts = random.Random(0), set()
    for _ in range(120):
        key = rng.choice(list(GOOD))
        given = {"mem": "1G", "slo": "p99:1s", key: mutate(rng, rng.choice(GOOD[key]))}
        options = [f"--colo-{name}={value}" for name, value in given.items()]
        done = cluster.run("sbatch", "-HQ", "--colo", *options, "--wrap", "true")
        verdicts.add(done.returncode == 0)
        if done.returncode:
            assert done.returncode > 0, given
            assert re.search(r"(?m)colo: [^\x1b\n]*; [^\x1b\n]*$", done.stderr), given
        else:
            saved = cluster.out("squeue", "-h", "-O", "admin_comment:2000")
            try:
                expected = read_request(f"colo/1?{urlencode(given | {'role': 'infer'})}")
            except ColoError as error:
                raise AssertionError(given) from error
            assert read_request(saved) == expected
            cluster.out("scancel", "--partition=gpu")
    assert verdicts == {True, False}


def odd_value(rng, depth=0):
    keys = ["node", "gpus", "job_id", "finished", "uid", "name", "runs", "after", "selection"]
    if depth < 3 and rng.random() < 0.6:
        items = [odd_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
        return items if rng.random() < 0.3 else {rng.choice(keys): item for item in items}
    return rng.choice([None, True, -1, 2**63, 1e300, "", "'; --", "\x1b"])


def address(cluster):
    settings = tomllib.loads((cluster.folder / "etc/colo.toml").read_text())
    return "127.0.0.1", settings["dispatcher"]["port"]


def test_no_message_breaks_the_dispatcher(cluster):
    rng, before = random.Random(0), cluster.log("dispatcher")
    routes = ["decide", "status", "ping", "report", *(f"history/{name}" for name in HISTORY)]
    calls = [(rng.choice(routes), odd_value(rng)) for _ in range(300)]
    answers = cluster.out(cluster.python, "-c", CALLS, json.dumps(calls))
    assert "bad report request" in answers
    assert "404" not in answers

    for credential in ("", "MUNGE:", "MUNGE:" + "A" * 4000 + ":", "\xe9"):
        connection = http.client.HTTPConnection(*address(cluster))
        connection.request("POST", "/v1/status", b"null", {"X-Munge": credential})
        assert connection.getresponse().status == 401
        connection.close()
    assert "Traceback" not in cluster.log("dispatcher").removeprefix(before)
    assert len(cluster.status()["gpus"]) == 12


def test_callers_without_a_credential_are_counted_and_keep_nobody_out(cluster):
    raise_file_limit()
    dispatcher, door = cluster.daemon("dispatcher"), address(cluster)
    with ExitStack() as stack:
        idlers = [stack.enter_context(socket.create_connection(door, 60)) for _ in range(1500)]
        assert "takes the empty" in cluster.submit("--colo", "true").stderr
        assert dispatcher.num_fds() < 1100
        assert idlers[0].recv(1) == b""
