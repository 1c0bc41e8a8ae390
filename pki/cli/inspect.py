from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from pki.cli._options import dir_option, json_option

LABELS = {
    "name": "Name",
    "kind": "Kind",
    "status": "Status",
    "reason": "Reason",
    "problem": "Problem",
    "grant": "",
    "hosts": "Hosts",
    "issuer": "Issuer",
    "serial": "Serial",
    "number": "Number",
    "not_before": "Valid from",
    "not_after": "Expires",
    "key": "Key",
    "key_id": "Key id",
    "fingerprint": "SHA-256",
    "revoked": "Revoked",
}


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
    from pki.cli._output import print_json, print_rows
    from pki.grant import DEFAULT_OID

    ca = CaFolder(folder) if (folder / LEDGER_FILE).exists() else None
    oid = parse_oid(oid) if oid else ca.oid if ca else DEFAULT_OID
    first, *others = (facts_of(each, oid, ca, time.time()) for each in read_signed(file))
    if as_json:
        print_json(first | {"others": others})
        return
    print_rows(_lines(first))
    for facts in others:
        click.echo()
        print_rows(_lines(facts))


def _lines(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from datetime import datetime

    from pki.cli._output import expiry
    from pki.grant import grant_as_lines, grant_from_json
    from pki.verify import format_time

    for key, label in LABELS.items():
        match key, facts.get(key):
            case "revoked", []:
                yield label, "none"
            case _, None | []:
                pass
            case "grant", grant:
                yield from grant_as_lines(grant_from_json(grant))
            case "revoked", listed:
                yield from ((label, "  ".join(each.values())) for each in listed)
            case "hosts", hosts:
                yield label, ", ".join(hosts)
            case "not_before" | "not_after", date:
                show = expiry if key == "not_after" else format_time
                yield label, show(datetime.fromisoformat(date).timestamp())
            case _, value:
                yield label, str(value)
