"""mtlsgw bridge"""

import signal
from pathlib import Path

import click

from mtlsgw.cli._shared import echo_json, json_option


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--list", "only_list", is_flag=True, help="Show the file's tools, and send nothing.")
@json_option
def command(file: Path, only_list: bool, as_json: bool) -> None:
    """Serve the REST API that FILE describes, as a stdio MCP server.

    To put it behind the gateway, write `bridge: FILE` in a backend. Run by itself, it takes
    {{secret:git-token}} from the variable MTLSGW_SECRET_GIT_TOKEN.
    """
    from mtlsgw.bridge.load import load_bridge
    from mtlsgw.bridge.report import describe, lines, needing_approval
    from pki.names import printable

    bridge = load_bridge(file)
    if as_json:
        return echo_json(describe(bridge))
    for note in bridge.notes:
        click.echo(f"warning: {printable(note)}", err=True)
    if only_list:
        return click.echo("\n".join(map(printable, lines(bridge))))
    if held := needing_approval(bridge):
        raise click.ClickException(
            f"{file} holds calls to {', '.join(held)} for approval, which only the gateway can"
            f" ask for; write `bridge: {file}` in one of its backends"
        )
    import trio

    from mtlsgw.bridge.server import serve

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Else Ctrl-C waits for a line of input.
    trio.run(serve, bridge.agent)
