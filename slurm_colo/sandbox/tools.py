"""The programs that a sandbox needs: Slurm, munge and a C compiler, found or else unpacked."""

import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurm_colo.admin.setup.plugin import compile_library, headers_release
from slurm_colo.admin.setup.templates import PACKAGE
from slurm_colo.model import ColoError
from slurm_colo.sandbox import debian
from slurm_colo.sandbox.relocation import relocate
from slurm_colo.slurm.release import OLDEST_SLURM, Release

_DAEMONS = ("slurmctld", "slurmd", "slurmstepd", "munged")
_SLURM_PACKAGES = "slurmctld slurmd slurm-client slurm-wlm-basic-plugins libslurm-dev munge"
_ELSEWHERE = (
    "Slurm 22.05 or later (slurmctld, slurmd, the commands, the Lua plugin and the headers) and "
    "munge; on RHEL and Fedora: dnf install slurm slurm-slurmctld slurm-slurmd slurm-devel munge"
)


@dataclass(frozen=True)
class Slurm:
    daemons: dict[str, Path]
    commands: Path
    headers: Path
    plugins: Path | None = None
    libraries: Sequence[Path] = ()

    @property
    def version(self) -> Release:
        return headers_release(self.headers)

    @property
    def library_path(self) -> str:
        return ":".join(map(str, self.libraries))


def _unpack(
    name: str, packages: str, elsewhere: str, finish: Callable[[Path, Path], None] | None = None
) -> Path:
    if not debian.available():
        raise ColoError(
            f"the sandbox unpacks packages only on Debian and Ubuntu; install {elsewhere}"
        )
    try:
        return debian.unpack(name, packages.split(), finish)
    except (debian.UnpackError, OSError) as error:
        raise ColoError(f"{error}; check the network, or install {packages}") from error


def _unpacked_slurm() -> Slurm:
    patchelf = _unpack("slurm-tools", "patchelf", _ELSEWHERE) / "usr/bin/patchelf"
    return slurm_under(
        _unpack("own-slurm", _SLURM_PACKAGES, _ELSEWHERE, partial(relocate, patchelf))
    )


def _installed_slurm() -> Slurm | None:
    path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin"
    found = {
        name: Path(at) for name in (*_DAEMONS, "scontrol") if (at := shutil.which(name, path=path))
    }
    if len(found) <= len(_DAEMONS):
        return None
    commands = found.pop("scontrol").parent
    headers = found["slurmctld"].resolve().parents[1] / "include"
    if not (headers / "slurm/spank.h").exists():
        headers = _unpack("slurm-headers", "libslurm-dev", "Slurm's headers") / "usr/include"
    return Slurm(found, commands, headers)


def slurm_under(root: Path) -> Slurm:
    """In a folder of unpacked Debian packages."""
    daemons = {name: root / "usr/sbin" / name for name in _DAEMONS}
    for path in daemons.values():
        # Debian makes these links on install. Slurm ignores its GPUs if it runs under another name.
        with suppress(FileExistsError):
            path.symlink_to(f"{path.name}-wlm")
    plugins = next(root.glob("usr/lib/*/slurm-wlm"))
    libraries = debian.library_dirs(root)  # libmunge, for us
    return Slurm(daemons, root / "usr/bin", root / "usr/include", plugins, libraries)


def find_slurm() -> Slurm:
    slurm = _installed_slurm() or _unpacked_slurm()
    if slurm.version < OLDEST_SLURM:
        raise ColoError("this Slurm is too old to share GPUs; put Slurm 22.05 or later on PATH")
    return slurm


def unpacked_compiler() -> str | None:
    """None if the machine has a compiler of its own."""
    if shutil.which(os.environ.get("CC") or "cc") and Path("/usr/include/stdio.h").exists():
        return None
    root = _unpack("compiler", "gcc libc6-dev linux-libc-dev", "gcc and libc's headers")
    program = root / "cc"
    if not program.exists():
        libraries = ":".join(map(str, debian.library_dirs(root)))
        # libc itself is not under that root. The program that loads the library supplies it.
        command = ["env", f"LD_LIBRARY_PATH={libraries}", "gcc", f"--sysroot={root}", "-nostdlib"]
        path = shlex.quote(f"{root}/usr/bin")
        draft = root / f"cc.{os.getpid()}"
        draft.write_text(f'#!/bin/sh\nPATH={path}:"$PATH" exec {shlex.join(command)} "$@"\n')
        draft.chmod(0o755)
        draft.replace(program)
    return str(program)


def build_library(output: Path, sources: Sequence[Path], *flags: str) -> None:
    compile_library(unpacked_compiler(), output, sources, *flags)


def build_libcuda(folder: Path) -> None:
    """The emulator's stand-in."""
    flags = "-pthread", "-Wl,-soname,libcuda.so.1,-Bsymbolic"
    build_library(folder / "libcuda.so.1", [PACKAGE / "sandbox/emulator/libcuda.c"], *flags)
