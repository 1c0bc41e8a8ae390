from pathlib import Path
from typing import TYPE_CHECKING

import click

from pki.cli._options import ANY_PATH, EXISTING_FILE, lifetime_options, signing_options

if TYPE_CHECKING:
    from pki.ca.folder import CaFolder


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
    _report(authority.folder, predecessor, as_json)


def _report(ca: "CaFolder", predecessor: "CaFolder | None", as_json: bool) -> None:
    import json

    from pki.ca.alerts import dir_flag, quoted
    from pki.ca.facts import iso
    from pki.cli._output import expiry, print_json

    trust = _trust_settings([ca, predecessor] if predecessor else [ca])
    if as_json:
        print_json({"name": ca.name, "not_after": iso(ca.not_after), "trust": trust})
        return
    click.echo(f"Made the CA {ca.name} in {ca.path}. It expires {expiry(ca.not_after)}.")
    click.echo("\nThe gateway needs these files, or copies of them:\n  trust:")
    for key, value in trust.items():
        click.echo(f"    {key}: {json.dumps(value, ensure_ascii=False)}")
    if ca.parents:
        parent = dir_flag(ca.parents[0])
        click.echo(f"\nThe parent's CRL must stay current too:\n  mtlsgw-ca crl{parent}")
        click.echo(f"To revoke this CA:\n  mtlsgw-ca revoke {quoted(ca.name)}{parent}")
    click.echo(f"\nNext:\n  mtlsgw-ca issue-server HOST{dir_flag(ca.path)}")
    click.echo(f"  mtlsgw-ca issue NAME --tools a,b{dir_flag(ca.path)}")


def _trust_settings(authorities: "list[CaFolder]") -> dict[str, object]:
    """The gateway's `trust` section: one ca.pem for each chain, and one CRL for each CA in it."""
    from pki.ca.folder import CHAIN_FILE, CRL_FILE
    from pki.grant import DEFAULT_OID

    folders = (path.resolve() for ca in authorities for path in (ca.path, *ca.parents))
    trust: dict[str, object] = {
        "ca": [str(ca.path.resolve() / CHAIN_FILE) for ca in authorities],
        "crl": [str(path / CRL_FILE) for path in dict.fromkeys(folders)],
    }
    return trust if authorities[0].oid == DEFAULT_OID else trust | {"oid": authorities[0].oid}
