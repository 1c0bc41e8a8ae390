from pathlib import Path

import click

from pki.cli._options import dir_option, json_option


@click.command("inspect")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--oid", metavar="OID", help="The extension's OID, if it is not the CA's own.")
@dir_option
@json_option
def command(file: Path, oid: str | None, folder: Path, as_json: bool) -> None:
    """Show a certificate, CRL or request.

    FILE may be PEM or DER, an identity's folder or zip, or a CA's folder. Where the issuer's
    folder is at hand, the status comes from its ledger; otherwise only from the dates.
    In JSON, whatever follows the first item of a bundle is under "others".
    """
    import time

    from pki.ca.facts import facts_of, read_signed
    from pki.ca.folder import LEDGER_FILE, CaFolder, parse_oid
    from pki.cli import _output as ui
    from pki.grant import DEFAULT_OID

    ca = CaFolder(folder) if (folder / LEDGER_FILE).exists() else None
    oid = parse_oid(oid) if oid else ca.oid if ca else DEFAULT_OID
    first, *others = (facts_of(each, oid, ca, time.time()) for each in read_signed(file))
    if as_json:
        ui.print_json(first | {"others": others})
        return
    ui.print_rows(ui.facts_as_lines(first))
    for facts in others:
        click.echo()
        ui.print_rows(ui.facts_as_lines(facts))
