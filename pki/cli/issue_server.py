from pathlib import Path

import click

from pki.cli._options import ANY_PATH, csr_option, lifetime_options, signing_options


@click.command("issue-server")
@click.argument("hosts", metavar="HOST...", nargs=-1, required=True)
@click.option(
    "--out",
    type=ANY_PATH,
    metavar="DIR",
    default="server",
    show_default=True,
    help="Where to write.",
)
@lifetime_options("90")
@csr_option
@signing_options
def command(
    hosts: tuple[str, ...],
    out: Path,
    days: str | None,
    valid_for: str | None,
    csr: Path | None,
    folder: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Issue the gateway's own certificate.

    Give every host name and IP address that clients will dial. The ledger knows it by the first.
    """
    from pki.ca.keys import requested_key
    from pki.cli import _output as ui
    from pki.cli._prompts import unlock
    from pki.durations import LEAF_SECONDS, parse_lifetime

    names = [name.strip() for host in hosts for name in host.split(",") if name.strip()]
    lifetime = parse_lifetime(days, valid_for) or LEAF_SECONDS
    public_key = requested_key(csr) if csr else None
    authority = unlock(folder, passphrase_file)
    issued = authority.issue_server(names, out, lifetime, public_key=public_key)
    ui.warn_if_cut_short(authority.folder, [issued])
    if as_json:
        ui.print_json(ui.issued_as_json(authority.folder, issued))
    else:
        ui.print_issued(authority.folder, issued, ("Hosts", ", ".join(names)))
        click.echo("\nName its cert.pem and key.pem as tls.cert and tls.key in gateway.yaml.")
