"""What each job will ask of a GPU, from its options and its history."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from slurm_colo.daemon.problems import Problems
from slurm_colo.history.store import Store
from slurm_colo.model import ColoError, Options, ProfileKey, Run
from slurm_colo.placement import Demand, Profile, build_profile
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request, read_request

WHOLE_GPU = Demand.of(Options())


class Demands:
    def __init__(
        self, cluster: Cluster, store: Store, min_run_s: float, problems: Problems
    ) -> None:
        self._cluster, self._store, self._min_run_s = cluster, store, min_run_s
        self._problems = problems
        self._keys: dict[int, ProfileKey] = {}  # by array id: its tasks have one script
        self._tenants: dict[str, Demand] = {}
        self._stored: dict[ProfileKey, tuple[Profile | None, bool]] = {}
        self._running: dict[ProfileKey, list[Run]] = {}
        self._observed: dict[ProfileKey, Profile | None] = {}
        self._history_changed = False

    def history_changed(self) -> None:
        self._history_changed = True

    def refresh(self, jobs: Iterable[Job], running: Iterable[Run]) -> None:
        if self._history_changed:
            self._history_changed = False
            self._stored.clear()
        arrays, started = set(), set()
        for job in jobs:
            arrays.add(job.array_id)
            started.add(None if job.pending else job.job_id)
        self._keys = {key: value for key, value in self._keys.items() if key in arrays}
        self._tenants = {key: value for key, value in self._tenants.items() if key in started}
        self._running, self._observed = defaultdict(list), {}
        for run in running:
            if run.duration_s >= self._min_run_s:
                self._running[run.key].append(run)

    def of(self, job: Job, request: Request, gpu_model: str) -> Demand:
        name = request.options.profile
        if not (job.batch or name):
            return Demand.of(request.options)  # Slurm does not tell us what srun or salloc will run
        if job.array_id not in self._keys:
            self._keys[job.array_id] = self._cluster.profile_key(job, request.args, name)
        key = replace(self._keys[job.array_id], gpu_model=gpu_model)
        return Demand.of(request.options, self._profile(key))

    def of_tenant(self, job: Job, gpu_model: str, run: Run | None) -> Demand:
        """Worked out once for a running job, whose own samples take over from there."""
        if job.job_id not in self._tenants:
            if run:
                self._keys.setdefault(job.array_id, run.key)  # which spares asking Slurm
            try:
                request = read_request(job.comment) if job.binding else None
                demand = self.of(job, request, gpu_model) if request else WHOLE_GPU
            except ColoError:
                return WHOLE_GPU
            self._tenants[job.job_id] = demand
        return self._tenants[job.job_id]

    def _profile(self, key: ProfileKey) -> Profile | None:
        """Finished runs come first, then ones still running, then those with other arguments."""
        if key not in self._stored:
            try:
                runs, exact = self._store.lookup(key, self._min_run_s)
            except ColoError as error:  # then it is placed as a job without history
                self._problems.note("history", str(error))
                return None
            self._stored[key] = build_profile(runs, similar=not exact), exact
        profile, exact = self._stored[key]
        if exact or key not in self._running:
            return profile
        if key not in self._observed:
            # They may not have reached their peak, so they get the wider margin too.
            self._observed[key] = build_profile(self._running[key], similar=True)
        return self._observed[key]
