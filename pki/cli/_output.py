"""What the commands print."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

import click

from pki.ca import alerts
from pki.ca.alerts import Deadline, dir_flag, quoted
from pki.ca.facts import entry_facts, iso
from pki.ca.folder import CHAIN_FILE, CRL_FILE, CaFolder
from pki.ca.issuing import Issued
from pki.ca.ledger import Entry, Holder
from pki.ca.reasons import UNSPECIFIED
from pki.durations import describe_moment
from pki.extension import read_grant
from pki.grant import DEFAULT_OID, grant_as_lines, grant_as_text, grant_from_json
from pki.names import counted, printable
from pki.verify import format_time

SHORT_SERIAL = 16
GRANT_WIDTH = 60
# What `inspect` shows, in this order.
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
    for folder in alerts.relatives_with_name(ca, name, time.time()):
        revoke = f"mtlsgw-ca revoke {quoted(name)}{dir_flag(folder)}"
        click.echo(
            f"Warning: another CA still has {name} in force; to end that: {revoke}", err=True
        )


def warn_if_revoked(ca: CaFolder) -> None:
    for crl in alerts.revoked_above(ca):
        click.echo(f"Warning: {crl} revokes this CA; gateways refuse all that it signs.", err=True)


def warn_if_cut_short(ca: CaFolder, issued: Iterable[Issued]) -> None:
    """Warn if the CA's own expiry shortened any of the certificates."""
    entries = (each.entry for each in issued)
    if any(entry.issued_at + entry.lifetime > entry.not_after for entry in entries):
        click.echo(
            f"Warning: cut short, since the CA itself expires {time_left(ca.not_after)};"
            f" `{alerts.replacement_command(ca)}` makes its successor.",
            err=True,
        )


# `init`


def print_new_ca(ca: CaFolder, predecessor: CaFolder | None, as_json: bool) -> None:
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


def _trust_settings(authorities: list[CaFolder]) -> dict[str, object]:
    """The gateway's `trust` section: one ca.pem for each chain, and one CRL for each CA in it."""
    folders = (path.resolve() for ca in authorities for path in (ca.path, *ca.parents))
    trust: dict[str, object] = {
        "ca": [str(ca.path.resolve() / CHAIN_FILE) for ca in authorities],
        "crl": [str(path / CRL_FILE) for path in dict.fromkeys(folders)],
    }
    return trust if authorities[0].oid == DEFAULT_OID else trust | {"oid": authorities[0].oid}


# `list`


def print_certificates(ca: CaFolder, entries: Sequence[Entry], now: float, as_json: bool) -> None:
    own = alerts.own_deadlines(ca)
    if as_json:
        certificates = [entry_facts(entry, ca.oid, now) for entry in entries]
        print_json({"authority": [*map(_deadline_as_json, own)], "certificates": certificates})
        return
    for each in own:
        click.echo(f"{each.kind.upper()} {each.name} expires {expiry(each.not_after)}")
    if not entries:
        click.echo("\nNo certificates; `mtlsgw-ca issue NAME --tools a,b` makes one.")
        return
    click.echo()
    heading = ("NAME", "KIND", "STATUS", "EXPIRES", "SERIAL", "GRANT")
    print_rows([heading, *(_row(entry, ca.oid, now) for entry in entries)])


def _row(entry: Entry, oid: str, now: float) -> Sequence[str]:
    grant = read_grant(entry.certificate, oid)
    text = grant_as_text(grant) if grant else ""
    text = text if len(text) <= GRANT_WIDTH else f"{text[: GRANT_WIDTH - 3]}..."
    reason = "" if entry.reason in (None, UNSPECIFIED) else f" ({entry.reason})"
    status, serial = entry.status(now) + reason, entry.serial[:SHORT_SERIAL]
    return entry.name, entry.holder, status, time_left(entry.not_after), serial, text


def print_due(due: Sequence[Deadline], as_json: bool) -> None:
    if as_json:
        print_json({"expiring": [*map(_deadline_as_json, due)]})
    elif due:
        rows = [(each.name, each.kind, time_left(each.not_after), each.remedy) for each in due]
        print_rows([("NAME", "KIND", "EXPIRES", "RUN"), *rows])
    elif sys.stdout.isatty():
        click.echo("Nothing is due.")


def _deadline_as_json(deadline: Deadline) -> dict[str, object]:
    subject = {"kind": deadline.kind, "name": deadline.name}
    return subject | {"not_after": iso(deadline.not_after), "mend": deadline.remedy}


# `renew`


def print_renewed(ca: CaFolder, renewed: list[Issued], as_json: bool) -> None:
    warn_if_cut_short(ca, renewed)
    if as_json:
        made = [issued_as_json(ca, each) for each in renewed]
        print_json({"renewed": made, "publish": publish_command(ca)})
        return
    click.echo(f"Renewed {counted(len(renewed), 'certificate')}, and signed a new CRL.")
    rows = [
        (each.entry.name, f"expires {time_left(each.entry.not_after)}", location(ca, each))
        for each in renewed
    ]
    print_rows(rows, indent="  ")
    for each in renewed:
        if each.entry.holder == Holder.SERVER:
            copy = "" if each.delivery else f"copy {location(ca, each)} over tls.cert, and "
            click.echo(f"\nFor {each.entry.name}, {copy}reload the gateway.")
    print_publish(ca, "To hand the gateway the CRL and the renewals")


# `inspect`


def facts_as_lines(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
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
