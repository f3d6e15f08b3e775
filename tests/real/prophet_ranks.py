"""A data-parallel rank: `prophet_ranks.py RANK ADDRESS check|bench`. Rank 0 prints JSON."""

import copy
import heapq
import json
import statistics
import sys
import time
from contextlib import nullcontext
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from slurm_colo.client.prophet import Prophet, UnsupportedError

ROUNDS = 7
PARTITION = 2**20  # elements, which is ByteScheduler's 4 MB


class PriorityOrder(Prophet):
    """Whenever the link is free, it sends the most urgent partition that is ready."""

    def _plan(self, ready_s, rate):
        ends = list(accumulate(self._sizes))
        coming = sorted(
            (at_s, start, min(start + PARTITION, end))
            for at_s, end, size in zip(ready_s, ends, self._sizes, strict=True)
            for start in range(end - size, end, PARTITION)
        )
        now_s, waiting, blocks = 0, [], []
        while coming or waiting:
            now_s = now_s if waiting else max(now_s, coming[0][0])
            while coming and coming[0][0] <= now_s:
                heapq.heappush(waiting, coming.pop(0)[1:])
            blocks.append(heapq.heappop(waiting))
            now_s += (blocks[-1][1] - blocks[-1][0]) / rate
        return blocks


def trainer(model, way, shape, accumulate=False):
    """A function that runs some steps. It returns the weights, and the time of a later step."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if accumulate:
        optimizer = torch.optim.AdamW(model.parameters())
    if isinstance(way, int):
        call = parallel = DistributedDataParallel(model, bucket_cap_mb=way)
    else:
        call, parallel = model, way and way(model, optimizer)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data = torch.Generator().manual_seed(dist.get_rank())

    def train(steps):
        ends_s = []
        for _ in range(steps):
            optimizer.zero_grad()
            for syncs in [False] * accumulate + [True]:
                with nullcontext() if syncs else parallel.no_sync():
                    call(torch.randn(shape, generator=data)).square().mean().backward()
            optimizer.step()
            schedule.step()
            ends_s.append(time.monotonic())
        return model.state_dict(), (ends_s[-1] - ends_s[0]) / (steps - 1)

    return train


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def refusal(misuse):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    Prophet(model, optimizer)
    try:
        model(torch.ones(4)).sum().backward()
        misuse(model, optimizer)
        optimizer.step()
    except UnsupportedError as error:
        return str(error)


def check():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    weights = [trainer(model, way, (8, 2, 32), accumulate=True)(26)[0] for way in (25, Prophet)]
    return {
        "same": same(*weights),
        "moved": not same(weights[0], model.state_dict()),
        "clipping": refusal(lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1)),
        "twice": refusal(lambda model, _: model(torch.ones(4)).sum().backward()),
        "closure": refusal(lambda _, optimizer: optimizer.step(lambda: 0)),
    }


def bench():
    model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(1024, 1024), nn.Tanh())))
    ways = {"no sending": None, "DDP": 25, "DDP, 4 MB": 4, "priority": PriorityOrder}
    ways["Prophet"] = Prophet
    trainers = {name: trainer(model, way, (384, 1024)) for name, way in ways.items()}
    # The ways take turns, so that the machine's changing speed weighs on all alike.
    _, *rounds = ({name: train(4) for name, train in trainers.items()} for _ in range(1 + ROUNDS))
    steps_ms = {name: round(1000 * statistics.median(r[name][1] for r in rounds)) for name in ways}
    changes = sorted(round(100 * (r["Prophet"][1] / r["DDP"][1] - 1)) for r in rounds)
    same_weights = same(rounds[-1]["DDP"][0], rounds[-1]["Prophet"][0])
    return steps_ms | {"% against DDP, by round": changes, "same weights": same_weights}


if __name__ == "__main__":
    rank, address, what = sys.argv[1:]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=address, rank=int(rank), world_size=2)
    found = {"check": check, "bench": bench}[what]()
    dist.barrier()
    if rank == "0":
        print(json.dumps(found), flush=True)
    dist.destroy_process_group()
