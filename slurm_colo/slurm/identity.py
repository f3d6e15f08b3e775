"""The key under which a job's history is kept, and which other runs are of its sweep.

A key must come out the same for a run without --colo and a later one with it, so it ignores comment
lines, #SBATCH among them. Its `script` is what a sweep's jobs have in common, and its `arguments`
are the rest. Only a run with the same of both is a sure match.
"""

import hashlib
import posixpath
import re
from functools import lru_cache
from typing import NamedTuple, Self

from msgspec.structs import replace

from slurm_colo.model import ProfileKey
from slurm_colo.slurm.arguments import VARYING, models_named
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import MAX_ARGUMENT_BYTES

INTERACTIVE = "(interactive) "  # how the script of srun or salloc begins

_READABLE_CHARS = 120
_NO_FILE = re.compile(r"^$|^/dev/|^/proc/")  # --wrap, or a script on stdin
_THROWAWAY = re.compile(r"/tmp(?:\.\w{10}|\w{8})(?:\.\w+)?$|[\da-f]{32}[^/]{0,20}$")
_NEXTFLOW_TASK = re.compile(r"(?P<work>.*)/[\da-f]{2}/[\da-f]{30}(?:/\.)?/\.command\.run")
_NUMBERED = re.compile(
    r"""^(?:
      (j|(?:job|run|task|trial|step|iter|seed|fold|case|exp|version)[_-]?)\d[\d_.:-]*  # job012, J7
    | \d[\d_.:T-]*                   # a number, a date or a time
    | (?=.*\d)[\da-f][\da-f-]{11,}   # a hash or a UUID
    | (.*[_-])0\d+                   # a counter with leading zeros
    )$""",
    re.VERBOSE | re.IGNORECASE,
)
_NUMBERED_DEPTH = 3
_MODEL_MARK = re.compile(r" ~([\da-f]{8}|)$")
_SNAKEMAKE_OPTION = re.compile(r" --([\w-]+)[ =]((?:(?! --)[^;])*)")
_SNAKEMAKE_INPUTS = "config", "configfiles", "slurm-jobstep-array-execs"


class Identity(NamedTuple):
    key: ProfileKey
    model: str  # as `model_of` gives it

    @classmethod
    def of(cls, key: ProfileKey) -> Self:
        return cls(key, model_of(key.arguments))

    def on(self, gpu_model: str) -> Self:
        return self._replace(key=replace(self.key, gpu_model=gpu_model))

    def is_akin(self, other: ProfileKey) -> bool:
        """Of a run of the same script: whether it says anything about this job's size."""
        return other.arguments == self.key.arguments or model_of(other.arguments) == self.model


@lru_cache(maxsize=4096)
def model_of(arguments: str) -> str:
    """A digest of the models that a key's arguments name, or "" if they name none."""
    mark = _MODEL_MARK.search(arguments)
    return mark[1] if mark else _model(arguments)


def identify(job: Job, script: str, arguments: str, profile: str | None) -> Identity:
    """The job's identity without its GPU model. `script` is the batch script's text."""
    if profile:
        return Identity.of(ProfileKey(job.uid, profile))
    arguments = arguments.encode()[:MAX_ARGUMENT_BYTES].decode(errors="replace")
    # Slurm 22.05 appends the arguments to the command, and makes its path absolute. 24.11 does
    # neither.
    path = job.command.partition(f" {arguments}")[0] if arguments else job.command
    if not job.batch:
        key = ProfileKey(job.uid, f"{INTERACTIVE}{_readable(path)}", _readable(arguments))
        return Identity.of(key)
    if path and not path.startswith("/"):
        path = posixpath.normpath(f"{job.work_dir}/{path}")
    commands = _commands(script)
    if " -m submitit.core._submit " in commands:
        found = _submitit(job, path)
    elif " -m snakemake " in commands and " --target-jobs " in commands:
        found = _snakemake(job, commands)
    elif task := _NEXTFLOW_TASK.fullmatch(path):
        found = _nextflow(job, task["work"], path)
    elif _NO_FILE.search(path) or _THROWAWAY.search(path):
        found = _inline(job, commands, arguments)
    else:
        folder, _, name = path.rpartition("/")
        family, mark = _family(folder)
        text = f"{_readable(arguments)} #{_digest(commands + mark)}".strip()
        key = ProfileKey(job.uid, f"{family}/{name}", text)
        found = Identity(key, _model(f"{commands}; {arguments}"))
    if found.model != model_of(found.key.arguments):  # it is named in the script, or past the cut
        return Identity.of(replace(found.key, arguments=f"{found.key.arguments} ~{found.model}"))
    return found


def _family(folder: str) -> tuple[str, str]:
    """A folder with * for the numbers that a tool gave it, and what tells it from its siblings.

    Only its last parts count, so that home and project folders stay apart whatever their names.
    """
    parts = folder.split("/")
    first = max(len(parts) - _NUMBERED_DEPTH, 3)
    parts[first:] = (_NUMBERED.sub(r"\1\2*", part) for part in parts[first:])
    family = "/".join(parts)
    return family, "" if family == folder else f" #{_digest(folder)}"


def _inline(job: Job, commands: str, arguments: str) -> Identity:
    """Without a lasting file name, the program is what remains of its commands."""
    program = _readable(VARYING.sub("", f" {commands}").strip())
    options = ("".join(VARYING.findall(f" {commands}")) + f" {arguments}").strip()
    family, mark = _family(job.work_dir)
    key = ProfileKey(job.uid, f"{program} (in {family})", f"{_readable(options)}{mark}".strip())
    return Identity(key, _model(options))


def _nextflow(job: Job, work_dir: str, path: str) -> Identity:
    """A process is a program. Its tasks are named nf-PROCESS_(TAG), each in a folder of its own."""
    process, _, tag = job.name.removeprefix("nf-").partition("_(")
    script = f"nextflow {_readable(process)} (in {work_dir})"
    return Identity.of(
        ProfileKey(job.uid, script, f"{_readable(tag[:-1])} #{_digest(path)}".strip())
    )


def _submitit(job: Job, path: str) -> Identity:
    """Hydra's launcher too. What it runs lies in a pickle, so no other submission is sure."""
    program = re.sub(r"\d[\d.]*(?:e-?\d+)?", "N", job.name)
    script = f"submitit {_readable(program)} (in {job.work_dir})"
    return Identity.of(ProfileKey(job.uid, script, f"{_readable(job.name)} #{_digest(path)}"))


def _snakemake(job: Job, commands: str) -> Identity:
    """A rule is a program, and its wildcards are its arguments."""
    options = dict(_SNAKEMAKE_OPTION.findall(commands.replace("'", "")))
    targets = [target.partition(":") for target in options.get("target-jobs", "").split()]
    rules = " ".join(sorted({rule for rule, _, _ in targets}))
    wildcards = " ".join(each for _, _, each in targets)
    inputs = " ".join(options.get(name, "") for name in _SNAKEMAKE_INPUTS)
    script = f"snakemake {_readable(rules)} (in {options.get('snakefile', job.work_dir)})"
    key = ProfileKey(job.uid, script, f"{_readable(wildcards)} #{_digest(inputs)}".strip())
    return Identity(key, _model(wildcards))


def _model(text: str) -> str:
    names = models_named(text)
    return _digest(" ".join(sorted(names))) if names else ""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _readable(text: str) -> str:
    return text if len(text) <= _READABLE_CHARS else f"{text[:_READABLE_CHARS]}… #{_digest(text)}"


def _commands(script: str) -> str:
    lines = (" ".join(line.split()) for line in script.replace("\\\n", " ").splitlines())
    return "; ".join(line for line in lines if line and not line.startswith("#"))
