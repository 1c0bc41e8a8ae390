"""mtlsgw accept"""

from typing import Any

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option
from pki.errors import UserError
from pki.names import printable

WITHHELD_FROM = {"everyone": "everyone", "denied": "callers with a deny on this backend"}


@click.command()
@click.argument("wanted", metavar="[BACKEND[/TOOL]]...", nargs=-1)
@api_options
@json_option
def command(api: Api, wanted: tuple[str, ...], as_json: bool) -> None:
    """List the tools that are withheld for being new, or accept them (role admin).

    First make sure that the backend's rules, and any denies, cover them as they should. BACKEND
    alone accepts all of its new tools. It holds at once, on every node.
    """
    new = api("GET", "tools/new")
    if not wanted:
        return echo_json(new) if as_json else _echo_new(new)
    chosen: dict[str, list[str]] = {}
    for backend, slash, tool in (each.partition("/") for each in wanted):
        tools = [tool] if slash else [each["tool"] for each in new if each["backend"] == backend]
        if not tools:
            raise UserError(f"{backend!r} has no new tools; `mtlsgw accept` lists them")
        chosen.setdefault(backend, []).extend(tools)
    done = []
    for backend, tools in chosen.items():
        done.append(api("POST", "tools/accept", {"backend": backend, "tools": tools}))
        for tool in () if as_json else done[-1]["tools"]:
            click.echo(f"Accepted {backend}/{printable(tool)}.")
    if as_json:
        echo_json(done)


def _echo_new(new: list[dict[str, Any]]) -> None:
    for each in new:
        whose = f"; listed by the child of {each['identity']}" if each["identity"] else ""
        state = f"withheld from {WITHHELD_FROM[each['withheld_from']]}{whose}"
        click.echo(printable(f"{each['backend']}/{each['tool']}: {state}"))
        if each["description"]:
            click.echo(f"  {printable(each['description'])}")
    click.echo("Accept one with `mtlsgw accept BACKEND/TOOL`." if new else "No tool is new.")
