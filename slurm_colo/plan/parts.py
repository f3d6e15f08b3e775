"""A site's jobs by model of GPU. Each model is planned by itself, with its own size."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from slurm_colo.model import ColoError, Run, format_size, printable
from slurm_colo.plan.gpu_sizes import sizes_mib, smallest_mib
from slurm_colo.plan.workload import Workload

ANY_MODEL = ""


class Part(NamedTuple):
    model: str  # empty if it is not known
    workload: Workload
    gpu_mem_mib: int
    assumed: bool = False  # its size

    @property
    def title(self) -> str:
        return printable(self.model) or "of unknown model"

    @property
    def notes(self) -> list[str]:
        option = f"{printable(self.model)}=SIZE" if self.model else "SIZE"
        assumption = (
            f"The GPUs {'of model ' * bool(self.model)}{self.title} are assumed to have "
            f"{format_size(self.gpu_mem_mib)}, the smallest usual size that holds their jobs. "
            f"If they are larger, more can share: give --gpu-mem {shlex.quote(option)}."
        )
        return [assumption] * self.assumed + list(self.workload.notes)


def split(
    runs: Iterable[tuple[str, Run]],
    given_mib: Mapping[str, int],
    only: str | None,
    make: Callable[[Sequence[Run], int], Workload],
    earlier: Sequence[Run] = (),
) -> list[Part]:
    """`runs` come with their model. `given_mib` is by model, and for ANY_MODEL that may have it."""
    by_model: dict[str, list[Run]] = defaultdict(list)
    for model, run in runs:
        by_model[model].append(run)
    for name in {*given_mib, only or ANY_MODEL} - {ANY_MODEL, *by_model}:
        known = ", ".join(repr(model) for model in sorted(by_model) if model) or "no model is named"
        raise ColoError(printable(f"no job ran on GPUs of model {name!r}; choose among: {known}"))
    chosen = [only] if only else sorted(by_model, key=lambda model: -len(by_model[model]))
    parts = []
    for model in chosen or [ANY_MODEL]:
        made_mib, size_mib = sizes_mib(model), given_mib.get(model)
        for_any_mib = given_mib.get(ANY_MODEL)
        if not size_mib and (len(chosen) == 1 or not made_mib or for_any_mib in made_mib):
            size_mib = for_any_mib
        assumed = not size_mib and len(made_mib) != 1
        own = by_model[model]
        size_mib = size_mib or smallest_mib(model, [run.peak_mem_mib or 0 for run in own])
        history = [run for run in earlier if run.key.gpu_model in (model, ANY_MODEL)]
        parts.append(Part(model, make(own + history, size_mib), size_mib, assumed))
    return parts
