import json
import subprocess
from pathlib import Path


def test_the_weights_match_ddps_and_what_cannot_work_is_refused(programs, tmp_path, monkeypatch):
    here = Path(__file__).parent
    monkeypatch.setenv("PYTHONPATH", str(here.parents[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    program = [programs / "python", here / "prophet_ranks.py"]
    rest = f"file://{tmp_path}/meeting", "check"
    with subprocess.Popen([*program, "1", *rest]):
        found = json.loads(subprocess.check_output([*program, "0", *rest]))
    assert found["same"]
    assert found["moved"]
    assert "as by clipping" in found["clipping"]
    assert "no_sync()" in found["twice"]
    assert "closure" in found["closure"]
