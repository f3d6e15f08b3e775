"""Building the SPANK plugin against the headers of the Slurm that will load it."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from slurm_colo.admin.setup.templates import SHARE, built
from slurm_colo.model import ColoError
from slurm_colo.slurm.release import Release, release_name

_SOURCES = SHARE / "spank"
_STAMP = re.compile(rb"slurm-colo for Slurm (\d+)\.(\d+), sources (\w+)")


def headers_release(include_dir: Path) -> Release:
    headers = (path.read_text(errors="replace") for path in include_dir.glob("slurm/slurm*.h"))
    match = re.search(r"define SLURM_VERSION_NUMBER 0x(..)(..)", "".join(headers))
    return (int(match[1], 16), int(match[2], 16)) if match else (0, 0)


def find_headers(commands: Path, configured: str | None) -> Path:
    usual = [commands.resolve().parent / "include", Path("/usr/include")]
    folders = [Path(configured)] if configured else usual
    return next((each for each in folders if (each / "slurm/spank.h").exists()), folders[0])


def sources_digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*.[ch]")))
    return hashlib.sha256(sources).hexdigest()[:16]


def staleness(plugin: bytes | None, release: Release) -> str | None:
    """Why this build cannot serve, or None if it can."""
    stamp = _STAMP.search(plugin or b"")
    if not stamp:
        return "is missing" if plugin is None else "was not built by `colo setup`"
    if (built := (int(stamp[1]), int(stamp[2]))) != release:
        return f"was built for Slurm {release_name(built)}, not {release_name(release)}"
    current = stamp[3].decode() == sources_digest(_SOURCES)
    return None if current else "is of another slurm-colo version"


def build_plugin(include_dir: Path, release: Release, compiler: str | None) -> bytes:
    """The package's own build, if it fits. Then neither headers nor a compiler are needed."""
    packaged = built("colo.so")
    if packaged and not staleness(packaged, release):
        return packaged
    if not (include_dir / "slurm/spank.h").exists():
        unfit = f"the package's plugin {staleness(packaged, release)}, and " if packaged else ""
        raise ColoError(
            f"{unfit}slurm/spank.h is not in {include_dir}; install Slurm's headers (libslurm-dev "
            "or slurm-devel), or set setup.include_dir in colo.toml"
        )
    if (found := headers_release(include_dir)) != release:
        raise ColoError(
            f"the headers in {include_dir} are of Slurm {release_name(found)}, not "
            f"{release_name(release)}; install the right ones, or set setup.include_dir"
        )
    stamp = f"slurm-colo for Slurm {release_name(release)}, sources {sources_digest(_SOURCES)}"
    flags = f"-I{include_dir}", "-Wno-unused-parameter"
    return build_stamped(compiler, "colo.so", _SOURCES, stamp, *flags)


def build_stamped(compiler: str | None, name: str, sources: Path, stamp: str, *flags: str) -> bytes:
    """A hardened library of a folder's C files, in which the text `stamp` can be found."""
    with tempfile.TemporaryDirectory() as folder:
        extra, output = Path(folder, "stamp.c"), Path(folder, name)
        extra.write_text(f'__attribute__((used)) static const char stamp[] = "{stamp}";\n')
        flags = "-fstack-protector-strong", "-Wl,-z,relro", *flags
        compile_library(compiler, output, [*sorted(sources.glob("*.c")), extra], *flags)
        return output.read_bytes()


def compile_library(
    compiler: str | None, output: Path, sources: Sequence[Path], *flags: str
) -> None:
    """None is the compiler that CC names."""
    program = [compiler] if compiler else shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(program[0]):
        raise ColoError(f"cannot build {output.name} without {program[0]}; install gcc, or set CC")
    command = [*program, "-shared", "-fPIC", "-O2", "-Wall", "-Wextra", *flags, "-o", str(output)]
    done = subprocess.run(
        [*command, *map(str, sources), "-lgcc"], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise ColoError(f"cannot build {output.name}; the compiler said:\n{done.stderr}")
