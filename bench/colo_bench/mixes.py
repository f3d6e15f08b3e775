"""Draws new workloads from the runs of a given one, so that results do not rest on one draw."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from slurm_colo.plan.workload import Job, Trace, Workload

_WEIGHT_SPREAD = 0.3  # sigma of the log-normal factor on each program's share of the jobs


def remix(workload: Workload, seed: int, *, jobs: int | None = None, rate: float = 1.0) -> Workload:
    """Poisson arrivals at `rate` times the workload's, with its programs weighted anew."""
    random = np.random.default_rng(seed)
    programs: dict[str, dict[Trace, Job]] = defaultdict(dict)
    counts: dict[str, int] = defaultdict(int)
    for job in workload.jobs:
        programs[job.request.program.name].setdefault(job.trace, job)
        counts[job.request.program.name] += 1
    choices = [list(runs.values()) for runs in programs.values()]
    weights = np.array(list(counts.values())) * random.lognormal(0, _WEIGHT_SPREAD, len(counts))

    count = jobs or len(workload.jobs)
    span_s = workload.jobs[-1].request.submit_s - workload.jobs[0].request.submit_s
    times_s = random.exponential(span_s / len(workload.jobs) / rate, count).cumsum()
    drawn = []
    for number, program in enumerate(random.choice(len(choices), count, p=weights / weights.sum())):
        job = choices[program][random.integers(len(choices[program]))]
        request = replace(job.request, job_id=str(number + 1), submit_s=float(times_s[number]))
        drawn.append(Job(request, job.trace))
    return replace(workload, jobs=drawn)
