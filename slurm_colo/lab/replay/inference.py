"""The replay's books on inference: who shares with a server, and whose SLO that breaks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from slurm_colo.config import ControlSettings
from slurm_colo.lab.replay import pairings
from slurm_colo.lab.replay.outcome import Serving
from slurm_colo.lab.replay.workload import Job
from slurm_colo.placement.arrays import Floats, Ints


class Inference:
    def __init__(
        self,
        jobs: Sequence[Job],
        close_to_training: Callable[[int, bool], None],
        settings: ControlSettings,
    ) -> None:
        self._jobs, self._close, self._settings = jobs, close_to_training, settings
        self._tenants: dict[int, set[int]] = defaultdict(set)
        self._changed: set[int] = set()
        self._speeds: dict[int, float] = {}  # of the training on each GPU that has a server
        self._violated: dict[int, list[int]] = {}  # by GPU
        self._serves = np.array([job.service is not None for job in jobs])
        self._violated_steps = np.zeros(len(jobs))
        self.beside = np.zeros(len(jobs), bool)  # the jobs that ever shared with a server

    def move(self, number: int, gpus: Iterable[int]) -> None:
        """The job starts or ends on these GPUs."""
        for gpu in gpus:
            self._tenants[gpu] ^= {number}
            self._changed.add(gpu)

    def step(self, number: Ints, gpu: Ints, speed: Floats) -> Floats:
        """Count a step, and return each row's speed with the emulator's in place of the model's."""
        while self._changed:
            self._judge(self._changed.pop())
        self._violated_steps[list({n for each in self._violated.values() for n in each})] += 1
        emulated = np.array([self._speeds.get(each, np.nan) for each in gpu.tolist()])
        return np.where(self._serves[number], 1.0, np.where(np.isnan(emulated), speed, emulated))

    def outcome(self) -> Serving:
        steps, violated_steps, hopeless = 0, 0.0, 0
        for job, violated in zip(self._jobs, self._violated_steps.tolist(), strict=True):
            if job.service and (slo := job.request.options.slo):
                steps += job.trace.load.size
                violated_steps += violated
                hopeless += not pairings.meets_alone(job.service, slo)
        return Serving(100 * violated_steps / steps if steps else 0.0, hopeless)

    def _judge(self, gpu: int) -> None:
        jobs, present = self._jobs, self._tenants[gpu]
        servers = [n for n in present if jobs[n].service]
        self._speeds.pop(gpu, None)
        self._violated.pop(gpu, None)
        if not servers or len(present) == 1:
            self._close(gpu, False)
            return
        servers.sort(key=lambda n: (repr(jobs[n].service), str(jobs[n].request.options.slo), n))
        trainers = [jobs[n] for n in present if not jobs[n].service]
        pairing = pairings.pairing_of([jobs[n] for n in servers], trainers)
        result = pairings.run(pairing, self._settings)
        self._speeds[gpu] = result.training_speed
        self._violated[gpu] = [n for n, bad in zip(servers, result.violated, strict=True) if bad]
        self._close(gpu, result.unattainable)
        self.beside[list(present)] = True
