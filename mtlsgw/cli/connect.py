"""mtlsgw connect"""

from typing import TYPE_CHECKING

import click

from mtlsgw.cli._shared import can_prompt, client_options, log_to_stderr

if TYPE_CHECKING:
    from mtlsgw.client.target import Target


@click.command()
@client_options
def command(target: "Target") -> None:
    """Run a stdio MCP server that relays to the gateway.

    For MCP clients that cannot present a certificate. `mtlsgw setup` adds it to one.
    """
    import trio

    from mtlsgw.client.relay import relay_stdio

    log_to_stderr("mtlsgw connect: ")
    if can_prompt():
        click.echo("Waiting for JSON-RPC on standard input, as an MCP client sends it.", err=True)
    trio.run(relay_stdio, target)
