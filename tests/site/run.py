"""`scripts/test-site`. It is no pytest module, since each stage needs those before it."""

import shutil
import signal
import tempfile
import time
from pathlib import Path

import click
import image
from guests import Site
from stages import STAGES

_LOGS = "journalctl --no-pager -n 30 -u 'colo-*' -u 'slurm*'; sinfo -R; squeue; tail /home/*/*.out"


@click.command()
@click.option(
    "--keep",
    metavar="DIR",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Leave the guests up in DIR, or use those that are up there.",
)
@click.option("--head", metavar="COMMAND", help="Only run this on the kept controller.")
@click.option("--node", metavar="COMMAND", help="Only run this on the kept node.")
@click.option("--down", is_flag=True, help="Only end the kept guests.")
@click.argument("stages", nargs=-1, type=click.Choice(list(STAGES)))
def main(keep, head, node, down, stages):
    """Boot a controller and a configless node, and run these stages, or else all."""
    if (head or node or down) and not keep:
        raise click.UsageError("name the guests' folder with --keep DIR")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    site = Site(keep or Path(tempfile.mkdtemp(prefix="colo-site-")))
    if down:
        site.stop()
    elif head or node:
        click.echo(site.head.run(head) if head else site.node.run(node))
    else:
        try:
            _test(site, stages or STAGES)
        finally:
            if not keep:
                site.stop()
        if not keep:
            shutil.rmtree(site.folder)


def _test(site, stages):
    began_s = time.monotonic()
    if not site.is_up:
        site.folder.mkdir(parents=True, exist_ok=True)
        site.stop()
        site.start(image.build(site.folder))
    for name in stages:
        try:
            STAGES[name](site)
        except Exception:
            for guest in filter(lambda guest: guest.boot_id(), site.guests):
                click.echo(f"== {guest.name}\n{guest.ask(f'set +e; {_LOGS}')['output']}")
            click.echo(f"{name} FAILED; the guests' consoles are in {site.folder}")
            raise
        click.echo(f"{name} passed, at {time.monotonic() - began_s:.0f} s")


if __name__ == "__main__":
    main()
