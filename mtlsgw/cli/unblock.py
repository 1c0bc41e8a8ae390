"""mtlsgw unblock"""

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option


@click.command()
@click.argument("name", required=False)
@click.option("--serial", metavar="HEX", help="One certificate, in place of a name.")
@api_options
@json_option
def command(api: Api, name: str | None, serial: str | None, as_json: bool) -> None:
    """Lift a block (role admin)."""
    lifted = api("POST", "unblock", {"name": name, "serial": serial})
    if as_json:
        return echo_json(lifted)
    click.echo(f"The block on {lifted['name'] or lifted['serial']} is lifted.")
