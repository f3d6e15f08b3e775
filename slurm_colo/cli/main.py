"""The `colo` command."""

from importlib.util import find_spec

import click

from slurm_colo.cli.common import LazyGroup

_NAMES = (
    "demo sandbox emulate serve proxy endpoint exec history report sharing plan "
    "setup doctor selftest restore dispatcher watcher manual"
)
_MODULES = {name: f"slurm_colo.cli.{name}" for name in _NAMES.split()}
if find_spec("colo_bench"):  # `make bench` installs it, in a checkout
    _MODULES["bench"] = "colo_bench.cli"


@click.group(
    "colo",
    cls=LazyGroup,
    modules=_MODULES,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="slurm-colo")
def main() -> None:
    """Let Slurm jobs share GPUs safely. New here? Run `colo demo`."""
