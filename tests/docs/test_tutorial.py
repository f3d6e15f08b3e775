"""The tutorial's commands, typed into one shell as a reader would."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def test_the_tutorial_does_what_it_says():
    script = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.M | re.S))
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory(prefix="colo-") as folder:  # short, for the sockets in it
        Path(folder).chmod(0o755)
        log = Path(folder, "log")
        try:
            with log.open("w") as out:
                done = subprocess.run(
                    ["sh", "-ec", script], cwd=folder, env=env, stdout=out, stderr=out, timeout=160
                )
        finally:
            subprocess.run(["colo", "sandbox", "down", "cluster"], cwd=folder, env=env)
            said = log.read_text()
            print(said)
    assert done.returncode == 0
    assert re.search(r"^1 +\d+% +10(\.\d)? GiB .*train\.sh", said, re.M)
    assert "2 jobs on 1 of 2 GPUs, 1 GPU saved" in said
    assert re.search(r"^ +5 +gpu .*\(BeginTime\)", said, re.M)
    assert "no GPU in use has 75 GiB free" in said
