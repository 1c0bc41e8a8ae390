"""mtlsgw move"""

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option
from pki.names import printable


@click.command()
@click.argument("old")
@click.argument("new")
@click.option("--replace", is_flag=True, help="Set aside the homes that NEW has made since.")
@api_options
@json_option
def command(api: Api, old: str, new: str, replace: bool, as_json: bool) -> None:
    """Give a renamed backend its homes, logins and secrets' grants (role admin).

    Run it after the reload with the new name, and in a fleet on each node. The backend's calls in
    flight finish first, and new ones are refused meanwhile.
    """
    report = api("POST", "move", {"old": old, "new": new, "replace": replace})
    if as_json:
        return echo_json(report)
    click.echo(f"Moved from {old} to {new}: {printable(report['summary'])}.")
    for path in report["replaced"]:
        click.echo(f"A newer home is kept as {printable(path)}")
