"""Slurm's commands, run with deadlines."""

import os
import re
import secrets
import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache

from slurm_colo.model import ColoError, ProfileKey
from slurm_colo.slurm import records
from slurm_colo.slurm.identity import profile_key
from slurm_colo.slurm.records import Job, Node
from slurm_colo.slurm.request import Binding, with_binding

_TIMEOUT_S = 15


def _run(*command: str) -> str:
    # SQUEUE_* and the like would filter or reformat the listings.
    hidden = ("SQUEUE_", "SINFO_", "SCONTROL_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    try:
        done = subprocess.run(
            command,
            env=env | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired as error:
        raise ColoError(
            f"{command[0]} did not answer in {_TIMEOUT_S} s; check slurmctld"
        ) from error
    except OSError as error:
        raise ColoError(f"cannot run {command[0]} ({error.strerror}); put it on PATH") from error
    if done.returncode:
        cause = " ".join((done.stderr or done.stdout).decode(errors="replace").split())
        raise ColoError(f"{command[0]} failed: {cause}")
    return done.stdout.decode(errors="replace")


def _list(fields: Sequence[str], *command: str) -> Iterator[dict[str, str]]:
    separator = f"|{secrets.token_hex(5)}|"
    layout = records.output_format(fields, separator)
    text = _run(*command, "--noheader", "--noconvert", "-O", layout)
    return records.rows(text, fields, separator)


@lru_cache(maxsize=1024)
def _hosts(hostlist: str) -> frozenset[str]:
    return frozenset(_run("scontrol", "show", "hostnames", "--", hostlist).split())


class Cluster:
    """Every method blocks, and raises ColoError when Slurm refuses or is away."""

    def jobs(self, partition: str) -> list[Job]:
        """The partition's pending and running jobs, each array task by itself."""
        listing = _list(
            records.JOB_FIELDS, "squeue", "--all", "--array", f"--partition={partition}"
        )
        return [records.read_job(row) for row in listing]

    def job(self, raw_id: int) -> Job | None:
        """None once Slurm has forgotten it."""
        try:
            listing = _list(records.JOB_FIELDS, "squeue", "--states=all", f"--jobs={raw_id}")
        except ColoError as error:
            if "Invalid job id" in str(error):
                return None
            raise
        # An array's id also lists its other tasks.
        return next((records.read_job(row) for row in listing if row["JobID"] == str(raw_id)), None)

    def nodes(self, partition: str) -> list[Node]:
        listing = _list(records.NODE_FIELDS, "sinfo", "--Node", f"--partition={partition}")
        return [records.read_node(row) for row in listing]

    def hosts(self, hostlist: str) -> frozenset[str]:
        return _hosts(hostlist)

    def hides_jobs(self) -> bool:
        """Whether PrivateData keeps users from seeing each other's jobs."""
        return bool(re.search(r"^PrivateData\s*=.*jobs", _run("scontrol", "show", "config"), re.M))

    def profile_key(self, job: Job, arguments: str, profile: str | None) -> ProfileKey:
        script = ""
        if job.batch and not profile:
            script = _run("scontrol", "write", "batch_script", str(job.raw_id), "-")
        return profile_key(job, script, arguments, profile)

    def bind(self, job: Job, other_gres: str, binding: Binding) -> None:
        """Give a parked job its GPU and let it start, in one update."""
        gres = [re.sub("^gres[:/]", "", item) for item in other_gres.split(",") if item]
        gres.append(f"shard:g{binding.gpu}:{binding.shards}")
        self._update(
            job.job_id,
            f"Gres={','.join(gres)}",
            f"ReqNodeList={binding.node}",
            "StartTime=now",
            f"AdminComment={with_binding(job.comment, binding)}",
        )

    def park(self, job: Job) -> None:
        """Park a bound job again. It keeps its comment, which is our pass through job_submit."""
        far = time.strftime("%Y-%m-%d", time.localtime(time.time() + records.PARKED_S))
        self._update(job.job_id, f"StartTime={far}", f"AdminComment={job.comment}")

    def extend_time_limit(self, job_id: str, minutes: int) -> None:
        self._update(job_id, f"TimeLimit=+{minutes}")

    def _update(self, job_id: str, *changes: str) -> None:
        _run("scontrol", "update", f"JobId={job_id}", *changes)
