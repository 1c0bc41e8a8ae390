"""`issue NAME`."""

import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path

import click

from pki.ca.addresses import check_url
from pki.ca.delivery import Delivery, folder_key
from pki.ca.folder import CaFolder
from pki.ca.issuing import (
    Issued,
    NameWasRevoked,
    Order,
    WiderIsLive,
    check_order,
    held_in,
    renewable_of,
)
from pki.ca.outlook import quoted
from pki.ca.team import Person
from pki.cli import _output as tell
from pki.cli._prompts import ask_replace_or_keep, can_ask, unlock
from pki.durations import LEAF_SECONDS
from pki.errors import UserError
from pki.names import as_file_name


@dataclass(frozen=True, kw_only=True)
class Terms:
    """The options that hold for everyone whom one command issues to."""

    ca: CaFolder
    passphrase_file: Path | None
    lifetime: float | None
    url: str | None
    as_zip: bool
    reuse_name: bool
    replace_wider: bool | None
    as_json: bool

    def order_for(self, person: Person, out: Path, p12_password: str | None = None) -> Order:
        if self.url is not None:
            check_url(self.url)
        return Order(
            name=person.name,
            grant=person.grant,
            lifetime=person.lifetime or self.lifetime or LEAF_SECONDS,
            delivery=Delivery(out, person.url or self.url, self.as_zip, p12_password),
            public_key=person.public_key,
            reuse_name=self.reuse_name,
            replace_wider=self.replace_wider,
        )


def issue_one(terms: Terms, person: Person, out: Path | None, *, p12: bool, same_key: bool) -> None:
    password = "-".join(secrets.token_hex(4) for _ in range(4)) if p12 else None
    order = terms.order_for(person, out or Path(as_file_name(person.name)), password)
    if same_key:
        order = _for_present_key(
            terms.ca, order, keep_delivery=bool(out or p12 or terms.as_zip or terms.url)
        )
    order.check()
    order = _answered(terms.ca, order)
    issued = unlock(terms.ca.path, terms.passphrase_file).fill(order)
    tell.warn_if_cut_short(terms.ca, [issued])
    tell.warn_if_served_elsewhere(terms.ca, order.name)
    if terms.as_json:
        secret = {"p12_password": password} if p12 else {}
        tell.print_json(tell.issued_as_json(terms.ca, issued) | secret)
        return
    tell.print_issued(terms.ca, issued, *([("P12 password", password)] if password else []))
    _print_next(terms.ca, order, issued)


def _for_present_key(ca: CaFolder, order: Order, keep_delivery: bool) -> Order:
    if order.public_key:
        raise UserError("--csr and --same-key each name a key; give one of them")
    with ca.reading() as ledger:
        entries = renewable_of(ledger, order.name, time.time())
    assert order.delivery
    key = held_in(order.delivery.out, entries).certificate.public_key()
    is_here = folder_key(order.delivery.out) == key
    delivery = order.delivery if keep_delivery or is_here else None
    return replace(order, public_key=key, delivery=delivery, reuse_name=True)


def _answered(ca: CaFolder, order: Order) -> Order:
    """Ask before the ledger is locked. Issuing checks again, in case it changed meanwhile."""
    try:
        with ca.ledger() as ledger:
            check_order(ledger, ca.oid, order, time.time())
    except (NameWasRevoked, WiderIsLive) as question:
        if not can_ask():
            raise
        if isinstance(question, WiderIsLive):
            return replace(order, replace_wider=ask_replace_or_keep(question.situation))
        click.confirm(f"{question.situation}.\nIs this the same person?", abort=True, err=True)
        return _answered(ca, replace(order, reuse_name=True))
    return order


def _print_next(ca: CaFolder, order: Order, issued: Issued) -> None:
    for entry in issued.kept:
        click.echo(f"Still in force, and wider: serial {entry.serial}")
    for entry in issued.others:
        click.echo(f"Still in force, for another key: serial {entry.serial}")
    if issued.entry.is_renewal and issued.replaced:
        click.echo(f"\nIt is no secret. Send it to {order.name}, as their new cert.pem.")
    elif issued.entry.is_renewal:
        tell.print_publish(ca, f"For {order.name}'s `mtlsgw connect` to fetch it")
    elif issued.delivery:
        _print_handover(order, issued.delivery)
    if issued.replaced:
        click.echo()
        tell.print_revoked(ca, issued.replaced)


def _print_handover(order: Order, delivery: Delivery) -> None:
    care = (
        "It is no secret" if order.public_key else "It holds a private key, so hand it over safely"
    )
    key = " --key key.pem" if order.public_key else ""
    url = "" if delivery.url else " --url URL"
    setup = f"mtlsgw setup {quoted(delivery.path.resolve().name)}{key}{url} --client claude-desktop"
    click.echo(f"\n{care}. {order.name} then runs:\n  {setup}")
