"""The `colo` command."""

import click

from slurm_colo.cli.common import LazyGroup

_NAMES = (
    "demo sandbox emulate proxy endpoint exec history report plan bench "
    "setup doctor selftest restore dispatcher watcher manual"
)


@click.group(
    "colo",
    cls=LazyGroup,
    modules={name: name for name in _NAMES.split()},
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="slurm-colo")
def main() -> None:
    """Let Slurm jobs share GPUs safely. New here? Run `colo demo`."""
