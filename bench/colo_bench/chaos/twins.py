"""A shared job with dependants, and then its twin without --colo, interrupted at the same steps."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from colo_bench.chaos.scripts import Script
from colo_bench.chaos.site import Cluster

_DEPENDANTS = "afterok", "afterany", "afternotok"


@dataclass
class Attempt:
    """One job and its dependants, in a folder of their own."""

    folder: Path
    job_ids: list[str] = field(default_factory=list)

    def submit(self, cluster: Cluster, uid: int, script: Script, options: list[str]) -> None:
        self.folder.mkdir(exist_ok=True)
        self.folder.chmod(0o777)
        (self.folder / "job.sh").write_text(script.text)

        def sbatch(*words: str) -> None:
            place = f"--chdir={self.folder}", "--mem=1G", *["--account=lab"] * cluster.preempts
            done = cluster.run(cluster.sbatch, "--parsable", *place, *words, uid=uid)
            if done.returncode:
                raise ConnectionError(done.stderr)
            self.job_ids.append(done.stdout.strip())

        path = str(self.folder / "job.sh")
        sbatch("--gres=gpu:1", "--output=log", "--hold", *options, *script.options, path)
        for kind in _DEPENDANTS:
            after = f"--dependency={kind}:{self.job_ids[0]}", "--kill-on-invalid-dep=yes"
            sbatch(*after, "--output=/dev/null", f"--wrap=cp rows {kind}")
        cluster.run("scontrol", "release", self.job_ids[0], uid=uid)

    def cuts(self) -> list[int]:
        """For each run but the last, how many steps it finished."""
        runs = self._read("rows").split("run\n")[1:]
        return [run.count("\n") for run in runs[:-1]]

    def outcome(self, states: dict[str, str]) -> dict[str, object]:
        names = "rows", "exited", "model.?", "part.?", *_DEPENDANTS
        files = {path.name: path.read_text() for name in names for path in self.folder.glob(name)}
        said = re.findall(r"(?m)^said .*", self._read("log"))
        return {**files, "log": said, "states": [states[job_id] for job_id in self.job_ids]}

    def _read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text() if path.exists() else ""


class Twins:
    def __init__(self, cluster: Cluster, uid: int, script: Script, name: str, node: str) -> None:
        self._cluster, self._uid, self.script = cluster, uid, script
        self.shared = self._latest = Attempt(cluster.work / name)
        self._expected: dict[str, object] | None = None
        self.shared.submit(cluster, uid, script, [*script.colo, f"--nodelist={node}"])

    @property
    def sharing(self) -> bool:
        return self._expected is None

    @property
    def job_ids(self) -> list[str]:
        return self._latest.job_ids

    @property
    def twin_runs(self) -> int:
        """Slurm takes up to a minute over each of a twin's requeues, so they count as progress."""
        return 0 if self.sharing else len(self._latest.cuts())

    def go_on(self, states: dict[str, str], plain_node: str) -> list[str] | None:
        """Call it once all of `job_ids` have ended. Returns the differences, when it has them."""
        if self._expected is None:
            self._expected = self.shared.outcome(states)
            self._submit_twin("twin", plain_node)
            return None
        shared, plain = self._expected, self._latest.outcome(states)
        # Just after slurmctld restarts, Slurm 22.05 by itself can start two jobs on one GPU.
        if shared != plain and self._latest.folder.name.endswith("twin"):
            self._submit_twin("twin-again", plain_node)
            return None
        return [
            f"{key}: {shared.get(key)!r}, but its twin has {plain.get(key)!r}"
            for key in sorted(shared.keys() | plain.keys())
            if shared.get(key) != plain.get(key)
        ]

    def _submit_twin(self, name: str, node: str) -> None:
        self._latest = Attempt(Path(f"{self.shared.folder}-{name}"))
        self._latest.folder.mkdir()
        for run, step in enumerate(self.shared.cuts() if self.script.restartable else (), 1):
            (self._latest.folder / f"cut.{run}.{step}").touch()
        options = ["--open-mode=append", f"--nodelist={node}"]
        self._latest.submit(self._cluster, self._uid, self.script, options)
