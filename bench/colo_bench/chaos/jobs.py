"""The jobs of the chaos run. To add a kind, add a line to `kinds`."""

import random
import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from colo_bench.chaos import stirrer
from colo_bench.chaos.site import POOL, SCAVENGER, URGENT

_TRAIN = "colo emulate train --util 2 --mem {}G --seconds {}"
_DECLARED = "--colo --colo-mem={}G --colo-util={}"
STIRRER = shlex.join([sys.executable, "-IS", stirrer.__file__])
WHOLE = "--colo --colo-mem=75G --colo-util=90 --colo-mps=no"


@dataclass
class Order:
    """What a user asks for. It is kept here because parking overwrites it in Slurm."""

    uid: int
    colo: str  # its --colo options; none for an ordinary job
    script: str
    node_count: int = 1
    gpus: int = 1  # on each node
    cpus: int = 1
    mem_gib: int = 1
    limit_min: int | None = None
    node: str | None = None
    exclude: str | None = None
    feature: str | None = None
    licence: str | None = None
    reservation: str | None = None
    qos: str | None = None
    begin_s: int | None = None
    deadline_s: int | None = None
    must_complete: bool = False  # however often it is requeued

    def arguments(self) -> list[str]:
        options = {
            "nodes": self.node_count,
            "gres": f"gpu:{self.gpus}",
            "cpus-per-task": self.cpus,
            "mem": f"{self.mem_gib}G",
            "time": self.limit_min,
            "nodelist": self.node,
            "exclude": self.exclude,
            "constraint": self.feature,
            "licenses": self.licence,
            "reservation": self.reservation,
            "qos": self.qos,
            "begin": self.begin_s and _date(self.begin_s),
            "deadline": self.deadline_s and _date(self.deadline_s),
            "wrap": self.script,
        }
        return [*self.colo.split(), *(f"--{k}={value}" for k, value in options.items() if value)]


def _date(unix_s: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(unix_s))


def small(rng: random.Random, uid: int) -> Order:
    """It only sleeps, and mostly does without MPS, whose emulation is costly to start."""
    declared = _DECLARED.format(rng.choice((3, 11, 31)), rng.choice((10, 25, 40, 90)))
    colo = declared if rng.random() < 0.25 else f"{declared} --colo-mps=no"
    limit_min = rng.choice((None, 3, 5, 30))
    return Order(uid, colo, f"exec sleep {rng.randint(2, 6)}", limit_min=limit_min)


def borrower(uid: int, node: str, tag: str) -> Order:
    """It tells its owner to wake, and on its warning takes a moment to fail, as if saving."""
    script = f"""[ "$SLURM_RESTART_COUNT" ] && exit
        trap 'touch {tag}.warned; sleep 2; exit 1' USR1
        {_TRAIN.format(40, 25)} & touch {tag}.wake; wait"""
    colo = f"{_DECLARED.format(78, 5)} --requeue --signal=B:USR1@10"
    return Order(uid, colo, script, node=node, must_complete=True)


def owner(borrower: Order, borrower_id: str, tag: str) -> Order:
    """It idles until it has been observed, lets its held borrower come, and then wakes."""
    script = f"""sleep 13; scontrol release {borrower_id}
        for _ in $(seq 30); do [ -e {tag}.wake ] && exec {_TRAIN.format(39, 8)}; sleep 1; done"""
    return Order(borrower.uid, f"--colo --requeue --colo-profile={tag}", script, node=borrower.node)


def sleeper(uid: int, node: str, seconds: int, waking: str) -> Order:
    """It holds most of a GPU and is mostly idle. The file `waking` exists while it wakes."""
    colo = f"{_DECLARED.format(50, 5)} --colo-swap=2s"
    script = f"exec {STIRRER} idle 48 {seconds} {waking}"
    return Order(uid, colo, script, node=node)


def leaseholder(uid: int, node_count: int, node: str, waiter_id: str, tag: str) -> Order:
    """It lets a held waiter come, and on its warning takes a moment to fail, as if saving."""
    script = f"""scontrol release {waiter_id}; [ "$SLURM_RESTART_COUNT" ] && exit
        trap 'touch {tag}.warned; sleep 2; exit 1' USR1
        sleep 40 & wait"""
    colo = f"{WHOLE} --colo-lease=3s --signal=B:USR1@10"
    order = Order(uid, colo, script, node_count, limit_min=30, must_complete=True)
    return replace(order, node=node) if node_count == 1 else replace(order, exclude=min(POOL))


def draw(rng: random.Random, uid: int, *, preempts: bool) -> tuple[str, Order]:
    """A job, with the name of its kind."""
    job, now_s = small(rng, uid), int(time.time())
    train = "exec colo emulate train --util 30 --mem 2G --seconds 3"
    kinds: dict[str, tuple[int, Callable[[], Order]]] = {  # each with its weight
        "small": (6, lambda: job),
        "training": (2, lambda: replace(job, colo=_DECLARED.format(3, 30), script=train)),
        "undeclared": (1, lambda: replace(job, colo="--colo")),
        "ordinary": (1, lambda: replace(job, colo="")),
        "two GPUs": (1, lambda: replace(job, gpus=2)),
        "two nodes": (2, lambda: replace(job, node_count=2, gpus=rng.choice((1, 2)))),
        "many CPUs": (2, lambda: replace(job, cpus=rng.choice((6, 12, 24)))),
        "much memory": (1, lambda: replace(job, mem_gib=rng.choice((50, 100, 200)))),
        "named node": (2, lambda: replace(job, node=rng.choice(list(POOL)))),
        "feature": (1, lambda: replace(job, feature="ssd")),
        "licence": (1, lambda: replace(job, licence="widget")),
        "begins later": (1, lambda: replace(job, begin_s=now_s + rng.randint(3, 15))),
        "deadline": (
            2,
            lambda: replace(job, limit_min=3, deadline_s=now_s + rng.choice((270, 3600))),
        ),
        "urgent": (preempts, lambda: replace(job, qos=URGENT)),
        "scavenger": (preempts, lambda: replace(job, qos=SCAVENGER)),
    }
    name = rng.choices(list(kinds), [weight for weight, _ in kinds.values()])[0]
    return name, kinds[name][1]()
