"""Reading and changing the pool's jobs, through Slurm's commands."""

import re
import time
from collections.abc import Collection, Sequence
from functools import lru_cache

from slurm_colo.model import ColoError, ProfileKey
from slurm_colo.slurm import records
from slurm_colo.slurm.commands import listing, read_config, run
from slurm_colo.slurm.identity import profile_key
from slurm_colo.slurm.records import SHARDS_PER_GPU, Job, Node
from slurm_colo.slurm.request import Binding, Request, as_restored, with_binding


@lru_cache(maxsize=1024)
def _hosts(hostlist: str) -> frozenset[str]:
    return frozenset(run("scontrol", "show", "hostnames", "--", hostlist).split())


def gres_with(request: Request, gpus: Sequence[str]) -> str:
    """The job's other gres, and these in place of its GPUs."""
    others = [re.sub("^gres[:/]", "", item) for item in request.gres.split(",") if item]
    return ",".join([*others, *gpus])


class Cluster:
    """Every method blocks, and raises ColoError when Slurm refuses or is away."""

    def __init__(self) -> None:
        self._listed: dict[tuple[str, ...], Job] = {}  # most rows are as they were a tick ago

    def jobs(self, partition: str) -> list[Job]:
        """The partition's pending and running jobs, each array task by itself."""
        found = listing(
            records.JOB_FIELDS, "squeue", "--all", "--array", f"--partition={partition}"
        )
        before, self._listed = self._listed, {}
        for row in found:
            cells = tuple(row.values())
            self._listed[cells] = before.get(cells) or records.read_job(row)
        return list(self._listed.values())

    def job(self, raw_id: int) -> Job | None:
        """None once Slurm has forgotten it."""
        try:
            found = listing(records.JOB_FIELDS, "squeue", "--states=all", f"--jobs={raw_id}")
        except ColoError as error:
            if "Invalid job id" in str(error):
                return None
            raise
        # An array's id also lists its other tasks.
        return next((records.read_job(row) for row in found if row["JobID"] == str(raw_id)), None)

    def nodes(self, partition: str) -> list[Node]:
        found = listing(records.NODE_FIELDS, "sinfo", "--Node", f"--partition={partition}")
        return [records.read_node(row) for row in found]

    def hosts(self, hostlist: str) -> frozenset[str]:
        return _hosts(hostlist)

    def hides_jobs(self) -> bool:
        """Whether PrivateData keeps users from seeing each other's jobs."""
        return "jobs" in read_config().get("privatedata", "")

    def profile_key(self, job: Job, arguments: str, profile: str | None) -> ProfileKey:
        script = ""
        if job.batch and not profile:
            script = run("scontrol", "write", "batch_script", str(job.raw_id), "-")
        return profile_key(job, script, arguments, profile)

    def bind(self, job: Job, request: Request, binding: Binding, *, first: bool = False) -> None:
        """Give a parked job its GPUs and let it start, in one update; `first`: before any other."""
        shards = [f"shard:g{gpu}:{binding.shards}" for gpu in binding.gpus]
        self._update(
            job.job_id,
            f"Gres={gres_with(request, shards)}",
            f"ReqNodeList={binding.node}",
            "StartTime=now",
            *[f"Priority={records.TOP_PRIORITY}"] * first,
            f"AdminComment={with_binding(job.comment, binding)}",
        )

    def restore(
        self, job: Job, request: Request, gpus: Collection[int], node: str | None = None
    ) -> None:
        """Hand a parked job to Slurm with whole GPUs: these, or without any, one that Slurm picks.

        It asks for all their shards, since Slurm 22.05 gives a gres/gpu job a GPU with tenants.
        """
        shards = [f"shard:g{gpu}:{SHARDS_PER_GPU}" for gpu in sorted(gpus)]
        changes = ["Gres=" + gres_with(request, shards or [f"shard:{SHARDS_PER_GPU}"])]
        if node or job.binding:
            changes.append(f"ReqNodeList={node or request.nodes or ''}")
        if request.model:
            constraint = f"({job.constraint})&" if job.constraint else ""
            changes.append(f"Features={constraint}{request.model}")
        delay_s = max(0, request.begin - int(time.time()))
        comment = f"AdminComment={as_restored(job.comment)}"
        self._update(job.job_id, *changes, f"StartTime=now+{delay_s}", comment)

    def park(self, job: Job) -> None:
        """Park a bound job again. It keeps its comment, which is our pass through job_submit."""
        far = time.strftime("%Y-%m-%d", time.localtime(time.time() + records.PARKED_S))
        self._update(job.job_id, f"StartTime={far}", f"AdminComment={job.comment}")

    def extend_time_limit(self, job_id: str, minutes: int) -> None:
        self._update(job_id, f"TimeLimit=+{minutes}")

    def _update(self, job_id: str, *changes: str) -> None:
        run("scontrol", "update", f"JobId={job_id}", *changes)
