"""When to pause training so that inference holds its SLO. No I/O, no clock, no numpy.

Make one `Controller(settings)` per GPU. Every `now_s` is seconds on one monotonic clock; an
event may carry the slightly earlier time at which it happened.

Say who is there:

    add_slo(job_id, slo, now_s)
    set_trainer(job_id, threads_pct, can_restart, now_s)   again whenever either one changes; add
        takes_turns=True if it shares an MPS server with none of the GPU's SLO jobs
    remove(job_id, now_s)                                  either kind of job

Say what happens. Calls for a job without an SLO are ignored, and `request` is any hashable:

    request_started(job_id, request, now_s)
    first_token(job_id, request, now_s)
    request_ended(job_id, request, now_s, ok=True)   ok=False: abandoned, so it has no latency
    request_failed(job_id, request, now_s)           it counts only if it was late already
    request_may_be_endless(job_id, request)          it counts only if it ends well
    events_lost(job_id, now_s)                       the job's last source of events has gone
    scraped(job_id, Window(...), now_s)              after each good scrape, even an empty one

Call `decide(now_s)` after any of these, and again at the `Decision.next_s` that it returns. All
trainers on the GPU pause together. The limits on pauses are already applied.

Read the results:

    status(job_id, now_s)   a model.SloStatus; "unattainable" should close the GPU to training
    open_requests(job_id)   when each request that has not ended began
    attainment(job_id)      figures over the job's whole life, for its summary
    take_latencies(job_id)  a tally of those since the last call
    take_changes()          the numbers behind each change of setting since the last call
"""

from slurm_colo.slo.controller import Controller
from slurm_colo.slo.types import Attainment, Change, Decision, Window

__all__ = ["Attainment", "Change", "Controller", "Decision", "Window"]
