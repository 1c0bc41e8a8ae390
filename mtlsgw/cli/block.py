"""mtlsgw block"""

import sys
from datetime import UTC, datetime
from typing import Any

import click

from mtlsgw.cli._shared import Api, api_options, echo_json, json_option
from pki.errors import UserError
from pki.names import printable

UNKNOWN_TARGET = 3  # The exit status. It differs from 1, after which no block was made.


@click.command()
@click.argument("name", required=False)
@click.option("--serial", metavar="HEX", help="One certificate, in place of a name.")
@click.option(
    "--issued-before",
    metavar="WHEN",
    help="`now`, or a time in UTC. Certificates issued later, such as a replacement, still work.",
)
@click.option("--note", default="", help="Why, for `mtlsgw status` and the audit log.")
@click.option("--yes", is_flag=True, help="Block yourself without being asked.")
@api_options
@json_option
def command(
    api: Api,
    name: str | None,
    serial: str | None,
    issued_before: str | None,
    note: str,
    yes: bool,
    as_json: bool,
) -> None:
    """Refuse an identity from its next request on, until `unblock` (role admin).

    This needs no CA. Revoke the certificate as well, when you can. If the block covers nobody
    who is known, it is made all the same, with a warning and exit status 3.
    """
    from mtlsgw.audit.reader import parse_time
    from mtlsgw.client.failures import Failure
    from mtlsgw.protocol.refusals import Reason

    before = issued_before if issued_before in (None, "now") else parse_time(issued_before or "")
    body = {"name": name, "serial": serial, "issued_before": before, "note": note}
    try:
        block = api("POST", "block", body)
    except Failure as failure:
        if failure.reason != Reason.CONFIRMATION_REQUIRED:
            raise
        _confirm_own_block(yes)
        block = api("POST", "block", body | {"confirm": True})
    warning = block.get("warning")  # A gateway of version 0.1.0 gives none.
    if as_json:
        echo_json(block)
    elif not warning:
        exception = " Later certificates still work." if block["issued_before"] else ""
        click.echo(f"Blocked {describe_block(block)}, until `mtlsgw unblock`.{exception}")
    if warning:
        advice = "The block was made; if it is a mistake, lift it with `mtlsgw unblock`."
        click.echo(f"Warning: {printable(warning)} {advice}", err=True)
        sys.exit(UNKNOWN_TARGET)


def _confirm_own_block(yes: bool) -> None:
    if yes:
        return
    risk = "only another administrator can lift the block"
    if not sys.stdin.isatty():
        raise UserError(f"that is you, and {risk}; add --yes to block yourself")
    click.confirm(f"That is you, and {risk}. Block yourself?", abort=True, err=True)


def describe_block(block: dict[str, Any]) -> str:
    """Who or what a block from the API applies to, in words."""
    who: str = block["name"] or f"serial {block['serial']}"
    if not block["issued_before"]:
        return who
    return f"{who} (as issued before {datetime.fromtimestamp(block['issued_before'], UTC):%FT%TZ})"
