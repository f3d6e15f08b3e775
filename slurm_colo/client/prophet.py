"""Data-parallel training that sends gradients in Prophet's order. It needs PyTorch 2.4 or later.

    parallel = Prophet(model, optimizer)  # in place of DistributedDataParallel

The training loop stays as it is. `optimizer.step()` returns at once, and each layer is updated just
before its next forward pass, so that gradients travel during that pass too.
"""

from __future__ import annotations

import statistics
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist

from slurm_colo.client._blocks import plan

_FIRST_PLAN, _PLAN_EVERY = 3, 20  # steps
_TIMED = 2  # steps before each plan; on a GPU, timing a gradient means waiting for it
_USE_DDP = "; use DistributedDataParallel instead"


class UnsupportedError(RuntimeError):
    """The training does something that cannot be done a layer at a time."""


class Prophet:
    """Every rank must make one at the same point, after `init_process_group`."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._params = [p for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        _check(model, optimizer, self._params)
        self._device = torch.get_device_module(self._params[0].device)
        self._stream, self._sender = self._device.Stream(), ThreadPoolExecutor(1)
        self._gradients, self._plans = dist.new_group(), dist.new_group(backend="gloo")
        for tensor in [*model.parameters(), *model.buffers()]:
            dist.broadcast(tensor.detach(), 0)
        self._called: dict[torch.nn.Module, None] = {}  # in the order of the first forward pass
        self._needs: dict[torch.nn.Module, list[int]] = {}  # by place in the buffer, as below
        self._places: dict[torch.Tensor, int] = {}
        self._made: dict[int, tuple[Any, int]] = {}  # this step's: an event, and its version
        self._owed: dict[int, dict[str, Any]] = {}  # updates, each with its group's settings
        self._sent: list[Future[None]] = []  # by block
        self._ready_s: list[list[float]] = [[] for _ in self._params]
        self._rates: list[tuple[float, float]] = []  # of each block: its size and its time
        self._steps, self._syncs, self._began_s = 0, True, 0.0
        for module in model.modules():
            module.register_forward_pre_hook(self._before_forward)
            module.register_state_dict_pre_hook(lambda *_: self.synchronize())
        model.register_forward_hook(lambda *_: self.synchronize())
        optimizer.register_state_dict_pre_hook(lambda _: self.synchronize())
        for param in self._params:
            param.register_post_accumulate_grad_hook(self._on_gradient)
        self._real_step = partial(type(optimizer).step, optimizer)
        # A scheduler takes this apart, and expects a plain function.
        optimizer.step = MethodType(lambda _, closure=None: self._step(closure), optimizer)

    def synchronize(self) -> None:
        """Finish the last step. Call it before you read parameters other than by `state_dict`."""
        self._update(list(self._owed))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """As DDP's: gradients made inside only accumulate."""
        self._syncs = False
        try:
            yield
        finally:
            self._syncs = True

    def _before_forward(self, module: torch.nn.Module, _: object) -> None:
        if not self._places:
            self._called.setdefault(module)
        self._update(self._needs.get(module, ()))

    def _lay_out(self) -> None:
        """A parameter is due at the first call of its module, or else of the nearest one above."""
        due: dict[torch.Tensor, torch.nn.Module] = {}
        order = {module: number for number, module in enumerate(self._called)}
        for name, param in self._model.named_parameters(remove_duplicate=False):
            path = name.split(".")
            above = (self._model.get_submodule(".".join(path[:n])) for n in range(len(path))[::-1])
            module = next((each for each in above if each in order), None)
            if module is None:
                raise UnsupportedError("call the model itself, as model(x), so that hooks run")
            due[param] = min(due.get(param, module), module, key=order.__getitem__)
        ranked = sorted(range(len(self._params)), key=lambda n: order[due[self._params[n]]])
        self._params = [self._params[number] for number in self._agreed(ranked)]
        for place, param in enumerate(self._params):
            self._places[param] = place
            self._needs.setdefault(due[param], []).append(place)
        self._sizes = [param.numel() for param in self._params]
        self._ends = list(accumulate(self._sizes))
        self._buffer = self._params[0].new_empty(self._ends[-1])
        self._views = [v.view_as(p) for v, p in zip(self._buffer.split(self._sizes), self._params)]
        self._follow([(0, self._ends[-1])])

    def _follow(self, blocks: list[tuple[int, int]]) -> None:
        self._blocks = [
            (start, end, range(bisect_right(self._ends, start), bisect_left(self._ends, end) + 1))
            for start, end in blocks
        ]

    def _on_gradient(self, param: torch.Tensor) -> None:
        if not self._syncs:
            return
        if not self._places:
            self._lay_out()
        place = self._places[param]
        if place in self._made:
            raise UnsupportedError("to accumulate gradients, make all but the last in no_sync()")
        if param.grad.is_sparse:
            raise UnsupportedError("sparse gradients cannot be sent in blocks" + _USE_DDP)
        if not self._made:
            self._begin_sending()
        torch.div(param.grad, dist.get_world_size(), out=self._views[place])
        event = self._device.Event()
        event.record()
        self._made[place] = event, param.grad._version
        if (_FIRST_PLAN - self._steps - 1) % _PLAN_EVERY < _TIMED:
            event.synchronize()
            self._ready_s[place].append(time.monotonic() - self._began_s)
        for start, end, places in self._blocks[len(self._sent) :]:
            if any(each not in self._made for each in places):
                break
            events = [self._made[each][0] for each in places]
            self._sent.append(self._sender.submit(self._send, start, end, events))

    def _begin_sending(self) -> None:
        """Collectives need one order on all ranks, so all follow the plan of rank 0."""
        self.synchronize()
        if self._steps % _PLAN_EVERY == _FIRST_PLAN:
            size, took_s = map(sum, zip(*self._rates))
            ready_s = [statistics.mean(each) for each in self._ready_s]
            self._follow(self._agreed(self._plan(ready_s, size / took_s)))
            self._ready_s, self._rates = [[] for _ in self._params], []
        self._sent, self._began_s = [], time.monotonic()

    def _plan(self, ready_s: list[float], rate: float) -> list[tuple[int, int]]:
        return plan(self._sizes, ready_s, rate)

    def _agreed(self, value: Any) -> Any:
        box = [value]
        dist.broadcast_object_list(box, 0, self._plans)
        return box[0]

    def _send(self, start: int, end: int, events: list[Any]) -> None:
        for event in events:
            event.synchronize()
        began_s = time.monotonic()
        with self._device.stream(self._stream):
            dist.all_reduce(self._buffer[start:end], group=self._gradients)
            done = self._device.Event()
            done.record()
        done.synchronize()
        self._rates.append((end - start, time.monotonic() - began_s))

    def _step(self, closure: object) -> None:
        if closure:
            raise UnsupportedError("an optimizer's closure needs all gradients at once" + _USE_DDP)
        if len(self._made) < len(self._params):
            raise UnsupportedError("some parameters got no gradient in this step" + _USE_DDP)
        for place, (_, version) in self._made.items():
            if (grad := self._params[place].grad) is None or grad._version != version:
                raise UnsupportedError(
                    "gradients were changed after the backward pass, as by clipping, and that "
                    "needs them all at once" + _USE_DDP
                )
        for group in self._optimizer.param_groups:
            settings = dict(group)  # a scheduler may change them before the update is made
            places = (self._places[p] for p in group["params"] if p in self._places)
            self._owed.update(dict.fromkeys(places, settings))
        self._made, self._steps = {}, self._steps + 1

    def _update(self, places: Iterable[int]) -> None:
        if not (due := {place: self._owed.pop(place) for place in places if place in self._owed}):
            return
        for (_, _, carried), sent in zip(self._blocks, self._sent):
            if any(place in carried for place in due):
                sent.result()
        optimizer, params = self._optimizer, [self._params[place] for place in due]
        groups, grads = optimizer.param_groups, [param.grad for param in params]
        optimizer.param_groups = [{**due[self._places[p]], "params": [p]} for p in params]
        try:
            for place, param in zip(due, params):
                param.grad = self._views[place]
            self._real_step()
        finally:
            optimizer.param_groups = groups
            for param, grad in zip(params, grads):
                param.grad = grad


def _check(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, params: list[torch.Tensor]
) -> None:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise UnsupportedError("this takes the place of DistributedDataParallel; drop that")
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(
        optimizer, torch.optim.LBFGS
    ):
        raise UnsupportedError(
            f"{type(optimizer).__name__} is not known to update each parameter by itself" + _USE_DDP
        )
    if len({(param.dtype, param.device) for param in params}) != 1:
        raise UnsupportedError("the parameters must all have one type and one device" + _USE_DDP)
    if not set(params) <= set(model.parameters()):
        raise UnsupportedError("the optimizer has parameters outside the model; add them to it")
