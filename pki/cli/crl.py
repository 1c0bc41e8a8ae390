from pathlib import Path

import click

from pki.cli._options import EXISTING_FILE, lifetime_options, signing_options
from pki.names import counted


@click.command("crl")
@lifetime_options("the CA's usual")
@click.option("--crl-days", metavar="N", help="Change the usual, which starts as 180.")
@click.option(
    "--merge",
    type=EXISTING_FILE,
    help="After restoring a backup: take in the revocations of this later CRL.",
)
@signing_options
def command(
    days: str | None,
    valid_for: str | None,
    crl_days: str | None,
    merge: Path | None,
    folder: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Sign a fresh CRL.

    A gateway refuses everyone once its CRL has expired. Every command that unlocks the key signs
    a new one.
    """
    import time

    from pki.ca.facts import facts_of
    from pki.ca.folder import CRL_FILE
    from pki.ca.revoking import adopt
    from pki.cli import _output as ui
    from pki.cli._prompts import unlock
    from pki.durations import parse_lifetime
    from pki.pem import read_crls

    lifetime, usual = parse_lifetime(days, valid_for), parse_lifetime(crl_days, None)
    later = read_crls(merge) if merge else []
    authority = unlock(folder, passphrase_file)
    with authority.change() as change:
        change.crl_lifetime = lifetime
        if usual:
            change.ledger.set(crl_lifetime=int(usual))
        merged = sum(adopt(change, crl) for crl in later)
    ca, (crl,) = authority.folder, read_crls(folder / CRL_FILE)
    if as_json:
        ui.print_json(facts_of(crl, ca.oid, ca, time.time()) | {"merged": merged})
        return
    if merge:
        click.echo(f"Took in {counted(merged, 'revocation')} from {merge}.")
    assert crl.next_update_utc
    click.echo(f"Signed {folder / CRL_FILE}, which lists {counted(len(crl), 'certificate')}.")
    click.echo(f"It expires {ui.expiry(crl.next_update_utc.timestamp())}.")
    ui.print_publish(ca, "To hand it to the gateway")
