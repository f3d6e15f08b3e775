"""`colo bench`."""

import click

from slurm_colo.cli.common import LazyGroup

_NAMES = "placement slo preload emulator overhead stack wrapper dispatch cluster "
_NAMES += "swap gateway chaos results day sacct history"


@click.group(
    "bench", cls=LazyGroup, modules={name: f"{__name__}.{name}" for name in _NAMES.split()}
)
def command() -> None:
    """Measure what the docs claim."""
