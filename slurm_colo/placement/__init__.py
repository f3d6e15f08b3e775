"""Which GPU a job should take. Pure decisions: no I/O and no clock.

The dispatcher and the replay both work like this::

    profile = build_profile(runs, similar=False)   # None when there are no runs
    demand = Demand.of(options, profile)

    fleet = Fleet(memory_mib_of_each_gpu, settings.placement, shards=100,
                  min_run_s=settings.history.min_run_s)
    fleet.add("9", gpu, its_demand, run=its_run_so_far, shards=what_slurm_holds)
    fleet.close_to_training(gpu)                   # its SLO is unattainable

    decision = fleet.decide(demand, eligible={0, 1, 5})
    if decision.gpu is not None:
        fleet.add("12", decision.gpu, demand)
    fleet.remove("9", gpu)

A GPU is its index in the list given to `Fleet`. A fleet is cheap to build anew on each tick.
One that is kept takes `add` again for the same job and GPU, which replaces the earlier record.
`decide` changes nothing and picks one GPU. `decide_group(demand, count, eligible, node_of, links)`
picks several on one node; `add` such a job once on each, under one id.
Profiles are per GPU model, so in a pool of several models decide once for each.

`Decision.action` is JOIN, OPEN (take an empty GPU) or WAIT. With the first two come `gpu`,
`memory_mib` and `shards` (what to reserve; all of the GPU when the job's memory is unknown), and
with JOIN `neighbours` and `correlation` (None beside a flat or declared load). `reason` is always a
short clause. `Demand.note`, if set, is a sentence for the user about the memory reserved.
"""

from slurm_colo.placement.demand import Demand
from slurm_colo.placement.fleet import Action, Decision, Fleet
from slurm_colo.placement.profile import Profile, build_profile

__all__ = ["Action", "Decision", "Demand", "Fleet", "Profile", "build_profile"]
