"""mtlsgw whoami"""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from mtlsgw.cli._shared import client_options, echo_columns, echo_json, json_option, log_to_stderr

if TYPE_CHECKING:
    from mtlsgw.client.target import Target


@click.command()
@client_options
@json_option
def command(target: "Target", as_json: bool) -> None:
    """Show your identity as the gateway sees it, and what you may do.

    If the gateway holds a renewal of your certificate, it is installed first.
    """
    show_identity(target, as_json)


def show_identity(target: "Target", as_json: bool = False) -> None:
    """Print the caller's identity and grant, after installing any renewal."""
    import trio

    log_to_stderr()
    identity, warning = trio.run(_fetch, target)
    if as_json:
        echo_json(identity)
    else:
        echo_columns(_rows(target, identity))
    if warning:
        click.echo(f"Warning: {warning}", err=True)


async def _fetch(target: "Target") -> tuple[dict[str, Any], str | None]:
    from mtlsgw.client.api import send_request
    from mtlsgw.client.failures import Failure
    from mtlsgw.client.pool import open_pool
    from mtlsgw.client.renewal import current_warning, install_renewal

    async with open_pool(target) as pool:
        identity = await send_request(pool, "GET", "whoami")
        with suppress(Failure):
            if await install_renewal(pool):
                identity = await send_request(pool, "GET", "whoami")
        return identity, current_warning(pool)


def _rows(target: "Target", identity: dict[str, Any]) -> list[tuple[str, str]]:
    import time
    from datetime import datetime

    from pki.durations import describe_duration
    from pki.grant import grant_as_lines, grant_from_json

    end = datetime.fromisoformat(identity["not_after"])
    left = describe_duration(end.timestamp() - time.time())
    named = f" ({identity['gateway']})" if identity["gateway"] else ""
    person = identity.get("person")
    return [
        ("Name", identity["name"]),
        *([("For", f"{person['name']}: {' '.join(person['scopes'])}")] if person else []),
        ("Gateway", f"{target.address}{named}"),
        ("Issuer", identity["issuer"]),
        ("Serial", str(identity["serial"])),
        ("Expires", f"{end:%Y-%m-%d %H:%M %Z}, in {left}"),
        *grant_as_lines(grant_from_json(identity["grant"])),
    ]
