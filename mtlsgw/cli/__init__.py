"""The mtlsgw program. Each public module here is one command, named `command`.

Commands import what they need inside their functions, so that `--help` and `connect` start fast.
"""

from typing import Any

import click

from mtlsgw.protocol.refusals import Refused
from pki.commands import ModuleCommands


class Commands(ModuleCommands):
    """The command group. It reports a Refused from any command as an ordinary error."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Refused as refusal:  # A fleet's store can become unavailable during any command.
            cause = f" ({refusal.detail})" if refusal.detail else ""
            raise click.ClickException(refusal.message + cause) from None


@click.group(cls=Commands, package=__name__)
@click.version_option(package_name="mtlsgw")
def main() -> None:
    """A mutual-TLS gateway for MCP servers, and its client."""
