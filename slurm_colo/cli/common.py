"""What all commands share: lazy loading, and one way to report an error."""

import importlib
from collections.abc import Mapping
from typing import IO, Any

import click

from slurm_colo.model import ColoError, parse_size_mib


class _Failure(click.ClickException):
    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(f"colo: {self.message}", err=True)


class Command(click.Command):
    """Prints a ColoError from it, or from its subcommands, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ColoError as error:
            raise _Failure(str(error)) from error


class LazyGroup(Command, click.Group):
    """Imports a subcommand, the `command` of a module in this package, only when it is used."""

    def __init__(self, *args: Any, modules: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        module = importlib.import_module(f"{__package__}.{self._modules[cmd_name]}")
        command: click.Command = module.command
        return command


def size_mib(text: str) -> int:
    """A click type for sizes such as 12G."""
    try:
        return parse_size_mib(text)
    except ColoError as error:
        raise click.BadParameter(str(error)) from error
