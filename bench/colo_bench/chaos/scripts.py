"""Seeded batch scripts of the kind that people write, whose files show what they did.

Each says `run` as it starts, and a row after each training step. `cue` does nothing in a shared
job. In its twin, it has Slurm requeue the job where the shared one was cut.
"""

import random
from typing import NamedTuple

from colo_bench.chaos.jobs import STIRRER

_PRELUDE = """\
say() { echo "$*" >>rows; echo "said $*"; }
steps() { sed -n 's/^steps=//p' "$1"; }
cue() { if [ -e "cut.$RUN.$1" ]; then scontrol requeue "$SLURM_JOB_ID"; sleep 99 & wait; fi; }
say run
RUN=$(grep -c '^run' rows)
"""
# In each, T is the training, K the step's number and OUT its output.
_CHAINED = (
    'T >OUT && say "K $(steps OUT)"',
    '[ -e model.K ] || { T >OUT && steps OUT >part.K && mv part.K model.K; } && say "K kept"',
)
_UNCHAINED = (
    'T >OUT; say "K $? $(steps OUT)"',
    'T | tee OUT; say "K $(steps OUT)"',
    'T >OUT & wait $!; say "K $(steps OUT)"',
    'srun T >OUT; say "K $? $(steps OUT)"',
    'echo 0 >part.K; T >OUT; steps OUT >>part.K; mv part.K model.K; say "K moved"',
)
_HABITS = "", "", "set -e", "set -m", "trap 'exit 0' TERM", "trap 'touch exited' EXIT"
_ENDINGS = "", "echo done", "echo done", "exit 3"
_WARNINGS = (
    ("", ""),
    ("", ""),
    ("--signal=B:USR1@20", "trap 'exit 0' USR1"),
    ("--signal=B:USR1@20", "trap 'exit 1' USR1"),
    ("--signal=B:USR1@20", ""),
    ("--signal=USR1@20", ""),
)


class Script(NamedTuple):
    text: str
    options: list[str]  # that its twin gets too
    colo: list[str]

    @property
    def restartable(self) -> bool:
        return "--requeue" in self.options


def draw(rng: random.Random, *, swaps: bool = False) -> Script:
    """Where memory is swapped, a job's result lies in its GPU's, and most do without --requeue."""
    weights = {"borrower": 6, "too large": 2, "leased": 1, "plain": 3, "unswappable": swaps}
    kind = rng.choices(list(weights), list(weights.values()))[0]
    signal, handler = rng.choice(_WARNINGS[2:] if kind == "leased" else _WARNINGS)
    # A program that runs out of memory fails before anything can hold its script.
    lines, last_gib = (_CHAINED, 78) if kind == "too large" else (_CHAINED + _UNCHAINED, 0)
    gib = 8 if kind == "plain" else 40
    count, body = rng.randint(1, 3), []
    for k in range(count):
        size = last_gib if last_gib and k == count - 1 else gib
        train = f"colo emulate train --util 5 --mem {size}G --steps {(steps := rng.randint(8, 25))}"
        if swaps:
            train = f"{STIRRER} train {size} {steps}{' own' * (kind == 'unswappable')}"
        line = rng.choice(lines).replace("OUT", "out.K").replace("K", str(k))
        body += [f"cue {k}", line.replace("T ", f"{train} ")]
    shell = rng.choice(("sh", "bash"))
    habit = rng.choice([each for each in _HABITS if shell == "bash" or each != "set -m"])
    ending = rng.choice(_ENDINGS)
    text = "\n".join([f"#!/bin/{shell}", habit, handler, _PRELUDE, *body, f"cue {count}", ending])
    colo = {
        "borrower": "--colo-mem=41G --colo-util=5",
        "unswappable": "--colo-mem=41G --colo-util=5",
        "too large": f"--colo-util=5 --colo-profile=new{rng.getrandbits(32)}",
        "leased": "--colo-mem=70G --colo-util=100 --colo-lease=2s",
        "plain": "--colo-mem=9G --colo-util=5",
    }[kind]
    consents = kind == "leased" or (kind != "plain" and not (swaps and rng.random() < 0.6))
    options = [*signal.split(), *["--requeue"] * consents]
    options.append("--time=600" if kind == "leased" else "--time=10")
    return Script(f"{text}\n", options, ["--colo", *colo.split()])
