"""mtlsgw block"""

from datetime import UTC, datetime
from typing import Any

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option


@click.command()
@click.argument("name", required=False)
@click.option("--serial", metavar="HEX", help="One certificate, in place of a name.")
@click.option(
    "--issued-before",
    metavar="WHEN",
    help="`now`, or a time in UTC. Certificates issued later, such as a replacement, still work.",
)
@click.option("--note", default="", help="Why, for `mtlsgw status` and the audit log.")
@api_options
@json_option
def command(
    api: Api,
    name: str | None,
    serial: str | None,
    issued_before: str | None,
    note: str,
    as_json: bool,
) -> None:
    """Refuse an identity from its next request on, until `unblock` (role admin).

    This needs no CA. Revoke the certificate as well, when you can.
    """
    from mtlsgw.audit.reader import parse_time

    before = issued_before if issued_before in (None, "now") else parse_time(issued_before or "")
    body = {"name": name, "serial": serial, "issued_before": before, "note": note}
    block = api("POST", "block", body)
    if as_json:
        return echo_json(block)
    exception = " Later certificates still work." if block["issued_before"] else ""
    click.echo(f"Blocked {describe_block(block)}, until `mtlsgw unblock`.{exception}")


def describe_block(block: dict[str, Any]) -> str:
    """Who or what a block from the API applies to, in words."""
    who: str = block["name"] or f"serial {block['serial']}"
    if not block["issued_before"]:
        return who
    return f"{who} (as issued before {datetime.fromtimestamp(block['issued_before'], UTC):%FT%TZ})"
