"""What all commands share: lazy loading, parameter types, and one way to report an error."""

import importlib
import json
import pwd
import re
import resource
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from typing import IO, Any, TypeVar

import click
import msgspec

from slurm_colo.model import ColoError, parse_size_mib

Value = TypeVar("Value")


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
    """Imports a subcommand, the `command` of a module, only when it is used."""

    def __init__(self, *args: Any, modules: Mapping[str, str], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._modules = modules

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._modules)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._modules:
            return None
        module = importlib.import_module(self._modules[cmd_name])
        command: click.Command = module.command
        return command


def raise_file_limit() -> None:
    """Allow as many descriptors as we may. The usual 1,024 are too few for a server."""
    with suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def parameter(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """Make a click type of a parser that raises ColoError."""

    @wraps(parse)
    def convert(text: str) -> Value:
        try:
            return parse(text)
        except ColoError as error:
            raise click.BadParameter(str(error)) from error

    return convert


size_mib = parameter(parse_size_mib)


@parameter
def user_id(user: str) -> int:
    with suppress(KeyError, ValueError):
        return pwd.getpwnam(user).pw_uid
    if re.fullmatch("[0-9]{1,10}", user) and int(user) < 2**32:
        return int(user)
    raise ColoError(f"there is no user {user!r}; give a name or a uid")


def utf8(text: str) -> str:
    text.encode()  # click reports the ValueError
    return text


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value)))


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
user_option = click.option(
    "--user", "uid", type=user_id, metavar="USER", help="Whose history (another's: admins only)."
)
node_option = click.option(
    "--node", help="This node's name in Slurm, if it is not the short host name."
)
