from pathlib import Path

import click

from pki.cli._options import ANY_PATH, lifetime_options, signing_options
from pki.errors import UserError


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
    from pki.cli import _output as ui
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
    ui.print_renewed(authority.folder, renewed, as_json)
