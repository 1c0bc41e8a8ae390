"""Accepting what `mtlsgw publish` uploads: CRLs and renewed certificates.

All of it is public, and is verified against the trusted CAs before it is used.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from io import BytesIO
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.identity.blocks import record_renewal
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.crl_reader import read_crls
from mtlsgw.identity.crl_store import PUBLISHED
from mtlsgw.identity.crls import Crls
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store import typed
from mtlsgw.store.records import Transaction
from pki import verify
from pki.errors import UserError
from pki.pem import load_certificates
from pki.revocation import Revocations

RENEWALS = "renewal_v1"  # "KEY/SERIAL": the certificate's DER, until it expires.


@dataclass
class PublishReport:
    """What became of each item in one upload."""

    crls: list[dict[str, Any]] = field(default_factory=list)
    renewals: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # Valid, but of no use here.
    errors: list[str] = field(default_factory=list)

    def conclude(self) -> dict[str, Any]:
        """Return the report as JSON, or raise Refused if any item was bad.

        The good items are in force either way, so a bad one never delays a revocation.
        """
        if self.errors:
            taken = f"{len(self.crls)} CRLs and {len(self.renewals)} renewals"
            rest = f"The rest is in force: {taken}." if self.crls or self.renewals else ""
            message = f"Not published: {'. Also, '.join(self.errors[:5])}. {rest}"
            raise Refused(Reason.BAD_REQUEST, message.strip())
        return {"crls": self.crls, "renewals": self.renewals, "skipped": self.skipped}

    def add_crl(self, crl: Revocations) -> None:
        number = None if crl.number is None else str(crl.number)  # Too long for a JSON number.
        self.crls.append(
            {"issuer": crl.issuer_label[1:-1], "number": number, "revoked": crl.count}
            | {"this_update": _iso(crl.this_update), "next_update": _iso(crl.next_update)}
        )

    def add_renewal(self, caller: Caller) -> None:
        self.renewals.append(
            {"name": caller.name, "serial": caller.serial, "not_after": _iso(caller.not_after)}
        )

    def add_refused(self, leaf: x509.Certificate, refusal: Refused) -> None:
        """A certificate that fails verification is an error. Any other is only skipped."""
        text = f"the certificate with serial {leaf.serial_number:x}: {refusal.message.rstrip('.')}"
        is_foreign = refusal.reason in (Reason.UNKNOWN_CA, Reason.BAD_CERTIFICATE)
        (self.errors if is_foreign else self.skipped).append(text)


async def publish_crls(data: bytes, crls: Crls, report: PublishReport) -> None:
    """Verify the uploaded CRLs, put the newer ones in force, and save them."""
    try:
        verified, problems = await read_crls(BytesIO(data), crls.authorities)
    except OSError as error:
        message = "The gateway could not read the CRLs; its log says why. Try again."
        raise Refused(Reason.INTERNAL_ERROR, message, detail=str(error)) from None
    report.errors += [f"the upload of CRLs: {problem}" for problem in problems]
    older = []
    for crl in verified:
        try:
            crl.check_date(time.time())
        except UserError as error:
            report.errors.append(str(error))
            continue
        if await crls.current.update(crl, PUBLISHED):
            report.add_crl(crl)
        else:
            older.append(crls.describe_older(crl))
    # An older CRL is an error only if none was accepted: beside its own CRL, an intermediate's
    # folder may hold an old copy of its parent's.
    (report.skipped if report.crls else report.errors).extend(older)
    await crls.current.sync()


def read_leaves(data: bytes, report: PublishReport) -> list[x509.Certificate]:
    """Parse the uploaded certificates, leaving out CAs and duplicates. They are not verified."""
    try:
        with verify.parsing("one of them"):
            certificates = dict.fromkeys(load_certificates(data))
            return [c for c in certificates if not verify.is_authority(c)]
    except UserError as error:
        report.errors.append(f"the upload of certificates: {error}")
        return []


def save_renewals(records: Transaction, renewals: Iterable[Caller]) -> None:
    """Store verified renewals for their holders to fetch. Hold the lock `blocks.SEEN`."""
    for renewal in renewals:
        der = renewal.chain[0].public_bytes(Encoding.DER)
        records.put(RENEWALS, f"{renewal.key_id}/{renewal.serial}", der, renewal.not_after)
        record_renewal(records, renewal)


def saved_renewals(records: Transaction, caller: Caller) -> list[bytes]:
    """The DER of each stored certificate with this caller's name and key."""
    return list(typed.scan(records, RENEWALS, f"{caller.key_id}/", bytes, b"").values())


def recency(caller: Caller) -> tuple[datetime, datetime]:
    """A sort key by which the newest certificate comes last."""
    return caller.chain[0].not_valid_before_utc, caller.chain[0].not_valid_after_utc


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
