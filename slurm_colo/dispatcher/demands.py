"""What each job will ask of a GPU, from its options and its history."""

from collections import defaultdict

from msgspec.structs import replace

from slurm_colo.dispatcher.history import History
from slurm_colo.model import ColoError, ProfileKey, Run
from slurm_colo.placement import Demand, Profile, build_profile
from slurm_colo.placement.profile import best_profile
from slurm_colo.scheduler.snapshot import DemandUnknownError, Snapshot
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request


class Demands:
    def __init__(self, cluster: Cluster, history: History, min_run_s: float) -> None:
        self._cluster, self._history, self._min_run_s = cluster, history, min_run_s
        self._keys: dict[int, ProfileKey] = {}  # by array id: its tasks have one script
        self._stored: dict[ProfileKey, Profile | None] = {}
        self._running: dict[ProfileKey, list[Run]] = {}  # by key without arguments
        self._observed: dict[tuple[ProfileKey, bool], Profile | None] = {}
        self._version = history.version

    def refresh(self, snapshot: Snapshot) -> None:
        if self._version != self._history.version:
            self._version = self._history.version
            self._stored.clear()
        arrays = {each.job.array_id for each in snapshot.jobs}
        self._keys = {key: value for key, value in self._keys.items() if key in arrays}
        self._running, self._observed = defaultdict(list), {}
        for state in snapshot.states.values():
            for job_id, run in state.runs.items():
                if (array_id := int(job_id.partition("_")[0])) in arrays:
                    self._keys.setdefault(array_id, run.key)  # which spares asking Slurm
                if run.duration_s >= self._min_run_s:
                    self._running[replace(run.key, arguments="")].append(run)

    def knows(self, job: Job, request: Request) -> bool:
        return job.array_id in self._keys or not job.batch or bool(request.options.profile)

    def of(self, job: Job, request: Request, gpu_model: str) -> Demand:
        name = request.options.profile
        if not (job.batch or name):
            return Demand.of(request.options)  # Slurm does not tell us what srun or salloc will run
        if job.array_id not in self._keys:
            try:
                self._keys[job.array_id] = self._cluster.profile_key(job, request.args, name)
            except ColoError as error:
                raise DemandUnknownError(f"its script could not be read ({error})") from error
        key = replace(self._keys[job.array_id], gpu_model=gpu_model)
        return Demand.of(request.options, self._profile(key))

    def kind(self, job: Job) -> object:
        return self._keys.get(job.array_id, job.array_id)

    def _profile(self, key: ProfileKey) -> Profile | None:
        if key not in self._stored and (found := self._history.lookup(key)):
            runs, exact = found
            self._stored[key] = build_profile(runs, similar=not exact)

        def siblings(same_arguments: bool) -> Profile | None:
            # They may not have reached their peak, so they get the wider margin too.
            if (key, same_arguments) not in self._observed:
                runs = self._running.get(replace(key, arguments=""), ())
                chosen = (run for run in runs if run.key == key or not same_arguments)
                self._observed[key, same_arguments] = build_profile(chosen, similar=True)
            return self._observed[key, same_arguments]

        return best_profile(self._stored.get(key), siblings)
