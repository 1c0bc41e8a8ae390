"""Certification paths, from a leaf through the configured CAs to a root (RFC 5280, section 6).

Only configured CAs are used, never the intermediates that a client sends: a resumed TLS session no
longer has those. Revocation is checked in pki.revocation.
"""

import functools
import hashlib
from collections.abc import Iterable

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from pki import verify
from pki.verify import FailureReason, Unverified, format_time, label

Chain = tuple[x509.Certificate, ...]  # The leaf first, a self-signed root last.
MAX_CA_DEPTH = 8
REPLACE_CA = "run `mtlsgw-ca init --dir NEW --replaces OLD`, add it to `trust.ca` and issue from it"


class Authorities:
    """The configured CAs that are usable, each with its paths to a root.

    `problems` has the reason for each certificate that was left out.
    """

    def __init__(self, certificates: Iterable[x509.Certificate]) -> None:
        self.problems: dict[x509.Certificate, str] = {}
        candidates = [c for c in dict.fromkeys(certificates) if self._is_usable(c)]
        self._chains: list[Chain] = [(c,) for c in candidates if _is_issued_by(c, c)]
        intermediates = [c for c in candidates if (c,) not in self._chains]
        for chain in self._chains:  # Breadth first: the list grows while it is read.
            self._chains += [(c, *chain) for c in intermediates if _may_extend(chain, c)]
        self.certificates = tuple(dict.fromkeys(chain[0] for chain in self._chains))
        for orphan in set(candidates) - set(self.certificates):
            self.problems[orphan] = (
                f"the CA {label(orphan.subject)} has no valid path to a root; "
                f"add the certificate of its issuer, {label(orphan.issuer)}"
            )

    def _is_usable(self, certificate: x509.Certificate) -> bool:
        """Check a CA's own certificate. If it fails, record why in `problems`."""
        name = "a certificate"
        try:
            with verify.parsing("it"):
                name = f"{label(certificate.subject)}, issued by {label(certificate.issuer)},"
                verify.check_authority(certificate)
                if not _is_issued_by(certificate, certificate):  # A root's signature is unused.
                    verify.check_signature_hash(certificate)
        except Unverified as error:
            self.problems[certificate] = f"{name} cannot be trusted: {error}"
        return certificate not in self.problems

    def chain_for(self, leaf: x509.Certificate, now: float) -> Chain:
        """Return a path for `leaf` that is valid at `now`, or raise Unverified.

        Of several paths, the one that expires last is chosen. CRLs are not checked here.
        """
        with verify.parsing("the certificate"):
            named = [chain for chain in self._chains if chain[0].subject == leaf.issuer]
            if named:
                verify.check_signature_hash(leaf)
            signed = [chain for chain in named if _is_issued_by(leaf, chain[0])]
            if not signed:
                raise unknown_issuer(leaf)
            verify.check_certificate(leaf)
            chain = (leaf, *max(signed, key=lambda chain: _rank(chain, now)))
            check_dates(chain, now)
        return chain


def unknown_issuer(certificate: x509.Certificate) -> Unverified:
    return Unverified(
        FailureReason.UNKNOWN_CA,
        f"the certificate is not signed by a CA that this gateway trusts; if its issuer "
        f"{label(certificate.issuer)} is the right one, add that CA's ca.pem to `trust.ca`",
    )


def validity(chain: Chain) -> tuple[float, float]:
    """The start and end of the period in which every certificate in the chain is valid."""
    return (
        max(certificate.not_valid_before_utc for certificate in chain).timestamp(),
        min(certificate.not_valid_after_utc for certificate in chain).timestamp(),
    )


def check_dates(chain: Chain, now: float) -> None:
    # From the root down, so that an expired CA is reported first: a new leaf would not help.
    for certificate in reversed(chain):
        start, end = validity((certificate,))
        if now < start:
            message = (
                f"{title(certificate)} is not valid before {format_time(start)}; check the clocks"
            )
            raise Unverified(FailureReason.NOT_YET_VALID, message)
        if now > end:
            remedy = "`mtlsgw-ca renew NAME` renews it" if certificate is chain[0] else REPLACE_CA
            raise Unverified(
                FailureReason.EXPIRED,
                f"{title(certificate)} expired {format_time(end)}; {remedy}",
            )


def title(certificate: x509.Certificate) -> str:
    """How messages name a certificate, as in `the CA "root"`."""
    kind = "the CA" if verify.is_authority(certificate) else "the certificate of"
    return f"{kind} {label(certificate.subject)}"


@functools.lru_cache(maxsize=256)
def holder_id(certificate: x509.Certificate) -> str:
    """A hash of subject and key. A renewal keeps it; the same name with another key does not."""
    return hashlib.sha256(certificate.subject.public_bytes() + key_bytes(certificate)).hexdigest()


def key_bytes(certificate: x509.Certificate) -> bytes:
    """The certificate's public key in DER."""
    return certificate.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def _rank(chain: Chain, now: float) -> tuple[bool, float]:
    """Sort key: paths that are valid now rank highest, then those that expire later."""
    start, end = validity(chain)
    return start <= now <= end, end


def _may_extend(chain: Chain, intermediate: x509.Certificate) -> bool:
    """Whether the chain's first CA issued `intermediate`, within every limit on path length."""
    if len(chain) == MAX_CA_DEPTH or intermediate in chain:
        return False
    for cas_beneath, authority in enumerate(chain, 1):
        constraints = authority.extensions.get_extension_for_class(x509.BasicConstraints).value
        if constraints.path_length is not None and cas_beneath > constraints.path_length:
            return False
    return _is_issued_by(intermediate, chain[0])


def _is_issued_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(authority)
    except (InvalidSignature, *verify.PARSE_ERRORS):
        return False
    return True
