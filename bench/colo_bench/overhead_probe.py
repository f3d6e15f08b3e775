"""Times pauses from inside a job: `python -m ... SAMPLES GAP_S`. Without arguments, it floods.

Prints its child's pid, which is to be paused, waits for a line, and then prints the milliseconds
from each request's start until the kernel reports the child stopped.
"""

import os
import socket
import subprocess
import sys
import time

from slurm_colo import client
from slurm_colo.client._link import SOCKET_VARIABLE


def _flood() -> None:
    print(flush=True)
    input()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        link.connect(os.environ[SOCKET_VARIABLE])
        while True:
            link.send(b"start 0 0")
            link.send(b"end 0 0")


def _time_pauses(samples: int, gap_s: float) -> None:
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
    if sys.argv[1:]:
        _time_pauses(int(sys.argv[1]), float(sys.argv[2]))
    else:
        _flood()
