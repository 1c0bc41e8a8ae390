"""Issuing, and the two questions that come before it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from pki.ca.change import Change
from pki.ca.delivery import Delivery, folder_key
from pki.ca.keys import key_id, new_key
from pki.ca.ledger import Entry, Holder, Ledger
from pki.ca.reasons import SUPERSEDED
from pki.ca.revoking import find_named, revoke_entries
from pki.ca.signer import Profile, identity_profile, profile_of, subject_named
from pki.errors import UserError
from pki.extension import encode, read_grant
from pki.grant import Access, Grant, Kind, Selector, flag_names, selector_as_text
from pki.names import check_name

# Whether one grant allows all that another does. When in doubt, it does not.


def losses(old: Grant, new: Grant) -> list[str]:
    """What a holder of `old` could do that a holder of `new` could not, in words."""
    lost = _uncovered(old.allow, new.allow)
    lost += [f"{text} (now denied)" for text in _uncovered(new.deny, old.deny)]
    lost += [f"approving {text}" for text in _uncovered(old.approves, new.approves)]
    lost += [f"role {name}" for name in flag_names(old.roles & ~new.roles)]
    lost += _access_lost(old.access, new.access)
    # An attribute may confine as well as entitle, so any difference counts.
    lost += [
        f"{name}={value}" for name, value in old.attributes if (name, value) not in new.attributes
    ]
    had = dict(old.attributes)
    lost += [f"calls without {name}={value}" for name, value in new.attributes if name not in had]
    if new.gateways:
        others = [name for name in old.gateways if name not in new.gateways]
        lost += [f"gateway {name}" for name in others] if old.gateways else ["other gateways"]
    return lost


def is_same(one: Grant, other: Grant) -> bool:
    return not losses(one, other) and not losses(other, one)


def _access_lost(old: Access | None, new: Access | None) -> list[str]:
    if new is None:
        return []
    if old is None:
        return ["access without a ceiling"]
    return [f"{name} access" for name in flag_names(old & ~new)]


def _uncovered(selectors: Iterable[Selector], by: tuple[Selector, ...]) -> list[str]:
    exact = set(by)
    patterns = [selector for selector in by if "*" in selector.value]
    return [
        selector_as_text(selector)
        for selector in selectors
        if selector not in exact and not any(_covers(each, selector) for each in patterns)
    ]


def _covers(pattern: Selector, selector: Selector) -> bool:
    if pattern.kind is not Kind.TOOL:
        return selector.kind is pattern.kind  # Its only pattern is `*`.
    if pattern.value == "*/*":
        return selector.kind in (Kind.TOOL, Kind.TAG)
    if selector.kind is not Kind.TOOL or "/" not in selector.value:
        return False
    parts = zip(selector.value.split("/", 1), pattern.value.split("/", 1), strict=True)
    return all(fnmatchcase(text, _only_stars(glob)) for text, glob in parts)


def _only_stars(glob: str) -> str:
    return glob.replace("[", "[[]").replace("?", "[?]")


# Issuing, and the two questions that come before it.


class NameWasRevoked(UserError):
    def __init__(self, name: str) -> None:
        self.situation = (
            f"{name} was revoked before, and a name's home folders and secrets at the gateway go"
            " to whoever holds it next"
        )
        super().__init__(
            f"{self.situation}. If this is the same person, add --reuse-name; if not, choose"
            " another name"
        )


class WiderIsLive(UserError):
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
    """What the operator wants for one identity."""

    name: str
    grant: Grant
    lifetime: float
    delivery: Delivery | None  # None: only through renewed/, for a key that has a certificate.
    public_key: CertificatePublicKeyTypes | None = None  # None: the CA makes the key.
    reuse_name: bool = False
    replace_wider: bool | None = None  # None: not yet asked.

    def check(self) -> None:
        """What can be refused without the ledger or the CA's key."""
        check_name(self.name)
        encode(self.grant)
        if self.delivery:
            self.delivery.check(subject_named(self.name), self.public_key)


@dataclass(frozen=True)
class Issued:
    entry: Entry
    delivery: Delivery | None
    replaced: list[Entry] = field(default_factory=list)
    kept: list[Entry] = field(default_factory=list)  # Wider, and still in force.
    others: list[Entry] = field(default_factory=list)  # No wider, for other keys, and in force.


def issue_identity(change: Change, order: Order) -> Issued:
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
    """Raise any question that the order leaves open. Returns the wider certificates in force."""
    check_holder(ledger, Holder.IDENTITY, order.name, order.public_key)
    if ledger.is_retired(order.name) and not order.reuse_name:
        raise NameWasRevoked(order.name)
    wider = wider_than(order.grant, ledger.named(order.name), oid, now)
    if wider and order.replace_wider is None:
        lost = (text for entry in wider for text in losses(grant_of(entry, oid), order.grant))
        raise WiderIsLive(order.name, list(dict.fromkeys(lost)))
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
    """One name means one holder, so that `revoke NAME` takes neither less nor more than meant."""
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
    if former := ledger.holder_in_doubt(key):
        raise UserError(
            f"that key was revoked, as {former}'s, and may be in other hands; make a new one with"
            " `mtlsgw-ca request`"
        )
    for entry in ledger.with_key(key):
        if entry.name != name:
            raise UserError(f"that key belongs to {entry.name}; check that it is the right request")


def wider_than(grant: Grant, entries: list[Entry], oid: str, now: float) -> list[Entry]:
    return [e for e in entries if e.is_live(now) and losses(grant_of(e, oid), grant)]


def grant_of(entry: Entry, oid: str) -> Grant:
    return read_grant(entry.certificate, oid) or Grant()


# Renewal: the same name, grant and key, with new dates.


def current_of(entries: list[Entry], now: float) -> list[Entry]:
    """Of one name's certificates, the newest for each key in use.

    A key whose certificate ran out counts only if it is the last that the name was given: any
    other belongs to a machine that has been left behind.
    """
    live = [entry for entry in entries if entry.is_renewable and entry.is_live(now)]
    return live or [entry for entry in entries[-1:] if entry.is_renewable]


def renewable_of(ledger: Ledger, name: str, now: float) -> list[Entry]:
    entries = find_named(ledger, name)
    if entries[0].holder == Holder.CA:
        raise UserError(
            f"{name} is a CA, which is replaced rather than renewed; run"
            " `mtlsgw-ca init --dir NEW --parent DIR --replaces OLD`"
        )
    if current := current_of(entries, now):
        return current
    raise UserError(
        f"{name} is revoked, and a revoked certificate is never renewed; give it a new key with"
        " `mtlsgw-ca issue`"
    )


def due(ledger: Ledger, before: float, now: float) -> list[Entry]:
    """Only live ones: access that has lapsed comes back by name or not at all."""
    return [
        entry
        for entry in ledger.entries()
        if entry.holder != Holder.CA and entry.is_renewable and now <= entry.not_after <= before
    ]


def renew(
    change: Change, entry: Entry, lifetime: float | None = None, delivery: Delivery | None = None
) -> Issued:
    """For as long as the last time, unless told: eight hours must not turn into ninety days."""
    old = entry.certificate
    if delivery:
        delivery.check(old.subject, old.public_key())
    holder, lifetime = Holder(entry.holder), lifetime or entry.lifetime
    return issue_leaf(
        change, holder, entry.name, profile_of(old), lifetime, delivery, old.public_key()
    )


def held_in(folder: Path, entries: list[Entry]) -> Entry:
    """Which of a name's certificates is for the key in that folder."""
    if len(entries) == 1:
        return entries[0]
    key = folder_key(folder)
    for entry in entries:
        if entry.certificate.public_key() == key:
            return entry
    raise UserError(f"{entries[0].name} has several keys; name the folder of one with --out")
