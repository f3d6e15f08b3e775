"""A trainer on the emulated GPU, which needs 5 s after SIGTERM to write its checkpoint."""

import math
import signal
import time

from slurm_colo.sandbox.emulator.cuda import Context
from slurm_colo.sandbox.emulator.train import Trainer

context = Context()
trainer = Trainer(context, [100], 5, 0.02)
signal.signal(signal.SIGTERM, lambda *_: trainer.stop())
print("training", flush=True)
trainer.run(math.inf, math.inf)
for _ in range(500):  # many short sleeps, so that time spent paused does not count
    time.sleep(0.01)
print("checkpoint written", flush=True)
