"""`colo exec`."""

import os
import signal
import sys

import click

from slurm_colo.client._link import SOCKET_VARIABLE
from slurm_colo.client._supervisor import (
    Rules,
    Supervisor,
    tracked_by_cgroup,
    warn_if_under_a_shell,
)
from slurm_colo.model import printable

_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP")


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option(
    "--checkpoint-signal",
    type=click.Choice(_SIGNALS, case_sensitive=False),
    default="USR1",
    help="The signal on which CMD saves its work and exits.",
)
@click.option(
    "--checkpoint-wait",
    type=click.IntRange(min=1),
    default=120,
    metavar="SECONDS",
    help="How long that may take.",
)
@click.option(
    "--term-wait",
    type=click.IntRange(min=0),
    default=20,
    metavar="SECONDS",
    help="How long CMD's SIGTERM handler may take. Keep it under Slurm's KillWait.",
)
@click.option(
    "--ignore-term/--no-ignore-term",
    default=None,
    show_default="only where Slurm would signal CMD directly",
    help="Start CMD with SIGTERM ignored, until it sets a handler.",
)
@click.argument("argv", nargs=-1, required=True, metavar="-- CMD...")
def command(
    checkpoint_signal: str,
    checkpoint_wait: int,
    term_wait: int,
    ignore_term: bool | None,
    argv: tuple[str, ...],
) -> None:
    """Run CMD so that it can restart with fewer threads, and ends safely on scancel.

    CMD is restarted only if it handles the checkpoint signal. Outside a --colo job it just runs.
    """
    try:
        if SOCKET_VARIABLE not in os.environ:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execvp(argv[0], argv)
        rules = Rules(
            signal.Signals[f"SIG{checkpoint_signal}"],
            checkpoint_wait,
            term_wait,
            not tracked_by_cgroup() if ignore_term is None else ignore_term,
        )
        warn_if_under_a_shell()
        sys.exit(Supervisor(argv, rules).run())
    except (OSError, ValueError) as error:
        fault = error.strerror if isinstance(error, OSError) else "its name is empty"
        click.echo(
            f"colo: cannot run '{printable(argv[0])}' ({fault}); check its path, "
            "its permissions and its #! line",
            err=True,
        )
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
