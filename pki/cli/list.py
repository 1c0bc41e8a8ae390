from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from pki.cli._options import dir_option, json_option

if TYPE_CHECKING:
    from pki.ca.alerts import Deadline
    from pki.ca.folder import CaFolder
    from pki.ca.ledger import Entry

GRANT_WIDTH = 60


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
    from pki.cli._output import warn_if_revoked
    from pki.durations import parse_time_span
    from pki.names import normalize_name

    ca, now = CaFolder(folder), time.time()
    warn_if_revoked(ca)
    with ca.reading() as ledger:
        entries = find_named(ledger, normalize_name(name)) if name else ledger.entries()
    if expiring is None:
        shown = [e for e in entries if everything or e.is_renewable or now <= e.not_after]
        _print_all(ca, sorted(shown, key=lambda entry: entry.name.casefold()), now, as_json)
        return
    due = alerts.due(ca, entries, parse_time_span(expiring), now)
    _print_due(due, as_json)
    if due:
        raise SystemExit(1)


def _print_all(ca: "CaFolder", entries: "Sequence[Entry]", now: float, as_json: bool) -> None:
    from pki.ca.alerts import own_deadlines
    from pki.ca.facts import entry_facts
    from pki.cli import _output as ui

    own = own_deadlines(ca)
    if as_json:
        certificates = [entry_facts(entry, ca.oid, now) for entry in entries]
        ui.print_json({"authority": [*map(_deadline_as_json, own)], "certificates": certificates})
        return
    for each in own:
        click.echo(f"{each.kind.upper()} {each.name} expires {ui.expiry(each.not_after)}")
    if not entries:
        click.echo("\nNo certificates; `mtlsgw-ca issue NAME --tools a,b` makes one.")
        return
    click.echo()
    heading = ("NAME", "KIND", "STATUS", "EXPIRES", "SERIAL", "GRANT")
    ui.print_rows([heading, *(_row(entry, ca.oid, now) for entry in entries)])


def _row(entry: "Entry", oid: str, now: float) -> Sequence[str]:
    from pki.ca.reasons import UNSPECIFIED
    from pki.cli._output import SHORT_SERIAL, time_left
    from pki.extension import read_grant
    from pki.grant import grant_as_text

    grant = read_grant(entry.certificate, oid)
    text = grant_as_text(grant) if grant else ""
    text = text if len(text) <= GRANT_WIDTH else f"{text[: GRANT_WIDTH - 3]}..."
    reason = "" if entry.reason in (None, UNSPECIFIED) else f" ({entry.reason})"
    status, serial = entry.status(now) + reason, entry.serial[:SHORT_SERIAL]
    return entry.name, entry.holder, status, time_left(entry.not_after), serial, text


def _print_due(due: "Sequence[Deadline]", as_json: bool) -> None:
    import sys

    from pki.cli import _output as ui

    if as_json:
        ui.print_json({"expiring": [*map(_deadline_as_json, due)]})
    elif due:
        rows = [(each.name, each.kind, ui.time_left(each.not_after), each.remedy) for each in due]
        ui.print_rows([("NAME", "KIND", "EXPIRES", "RUN"), *rows])
    elif sys.stdout.isatty():
        click.echo("Nothing is due.")


def _deadline_as_json(deadline: "Deadline") -> dict[str, object]:
    from pki.ca.facts import iso

    subject = {"kind": deadline.kind, "name": deadline.name}
    return subject | {"not_after": iso(deadline.not_after), "mend": deadline.remedy}
