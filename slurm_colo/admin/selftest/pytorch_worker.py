"""A worker whose work is a PyTorch transformer. Its trainer queues as far ahead as CUDA lets it."""

import hashlib
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from slurm_colo.admin.selftest.worker import Orders, main
from slurm_colo.gpu.cuda import Cuda
from slurm_colo.gpu.cuda_types import Gpu
from slurm_colo.model import ColoError

_REQUEST_S = 0.02
_LOGGING_STEPS = 20  # between looks at the loss, which wait for the GPU


class PyTorchOrders(Orders):
    """`serve` and `train` ignore the size of work that they are given."""

    device = "cuda"
    width, layers, tokens, batch = 768, 4, 256, 16

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._steps, self._passes = 0, 1

    def free_mib(self) -> int:
        return int(self._torch.cuda.mem_get_info()[0] >> 20)

    def seed(self) -> None:
        """Before `load`, so that every run of the same steps ends on the same weights."""
        os.environ |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        import torch

        torch.manual_seed(0)
        torch.use_deterministic_algorithms(True)

    def advance(self) -> None:
        """One step, which it leaves queued."""
        self._step(0, 0)

    def weights(self) -> str:
        values = self._torch.nn.utils.parameters_to_vector(self._model.parameters())
        return hashlib.sha256(values.detach().cpu().numpy()).hexdigest()

    def passes(self, count: int) -> int:
        """Sets how often a request runs the model, unless `count` is 0, and answers that."""
        self._passes = count or self._passes
        return self._passes

    def prepare(self, library: str) -> bool:
        """Answers whether PyTorch has it. `exercise` then calls that library and nothing else."""
        torch = self._torch
        ones = torch.ones(512, 512, device=self.device)
        image, window = ones.view(1, 64, 64, 64), ones.view(-1)[: 8 * 512].view(1, 64, 8, 8)
        present, self._expected = True, 512
        self._exercise: Callable[[], Any] = lambda: ones @ ones
        if library == "cuDNN":
            present, self._expected = torch.backends.cudnn.is_available(), 8 * 512
            self._exercise = lambda: torch.nn.functional.conv2d(image, window)
        elif library == "graphs":
            self._exercise()  # cuBLAS cannot start up inside a capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                products = [self._exercise() for _ in range(200)]
            self._graphed = ones  # the graph reads it
            self._exercise = lambda: graph.replay() or products[-1]
        elif library == "NCCL":
            group, self._expected = torch.distributed, 1
            if present := group.is_available() and group.is_nccl_available():
                group.init_process_group("nccl", store=group.HashStore(), rank=0, world_size=1)
                self._exercise = partial(self._exchange, ones, torch.zeros_like(ones))
                self._exchange(ones, torch.zeros_like(ones))  # NCCL sets itself up with other work
        self._drain()
        return present

    def exercise(self) -> float:
        """Answers how long it took."""
        began_s = time.monotonic()
        self._result = [self._exercise() for _ in range(20)][-1]
        self._torch.cuda.synchronize()
        return time.monotonic() - began_s

    def is_right(self) -> bool:
        return bool(((self._result.cpu() - self._expected).abs() < 0.5).all())

    def _exchange(self, sent: Any, received: Any) -> Any:
        """With one rank, a collective launches no kernel. Sending to oneself does."""
        group = self._torch.distributed
        both = [group.P2POp(group.isend, sent, 0), group.P2POp(group.irecv, received, 0)]
        for request in group.batch_isend_irecv(both):
            request.wait()
        return received

    def load(self) -> str:
        try:
            self._build()
            self._step(0, 0)
            passes_s = []
            for _ in range(10):
                began_s = time.monotonic()
                self._request(0, 0)
                passes_s.append(time.monotonic() - began_s)
        except (ImportError, OSError, RuntimeError, AssertionError) as error:
            raise ColoError(str(error).strip().partition("\n")[0]) from error
        self._passes = max(1, round(_REQUEST_S / min(passes_s)))
        return str(self._torch.__version__)

    def _build(self) -> None:
        import torch

        self._torch: Any = torch
        torch.set_num_threads(1)
        heads, inner = self.width // 64, 4 * self.width
        layer = torch.nn.TransformerEncoderLayer(self.width, heads, inner, batch_first=True)
        self._model = torch.nn.TransformerEncoder(layer, self.layers).to(self.device)
        self._inputs = torch.randn(self.batch, self.tokens, self.width, device=self.device)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-5)

    def _step(self, rounds: int, kernels: int) -> None:
        self._optimizer.zero_grad()
        loss = (self._model.train()(self._inputs) - self._inputs).square().mean()
        loss.backward()
        self._optimizer.step()
        self._steps += 1
        if self._steps % _LOGGING_STEPS == 0:
            loss.item()

    def _drain(self) -> None:
        self._inputs.sum().item()

    def _request(self, rounds: int, kernels: int) -> None:
        with self._torch.no_grad():
            for _ in range(self._passes):
                self._model.eval()(self._inputs[:4])
        self._drain()


if __name__ == "__main__":
    main(Cuda, PyTorchOrders)
