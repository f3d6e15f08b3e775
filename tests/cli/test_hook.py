import socket
import time

import pytest

from slurm_colo.cli import hook
from slurm_colo.watcher.jobs.jobdir import NodeDir


@pytest.fixture
def folder(tmp_path, monkeypatch):
    job = {"SLURMD_NODENAME": "n", "SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}
    for name, value in (job | {"SPANK_COLO_role": "train"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    (made := NodeDir(".", "n")).create()
    return made


def test_a_job_starts_at_once_without_a_watcher(folder, monkeypatch):
    monkeypatch.setattr(time, "sleep", pytest.fail)
    with pytest.raises(FileNotFoundError):
        hook.main("prolog", ".")


def test_where_memory_is_swapped_it_waits_until_a_watcher_has_admitted_it(folder, monkeypatch):
    pauses = []

    def pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 1:  # a killed watcher leaves its socket behind
            with socket.socket(socket.AF_UNIX) as dead:
                dead.bind(str(folder.hook_socket))
        elif len(pauses) == 3:
            (folder.job(7) / "record").touch()

    monkeypatch.setattr(time, "sleep", pause)
    folder.swaps.touch()
    hook.main("prolog", ".")
    assert len(pauses) == 3
