from pathlib import Path

import click

from pki.ca.reasons import REASONS, UNSPECIFIED
from pki.cli._options import signing_options
from pki.errors import UserError


@click.command("revoke")
@click.argument("name", required=False)
@click.option("--serial", metavar="HEX", help="Only this certificate, and others for its key.")
@click.option(
    "--reason",
    type=click.Choice(list(REASONS)),
    metavar="REASON",
    default=UNSPECIFIED,
    help=f"One of {', '.join(REASONS)}. With --serial, superseded spares the key's others.",
)
@click.option("--unlisted", is_flag=True, help="The serial is missing from a restored ledger.")
@signing_options
def command(
    name: str | None,
    serial: str | None,
    reason: str,
    unlisted: bool,
    folder: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Revoke certificates, and sign a new CRL.

    Takes every live certificate of NAME: a person, an agent, a server or an intermediate CA.
    This cannot be undone.
    """
    from pki.ca import revoking
    from pki.cli import _output as ui
    from pki.cli._prompts import unlock
    from pki.names import normalize_name, parse_serial

    if (name is None) == (serial is None) or (unlisted and serial is None):
        raise UserError("give either a NAME or a --serial; `mtlsgw-ca list` shows both")
    digits = parse_serial(serial) if serial is not None else ""
    authority = unlock(folder, passphrase_file)
    with authority.change() as change:
        if name is not None:
            entries = revoking.revoke_name(change, normalize_name(name), reason)
        elif unlisted:
            entries = []
            revoking.revoke_unlisted(change, digits, reason)
        else:
            entries = revoking.revoke_serial(change, digits, reason)
    if name is not None:
        ui.warn_if_live_elsewhere(authority.folder, normalize_name(name))
    if as_json:
        serials = [digits] if unlisted else [entry.serial for entry in entries]
        ui.print_json({"revoked": serials, "publish": ui.publish_command(authority.folder)})
        return
    if not entries:
        click.echo(
            f"Revoked serial {digits}" if unlisted else f"{name or digits} was already revoked."
        )
    ui.print_revoked(authority.folder, entries)
