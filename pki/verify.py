"""Checks on a single certificate, and the reasons for which verification fails.

Each `check_*` raises Unverified. Call them inside `parsing`, which does so for malformed fields.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, ExtensionOID, NameOID

from pki.errors import UserError
from pki.names import printable

E = TypeVar("E", bound=x509.ExtensionType)

MIN_RSA_BITS = 2048
CURVES = (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)
MIN_HASH_BYTES = 32
SERIAL_BYTES = 20  # RFC 5280, 4.1.2.2.

MAY_BE_CRITICAL = {
    ExtensionOID.BASIC_CONSTRAINTS,
    ExtensionOID.KEY_USAGE,
    ExtensionOID.EXTENDED_KEY_USAGE,
    ExtensionOID.SUBJECT_ALTERNATIVE_NAME,
    ExtensionOID.CERTIFICATE_POLICIES,  # Any policy will do, so there is nothing to enforce.
}
# Extensions that restrict a CA, and that we do not implement. They are refused even when not
# critical, since ignoring one would trust the CA for more than its issuer meant.
UNENFORCED = {
    ExtensionOID.NAME_CONSTRAINTS: "name constraints",
    ExtensionOID.POLICY_CONSTRAINTS: "policy constraints",
    ExtensionOID.POLICY_MAPPINGS: "policy mappings",
    ExtensionOID.INHIBIT_ANY_POLICY: "inhibitAnyPolicy",
}
PARSE_ERRORS = (
    ValueError,
    TypeError,
    KeyError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


class FailureReason(enum.StrEnum):
    """Why verification failed. Each value is also one of the gateway's refusal reasons."""

    UNKNOWN_CA = "unknown_ca"
    BAD_CERTIFICATE = "bad_certificate"
    WEAK_KEY = "weak_key"
    WRONG_USAGE = "wrong_usage"
    EXPIRED = "expired"
    NOT_YET_VALID = "not_yet_valid"
    REVOKED = "revoked"
    CRL_STALE = "crl_stale"
    CRL_MISSING = "crl_missing"


class Unverified(UserError):
    """A certificate or its chain failed verification, for the reason in `fault`."""

    def __init__(self, fault: FailureReason, message: str) -> None:
        super().__init__(message)
        self.fault = fault


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turn a parse error in the block into Unverified.

    cryptography parses most fields only when they are read, so any read may fail.
    """
    try:
        yield
    except PARSE_ERRORS as error:
        message = f"{what} is malformed ({printable(str(error)):.120}); have it issued again"
        raise Unverified(FailureReason.BAD_CERTIFICATE, message) from None


def check_key_strength(public_key: PublicKeyTypes) -> None:
    match public_key:
        case ed25519.Ed25519PublicKey() | ed448.Ed448PublicKey():
            return
        case ec.EllipticCurvePublicKey() if isinstance(public_key.curve, CURVES):
            return
        case rsa.RSAPublicKey() if public_key.key_size >= MIN_RSA_BITS:
            return
    raise Unverified(
        FailureReason.WEAK_KEY,
        f"the key is too weak or of an unsupported kind; use P-256, P-384, P-521, Ed25519, Ed448 "
        f"or RSA of {MIN_RSA_BITS} bits or more (`mtlsgw-ca request NAME` makes one)",
    )


def check_signature_hash(signed: x509.Certificate | x509.CertificateRevocationList) -> None:
    algorithm = signed.signature_hash_algorithm  # None for EdDSA, which brings its own.
    if algorithm and algorithm.digest_size < MIN_HASH_BYTES:
        message = f"it is signed with {algorithm.name}; have it signed with SHA-256 or better"
        raise Unverified(FailureReason.WEAK_KEY, message)


def check_certificate(certificate: x509.Certificate) -> None:
    """The checks for CAs and leaves alike: key strength, serial number and extensions."""
    check_key_strength(certificate.public_key())
    if not 0 <= certificate.serial_number < 256**SERIAL_BYTES:
        raise ValueError("the serial number is out of range")
    for extension in certificate.extensions:
        if feature := UNENFORCED.get(extension.oid):
            message = f"it has {feature}, which mtlsgw does not enforce; use a CA without them"
            raise Unverified(FailureReason.BAD_CERTIFICATE, message)
        if extension.critical and extension.oid not in MAY_BE_CRITICAL:
            message = f"its extension {extension.oid.dotted_string} is critical; unmark it"
            raise Unverified(FailureReason.BAD_CERTIFICATE, message)


def check_authority(certificate: x509.Certificate) -> None:
    """Require a CA that may sign client certificates and CRLs."""
    check_certificate(certificate)
    if not is_authority(certificate):
        message = "it is not a CA's certificate; use the ca.pem that `mtlsgw-ca init` wrote"
        raise Unverified(FailureReason.WRONG_USAGE, message)
    usage = find_extension(certificate, x509.KeyUsage)
    if usage and not (usage.key_cert_sign and usage.crl_sign):
        message = "its key usage lacks keyCertSign or cRLSign; have it issued with both"
        raise Unverified(FailureReason.WRONG_USAGE, message)
    purposes = find_extension(certificate, x509.ExtendedKeyUsage)
    if purposes is not None and ExtendedKeyUsageOID.CLIENT_AUTH not in purposes:
        message = "its extended key usage lacks clientAuth; use a CA that may issue for clients"
        raise Unverified(FailureReason.WRONG_USAGE, message)


def check_client_usage(leaf: x509.Certificate) -> None:
    """Require a leaf that may authenticate a TLS client."""
    usage = find_extension(leaf, x509.KeyUsage)
    purposes = find_extension(leaf, x509.ExtendedKeyUsage) or ()
    if is_authority(leaf):
        problem = "it is a CA's"
    elif ExtendedKeyUsageOID.CLIENT_AUTH not in purposes:
        problem = "its extended key usage lacks clientAuth"
    elif usage and not usage.digital_signature:
        problem = "its key usage lacks digitalSignature"
    else:
        return
    message = f"this is not a client's certificate: {problem}; `mtlsgw-ca issue NAME` makes one"
    raise Unverified(FailureReason.WRONG_USAGE, message)


def is_authority(certificate: x509.Certificate) -> bool:
    constraints = find_extension(certificate, x509.BasicConstraints)
    return bool(constraints and constraints.ca)


def find_extension(
    signed: x509.Certificate | x509.CertificateRevocationList, kind: type[E]
) -> E | None:
    return next((e.value for e in signed.extensions if isinstance(e.value, kind)), None)


def label(name: x509.Name) -> str:
    """A subject or an issuer in quotes: short, and safe to show even if it is untrusted."""
    common_names = name.get_attributes_for_oid(NameOID.COMMON_NAME)
    text = str(common_names[-1].value) if common_names else name.rfc4514_string()
    return f'"{printable(text):.80}"'


def format_time(seconds: float) -> str:
    """A Unix time as messages show it."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
