"""The parts of slurm.conf that decide whose turn it is."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Weights:
    """Of the two priority factors that Slurm cannot work out for a parked job."""

    age: int = 0
    max_age_s: int = 1
    gpu: dict[str, float] = field(default_factory=dict)  # by model; "" is for any
    normalized: bool = True  # a job's GPUs count as a fraction of its partition's


def weights_of(config: dict[str, str]) -> Weights:
    config = {key: value.lower() for key, value in config.items()}
    if config.get("prioritytype") != "priority/multifactor":
        return Weights()
    flags = config.get("priorityflags", "").split(",")
    max_age = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", config.get("prioritymaxage", ""))
    days, hours, minutes, seconds = map(int, max_age.groups("0")) if max_age else (7, 0, 0, 0)
    gpu = re.findall(r"gres/gpu(?::([^=,]+))?=(\d*\.?\d+)", config.get("priorityweighttres", ""))
    return Weights(
        age=0 if "accrue_always" in flags else int(config.get("priorityweightage", 0)),
        max_age_s=max(((days * 24 + hours) * 60 + minutes) * 60 + seconds, 1),
        gpu={model: float(weight) for model, weight in gpu},
        normalized=not {"no_normal_tres", "no_normal_all"} & set(flags),
    )
