import json
import sys
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import psutil
import pytest
from sandbox.emulator.rig import Rig, wait_for

from slurm_colo.sandbox.tools import build_library


class Machine(Rig):
    """A node with two emulated GPUs, NVML and nvidia-cuda-mps-control, and no Slurm."""

    def equip(self, nvml):
        self.env["LD_LIBRARY_PATH"] = str(nvml)
        self.env.pop("SUDO_UID", None)
        self.mps_control = self.folder / "nvidia-cuda-mps-control"
        self.mps_control.write_text(
            f"#!/bin/sh\nCOLO_EMULATOR={self.folder} SLURMD_NODENAME=n1 "
            f'exec {sys.executable} -m slurm_colo.sandbox.emulator.mps_control "$@"\n'
        )
        self.mps_control.chmod(0o755)

    def begin(self, checks, flaws="", trial_s=1):
        script = Path(__file__).with_name("emulated_run.py")
        return self.python(script, self.mps_control, trial_s, *checks.split(), FLAWS=flaws)

    def results(self, process):
        out, err = process.communicate()
        assert process.returncode == 0, err
        return {result["name"]: result for result in map(json.loads, out.splitlines())}

    def check(self, checks, flaws=""):
        return self.results(self.begin(checks, flaws))

    def strays(self):
        """Processes that the selftest started on this machine."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                env = process.environ()
                if env.get("COLO_EMULATOR") == str(self.folder) and process.pid != self.server.pid:
                    found.append(process)
        return found

    def wait_until_clean(self):
        wait_for(lambda: not self.strays())


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    build_library(folder / "libnvidia-ml.so.1", [files("slurm_colo.sandbox.emulator") / "nvml.c"])
    return folder


@pytest.fixture
def machine(nvml_folder):
    with Machine() as machine:
        machine.equip(nvml_folder)
        yield machine
        machine.wait_until_clean()
