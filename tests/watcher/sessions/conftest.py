import pytest
from watcher.sessions.rig import Rig, Scripted

from slurm_colo.client import _request
from slurm_colo.client._link import Link


@pytest.fixture
def rig(monkeypatch):
    """This process reports to the rig's keeper through slurm_colo.client."""
    rig = Rig(scrape_s=0.02)
    monkeypatch.setenv("COLO_SOCKET", str(rig.path))
    monkeypatch.setattr(_request, "_link", Link())
    yield rig
    _request._link.close()
    rig.close()


@pytest.fixture
def script(monkeypatch):
    """Set its `paused` and `threads_pct` to decide for every GPU."""

    class Script(Scripted):
        pass

    monkeypatch.setattr("slurm_colo.watcher.sessions.manager.Controller", Script)
    return Script
