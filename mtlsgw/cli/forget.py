"""mtlsgw forget"""

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option


@click.command()
@click.argument("name")
@api_options
@json_option
def command(api: Api, name: str, as_json: bool) -> None:
    """Delete a blocked identity's secrets and home folders permanently (role admin).

    Its backend processes are stopped first. Its audit records and its block stay.
    """
    removed = api("POST", "forget", {"name": name})
    if as_json:
        return echo_json(removed)
    click.echo("Removed from {name}: secrets {secrets}, homes {homes}.".format(**removed))
    if warning := removed.get("warning"):
        click.echo(f"Warning: {warning}", err=True)
