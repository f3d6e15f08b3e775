"""What a shell needs to use a sandbox: env.sh, and the commands that it puts on PATH."""

import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurm_colo.model import ColoError
from slurm_colo.sandbox.tools import Slurm, unpacked_compiler


def sandbox_variables(root: Path) -> dict[str, str]:
    return {
        "SLURM_CONF": f"{root}/etc/slurm.conf",
        "COLO_CONFIG": f"{root}/etc/colo.toml",
        "COLO_EMULATOR": f"{root}/run",
    }


def write_commands(root: Path, slurm: Slurm, nodes: Sequence[str]) -> None:
    variables = sandbox_variables(root)
    folders = sysconfig.get_path("scripts"), str(Path(sys.argv[0]).parent), *os.get_exec_path()
    wrapper = shutil.which("colo-sbatch", path=":".join(folders))
    if not wrapper:
        raise ColoError("colo-sbatch is not on PATH; install slurm-colo again with pip")
    for name in ("sbatch", "colo-sbatch"):
        (root / "bin" / name).symlink_to(Path(wrapper).resolve())
    python = [sys.executable, "-m"]
    mps = [*python, "slurm_colo.sandbox.emulator.mps_control"]
    compiler = {"CC": shlex.quote(found)} if (found := unpacked_compiler()) else {}
    _script(root / "bin/colo", variables | compiler, [*python, "slurm_colo"])
    _script(root / "bin/colo-status", variables, [*python, "slurm_colo.cli.status"])
    _script(root / "bin/nvidia-cuda-mps-control", variables, mps)
    for node in nodes:  # the watcher gives MPS a bare environment
        program = root / "lib" / node / "nvidia-cuda-mps-control"
        _script(program, variables | {"SLURMD_NODENAME": node}, mps)
    # These two listen too. Snakemake calls srun without SLURM_CONF, which a site has no need of.
    own = {"LD_PRELOAD": f"{root}/lib/loopback.so", "SLURM_CONF": variables["SLURM_CONF"]}
    for name in ("srun", "salloc"):
        _script(root / "bin" / name, own, [str(slurm.commands / name)])
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines.append(f'export PATH={shlex.quote(f"{root}/bin:{slurm.commands}")}:"$PATH"')
    if slurm.libraries:
        libraries = shlex.quote(slurm.library_path)
        lines.append(f'export LD_LIBRARY_PATH={libraries}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"')
    (root / "env.sh").write_text("\n".join(["# Source this to use the sandbox.", *lines, ""]))


def _script(path: Path, variables: Mapping[str, str], command: list[str]) -> None:
    exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\nexport {exports}\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
