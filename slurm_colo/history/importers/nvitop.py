"""The CSV of nvitop's collector, with columns such as `TAG/gpu:0/gpu_utilization (%)/mean`."""

import re

_METRICS = {"gpu_utilization (%)/mean": "util (%)", "memory_used (mib)/max": "memory used (MiB)"}
_OF_GPU = re.compile(r"(?:(?!pid:)[^/]*/)?(?:cuda:\d+ \()?gpu:(\d+)\)?/(.*)")


def renamed(names: list[str]) -> list[str]:
    """In the words of a plain CSV. Other headers stay as they are."""
    found = [_OF_GPU.fullmatch(name.strip().lower()) for name in names]
    if not any(each and each[2] in _METRICS for each in found):
        return names
    return [
        f"gpu{each[1]} {_METRICS[each[2]]}"
        if each and each[2] in _METRICS
        else "timestamp"
        if re.fullmatch("[^/]*/timestamp", name.strip().lower())
        else "-"
        for name, each in zip(names, found, strict=True)
    ]
