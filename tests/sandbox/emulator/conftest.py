import pytest
from sandbox.emulator.rig import Rig


@pytest.fixture
def rig():
    with Rig() as running:
        yield running
