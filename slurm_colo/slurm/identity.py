"""The key under which a job's history is kept.

It must come out the same for a run without --colo and a later one with it, so it ignores comment
lines, #SBATCH among them, and the job's name.
"""

import hashlib
import re

from slurm_colo.model import ProfileKey
from slurm_colo.slurm.records import Job
from slurm_colo.slurm.request import MAX_ARGUMENT_BYTES

INTERACTIVE = "(interactive) "  # how the script of srun or salloc begins

_READABLE_CHARS = 120
_OPTION = re.compile(r"\s--[\w-]+(?:=\S*|\s+(?!--|[;&|]|\S+\.(?:py|sh)\b)[^\s;]+)?")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _readable(text: str) -> str:
    return text if len(text) <= _READABLE_CHARS else f"{text[:_READABLE_CHARS]}… #{_digest(text)}"


def _commands(script: str) -> str:
    lines = (" ".join(line.split()) for line in script.replace("\\\n", " ").splitlines())
    return "; ".join(line for line in lines if line and not line.startswith("#"))


def profile_key(job: Job, script: str, arguments: str, profile: str | None) -> ProfileKey:
    """The key without its GPU model. `script` is the batch script's text."""
    if profile:
        return ProfileKey(job.uid, profile)
    arguments = arguments.encode()[:MAX_ARGUMENT_BYTES].decode(errors="replace")
    # Slurm 22.05 appends the arguments to the command; 24.11 does not.
    path = job.command.partition(f" {arguments}")[0] if arguments else job.command
    if not job.batch:
        return ProfileKey(job.uid, f"{INTERACTIVE}{_readable(path)}", _readable(arguments))
    commands = _commands(script)
    if path and not path.startswith(("/dev/", "/proc/")):
        return ProfileKey(job.uid, path, f"{_readable(arguments)} #{_digest(commands)}".strip())
    # --wrap, or a script on stdin: the program is what remains without its options.
    program = _readable(_OPTION.sub("", commands))
    options = "".join(_OPTION.findall(commands)) + f" {arguments}"
    return ProfileKey(job.uid, f"{program} (in {job.work_dir})", _readable(options.strip()))
