from pathlib import Path

import click

from pki.cli._options import ANY_PATH, EXISTING_FILE, lifetime_options, signing_options


@click.command("init")
@click.option("--name", help="The CA's name.  [default: a unique one]")
@click.option("--parent", type=ANY_PATH, metavar="DIR", help="Be an intermediate under this CA.")
@click.option("--parent-passphrase-file", type=EXISTING_FILE, help="The parent's passphrase.")
@click.option("--replaces", type=ANY_PATH, metavar="DIR", help="Succeed this CA, with no outage.")
@click.option("--oid", metavar="OID", help="Your own OID for the allowed-tools extension.")
@lifetime_options("3650, or 1825 with --parent")
@click.option("--crl-days", metavar="N", help="How long each CRL lasts.  [default: 180]")
@click.option("--no-passphrase", is_flag=True, help="Leave the CA's key unencrypted.")
@signing_options
def command(
    name: str | None,
    parent: Path | None,
    parent_passphrase_file: Path | None,
    replaces: Path | None,
    oid: str | None,
    days: str | None,
    valid_for: str | None,
    crl_days: str | None,
    no_passphrase: bool,
    folder: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Make a certificate authority.

    Writes ca.pem and crl.pem, which the gateway needs, and a key and a ledger, which it never does.
    """
    from pki.authority import Authority
    from pki.ca.folder import CaFolder, check_no_ca
    from pki.cli import _output as ui
    from pki.cli._prompts import new_passphrase, unlock
    from pki.durations import CRL_SECONDS, parse_lifetime

    check_no_ca(folder)
    lifetime, crl_lifetime = parse_lifetime(days, valid_for), parse_lifetime(crl_days, None)
    predecessor = CaFolder(replaces) if replaces else None
    parents_file = parent_passphrase_file or passphrase_file
    above = unlock(parent, parents_file, "--parent-passphrase-file") if parent else None
    # With --no-passphrase, --passphrase-file can only be meant for the parent.
    is_parents = no_passphrase and parent and not parent_passphrase_file
    authority = Authority.create(
        folder,
        name,
        new_passphrase(None if is_parents else passphrase_file, no_passphrase),
        parent=above,
        replaces=predecessor,
        oid=oid,
        lifetime=lifetime,
        crl_lifetime=crl_lifetime or CRL_SECONDS,
    )
    ui.print_new_ca(authority.folder, predecessor, as_json)
