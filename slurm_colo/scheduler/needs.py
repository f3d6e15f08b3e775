"""What a job's circumstances add to the demand that its options and history make.

A guess at a job's size, a loan and a debt can each end in a restart. So only a job that has agreed
to restarts lends or borrows, and any other is sized with more care. Where memory is swapped,
a job gives way without a restart, so any job that can be swapped may borrow.
"""

from functools import lru_cache

from msgspec.structs import replace

from slurm_colo.config import Settings
from slurm_colo.model import MOSTLY_IDLE, Options
from slurm_colo.placement import Demand
from slurm_colo.placement.demand import Lends
from slurm_colo.placement.profile import Load
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import ALONE_AFTER, Request

WHOLE_GPU = Demand.of(Options())

_SESSION_LOAD = Load.flat(0.05)  # of one that is not known: people mostly think and type
_BY_DEFAULT = "it shares by default and has no --requeue, so its memory is not guessed"


def adapted(
    demand: Demand, job: Job, request: Request, setbacks: int, settings: Settings
) -> Demand:
    """As it is placed. `setbacks`: how often sharing has had the job requeued."""
    if setbacks >= ALONE_AFTER:
        return replace(WHOLE_GPU, note="sharing has set it back twice, so it runs alone")
    lend, options = settings.slurm.lend, request.options
    # submitit's caller would get the error of a failed allocation, though the job ran again.
    retries = job.restartable and not request.submitit
    borrows = retries or (job.restartable and options.mem_mib is not None)
    return _adapted(
        demand,
        batch=job.batch,
        restartable=retries,
        by_default=request.by_default,
        set_back=setbacks > 0,
        # Only MPS keeps a borrower to its limit.
        may_borrow=lend and options.mps and borrows,
        may_lend=lend and (retries or (settings.watcher.preload and options.preload)),
        swaps=lend and bool(settings.watcher.swap_mib) and request.swappable,
    )


def lending(demand: Demand, job: Job, *, preloaded: bool) -> Lends:
    """What a running job lends. Under the preload, its allocations wait for borrowers to leave."""
    if not demand.may_lend:
        return Lends.NOTHING
    if preloaded:
        return Lends.ALL_UNUSED
    return Lends.GUESSED if job.restartable else Lends.NOTHING


@lru_cache(maxsize=1024)
def _adapted(
    demand: Demand,
    *,
    batch: bool,
    restartable: bool,
    by_default: bool,
    set_back: bool,
    may_borrow: bool,
    may_lend: bool,
    swaps: bool,
) -> Demand:
    demand = replace(
        demand,
        may_borrow=may_borrow and not (demand.inference or set_back),
        may_lend=may_lend and not demand.inference,
        # Only a batch job surely has no terminal, where a pause acts as Ctrl-Z. A setback may have
        # come from being paused too long.
        holdable=batch and not set_back,
    )
    if swaps and demand.swappable and not set_back:
        load = demand.load if batch or demand.load_known else _SESSION_LOAD
        demand = replace(demand, swaps=True, bursts=not batch or _rests(load), load=load)
    if set_back:  # what was known or said of it has proved wrong
        demand = replace(demand, load=WHOLE_GPU.load, load_known=False, set_back=True)
    if demand.memory_declared:
        return demand
    if set_back:
        note = "sharing has set it back, so it starts on a GPU of its own"
        return replace(demand, memory_mib=None, note=note)
    if by_default and not restartable:
        return replace(demand, memory_mib=None, note=_BY_DEFAULT)
    if demand.may_borrow or (restartable and demand.sure):
        return demand
    return demand.sized_safely()


def _rests(load: Load) -> bool:
    """Whether its earlier runs were mostly idle, going by a load that is either on or off."""
    return load.mean**2 <= MOSTLY_IDLE * (load.mean**2 + load.variance)
