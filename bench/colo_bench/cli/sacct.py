"""`colo bench sacct`."""

import random
from collections.abc import Iterator

import click

from slurm_colo.slurm.sacct_rows import FIELDS

_PROGRAMS, _USERS, _FIRST_S = 1500, 300, 1_760_000_000
_GAP_S = 145  # between submissions, each of three jobs on average


@click.command("sacct")
@click.option("--jobs", type=click.IntRange(1), default=15_000, help="How many GPU jobs.")
@click.option("--seed", type=int, default=1)
def command(jobs: int, seed: int) -> None:
    """Print an invented site's accounting, on which to time `colo plan`."""
    print(FIELDS.replace(",", "|"))
    for line in _lines(jobs, random.Random(seed)):
        print(line)


def _lines(jobs: int, rng: random.Random) -> Iterator[str]:
    programs = [
        (
            1000 + rng.randrange(_USERS),
            rng.choice([5, 20, 40, 70, 95, 100, 100]),
            rng.choice([2, 4, 8, 12, 20, 35, 60, 75]) * 1000,
            rng.lognormvariate(7.8, 1.2),
            rng.choice([1] * 8 + [2, 4]),
        )
        for _ in range(_PROGRAMS)
    ]
    start_s, tasks = float(_FIRST_S), 0
    for job in range(1, jobs + 1):
        if not tasks:
            program, tasks = rng.randrange(_PROGRAMS), rng.choice([1, 1, 1, 2, 10])
            start_s += rng.expovariate(1 / _GAP_S)
        tasks -= 1
        uid, util_pct, size_mib, usual_s, gpus = programs[program]
        span = f"{start_s:.0f}|{usual_s * rng.lognormvariate(0, 0.5) + 1:.0f}"
        held = f"billing=4,cpu=4,gres/gpu={gpus},mem=16G,node=1"
        used = (
            f"cpu=00:41:07,energy=0,gres/gpumem={gpus * size_mib * rng.uniform(0.95, 1.05):.0f}M,"
            f"gres/gpuutil={gpus * min(util_pct * rng.uniform(0.9, 1.1), 100):.0f},mem=902144K"
        )
        submitted = f"fit|/home/u{uid}|sbatch s{program}.sh --lr {rng.randrange(6)}"
        yield f"{job}|{job}|{uid}|{span}||{held}|||{submitted}"
        yield f"{job}.batch|{job}.batch||{span}|1|{held}|{used}|{used}|batch||"
        yield f"{job}.extern|{job}.extern||{span}|1|{held}|cpu=00:00:00|cpu=00:00:00|extern||"
