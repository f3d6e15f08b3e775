"""Slurm's commands, run with deadlines."""

import os
import re
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from slurm_colo.model import ColoError
from slurm_colo.slurm import records

_TIMEOUT_S = 15


def run(*command: str, timeout_s: float = _TIMEOUT_S) -> str:
    try:
        done = subprocess.run(
            command,
            env=_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired as error:
        raise ColoError(
            f"{command[0]} did not answer in {timeout_s:g} s; check slurmctld"
        ) from error
    except OSError as error:
        raise ColoError(f"cannot run {command[0]} ({error.strerror}); put it on PATH") from error
    if done.returncode:
        cause = " ".join((done.stderr or done.stdout).decode(errors="replace").split())
        raise ColoError(f"{command[0]} failed: {cause}")
    return done.stdout.decode(errors="replace")


def stream(*command: str) -> Iterator[str]:
    """The lines of an output that may be too long to hold, or to give a deadline."""
    try:
        with (
            tempfile.TemporaryFile("w+", errors="replace") as errors,
            subprocess.Popen(
                command,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                errors="replace",
            ) as process,
        ):
            yield from process.stdout or ()
            if process.wait():
                errors.seek(0)
                raise ColoError(f"{command[0]} failed: {' '.join(errors.read(2000).split())}")
    except OSError as error:
        raise ColoError(f"cannot run {command[0]} ({error.strerror}); put it on PATH") from error


def _environment() -> dict[str, str]:
    # SQUEUE_* and the like would filter or reformat the listings.
    hidden = ("SQUEUE_", "SINFO_", "SCONTROL_", "SACCT_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return env | {"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"}  # no list is cut short


def raw_listing(fields: Sequence[str], *command: str) -> list[str]:
    secret = secrets.token_hex(5)
    layout = records.output_format(fields, secret)
    return records.lines(run(*command, "--noheader", "--noconvert", "-O", layout), secret)


def listing(fields: Sequence[str], *command: str) -> Iterator[dict[str, str]]:
    return (records.row(line, fields) for line in raw_listing(fields, *command))


def read_config() -> dict[str, str]:
    """As slurmctld runs now, by keys in lower case. An unset value is empty."""
    pairs = re.findall(r"^(\S+)[ \t]*=[ \t]*(.*)$", run("scontrol", "show", "config"), re.M)
    return {key.lower(): value.strip().replace("(null)", "") for key, value in pairs}


def own_sbatch() -> str:
    """Slurm's. The one on PATH may be our wrapper, which waits for a tick of the dispatcher."""
    return str(Path(shutil.which("scontrol") or "scontrol").with_name("sbatch"))
