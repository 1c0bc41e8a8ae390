"""Verifying CRLs, ordering them, and checking a path against them (RFC 5280, 5 and 6.3).

`verify_crl` turns a signed, complete CRL into `Revocations`. A path passes if no CRL lists any of
its certificates (`check_not_revoked`) and each CA has a current CRL (`check_crls_current`). Both
take the known CRLs by the `holder_id` of their CA.
"""

import bisect
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.x509.oid import CRLEntryExtensionOID, ExtensionOID

from pki import verify
from pki.chains import Chain, holder_id, title
from pki.errors import UserError
from pki.verify import SERIAL_BYTES, FailureReason, Unverified, format_time, label

# How far ahead a CRL may be dated. Other CAs do not backdate, and their revocations must count even
# if our clock lags a little.
CLOCK_SKEW_SECONDS = 300
RENEW_CRL = "run `mtlsgw-ca crl`, then `mtlsgw publish CA_DIR` or copy crl.pem to `trust.crl`"
REPLACE_CRL = "replace it with a new one from `mtlsgw-ca crl`"

# Extensions that mark a partial CRL. A certificate may be revoked without being listed in one.
PARTIAL = {
    ExtensionOID.DELTA_CRL_INDICATOR: "a delta CRL",
    ExtensionOID.FRESHEST_CRL: "only the base for delta CRLs",
    ExtensionOID.ISSUING_DISTRIBUTION_POINT: "scoped by an issuing distribution point",
    CRLEntryExtensionOID.CERTIFICATE_ISSUER: "an indirect CRL",
}
SIGNING_KEYS = (
    rsa.RSAPublicKey,
    ec.EllipticCurvePublicKey,
    ed25519.Ed25519PublicKey,
    ed448.Ed448PublicKey,
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Revocations:
    """What a verified CRL says."""

    issuer: str  # The CA's `holder_id`.
    issuer_label: str
    number: int | None  # Plain `openssl ca` leaves it out.
    this_update: float
    next_update: float
    digest: bytes
    # Sorted, SERIAL_BYTES each. A million take 20 MB, and give the garbage collector no work.
    serials: bytes = field(repr=False)

    @property
    def count(self) -> int:
        return len(self.serials) // SERIAL_BYTES

    def lists(self, serial: int) -> bool:
        """Whether the serial is revoked, by binary search."""
        wanted = serial.to_bytes(SERIAL_BYTES)
        return self._at(bisect.bisect_left(range(self.count), wanted, key=self._at)) == wanted

    def lead_over(self, other: "Revocations") -> float:
        """Positive if this CRL is the later one: by CRL number (5.2.3), or else by date."""
        if self.number is None or other.number is None:
            return self.this_update - other.this_update
        return self.number - other.number

    def supersedes(self, other: "Revocations") -> bool:
        """Whether this CRL may replace `other`, which is from the same CA."""
        if lead := self.lead_over(other):
            return lead > 0
        # A tie, as with two from the same second. This one wins only if it is later or longer, and
        # lists all that the other does.
        ours = self._entries()  # Both are sorted, so one pass over each is enough.
        return (self.this_update, self.count) > (other.this_update, other.count) and all(
            entry in ours for entry in other._entries()
        )

    def check_date(self, now: float) -> None:
        """Refuse a CRL that is dated in the future."""
        if self.this_update > now + CLOCK_SKEW_SECONDS:
            raise UserError(
                f"the CRL of {self.issuer_label} is dated in the future, "
                f"{format_time(self.this_update)}; set the clocks right, then {REPLACE_CRL}"
            )

    def _at(self, index: int) -> bytes:
        return self.serials[index * SERIAL_BYTES : (index + 1) * SERIAL_BYTES]

    def _entries(self) -> Iterator[bytes]:
        return map(self._at, range(self.count))


def verify_crl(
    crl: x509.CertificateRevocationList, authorities: Iterable[x509.Certificate]
) -> Revocations:
    """Check a CRL's signature and extensions, but not its dates. Raises UserError.

    `authorities` must have passed `check_authority`, which checks that they may sign CRLs.
    """
    with verify.parsing("a CRL"):
        try:
            verify.check_signature_hash(crl)
            issuer = _signer(crl, authorities)
            _check_extensions(crl.extensions)
            if crl.next_update_utc is None:
                raise UserError("it has no nextUpdate, so it would never go stale; give it one")
            serials = b"".join(sorted(set(_serials(crl))))
        except UserError as error:
            raise UserError(f"the CRL of {label(crl.issuer)} is refused: {error}") from None
        number = verify.find_extension(crl, x509.CRLNumber)
        return Revocations(
            issuer=holder_id(issuer),
            issuer_label=label(issuer.subject),
            number=number.crl_number if number else None,
            this_update=crl.last_update_utc.timestamp(),
            next_update=crl.next_update_utc.timestamp(),
            digest=hashlib.sha256(crl.tbs_certlist_bytes).digest(),
            serials=serials,
        )


def check_not_revoked(chain: Chain, known: Mapping[str, Revocations]) -> None:
    """Raise Unverified if any certificate in the chain is revoked.

    A stale CRL still counts. The root is looked up in its own CRL, so it can revoke itself.
    """
    for certificate, issuer in zip(chain, (*chain[1:], chain[-1]), strict=True):
        revocations = known.get(holder_id(issuer))
        if revocations and revocations.lists(certificate.serial_number):
            raise Unverified(
                FailureReason.REVOKED,
                f"{title(certificate)} (serial {certificate.serial_number:x}) is revoked; "
                f"ask for a new certificate, which `mtlsgw-ca issue` makes",
            )


def check_crls_current(chain: Chain, known: Mapping[str, Revocations], now: float) -> float:
    """Require a current CRL from each CA in the chain. Returns when the first one expires."""
    until = math.inf
    for authority in chain[1:]:
        crl = known.get(holder_id(authority))
        if crl is None:
            raise Unverified(FailureReason.CRL_MISSING, missing_crl_message(authority))
        if now > crl.next_update:
            message = f"the CRL of {title(authority)} expired {format_time(crl.next_update)}"
            raise Unverified(FailureReason.CRL_STALE, f"{message}; {RENEW_CRL}")
        until = min(until, crl.next_update)
    return until


def missing_crl_message(authority: x509.Certificate) -> str:
    """The message for a CA whose CRL is missing."""
    return f"the gateway has no CRL of {title(authority)}, and refuses all it issued; {RENEW_CRL}"


def _signer(
    crl: x509.CertificateRevocationList, authorities: Iterable[x509.Certificate]
) -> x509.Certificate:
    same_name = [authority for authority in authorities if authority.subject == crl.issuer]
    if not same_name:
        raise UserError("that CA is not in `trust.ca`; add it there, or leave its CRL out")
    for authority in same_name:
        key = authority.public_key()
        if isinstance(key, SIGNING_KEYS) and crl.is_signature_valid(key):
            return authority
    raise UserError(f"it is not signed by the trusted CA of that name; {REPLACE_CRL}")


def _check_extensions(extensions: x509.Extensions) -> None:
    for extension in extensions:
        if kind := PARTIAL.get(extension.oid):
            raise UserError(f"it is {kind}; have the CA issue one complete CRL")
        if extension.critical:
            oid = extension.oid.dotted_string
            raise UserError(f"it has the critical extension {oid}; have it issued without")


def _serials(crl: x509.CertificateRevocationList) -> Iterator[bytes]:
    """Every listed serial, whatever its reason or date. A certificate on hold is revoked too."""
    limit = 256**SERIAL_BYTES
    for entry in crl:
        _check_extensions(entry.extensions)
        if 0 <= (serial := entry.serial_number) < limit:  # check_certificate refuses any other.
            yield serial.to_bytes(SERIAL_BYTES)
