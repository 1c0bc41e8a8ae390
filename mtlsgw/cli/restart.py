"""mtlsgw restart"""

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option


@click.command()
@click.argument("backend")
@api_options
@json_option
def command(api: Api, backend: str, as_json: bool) -> None:
    """Replace a backend's processes, and read its catalog again (role admin).

    Calls in flight finish first. New calls go to the new processes.
    """
    report = api("POST", "restart", {"backend": backend})
    if as_json:
        return echo_json(report)
    running = f": {report['children']} running will be replaced" if report["children"] else ""
    click.echo(f"Restarting {backend}{running}. `mtlsgw status` shows how it went.")
