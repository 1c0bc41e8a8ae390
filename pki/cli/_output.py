"""What the commands print."""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any

import click

from pki.ca.alerts import dir_flag, quoted, relatives_with_name, replacement_command, revoked_above
from pki.ca.facts import entry_facts
from pki.ca.folder import CRL_FILE, CaFolder
from pki.ca.issuing import Issued
from pki.ca.ledger import Entry, Holder
from pki.durations import describe_moment
from pki.extension import read_grant
from pki.grant import grant_as_lines
from pki.names import printable
from pki.verify import format_time

SHORT_SERIAL = 16


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_rows(rows: Iterable[Sequence[str]], indent: str = "") -> None:
    """Print aligned columns, with control characters escaped."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo(indent + "  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip())


def time_left(not_after: float) -> str:
    return describe_moment(not_after, time.time())


def expiry(not_after: float) -> str:
    return f"{format_time(not_after)}, {time_left(not_after)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def publish_command(ca: CaFolder) -> str:
    return f"mtlsgw publish {quoted(ca.path)}"


def print_publish(ca: CaFolder, effect: str) -> None:
    click.echo(f"\n{effect}, run this with an admin's identity:\n  {publish_command(ca)}")


def print_revoked(ca: CaFolder, entries: Sequence[Entry]) -> None:
    for entry in entries:
        beneath = ", and with it all that it issued" if entry.holder == Holder.CA else ""
        click.echo(f"Revoked {entry.name}, serial {entry.serial}{beneath}")
    crl = ca.path / CRL_FILE
    print_publish(ca, f"A gateway that reads {crl} knows already. For any other")


def location(ca: CaFolder, issued: Issued) -> str:
    """The path to which the new certificate was written."""
    entry, delivery = issued.entry, issued.delivery
    return str(
        delivery.path if delivery else ca.renewal_path(entry.holder, entry.name, entry.serial)
    )


def issued_as_json(ca: CaFolder, issued: Issued) -> dict[str, Any]:
    return entry_facts(issued.entry, ca.oid, time.time()) | {
        "path": location(ca, issued),
        "replaced": [entry.serial for entry in issued.replaced],
        "wider_in_force": [entry.serial for entry in issued.kept],
    }


def print_issued(ca: CaFolder, issued: Issued, *more: tuple[str, str]) -> None:
    entry = issued.entry
    grant = read_grant(entry.certificate, ca.oid)
    click.echo(f"Issued a certificate to {entry.name}, and wrote {location(ca, issued)}")
    dates = [("Serial", entry.serial), ("Expires", expiry(entry.not_after))]
    print_rows([*(grant_as_lines(grant) if grant else ()), *more, *dates], indent="  ")


def warn_if_live_elsewhere(ca: CaFolder, name: str) -> None:
    for folder in relatives_with_name(ca, name, time.time()):
        revoke = f"mtlsgw-ca revoke {quoted(name)}{dir_flag(folder)}"
        click.echo(
            f"Warning: another CA still has {name} in force; to end that: {revoke}", err=True
        )


def warn_if_revoked(ca: CaFolder) -> None:
    for crl in revoked_above(ca):
        click.echo(f"Warning: {crl} revokes this CA; gateways refuse all that it signs.", err=True)


def warn_if_cut_short(ca: CaFolder, issued: Iterable[Issued]) -> None:
    """Warn if the CA's own expiry shortened any of the certificates."""
    entries = (each.entry for each in issued)
    if any(entry.issued_at + entry.lifetime > entry.not_after for entry in entries):
        click.echo(
            f"Warning: cut short, since the CA itself expires {time_left(ca.not_after)};"
            f" `{replacement_command(ca)}` makes its successor.",
            err=True,
        )
