import pytest

from slurm_colo.client import _request


class Events(list):
    """Stands in for the link, and keeps each message's first word."""

    def send(self, message):
        self.append(message.split()[0])

    def close(self):
        pass


@pytest.fixture
def events(monkeypatch):
    monkeypatch.setenv("COLO_SOCKET", "/nonexistent")
    monkeypatch.setattr(_request, "_link", Events())
    return _request._link
