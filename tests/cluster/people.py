"""Real, unprivileged users of a sandbox."""

import json
import shlex
import subprocess
import sys

from slurm_colo.gpu.mps import as_user

ALICE, BOB = 1, 2  # daemon and bin, which every Linux has
CALL = """
import sys, msgspec
from slurm_colo.config import load_settings
from slurm_colo.model import ColoError
from slurm_colo.rpc.client import Dispatcher
try:
    print(Dispatcher(load_settings()).call(sys.argv[1], msgspec.json.decode(sys.argv[2]), object))
except ColoError as error:
    sys.exit(str(error))
"""


class User:
    def __init__(self, cluster, uid):
        self.cluster, self.uid = cluster, uid

    def run(self, *argv):
        return subprocess.run(
            self.cluster.sandbox.command(*map(str, argv)),
            cwd=self.cluster.work,
            capture_output=True,
            text=True,
            **as_user(self.uid),
        )

    def submit(self, options, wrap):
        done = self.run("sbatch", "--parsable", *shlex.split(options), "--wrap", wrap)
        assert done.returncode == 0, done.stderr
        job = self.cluster.job(done.stdout.strip())
        job.stderr = done.stderr
        return job

    def call(self, route, request):
        return self.run(sys.executable, "-c", CALL, route, json.dumps(request))
