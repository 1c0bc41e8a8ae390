"""Issuing and renewing certificates.

Two cases need the operator's decision, and raise an error until the order holds it: a name that was
revoked before, and a live certificate that is wider (allows more) than the new one.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from pki.ca.change import Change
from pki.ca.delivery import Delivery, folder_key
from pki.ca.grants import losses
from pki.ca.keys import key_id, new_key
from pki.ca.ledger import Entry, Holder, Ledger
from pki.ca.reasons import SUPERSEDED
from pki.ca.revoking import find_named, revoke_entries
from pki.ca.signer import Profile, identity_profile, profile_of, subject_named
from pki.errors import UserError
from pki.extension import encode, read_grant
from pki.grant import Grant
from pki.names import check_name


class NameWasRevoked(UserError):
    """The name was revoked before. Its next holder inherits its data at the gateway."""

    def __init__(self, name: str) -> None:
        self.situation = (
            f"{name} was revoked before, and a name's home folders and secrets at the gateway go"
            " to whoever holds it next"
        )
        super().__init__(
            f"{self.situation}. If this is the same person, add --reuse-name; if not, choose"
            " another name"
        )


class WiderGrantIsLive(UserError):
    """The name holds a live certificate that allows something the new one does not."""

    def __init__(self, name: str, lost: list[str]) -> None:
        self.situation = (
            f"{name} still holds a certificate that allows what this one does not:"
            f" {', '.join(lost)}"
        )
        super().__init__(
            f"{self.situation}. Add --replace to revoke it, or --keep to leave it in force"
        )


@dataclass(frozen=True, kw_only=True)
class Order:
    """One identity certificate to issue, with the operator's decisions about it."""

    name: str
    grant: Grant
    lifetime: float
    delivery: Delivery | None  # None: only to renewed/, for a key that is already certified.
    public_key: CertificatePublicKeyTypes | None = None  # None: the CA makes the key.
    reuse_name: bool = False
    replace_wider: bool | None = None  # Revoke wider certificates? None: not yet decided.

    def check(self) -> None:
        """Make the checks that need neither the ledger nor the CA's key."""
        check_name(self.name)
        encode(self.grant)
        if self.delivery:
            self.delivery.check(subject_named(self.name), self.public_key)


@dataclass(frozen=True)
class Issued:
    """A new certificate, and what became of the name's other live certificates."""

    entry: Entry
    delivery: Delivery | None
    replaced: list[Entry] = field(default_factory=list)  # Wider, and revoked.
    kept: list[Entry] = field(default_factory=list)  # Wider, and still in force.
    others: list[Entry] = field(default_factory=list)  # No wider, for other keys, and in force.


def issue_identity(change: Change, order: Order) -> Issued:
    """Check an order and issue it. Wider certificates are revoked or kept, as it says."""
    order.check()
    wider = check_order(change.ledger, change.folder.oid, order, change.now)
    profile = identity_profile(order.name, order.grant, change.folder.oid)
    issued = issue_leaf(
        change,
        Holder.IDENTITY,
        order.name,
        profile,
        order.lifetime,
        order.delivery,
        order.public_key,
    )
    change.ledger.reinstate(order.name)
    live = (e for e in change.ledger.named(order.name) if e.is_newest and e.is_live(change.now))
    others = [e for e in live if e.key_id != issued.entry.key_id and e not in wider]
    issued = replace(issued, others=others)
    if order.replace_wider:
        return replace(issued, replaced=revoke_entries(change, wider, SUPERSEDED))
    return replace(issued, kept=wider)


def check_order(ledger: Ledger, oid: str, order: Order, now: float) -> list[Entry]:
    """Check an order against the ledger, and return the name's wider live certificates.

    Raises NameWasRevoked or WiderGrantIsLive if the order lacks that decision.
    """
    check_holder(ledger, Holder.IDENTITY, order.name, order.public_key)
    if ledger.is_retired(order.name) and not order.reuse_name:
        raise NameWasRevoked(order.name)
    wider = wider_than(order.grant, ledger.named(order.name), oid, now)
    if wider and order.replace_wider is None:
        lost = (text for entry in wider for text in losses(grant_of(entry, oid), order.grant))
        raise WiderGrantIsLive(order.name, list(dict.fromkeys(lost)))
    return wider


def issue_leaf(
    change: Change,
    holder: Holder,
    name: str,
    profile: Profile,
    lifetime: float,
    delivery: Delivery | None,
    public_key: CertificatePublicKeyTypes | None,
) -> Issued:
    """Sign a leaf, with a new key if none is given, and queue its delivery. It checks no name."""
    key = None
    if public_key is None:
        key = new_key()
        public_key = key.public_key()
    entry = change.certify(holder, name, profile, public_key, lifetime)
    if delivery:
        write = partial(delivery.write, change.folder, entry.certificate, key)
        change.deliveries.append((entry, write))
    return Issued(entry, delivery)


def check_holder(
    ledger: Ledger, holder: Holder, name: str, key: CertificatePublicKeyTypes | None = None
) -> None:
    """Refuse a name that has another spelling or kind, and a key that is suspect or taken.

    One name then means one holder, so `revoke NAME` revokes exactly what is meant.
    """
    for entry in ledger.named(name)[:1]:
        if entry.name != name:
            raise UserError(
                f"this CA knows {name!r} as {entry.name!r}; spell it so, or use another"
            )
        if entry.holder != holder:
            raise UserError(f"{name!r} has a certificate of kind {entry.holder}; use another name")
    if key:
        _check_key(ledger, name, key_id(key))


def _check_key(ledger: Ledger, name: str, key: str) -> None:
    if former := ledger.suspect_key_owner(key):
        raise UserError(
            f"that key was revoked, as {former}'s, and may be in other hands; make a new one with"
            " `mtlsgw-ca request`"
        )
    for entry in ledger.with_key(key):
        if entry.name != name:
            raise UserError(f"that key belongs to {entry.name}; check that it is the right request")


def wider_than(grant: Grant, entries: list[Entry], oid: str, now: float) -> list[Entry]:
    """The live entries that allow something that `grant` does not."""
    return [e for e in entries if e.is_live(now) and losses(grant_of(e, oid), grant)]


def grant_of(entry: Entry, oid: str) -> Grant:
    return read_grant(entry.certificate, oid) or Grant()


# Renewal: the same name, grant and key, with new dates


def current_entries(entries: list[Entry], now: float) -> list[Entry]:
    """Of one name's certificates, the newest live one for each key.

    If there is none, the name's last certificate counts although it has expired, unless it is
    revoked. Other expired keys are taken to be on machines that are no longer used.
    """
    live = [entry for entry in entries if entry.is_renewable and entry.is_live(now)]
    return live or [entry for entry in entries[-1:] if entry.is_renewable]


def entries_to_renew(ledger: Ledger, name: str, now: float) -> list[Entry]:
    """The certificates that `renew NAME` renews. Raises UserError if there are none."""
    entries = find_named(ledger, name)
    if entries[0].holder == Holder.CA:
        raise UserError(
            f"{name} is a CA, which is replaced rather than renewed; run"
            " `mtlsgw-ca init --dir NEW --parent DIR --replaces OLD`"
        )
    if current := current_entries(entries, now):
        return current
    raise UserError(
        f"{name} is revoked, and a revoked certificate is never renewed; give it a new key with"
        " `mtlsgw-ca issue`"
    )


def due(ledger: Ledger, before: float, now: float) -> list[Entry]:
    """The live leaves that expire by `before`. An expired one is renewed only by name."""
    return [
        entry
        for entry in ledger.entries()
        if entry.holder != Holder.CA and entry.is_renewable and now <= entry.not_after <= before
    ]


def renew(
    change: Change, entry: Entry, lifetime: float | None = None, delivery: Delivery | None = None
) -> Issued:
    """Issue `entry` again with new dates.

    The lifetime stays the same unless one is given, so that 8 hours never turn into 90 days.
    """
    old = entry.certificate
    if delivery:
        delivery.check(old.subject, old.public_key())
    holder, lifetime = Holder(entry.holder), lifetime or entry.lifetime
    return issue_leaf(
        change, holder, entry.name, profile_of(old), lifetime, delivery, old.public_key()
    )


def entry_for_folder(folder: Path, entries: list[Entry]) -> Entry:
    """Which of a name's certificates is for the key in that folder."""
    if len(entries) == 1:
        return entries[0]
    key = folder_key(folder)
    for entry in entries:
        if entry.certificate.public_key() == key:
            return entry
    raise UserError(f"{entries[0].name} has several keys; name the folder of one with --out")
