"""One emulated node, and the real processes that a test runs on it."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slurm_colo.sandbox.emulator import wire
from slurm_colo.sandbox.emulator.gpu import gpu_uuid

UUIDS = [gpu_uuid("n1", index) for index in range(2)]
CONTROL = "-m", "slurm_colo.sandbox.emulator.mps_control"


def wait_for(condition):
    deadline_s = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "waited in vain"
        time.sleep(0.02)
    return result


class Rig:
    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp())  # pytest's folders can be too long for a socket
        self.socket, self.pipe = self.folder / "n1.sock", self.folder / "pipe"
        self.pipe.mkdir()
        for folder in self.folder, self.pipe:
            folder.chmod(0o755)
        self.env = {name: value for name, value in os.environ.items() if "CUDA" not in name} | {
            "COLO_EMULATOR": str(self.folder),
            "SLURMD_NODENAME": "n1",
            "CUDA_MPS_PIPE_DIRECTORY": str(self.pipe),
            "CUDA_MPS_LOG_DIRECTORY": str(self.folder),
        }
        self._processes = []
        self.start_server()
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with process:  # closes its pipes and reaps it
                pass
        shutil.rmtree(self.folder, ignore_errors=True)  # a daemon may still be tidying up

    def python(self, *arguments, **env):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, *map(str, arguments)]
        self._processes.append(subprocess.Popen(command, env=self.env | env, text=True, **pipes))
        return self._processes[-1]

    def spawn_server(self):
        options = "--socket", self.socket, "--node", "n1", "--gpus", len(UUIDS)
        return self.python("-m", "slurm_colo.sandbox.emulator.server", *options)

    def start_server(self):
        self.server = self.spawn_server()
        wait_for(self._answers)

    def _answers(self):
        try:
            self.connect().close()
        except OSError:
            return False
        return True

    def connect(self):
        return wire.Channel.connect(self.socket)

    def job(self, arguments, **env):
        """Returns once the job has printed its first line, which is kept as `greeting`."""
        job = self.python("-m", "slurm_colo", "emulate", *arguments.split(), **env)
        job.greeting = job.stderr.readline()
        return job

    def launch_and_signal(self, number):
        """A process that queues a long kernel and then signals itself."""
        return self.python(
            "-c",
            "import os; from slurm_colo.sandbox.emulator.cuda import Context; context = Context();"
            f"context.launch(999, 1); os.kill(os.getpid(), {int(number)})",
        )

    def control(self, commands="", *flags, **env):
        """The exit status and all output of nvidia-cuda-mps-control."""
        process = self.python(*CONTROL, *flags, **env)
        output = "".join(process.communicate(commands))
        return process.returncode, output.strip()

    def say(self, command):
        status, output = self.control(command)
        assert status == 0, output
        return output

    def start_mps(self, *flags, **env):
        assert self.control("", "-d", *flags, **env) == (0, "")
        return int((self.pipe / "nvidia-cuda-mps-control.pid").read_text())

    def set_faults(self, words):
        self.socket.with_suffix(".faults").write_text(words)

    def read(self, query):
        """The numbers that the NVML library would be told about GPU 0."""
        request = {"op": "nvml", "query": query, "index": 0, "since_us": 0}
        with self.connect().socket as connection, connection.makefile() as replies:
            connection.sendall(wire.encode(request))
            return [int(word) for word in replies.readline().split()]

    def wait_until_busy(self):
        wait_for(lambda: self.read("utilization") > [0])
