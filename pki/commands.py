"""What the commands of both programs share: their group, and a way to combine options."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import click

from pki.errors import UserError

F = TypeVar("F", bound=Callable[..., Any])


class ModuleCommands(click.Group):
    """Each public module of `package` is a command, imported only when it is wanted.

    A module defines `command`. It does its slow imports inside that function, so that `--help`
    stays fast. A UserError or an OSError is printed without a traceback.
    """

    def __init__(self, *args: Any, package: str, **kwargs: Any) -> None:
        super().__init__(*args, context_settings={"help_option_names": ["-h", "--help"]}, **kwargs)
        self.package = package

    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = pkgutil.iter_modules(importlib.import_module(self.package).__path__)
        return [m.name.replace("_", "-") for m in modules if not m.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"{self.package}.{cmd_name.replace('-', '_')}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise  # Click ends quietly when the reader, such as `head`, has gone.
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{where}{error.strerror or error}") from None


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    """One decorator that adds all of these options, in this order."""

    def decorate(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate
