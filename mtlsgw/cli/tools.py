"""mtlsgw tools"""

from typing import TYPE_CHECKING, Any

import click

from mtlsgw.cli._shared import client_options, echo_columns, echo_json, json_option

if TYPE_CHECKING:
    from mtlsgw.client.target import Target

SUMMARY_LENGTH = 100


@click.command()
@client_options
@json_option
def command(target: "Target", as_json: bool) -> None:
    """List the tools that your certificate allows.

    With --json, their whole definitions, schemas included.
    """
    import trio

    tools = trio.run(_list, target)
    if as_json:
        echo_json(tools)
    elif tools:
        echo_columns([(tool["name"], _summary(tool)) for tool in tools])
    else:
        click.echo("No tool here is open to you. `mtlsgw whoami` shows your grant.", err=True)


async def _list(target: "Target") -> list[dict[str, Any]]:
    from mtlsgw.client.session import open_session

    async with open_session(target) as session:
        return await session.tools()


def _summary(tool: dict[str, Any]) -> str:
    line = str(tool.get("description") or tool.get("title") or "").strip().partition("\n")[0]
    return line.rstrip() if len(line) <= SUMMARY_LENGTH else f"{line[: SUMMARY_LENGTH - 3]}..."
