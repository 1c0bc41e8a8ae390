"""mtlsgw release"""

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option
from pki.names import printable


@click.command()
@click.argument("backend")
@api_options
@json_option
def command(api: Api, backend: str, as_json: bool) -> None:
    """Give up the names that a backend owns and no longer offers (role admin).

    Calls under those names then go to the first other backend that offers them. Use it after
    removing a backend, or changing its prefix.
    """
    report = api("POST", "tools/release", {"backend": backend})
    if as_json:
        return echo_json(report)
    click.echo(f"{backend} no longer owns {printable(', '.join(report['names']))}.")
