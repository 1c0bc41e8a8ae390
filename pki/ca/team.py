"""The team file, people.yaml: reading it, and making the ledger match it.

`plan` compares the file with the ledger and changes nothing; `apply_plan` carries the plan out. A
second run finds nothing to do. Someone who is missing from the file is reported, never revoked.
"""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from pki import yaml_tree
from pki.ca.addresses import check_url
from pki.ca.change import Change
from pki.ca.delivery import folder_key
from pki.ca.grants import GRANT_WORDS, is_same, losses, parse_grant
from pki.ca.issuing import Issued, Order, check_holder, grant_of, issue_identity, wider_than
from pki.ca.keys import key_id, requested_key
from pki.ca.ledger import Entry, Holder, Ledger
from pki.ca.reasons import SUPERSEDED
from pki.ca.revoking import revoke_entries
from pki.durations import parse_lifetime
from pki.errors import UserError
from pki.grant import Grant, grant_as_text
from pki.names import as_file_name, check_name, normalize_name
from pki.yaml_tree import FatalError, LineError, Mapping, Node, Scalar, as_items, is_blank, is_null

TOP_KEYS = ("people", "url", "groups")  # `groups` is only a place for YAML anchors.
PERSON_KEYS = (*GRANT_WORDS, "days", "valid-for", "csr", "url")


@dataclass(frozen=True)
class Person:
    """What one identity is to hold. `public_key` is None if the CA is to make the key."""

    name: str
    grant: Grant
    lifetime: float | None = None
    url: str | None = None
    public_key: CertificatePublicKeyTypes | None = None


def read_team(path: Path) -> list[Person]:
    """Read and check a team file. Raises UserError, which names the line."""
    errors: list[LineError] = []
    try:
        tree = yaml_tree.read_tree(path.read_bytes(), errors, yaml_tree.Dialect())
        if is_blank(tree):
            raise UserError(f"{path} is empty; list the team under `people:`")
        if not errors:
            return _people(tree, path.parent)
    except FatalError as fatal:
        errors.append(fatal.error)
    raise UserError("\n".join(f"{path}, line {line}: {text}" for line, text in sorted(errors)))


def _people(document: Node, folder: Path) -> list[Person]:
    top = _mapping(document, TOP_KEYS)
    if "people" not in top:
        raise FatalError(document.line, "list the team under `people:`")
    shared = {"url": top["url"]} if "url" in top else {}
    people: dict[str, Person] = {}
    for name, node in _mapping(top["people"]).items():
        try:
            person = _person(normalize_name(name), shared | _mapping(node, PERSON_KEYS), folder)
            first = people.setdefault(as_file_name(person.name).casefold(), person)
            if first is not person:
                raise UserError(f"the name is too like {first.name!r}; change one of them")
        except UserError as error:
            raise FatalError(node.line, f"{name!r}: {error}") from None
    return list(people.values())


def _person(name: str, fields: dict[str, Node], folder: Path) -> Person:
    check_name(name)
    single = {key: _text(node) for key, node in fields.items() if key not in GRANT_WORDS}
    if "url" in single:
        check_url(single["url"])
    return Person(
        name=name,
        grant=_grant({word: node for word, node in fields.items() if word in GRANT_WORDS}),
        lifetime=parse_lifetime(single.get("days"), single.get("valid-for")),
        url=single.get("url"),
        public_key=requested_key(folder / single["csr"]) if "csr" in single else None,
    )


def _grant(words: dict[str, Node]) -> Grant:
    # When `attr` is a mapping, its values are not split at commas.
    pairs = _mapping(words.pop("attr")) if isinstance(words.get("attr"), Mapping) else {}
    texts = {word: _texts(word, node) for word, node in words.items()}
    return parse_grant(texts, [(name, _text(value)) for name, value in pairs.items()])


def _mapping(node: Node, known: Sequence[str] = ()) -> dict[str, Node]:
    if not isinstance(node, Mapping):
        message = "expected `key: value` lines here, as in `alice: {tools: [a, b]}`"
        raise FatalError(node.line, message)
    for key, entry in node.entries.items():
        if known and key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}"
            raise FatalError(entry.line, f"unknown key {key!r}; {hint}")
    return {key: entry.value for key, entry in node.entries.items()}


def _texts(word: str, node: Node) -> list[str]:
    texts = [_text(item) for item in as_items(node)]
    if word in ("access", "gateway") and texts in ([], [""]):
        message = f"an empty {word} could mean all or none; fill it or leave it out"
        raise FatalError(node.line, message)
    return texts


def _text(node: Node) -> str:
    if not isinstance(node, Scalar):
        message = "expected one value here; a tag is written tag:NAME, with no space"
        raise FatalError(node.line, message)
    return "" if is_null(node) else node.text.strip()


# Making the ledger match the file


@dataclass(frozen=True)
class Step:
    """What the plan does for one name."""

    name: str
    action: str  # issue, change, unchanged or skip
    detail: str
    orders: list[Order] = field(default_factory=list)
    wider: list[Entry] = field(default_factory=list)  # Live, and allowing more than the file does.


def plan(ledger: Ledger, oid: str, orders: list[Order], now: float) -> list[Step]:
    """One step for each order, then one for each live identity that has no order."""
    steps = [_step(ledger, oid, order, now) for order in orders]
    for order in (order for step in steps for order in step.orders):
        order.check()
        check_holder(ledger, Holder.IDENTITY, order.name, order.public_key)
    listed = {order.name for order in orders}
    holders = {e.name for e in ledger.entries() if e.holder == Holder.IDENTITY and e.is_live(now)}
    absent = "not in the file, but still in force; `mtlsgw-ca revoke` ends that"
    return steps + [Step(name, "skip", absent) for name in sorted(holders - listed)]


def apply_plan(change: Change, steps: list[Step], replace_wider: bool) -> list[Issued]:
    """Issue the steps' orders and, with `replace_wider`, revoke their wider certificates."""
    orders = [replace(order, replace_wider=False) for step in steps for order in step.orders]
    issued = [issue_identity(change, order) for order in orders]
    if replace_wider:
        revoke_entries(change, (entry for step in steps for entry in step.wider), SUPERSEDED)
    return issued


def _step(ledger: Ledger, oid: str, wanted: Order, now: float) -> Step:
    check_holder(ledger, Holder.IDENTITY, wanted.name)
    entries = ledger.named(wanted.name)
    delivered = [entry for entry in entries if _was_delivered(entry, wanted)]
    current = [entry for entry in delivered if entry.is_renewable and entry.is_live(now)]
    wider = wider_than(wanted.grant, entries, oid, now)
    changes = [
        _for_same_key(wanted, e) for e in current if not is_same(grant_of(e, oid), wanted.grant)
    ]
    wanted_key = key_id(wanted.public_key) if wanted.public_key else None
    has_new_key = wanted_key is not None and all(e.key_id != wanted_key for e in delivered)
    if current and not has_new_key:  # The holder keeps its keys; at most the grant changes.
        action = "change" if changes else "unchanged"
        detail = _difference(wanted, current, wider, oid)
        if wider and not changes:
            detail += ", once --replace revokes the older certificate or it expires"
        return Step(wanted.name, action, detail, changes, wider)
    if ledger.is_retired(wanted.name) and not wanted.reuse_name:
        return Step(wanted.name, "skip", "was revoked; --reuse-name issues the name again")
    if delivered and delivered[-1].is_renewable and not has_new_key:
        return Step(wanted.name, "skip", "has expired; `mtlsgw-ca renew` brings it back")
    assert wanted.delivery
    detail = f"to {wanted.delivery.path}: {grant_as_text(wanted.grant)}"
    return Step(wanted.name, "issue", detail, [wanted, *changes], wider)


def _was_delivered(entry: Entry, wanted: Order) -> bool:
    """False only if a run died between recording the certificate and writing its files."""
    if entry.is_delivered or entry.revoked_at or not wanted.delivery:
        return True
    return wanted.delivery.holds(entry.certificate)


def _for_same_key(wanted: Order, entry: Entry) -> Order:
    """The order, but for the key of an existing certificate."""
    key = entry.certificate.public_key()
    delivery = wanted.delivery
    if delivery and (delivery.as_zip or folder_key(delivery.out) != key):
        delivery = None  # The key is not there, so the certificate goes to renewed/ only.
    # The name has a live certificate, so this is the same holder and the name may be reused.
    return replace(wanted, public_key=key, delivery=delivery, reuse_name=True)


def _difference(wanted: Order, current: list[Entry], wider: list[Entry], oid: str) -> str:
    gained = dict.fromkeys(t for e in current for t in losses(wanted.grant, grant_of(e, oid)))
    lost = dict.fromkeys(t for e in wider for t in losses(grant_of(e, oid), wanted.grant))
    parts = (("gains", gained), ("is to lose", lost))
    return "; ".join(f"{verb} {', '.join(texts)}" for verb, texts in parts if texts)
