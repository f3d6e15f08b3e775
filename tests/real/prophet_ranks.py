"""A data-parallel rank: `prophet_ranks.py RANK ADDRESS check|bench`. Rank 0 prints JSON."""

import copy
import heapq
import json
import statistics
import sys
import time
from contextlib import nullcontext
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from slurm_colo.client.prophet import Prophet, UnsupportedError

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


def train(model, way, shape, steps, accumulate=False):
    """Returns the weights, and the median time of the later steps."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if accumulate:
        optimizer = torch.optim.AdamW(model.parameters())
    if isinstance(way, int):
        call = parallel = DistributedDataParallel(model, bucket_cap_mb=way)
    else:
        call, parallel = model, way and way(model, optimizer)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    data, times_s = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(steps):
        times_s.append(time.monotonic())
        optimizer.zero_grad()
        for syncs in [False] * accumulate + [True]:
            with nullcontext() if syncs else parallel.no_sync():
                call(torch.randn(shape, generator=data)).square().mean().backward()
        optimizer.step()
        schedule.step()
    took_s = [after - before for before, after in pairwise(times_s[5:])]
    return model.state_dict(), statistics.median(took_s)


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
    weights = [train(model, way, (8, 2, 32), 26, accumulate=True)[0] for way in (25, Prophet)]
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
    runs = {name: train(model, way, (384, 1024), 14) for name, way in ways.items()}
    runs["Prophet"] = train(model, Prophet, (384, 1024), 14)
    steps_ms = {name: round(1000 * took_s) for name, (_, took_s) in runs.items()}
    return steps_ms | {"same weights": same(runs["DDP"][0], runs["Prophet"][0])}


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
