"""What each job will ask of a GPU, from its options and its history."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from slurm_colo.history.store import Store
from slurm_colo.model import ProfileKey, Run
from slurm_colo.placement import Demand, Profile, build_profile
from slurm_colo.slurm.cluster import Cluster
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import Request


class Demands:
    def __init__(self, cluster: Cluster, store: Store, min_run_s: float) -> None:
        self._cluster, self._store, self._min_run_s = cluster, store, min_run_s
        self._keys: dict[int, ProfileKey] = {}  # by array id: its tasks have one script
        self._stored: dict[ProfileKey, tuple[Profile | None, bool]] = {}
        self._running: dict[ProfileKey, list[Run]] = {}
        self._observed: dict[ProfileKey, Profile | None] = {}
        self._history_changed = False

    def history_changed(self) -> None:
        self._history_changed = True

    def begin_tick(self, jobs: Iterable[Job], running: Iterable[Run]) -> None:
        if self._history_changed:
            self._history_changed = False
            self._stored.clear()
        listed = {job.array_id for job in jobs}
        self._keys = {array_id: key for array_id, key in self._keys.items() if array_id in listed}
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

    def _profile(self, key: ProfileKey) -> Profile | None:
        """Finished runs come first, then ones still running, then those with other arguments."""
        if key not in self._stored:
            runs, exact = self._store.lookup(key, self._min_run_s)
            self._stored[key] = build_profile(runs, similar=not exact), exact and bool(runs)
        profile, exact = self._stored[key]
        if exact or key not in self._running:
            return profile
        if key not in self._observed:
            # They may not have reached their peak, so they get the wider margin too.
            self._observed[key] = build_profile(self._running[key], similar=True)
        return self._observed[key]
