from pathlib import Path

import click

from pki.cli._options import dir_option, json_option


@click.command("list")
@click.argument("name", required=False)
@click.option("--expiring", metavar="TIME", help="Only what expires this soon; exit 1 if any does.")
@click.option("--all", "everything", is_flag=True, help="Include those that are only history.")
@dir_option
@json_option
def command(
    name: str | None, expiring: str | None, everything: bool, folder: Path, as_json: bool
) -> None:
    """List certificates, with status and time left.

    Needs no passphrase. For cron, `--expiring 30d` also watches the CA and its CRL, and prints
    nothing while nothing is due.
    """
    import time

    from pki.ca import alerts
    from pki.ca.folder import CaFolder
    from pki.ca.revoking import find_named
    from pki.cli import _output as ui
    from pki.durations import parse_time_span
    from pki.names import normalize_name

    ca, now = CaFolder(folder), time.time()
    ui.warn_if_revoked(ca)
    with ca.reading() as ledger:
        entries = find_named(ledger, normalize_name(name)) if name else ledger.entries()
    if expiring is None:
        shown = [e for e in entries if everything or e.is_renewable or now <= e.not_after]
        shown.sort(key=lambda entry: entry.name.casefold())
        ui.print_certificates(ca, shown, now, as_json)
        return
    due = alerts.due(ca, entries, parse_time_span(expiring), now)
    ui.print_due(due, as_json)
    if due:
        raise SystemExit(1)
