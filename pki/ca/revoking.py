"""Revoking by name, by serial, or from a CRL that is newer than a restored ledger.

Revoking a holder also retires its name and, for some reasons, marks its keys as suspect. Revoking
one certificate as superseded does neither.
"""

import difflib
import re
from collections.abc import Iterable

from cryptography import x509

from pki.ca.change import Change
from pki.ca.folder import crl_number
from pki.ca.ledger import Entry, Ledger, Revocation
from pki.ca.reasons import REASONS, SUPERSEDED, SUSPECT_KEY_REASONS, UNSPECIFIED
from pki.errors import UserError
from pki.names import MIN_START_DIGITS, check_text

REASON_OF_CODE = {code: reason for reason, code in REASONS.items()}


def find_named(ledger: Ledger, name: str) -> list[Entry]:
    """A name's certificates, oldest first. Raises UserError if there are none."""
    check_text(name, "the name")
    if entries := ledger.named(name):
        return entries
    close = difflib.get_close_matches(name, ledger.names(), n=1)
    hint = f"did you mean {close[0]!r}?" if close else "`mtlsgw-ca list` shows every name"
    raise UserError(f"this CA has issued no certificate to {name!r}; {hint}")


def find_serial(ledger: Ledger, serial: str) -> Entry:
    """The one certificate whose serial starts with these digits. Raises UserError."""
    if len(serial) < MIN_START_DIGITS:
        raise UserError(f"give at least the first {MIN_START_DIGITS} digits of the serial")
    found = ledger.with_serial(serial)
    if len(found) > 1:
        raise UserError(f"{len(found)} serials start with {serial}; give more digits")
    if not found:
        raise UserError(
            f"the ledger has no certificate with serial {serial}; `mtlsgw-ca list --all` shows"
            " them all. If it is newer than a restored backup, give the whole serial and --unlisted"
        )
    return found[0]


def revoke_name(change: Change, name: str, reason: str) -> list[Entry]:
    """Revoke all that the name could use or renew. Returns the newly revoked entries."""
    entries = find_named(change.ledger, name)
    return _revoke_holder(change, entries, reason)


def revoke_serial(change: Change, serial: str, reason: str) -> list[Entry]:
    """Revoke a certificate and, unless it is only superseded, the others for its key.

    Renewals are public, so whoever has the key could use any of them.
    """
    entry = find_serial(change.ledger, serial)
    if reason == SUPERSEDED:
        return _supersede(change, entry)
    return _revoke_holder(change, change.ledger.with_key(entry.key_id), reason)


def revoke_unlisted(change: Change, serial: str, reason: str) -> None:
    """Revoke a serial that the ledger lacks, because it was issued after a restored backup."""
    if not re.fullmatch(r"[4-7][0-9a-f]{39}", serial):
        raise UserError(f"{serial} is not a whole serial of this CA, which has 40 hex digits")
    if change.ledger.with_serial(serial):
        raise UserError(f"the ledger does have serial {serial}; leave out --unlisted")
    change.ledger.revoke(Revocation(serial, change.now, reason, None))


def revoke_entries(change: Change, entries: Iterable[Entry], reason: str) -> list[Entry]:
    """Revoke exactly these entries, and return those that were not revoked before."""
    return [
        entry
        for entry in entries
        if change.ledger.revoke(Revocation(entry.serial, change.now, reason, entry.not_after))
    ]


def adopt(change: Change, crl: x509.CertificateRevocationList) -> int:
    """Add the revocations in one of this CA's CRLs to the ledger. Returns how many were new."""
    if not change.folder.signed(crl):
        raise UserError(f"that CRL was not signed by the CA in {change.folder.path}")
    change.ledger.set(crl_number=max(crl_number(crl), change.ledger.setting("crl_number")))
    return sum(_adopt_entry(change, listed) for listed in crl)


def reason_of(listed: x509.RevokedCertificate) -> str:
    """A CRL entry's reason, in our spelling if we have one."""
    codes = [e.value.reason.value for e in listed.extensions if isinstance(e.value, x509.CRLReason)]
    return REASON_OF_CODE.get(codes[0], codes[0]) if codes else UNSPECIFIED


def _adopt_entry(change: Change, listed: x509.RevokedCertificate) -> bool:
    serial = f"{listed.serial_number:x}"
    reason = reason_of(listed) if reason_of(listed) in REASONS else UNSPECIFIED
    known = [entry for entry in change.ledger.with_serial(serial) if entry.serial == serial]
    not_after = known[0].not_after if known else None
    is_new = change.ledger.revoke(Revocation(serial, change.now, reason, not_after))
    if is_new and reason != SUPERSEDED:
        change.ledger.retire(entry.name for entry in known)
    _mark_suspect(change, known, reason)
    return is_new


def _supersede(change: Change, entry: Entry) -> list[Entry]:
    """Revoke one certificate. The key's latest live one is then watched and renewed instead."""
    revoked = revoke_entries(change, [entry], SUPERSEDED)
    if live := [each for each in change.ledger.with_key(entry.key_id) if each.is_live(change.now)]:
        change.ledger.mark_newest(live[-1])
    return revoked


def _revoke_holder(change: Change, entries: list[Entry], reason: str) -> list[Entry]:
    # An expired certificate counts while it could still be renewed.
    in_force = [entry for entry in entries if entry.is_live(change.now) or entry.is_renewable]
    revoked = revoke_entries(change, in_force, reason)
    change.ledger.retire(entry.name for entry in revoked)
    _mark_suspect(change, entries, reason)
    return revoked


def _mark_suspect(change: Change, entries: list[Entry], reason: str) -> None:
    if reason in SUSPECT_KEY_REASONS:
        change.ledger.mark_suspect({entry.key_id: entry.name for entry in entries})
