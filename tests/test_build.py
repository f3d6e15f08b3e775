"""The C builds without a warning, and the wheel carries what a sandbox and a site need."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from slurm_colo.sandbox.tools import build_library, find_slurm

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("folder", ["spank", "slurm_colo/sandbox", "slurm_colo/sandbox/emulator"])
def test_c_builds_with_warnings_as_errors(tmp_path, folder):
    flags = "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", f"-I{find_slurm().headers}"
    build_library(tmp_path / "out.so", sorted((ROOT / folder).glob("*.c")), *flags)
    assert (tmp_path / "out.so").stat().st_size


def test_the_wheel_carries_every_source_script_and_template(tmp_path):
    command = sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    carried = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    for folder in ("etc", "preload", "prolog_epilog", "spank", "slurm_colo"):
        prefix = "" if folder == "slurm_colo" else "slurm_colo/share/"
        files = [
            path for path in (ROOT / folder).rglob("*.*") if path.suffix not in (".pyc", ".so")
        ]
        assert {f"{prefix}{path.relative_to(ROOT)}" for path in files if path.is_file()} <= carried
    assert "slurm_colo/share/prolog_epilog/colo-prolog" in carried
