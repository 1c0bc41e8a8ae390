"""The store's copy of each CA's newest CRL.

A CRL's header is kept apart from its serials, so comparing CRLs is cheap. Hold the lock HEADERS.

A damaged copy is rebuilt from the CRL in force, unless what is left of it shows that this would
undo a revocation. Then the CA's CRL counts as *lost*, until one that is new enough arrives.
"""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping
from io import BytesIO
from typing import Any

import msgspec

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store import typed
from mtlsgw.store.records import Transaction
from pki.revocation import Revocations
from pki.verify import SERIAL_BYTES

log = logging.getLogger(__name__)

HEADERS, SERIALS = "crl", "crl_serials"  # Kinds in the store.
FORMAT = 1
PART_BYTES = 2**18  # Serials are saved in parts, since the store copies a value several times.
PUBLISHED = "mtlsgw publish"  # The origin of an uploaded CRL.

Sourced = tuple[Revocations, str]  # A CRL and its origin.


class _CrlHeader(msgspec.Struct):
    format: int
    origin: str
    parts: int
    crl: Revocations  # Without its serials. It may be compared, but must never be put in force.


class _Damaged(Exception):
    def __init__(self, header: _CrlHeader | None) -> None:
        self.header = header


def reconcile(
    records: Transaction, issuers: Iterable[str], ours: Mapping[str, Sourced], lost: Collection[str]
) -> tuple[list[Sourced], set[str]]:
    """Save those of our CRLs that are newer. `lost` is what the call before this one returned.

    Returns the stored CRLs to put in force, and the issuers whose CRL is lost.
    """
    taken, still_lost = [], set()
    for issuer in issuers:
        try:
            if issuer in lost and (header := _header(records, issuer)):
                _load(records, header)
            if theirs := _reconcile(records, issuer, ours.get(issuer)):
                taken.append(theirs)
        except _Damaged as damaged:
            if issuer in ours and _replaces(records, ours[issuer], damaged.header):
                log.warning("the store's copy of a CRL was damaged, and is rebuilt")
                _save(records, *ours[issuer])
            else:
                still_lost.add(issuer)
    return taken, still_lost


def keep_newer(records: Transaction, other: Transaction) -> bool:
    """Take each CRL that is newer in another store. Return whether all of those could be read."""
    whole = True
    for (issuer,) in other.execute("SELECT key FROM records WHERE kind = ?", (HEADERS,)):
        try:
            if header := _header(other, issuer):
                reconcile(records, [issuer], {issuer: (_load(other, header), header.origin)}, ())
        except _Damaged:
            whole = False
    return whole


def _reconcile(records: Transaction, issuer: str, held: Sourced | None) -> Sourced | None:
    header, (ours, origin) = _header(records, issuer), held or (None, "")
    if ours and (not header or ours.lead_over(header.crl) > 0):
        _save(records, ours, origin)
    elif ours and header and ours.digest == header.crl.digest:
        if header.origin == PUBLISHED:
            return ours, PUBLISHED
        if origin == PUBLISHED:
            _save_header(records, ours, origin, header.parts)
    elif header:
        theirs = _load(records, header)
        if not ours or theirs.supersedes(ours):
            return theirs, header.origin
        if ours.supersedes(theirs):
            _save(records, ours, origin)
    return None


def _replaces(records: Transaction, held: Sourced, damaged: _CrlHeader | None) -> bool:
    """Whether our CRL is as new as the damaged one, as far as that can be told."""
    ours, origin = held
    if damaged:
        return ours.digest == damaged.crl.digest or ours.lead_over(damaged.crl) > 0
    parts = (typed.read(records, SERIALS, key, bytes, b"") for key in _parts(records, ours))
    left = b"".join(filter(None, parts))
    serials = (left[at : at + SERIAL_BYTES] for at in range(0, len(left), SERIAL_BYTES))
    return origin == PUBLISHED or all(ours.lists(int.from_bytes(each)) for each in serials)


def _parts(records: Transaction, crl: Revocations) -> list[str]:
    rows = records.execute("SELECT key FROM records WHERE kind = ?", (SERIALS,))
    keys = [key for (key,) in rows if key.startswith(f"{crl.issuer}/")]
    return sorted(keys, key=lambda key: (len(key), key))


def _save(records: Transaction, crl: Revocations, origin: str) -> None:
    for key in _parts(records, crl):
        records.delete(SERIALS, key)
    starts = range(0, len(crl.serials), PART_BYTES)
    for part, start in enumerate(starts):
        records.put(SERIALS, f"{crl.issuer}/{part}", crl.serials[start : start + PART_BYTES])
    _save_header(records, crl, origin, len(starts))


def _save_header(records: Transaction, crl: Revocations, origin: str, parts: int) -> None:
    fields = dataclasses.asdict(crl) | {"serials": b""}
    header = {"format": FORMAT, "origin": origin, "parts": parts, "crl": fields}
    records.put(HEADERS, crl.issuer, header)


def _header(records: Transaction, issuer: str) -> _CrlHeader | None:
    if (fields := typed.read(records, HEADERS, issuer, dict[str, Any], {})) is None:
        return None
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        detail = "a newer mtlsgw wrote the CRL there; upgrade this gateway"
        raise Refused(Reason.STORE_UNAVAILABLE, "The gateway cannot read its store.", detail=detail)
    try:
        return msgspec.convert(fields, _CrlHeader)
    except msgspec.ValidationError:
        raise _Damaged(None) from None


def _load(records: Transaction, header: _CrlHeader) -> Revocations:
    table = BytesIO()
    for number in range(header.parts):
        if not (part := typed.read(records, SERIALS, f"{header.crl.issuer}/{number}", bytes, b"")):
            raise _Damaged(header)
        table.write(part)
    if table.tell() % SERIAL_BYTES:
        raise _Damaged(header)
    return dataclasses.replace(header.crl, serials=table.getvalue())
