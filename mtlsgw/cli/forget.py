"""mtlsgw forget"""

from typing import TYPE_CHECKING

import click

from mtlsgw.cli._client import client_options, echo_json
from mtlsgw.cli._options import json_option

if TYPE_CHECKING:
    from mtlsgw.client.target import Target


@click.command()
@click.argument("name")
@client_options
@json_option
def command(target: "Target", name: str, as_json: bool) -> None:
    """Delete a blocked identity's secrets and home folders permanently (role admin).

    Its backend processes are stopped first. Its audit records and its block stay.
    """
    from mtlsgw.client.api import request

    removed = request(target, "POST", "forget", {"name": name})
    if as_json:
        return echo_json(removed)
    click.echo("Removed from {name}: secrets {secrets}, homes {homes}.".format(**removed))
    if not (removed["secrets"] or removed["homes"] or name.startswith("token/")):
        click.echo("For someone who came with a token, block and forget token/SUBJECT.", err=True)
