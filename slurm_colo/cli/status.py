"""`colo-status`."""

import click
import msgspec

from slurm_colo.cli.common import Command
from slurm_colo.config import load_settings
from slurm_colo.protocol import Dispatcher, Status


@click.command("colo-status", cls=Command, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(as_json: bool) -> None:
    """Show each GPU's tenants and SLOs, and why jobs wait."""
    status = Dispatcher(load_settings(), timeout_s=10).call("status", None, Status)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(status)))
    else:
        from slurm_colo.cli.status_view import show  # rich takes as long to load as all the rest

        show(status)


if __name__ == "__main__":
    command(prog_name="colo-status")
