from pathlib import Path
from typing import TYPE_CHECKING

import click

from pki.cli._options import ANY_PATH, lifetime_options, signing_options
from pki.errors import UserError

if TYPE_CHECKING:
    from pki.ca.folder import CaFolder
    from pki.ca.issuing import Issued


@click.command("renew")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--expiring", metavar="TIME", help="Renew all that expire this soon, such as 30d.")
@lifetime_options("as before")
@click.option("--out", type=ANY_PATH, metavar="DIR", help="Also install it in this folder.")
@signing_options
def command(
    names: tuple[str, ...],
    expiring: str | None,
    days: str | None,
    valid_for: str | None,
    out: Path | None,
    folder: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Renew certificates, keeping grant and key.

    Renewals are public. They gather in the CA's renewed/ folder, `mtlsgw publish` uploads them,
    and each holder's `mtlsgw connect` installs its own.
    """
    from pki.ca import issuing
    from pki.ca.delivery import Delivery
    from pki.cli._prompts import unlock
    from pki.durations import parse_lifetime, parse_time_span
    from pki.names import normalize_name

    if bool(names) == (expiring is not None):
        raise UserError("give either a NAME or --expiring, as in --expiring 30d")
    if out and len(names) != 1:
        raise UserError("--out is one holder's folder; give it with one NAME")
    lifetime = parse_lifetime(days, valid_for)
    window = None if expiring is None else parse_time_span(expiring)
    authority = unlock(folder, passphrase_file)
    with authority.change() as change:
        ledger, now = change.ledger, change.now
        named = (
            e for name in names for e in issuing.entries_to_renew(ledger, normalize_name(name), now)
        )
        entries = issuing.due(ledger, now + window, now) if window else [*dict.fromkeys(named)]
        if out:
            entries = [issuing.entry_for_folder(out, entries)]
        delivery = Delivery(out) if out else None
        renewed = [issuing.renew(change, entry, lifetime, delivery) for entry in entries]
    _report(authority.folder, renewed, as_json)


def _report(ca: "CaFolder", renewed: "list[Issued]", as_json: bool) -> None:
    from pki.ca.ledger import Holder
    from pki.cli import _output as ui

    ui.warn_if_cut_short(ca, renewed)
    if as_json:
        made = [ui.issued_as_json(ca, each) for each in renewed]
        ui.print_json({"renewed": made, "publish": ui.publish_command(ca)})
        return
    click.echo(f"Renewed {ui.counted(len(renewed), 'certificate')}, and signed a new CRL.")
    rows = [
        (each.entry.name, f"expires {ui.time_left(each.entry.not_after)}", ui.location(ca, each))
        for each in renewed
    ]
    ui.print_rows(rows, indent="  ")
    for each in renewed:
        if each.entry.holder == Holder.SERVER:
            copy = "" if each.delivery else f"copy {ui.location(ca, each)} over tls.cert, and "
            click.echo(f"\nFor {each.entry.name}, {copy}reload the gateway.")
    ui.print_publish(ca, "To hand the gateway the CRL and the renewals")
