"""Whether a job died for lack of GPU memory, by what a real process wrote to a real file."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from slurm_colo.watcher.observe.outputs import OUT_OF_MEMORY, Outputs

WORDS = "batch 512: CUDA out of memory"
TRACEBACK = "[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


class Script:
    """A process with its output in a log, which the watcher looks at once a second."""

    def __init__(self, folder, earlier):
        self.log, self.now_s = folder / "log", 100
        self.log.write_text(earlier)
        with self.log.open("a") as file:
            self.process = subprocess.Popen(["sleep", "60"], stdout=file, stderr=file)
        noted = self.process.pid, *(len(earlier), self.log) * 2, ""
        (folder / "script").write_text("\0".join(map(str, noted)))
        record = SimpleNamespace(slurm=SimpleNamespace(uid=os.geteuid()))
        self.outputs = Outputs(SimpleNamespace(folder=folder, record=record))

    def play(self, events):
        """A number is seconds on the GPU, None a second off it, and text is printed."""
        pids, found = {self.process.pid}, False
        for event in [None, *events]:
            if isinstance(event, str):
                with self.log.open("a") as file:
                    print(event, file=file)
                continue
            for _ in range(event or 1):
                self.now_s += 1
                found |= self.outputs.look(pids, pids if event else set(), self.now_s, search=True)
        return found or self.outputs.last_look(self.now_s + 1)


@pytest.mark.parametrize(
    "events, ran_out",
    [
        ([WORDS, "ended at noon"], True),
        ([WORDS, "x" * 3_000_000], True),
        (["x" * 3_000_000, WORDS], True),
        ([500, WORDS, 1, None, "evaluating", 200], True),
        ([500, TRACEBACK, 1, "uploading logs", 30], True),
        ([WORDS, 1], True),
        ([TRACEBACK, 3], True),
        ([WORDS, 2, None, "KeyError: 'loss'"], False),
        ([5, WORDS, 10, "KeyError: 'loss'"], False),
        ([5, TRACEBACK, 10, "KeyError: 'loss'", 5], False),
        ([5, TRACEBACK, 100], False),
        ([5, "MemoryError: the host is out of memory"], False),
    ],
)
def test_only_words_from_just_before_a_process_left_the_gpu_count(tmp_path, events, ran_out):
    script = Script(tmp_path, earlier=f"{TRACEBACK}\nof the run before\n")
    with script.process:
        found = script.play(events)
        script.process.kill()
    assert found == ran_out


@pytest.mark.parametrize(
    "line",
    [
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: CUDA driver error: out of memory",
        "Allocation on device 1 would exceed allowed memory. (out of memory)",
        "Triton Error [CUDA]: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate",
        "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "NCCL WARN Cuda failure 2 'out of memory'",
        "RESOURCE_EXHAUSTED: Failed to allocate request for 8GiB on device ordinal 0",
        "OOM when allocating tensor with shape[64,3]",
        "cudaMalloc failed: out of memory",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8 bytes",
        "Free memory on device (9.1/79.2 GiB) on startup is less than desired",
    ],
)
def test_the_usual_libraries_words(line):
    assert OUT_OF_MEMORY.search(line.encode())
