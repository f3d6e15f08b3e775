"""`saver.py GIB` works on checksummed GPU memory while the file busy.JOB_ID exists.

On SIGTERM it takes a last step, as a job does that saves its work.
"""

import os
import signal
import sys
import threading
from pathlib import Path

from colo_bench.chaos.stirrer import Memory

if __name__ == "__main__":
    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    memory = Memory(int(sys.argv[1]), own_handles=False)
    memory.stir(1)
    print("began", flush=True)
    while not ending.wait(0.1):
        if Path(f"busy.{os.environ['SLURM_JOB_ID']}").exists():
            memory.stir(1)
    memory.stir(1)
    print("saved", flush=True)
