"""mtlsgw restart"""

from typing import TYPE_CHECKING

import click

from mtlsgw.cli._client import client_options, echo_json
from mtlsgw.cli._options import json_option

if TYPE_CHECKING:
    from mtlsgw.client.target import Target


@click.command()
@click.argument("backend")
@client_options
@json_option
def command(target: "Target", backend: str, as_json: bool) -> None:
    """Replace a backend's processes, and read its catalog again (role admin).

    Calls in flight finish first. New calls go to the new processes.
    """
    from mtlsgw.client.api import request

    report = request(target, "POST", "restart", {"backend": backend})
    if as_json:
        return echo_json(report)
    running = f": {report['children']} running will be replaced" if report["children"] else ""
    click.echo(f"Restarting {backend}{running}. `mtlsgw status` shows how it went.")
