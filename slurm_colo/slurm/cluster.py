"""Every call that the services make to Slurm, through its commands."""

import os
import re
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace as struct_with

from slurm_colo.model import ColoError, ProfileKey
from slurm_colo.slurm import accounting, hostlist, ordinary_jobs, policy, records
from slurm_colo.slurm.commands import listing, own_sbatch, raw_listing, read_config, run
from slurm_colo.slurm.identity import Identity, identify
from slurm_colo.slurm.ordinary_jobs import Queued
from slurm_colo.slurm.records import ANY_NODE, BILLED, SHARDS_PER_GPU, Gpu, Job, Node
from slurm_colo.slurm.request import (
    Binding,
    EarlyWarning,
    Request,
    as_restored,
    is_restored,
    with_binding,
    with_reason,
    without_ours,
)
from slurm_colo.slurm.reservations import Reservation, read_reservations
from slurm_colo.slurm.tickets import is_ticket
from slurm_colo.slurm.topology import Switch, read_switches

_COMPLETING_S = 300


def bills(config: Mapping[str, str]) -> bool:
    """Whether Slurm knows the gres by which shared jobs are billed."""
    return BILLED in config.get("grestypes", "").split(",")


def hides_jobs(config: Mapping[str, str]) -> bool:
    """Whether PrivateData keeps users from seeing each other's jobs."""
    return "jobs" in config.get("privatedata", "")


def _gres_with(request: Request, gpus: Sequence[str]) -> str:
    """The job's other gres, and these in place of its GPUs."""
    others = [re.sub("^gres[:/]", "", item) for item in request.gres.split(",") if item]
    return ",".join([*others, *gpus])


def _leave_to_slurm(job: Job, request: Request, node: str | None = None) -> list[str]:
    """The changes with which Slurm picks a node as the user asked, unless one is given."""
    named = node or job.binding or is_restored(job.comment)  # by us, now or before
    changes = [f"ReqNodeList={node or request.nodes or ''}"] if named else []
    if request.model and not f"&{job.constraint}".endswith(f"&{request.model}"):
        constraint = f"({job.constraint})&" if job.constraint else ""
        changes.append(f"Features={constraint}{request.model}")
    return changes


class Cluster:
    """Every method blocks, and raises ColoError when Slurm refuses or is away."""

    def __init__(self) -> None:
        self._listed: dict[str, Job] = {}  # most lines are as they were a tick ago

    def jobs(self, partitions: Collection[str] = ()) -> list[Job]:
        """The pending and running --colo jobs and tickets, each array task by itself.

        `partitions`: if given, it need look only in these.
        """
        fields, before = records.JOB_FIELDS, self._listed
        only = [f"--partition={','.join(sorted(partitions))}"] if partitions else []
        lines = raw_listing(fields, "squeue", "--all", "--array", *only)
        self._listed = {
            line: before.get(line) or records.read_job(records.row(line, fields))
            for line in lines
            if "colo" in line or "shard" in line or "Unknown" in line
        }
        return [job for job in self._listed.values() if records.is_ours(job) or is_ticket(job)]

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

    def allocation(self, job: Job) -> tuple[int, list[Gpu]]:
        """When a job started, and the pool GPUs of which it holds all or a part."""
        text = run("scontrol", "--details", "show", "job", job.job_id)
        gpus = [
            (node, int(gpu))
            for nodes, gres in re.findall(r" Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", text)
            for node in hostlist.expand(nodes)
            for gpu in re.findall(r"(?:gpu|shard):g(\d+):[1-9]", gres)
        ]
        return min(map(int, re.findall(r" StartTime=(\d+)", text)), default=0), gpus

    def throttle(self, task: Job) -> int:
        """How many of its array's tasks may run at once. 0 for any number."""
        text = run("scontrol", "show", "job", task.job_id)
        return int(re.findall(r" ArrayTaskId=\S+ ArrayTaskThrottle=(\d+)|\Z", text)[0] or 0)

    def identity(self, job: Job, arguments: str, profile: str | None) -> Identity:
        script = self.script(job) if job.batch and not profile else ""
        return identify(job, script, arguments, profile)

    def profile_key(self, job: Job, arguments: str, profile: str | None) -> ProfileKey:
        return self.identity(job, arguments, profile).key

    def script(self, job: Job) -> str:
        return run("scontrol", "write", "batch_script", str(job.raw_id), "-")

    def gpu_nodes(self) -> list[Node]:
        lines = raw_listing(records.NODE_FIELDS, "sinfo", "--all", "--Node")
        rows = (records.row(line, records.NODE_FIELDS) for line in lines if "gpu:" in line)
        return [node for node in records.read_nodes(rows) if node.gpus]

    def nodes(self) -> list[Node]:
        """Those that share."""
        return [node for node in self.gpu_nodes() if node.pool_gpus]

    def partitions(self) -> dict[str, policy.Partition]:
        return policy.read_partitions(run("scontrol", "--all", "--oneliner", "show", "partition"))

    def operators(self) -> frozenset[int]:
        return policy.read_operators(run("scontrol", "-o", "show", "assoc_mgr", "flags=users"))

    def switches(self, config: Mapping[str, str]) -> list[Switch]:
        """Those that Slurm heeds. With topology.yaml, of the first partition that names its own."""
        if "topooptional" in config.get("topologyparam", "").lower():
            return []
        name = re.findall(r" Topology=(\S+)", run("scontrol", "--all", "show", "partition"))[:1]
        with suppress(ColoError):  # some releases fail where there is no topology
            return read_switches(run("scontrol", "show", "topology", *name))
        return []

    def reservations(self) -> list[Reservation]:
        return read_reservations(run("scontrol", "--oneliner", "show", "reservation"))

    def ordinary_queue(self) -> list[Queued]:
        """The pending jobs without --colo."""
        query = "squeue", "--all", "--states=PENDING"
        lines = raw_listing(ordinary_jobs.FIELDS, *query)
        rows = [records.row(e, ordinary_jobs.FIELDS) for e in lines if "\0colo/1?" not in e]
        # Slurm 22.05 has no long name for this column.
        excluded = run(*query, "--noheader", "--format=%A %x").splitlines() if rows else ()
        by_id = dict(line.partition(" ")[::2] for line in excluded)
        queue = (Queued.read(e, by_id[e["JobID"]]) for e in rows if e["JobID"] in by_id)
        return [each for each in queue if not (records.is_ours(each.job) or is_ticket(each.job))]

    def config(self) -> dict[str, str]:
        return read_config()

    def hides_jobs(self) -> bool:
        return hides_jobs(self.config())

    def qoses(self) -> list[policy.Qos]:
        fields = ",".join(policy.QOS_FIELDS)
        return policy.read_qoses(run("sacctmgr", "-nP", "show", "qos", f"format={fields}"))

    def books(self, rules: accounting.Rules) -> accounting.AssocLimits:
        text = run("scontrol", "--oneliner", "show", "assoc_mgr", "flags=assoc,qos")
        return accounting.AssocLimits(text, rules)

    def bind(
        self,
        job: Job,
        request: Request,
        binding: Binding,
        *,
        first: bool = False,
        any_gpu: bool = False,
    ) -> None:
        """Give a parked job its GPUs and let it start, in one update; `first`: before any other."""
        kinds = ["shard"] if any_gpu else [f"shard:g{gpu}" for gpu in binding.gpus]
        shards = [f"{kind}:{binding.shards}" for kind in kinds]
        shards += [f"{BILLED}:{binding.billed_pct * request.gpus}"] * bool(binding.billed_pct)
        anywhere = binding.node == ANY_NODE
        self._update(
            job.job_id,
            f"Gres={_gres_with(request, shards)}",
            *(_leave_to_slurm(job, request) if anywhere else [f"ReqNodeList={binding.node}"]),
            "StartTime=now",
            *[f"Priority={records.TOP_PRIORITY}"] * first,
            f"AdminComment={with_binding(job.comment, binding)}",
        )

    def restore(
        self,
        job: Job,
        request: Request,
        gpus: Collection[int],
        node: str | None = None,
        *,
        billed: bool = False,
    ) -> None:
        """Hand a parked job to Slurm with whole GPUs: these, or without any, one that Slurm picks.

        It asks for all their shards, since Slurm 22.05 gives a gres/gpu job a GPU with tenants.
        """
        shards = [f"shard:g{gpu}:{SHARDS_PER_GPU}" for gpu in sorted(gpus)]
        shards = shards or [f"shard:{SHARDS_PER_GPU}"]
        shards += [f"{BILLED}:{100 * request.gpus}"] * billed
        self._update(
            job.job_id,
            f"Gres={_gres_with(request, shards)}",
            *_leave_to_slurm(job, request, node),
            f"StartTime=now+{max(0, request.begin - int(time.time()))}",
            f"AdminComment={as_restored(job.comment)}",
        )

    def release(
        self,
        job: Job,
        request: Request,
        exclude: Collection[str],
        *,
        on_mixed: bool = False,
        first: bool = False,
    ) -> None:
        """Make a parked job an ordinary one for good. `first`: before any other."""
        kind = f"gpu:{request.model}" if request.model and not on_mixed else "gpu"
        excluded = ",".join(filter(None, [request.exclude, hostlist.compress(sorted(exclude))]))
        self._update(
            job.job_id,
            f"Gres={_gres_with(request, [f'{kind}:{request.gpus}'])}",
            *_leave_to_slurm(job, request if on_mixed else struct_with(request, model=None)),
            *[f"ExcNodeList={excluded}"] * bool(excluded),
            f"StartTime=now+{max(0, request.begin - int(time.time()))}",
            *[f"Priority={records.TOP_PRIORITY - 1}"] * first,
            f"AdminComment={without_ours(job.comment)}",
        )

    def park(self, job: Job) -> None:
        """Park a bound job again. It keeps its comment, which is our pass through job_submit."""
        self._update(job.job_id, f"StartTime=uts{records.PARKED}", f"AdminComment={job.comment}")

    def defer(self, tasks: Sequence[str], comment: str, seconds: int) -> None:
        """Keep an ordinary job from starting for so long, or with 0, no longer."""
        job_id = hostlist.compress(tasks) if len(tasks) > 1 else tasks[0]
        self._update(job_id, f"StartTime=now+{seconds}", f"AdminComment={comment}")

    def exclude(self, queued: Queued, nodes: Collection[str]) -> None:
        names = ",".join(filter(None, [queued.exclude, hostlist.compress(sorted(nodes))]))
        self._update(re.sub(r"%\d+", "", queued.job.job_id), f"ExcNodeList={names}")

    def rebill(self, job: Job) -> None:
        """Slurm works a job's billing out anew only when it is resized, so resize it to itself."""
        self._update(job.job_id, f"NodeList={job.node},{job.node}", f"AdminComment={job.comment}")

    def expire(self, job: Job) -> None:
        """Bring its time limit to an end."""
        self._update(job.job_id, "EndTime=now+5")

    def signal(self, job: Job, warning: EarlyWarning) -> None:
        to_whom = ["--batch"] * warning.shell_only
        run("scancel", "--quiet", f"--signal={warning.signal}", *to_whom, job.job_id)

    def notify(self, job: Job, text: str) -> None:
        run("scontrol", "notify", str(job.raw_id), text)

    def set_comment(self, job: Job, comment: str) -> None:
        self._update(job.job_id, f"AdminComment={comment}")

    def requeue(self, job: Job, *, ended: bool) -> bool:
        """Queue a job again, and park it: it must not start on its old GPU unasked.

        Unless it is known to have `ended`, Slurm is told to requeue it only if it still runs.
        Returns whether it is queued, as it also is if it has requeued itself.
        """
        with suppress(ColoError):  # for a job that has ended, Slurm takes it and yet complains
            self._update(job.job_id, f"AdminComment={job.comment}", "Requeue=1")
        before = self.job(job.raw_id)
        run("scontrol", "requeue", *["Incomplete"] * (not ended), job.job_id)
        after = self.job(job.raw_id)
        if not (after and (after.pending or after.restarts > job.restarts)):
            return False
        threading.Thread(target=self._park_once_queued, args=[job.raw_id], daemon=True).start()
        if before and before.state == "SUSPENDED" and before.held:  # by `scontrol suspend`
            run("scontrol", "release", job.job_id)
        return True

    def _park_once_queued(self, raw_id: int) -> None:
        """Any sooner, and the accounts would date the run that is ending by the new begin time."""
        with suppress(ColoError):  # then the dispatcher does
            for _ in range(_COMPLETING_S):
                if not (job := self.job(raw_id)) or not job.holds_nodes:
                    if job and job.pending and job.eligible_s > time.time() + 2:
                        self.park(job)
                    return
                time.sleep(1)

    def tell(self, tasks: Sequence[Job], reason: str) -> None:
        """Show why a job waits, or all the tasks in one record of an array, which stays one."""
        job, job_id = tasks[0], tasks[0].job_id
        if len(tasks) > 1:
            job_id = hostlist.compress(task.job_id for task in tasks)
        self._update(job_id, f"AdminComment={with_reason(job.comment, reason)}")

    def demote(self, job: Job) -> None:
        """Undo the top priority of a bind, which a requeue would keep, and which wiped --nice."""
        if job.priority == records.TOP_PRIORITY and job.binding:
            run("scontrol", "release", job.job_id)
            if job.binding.nice:
                self._update(job.job_id, f"Nice={job.binding.nice}")

    def submit_ticket(
        self,
        name: str,
        job: Job,
        request: Request,
        *,
        partition: str,
        qos: str | None,
        exclude: Collection[str],
        priority: int,
        lasts_s: int,
    ) -> None:
        """It asks for all that the job will hold, and for as long, or backfill would favour it."""
        options = {
            "job-name": name,
            "partition": partition,
            "priority": priority,
            "qos": qos,
            "nodes": request.node_count,
            "gres": _gres_with(request, [f"gpu:{request.gpus}"]),
            "cpus-per-task": job.cpus,
            "mem": job.mem_mib or None,
            "time": job.time_limit_min or "UNLIMITED",
            "exclude": ",".join(sorted(exclude)) or None,
            "chdir": "/",
            "output": os.devnull,
            "export": "NIL",
            "wrap": f"exec sleep {lasts_s}",
        }
        flags = [f"--{key}={value}" for key, value in options.items() if value is not None]
        run(own_sbatch(), "--no-requeue", *flags)

    def set_priority(self, job: Job, priority: int) -> None:
        self._update(job.job_id, f"Priority={priority}")

    def cancel(self, jobs: Collection[Job]) -> None:
        if jobs:
            run("scancel", "--quiet", *(job.job_id for job in jobs))

    def extend_time_limit(self, job_id: str, minutes: int, comment: str) -> None:
        self._update(job_id, f"TimeLimit=+{minutes}", f"AdminComment={comment}")

    def _update(self, job_id: str, *changes: str) -> None:
        run("scontrol", "update", f"JobId={job_id}", *changes)
