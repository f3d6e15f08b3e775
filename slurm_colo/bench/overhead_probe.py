"""Times pauses from inside a job: `python -m ... SAMPLES GAP_S`.

Prints its child's pid, which is to be paused, waits for a line, and then prints the milliseconds
from each request's start until the kernel reports the child stopped.
"""

import os
import subprocess
import sys
import time

from slurm_colo import client


def _main(samples: int, gap_s: float) -> None:
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as trainer:
        print(trainer.pid, flush=True)
        input()
        with client.request():  # control starts after this one
            pass
        for _ in range(samples):
            time.sleep(gap_s)
            began_s = time.monotonic()
            with client.request():
                os.waitpid(trainer.pid, os.WUNTRACED)
                print((time.monotonic() - began_s) * 1000)
            os.waitpid(trainer.pid, os.WCONTINUED)


if __name__ == "__main__":
    _main(int(sys.argv[1]), float(sys.argv[2]))
