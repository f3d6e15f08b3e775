"""What each job will ask of a GPU, from its options and its history."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from slurm_colo.dispatcher.history import History
from slurm_colo.model import ColoError, Latency, ProfileKey, Run, Slo
from slurm_colo.placement import Demand, Profile, build_profile
from slurm_colo.placement.headroom import Headroom, learn
from slurm_colo.placement.profile import best_profile
from slurm_colo.scheduler.snapshot import DemandUnknownError, Snapshot
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.identity import Identity
from slurm_colo.slurm.job_id import JobId
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request


class Demands:
    def __init__(self, cluster: Cluster, history: History, min_run_s: float) -> None:
        self._cluster, self._history, self._min_run_s = cluster, history, min_run_s
        self._identities: dict[int, Identity] = {}  # by array id: its tasks have one script
        self._stored: dict[Identity, Profile | None] = {}
        self._running: dict[ProfileKey | Identity, list[Run]] = {}  # by key, and by sweep
        self._observed: dict[ProfileKey | Identity, Profile | None] = {}
        self._latencies: dict[Identity, list[Latency]] = {}  # of the stored runs
        self._headrooms: dict[tuple[Identity, Slo], Headroom] = {}
        self._version = history.version

    def refresh(self, snapshot: Snapshot) -> None:
        if self._version != self._history.version:
            self._version = self._history.version
            self._stored.clear()
            self._latencies.clear()
        self._headrooms.clear()
        arrays = {each.job.array_id for each in snapshot.jobs}
        self._identities = {n: each for n, each in self._identities.items() if n in arrays}
        self._running, self._observed = defaultdict(list), {}
        for state in snapshot.states.values():
            for job_id, run in state.runs.items():
                identity = Identity.of(run.key)
                if (known := JobId.read(job_id)) and not known.part and known.number in arrays:
                    self._identities.setdefault(known.number, identity)  # spares asking Slurm
                if run.duration_s >= self._min_run_s:
                    self._running[run.key].append(run)
                    self._running[_sweep(identity)].append(run)

    def knows(self, job: Job, request: Request) -> bool:
        return job.array_id in self._identities or not job.batch or bool(request.options.profile)

    def of(self, job: Job, request: Request, gpu_model: str) -> Demand:
        try:
            return self._of(job, request, gpu_model)
        except DemandUnknownError:
            raise
        except Exception as error:  # one odd script or history must not stop the tick
            raise DemandUnknownError(f"its needs could not be judged ({error!r:.200})") from error

    def _of(self, job: Job, request: Request, gpu_model: str) -> Demand:
        name = request.options.profile
        if not (job.batch or name):
            return Demand.of(request.options)  # Slurm does not tell us what srun or salloc will run
        if job.array_id not in self._identities:
            try:
                self._identities[job.array_id] = self._cluster.identity(job, request.args, name)
            except ColoError as error:
                raise DemandUnknownError(f"its script could not be read ({error})") from error
        identity = self._identities[job.array_id].on(gpu_model)
        profile = best_profile(self._finished(identity), partial(self._siblings, identity))
        demand = Demand.of(request.options, profile)
        if slo := request.options.slo:
            return replace(demand, headroom=self._headroom(identity, slo))
        return demand

    def kind(self, job: Job) -> object:
        return self._identities.get(job.array_id, job.array_id)

    def _headroom(self, identity: Identity, slo: Slo) -> Headroom:
        """Only runs with the same arguments count, since those may name the model."""
        if (identity, slo) not in self._headrooms:
            self._finished(identity)
            running = _latencies(self._running.get(identity.key, ()))
            self._headrooms[identity, slo] = learn(slo, self._latencies.get(identity, []) + running)
        return self._headrooms[identity, slo]

    def _finished(self, identity: Identity) -> Profile | None:
        found = None if identity in self._stored else self._history.lookup(identity.key)
        if found is not None:
            runs = [run for run in found if identity.is_akin(run.key)]
            similar = any(run.key.arguments != identity.key.arguments for run in runs)
            self._stored[identity] = build_profile(runs, similar=similar)
            self._latencies[identity] = _latencies(
                run for run in runs if run.key.arguments == identity.key.arguments
            )
        return self._stored.get(identity)

    def _siblings(self, identity: Identity, same_arguments: bool) -> Profile | None:
        """They may not have reached their peak, so they get the wider margin too."""
        group = identity.key if same_arguments else _sweep(identity)
        if group not in self._observed:
            runs = self._running.get(group, ())
            self._observed[group] = build_profile(runs, similar=not same_arguments, running=True)
        return self._observed[group]


def _sweep(identity: Identity) -> Identity:
    return Identity(replace(identity.key, arguments=""), identity.model)


def _latencies(runs: Iterable[Run]) -> list[Latency]:
    return [each for run in runs if run.sharing for each in run.sharing.latencies]
