"""mtlsgw confirm"""

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option


@click.command()
@api_options
@json_option
def command(api: Api, as_json: bool) -> None:
    """Admit everyone again after a restore (role admin).

    First do what `mtlsgw status` lists: the backup knows nothing of later blocks and revocations.
    """
    confirmed = api("POST", "confirm", {})
    if as_json:
        return echo_json(confirmed)
    click.echo("The restore is confirmed. Everyone with a valid credential is admitted again.")
