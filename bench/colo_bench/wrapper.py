"""What the sbatch wrapper adds to a submission."""

import statistics
import subprocess
import time

from slurm_colo.sandbox.lifecycle import Sandbox


def measure(sandbox: Sandbox, rounds: int) -> dict[str, float]:
    """Median milliseconds for a submission, with the cases taking turns."""
    listing = sandbox.run("env", "-0").stdout.split("\0")
    env = dict(entry.partition("=")[::2] for entry in listing if entry)
    wrapper, real = str(sandbox.folder / "bin/sbatch"), sandbox.own_sbatch()
    cases = {"sbatch": [real], "wrapper": [wrapper], "wrapper with --colo": [wrapper, "--colo"]}
    times_ms: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, program in cases.items():
            command = [*program, "--hold", "--gres=gpu:1", "--wrap", "true"]
            started_s = time.perf_counter()
            subprocess.run(command, env=env, cwd=sandbox.folder, capture_output=True, check=True)
            times_ms[name].append((time.perf_counter() - started_s) * 1000)
    return {name: statistics.median(values) for name, values in times_ms.items()}
