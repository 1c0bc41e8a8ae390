"""Building and signing certificates and CRLs (RFC 5280)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pki import extension
from pki.ca.ledger import Revocation
from pki.ca.reasons import REASONS, UNSPECIFIED
from pki.durations import BACKDATE_SECONDS
from pki.grant import Grant
from pki.names import MAX_NAME_BYTES

CRITICAL = (x509.BasicConstraints, x509.KeyUsage)
KEY_IDENTIFIERS = (x509.SubjectKeyIdentifier, x509.AuthorityKeyIdentifier)


@dataclass(frozen=True)
class Profile:
    """The part of a certificate that depends on neither its key, its issuer nor its dates."""

    subject: x509.Name
    extensions: Sequence[x509.ExtensionType]


def ca_profile(name: str) -> Profile:
    constraints = x509.BasicConstraints(ca=True, path_length=None)
    return Profile(subject_named(name), [constraints, _key_usage(is_ca=True)])


def identity_profile(name: str, grant: Grant, oid: str) -> Profile:
    subject = subject_named(name)
    allowed = x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), extension.encode(grant))
    # Some verifiers require an alternative name. This kind fits any name, and claims no host or
    # mailbox.
    usual = _leaf_extensions(ExtendedKeyUsageOID.CLIENT_AUTH, [x509.DirectoryName(subject)])
    return Profile(subject, [*usual, allowed])


def server_profile(hosts: Sequence[x509.GeneralName]) -> Profile:
    first = str(hosts[0].value)
    subject = subject_named(first if len(first) <= MAX_NAME_BYTES else "mtlsgw gateway")
    return Profile(subject, _leaf_extensions(ExtendedKeyUsageOID.SERVER_AUTH, hosts))


def profile_of(certificate: x509.Certificate) -> Profile:
    """The profile of an existing certificate, for renewing it."""
    values = [each.value for each in certificate.extensions]
    return Profile(certificate.subject, [v for v in values if not isinstance(v, KEY_IDENTIFIERS)])


def subject_named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


@dataclass(frozen=True)
class Signer:
    """A CA's key and name. It signs what it is given, and records nothing."""

    key: ec.EllipticCurvePrivateKey
    subject: x509.Name

    def certify(
        self, profile: Profile, public_key: CertificatePublicKeyTypes, now: int, not_after: int
    ) -> x509.Certificate:
        builder = x509.CertificateBuilder(
            issuer_name=self.subject,
            subject_name=profile.subject,
            public_key=public_key,
            serial_number=x509.random_serial_number() | 1 << 158,  # Always 40 hex digits.
            not_valid_before=_naive_utc(now - BACKDATE_SECONDS),
            not_valid_after=_naive_utc(not_after),
        )
        identifiers = (x509.SubjectKeyIdentifier.from_public_key(public_key), self._identifier())
        for value in (*profile.extensions, *identifiers):
            builder = builder.add_extension(value, critical=isinstance(value, CRITICAL))
        return builder.sign(self.key, hashes.SHA256())

    def crl(
        self, revocations: Iterable[Revocation], number: int, this_update: int, next_update: int
    ) -> x509.CertificateRevocationList:
        builder = x509.CertificateRevocationListBuilder(
            issuer_name=self.subject,
            last_update=_naive_utc(this_update),
            next_update=_naive_utc(next_update),
            # Adding them one by one would copy the list each time.
            revoked_certificates=[_crl_entry(revocation) for revocation in revocations],
        )
        for value in (self._identifier(), x509.CRLNumber(number)):
            builder = builder.add_extension(value, critical=False)
        return builder.sign(self.key, hashes.SHA256())

    def _identifier(self) -> x509.AuthorityKeyIdentifier:
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())


def _leaf_extensions(
    purpose: x509.ObjectIdentifier, names: Sequence[x509.GeneralName]
) -> list[x509.ExtensionType]:
    return [
        x509.BasicConstraints(ca=False, path_length=None),
        _key_usage(is_ca=False),
        x509.ExtendedKeyUsage([purpose]),
        x509.SubjectAlternativeName(names),
    ]


def _key_usage(*, is_ca: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


@cache
def _reason_extensions(reason: str) -> list[x509.Extension[x509.ExtensionType]]:
    if reason == UNSPECIFIED:
        return []  # RFC 5280 (5.3.1) prefers no code to this one.
    code = x509.CRLReason(x509.ReasonFlags(REASONS[reason]))
    return [x509.Extension(code.oid, False, code)]


def _crl_entry(revocation: Revocation) -> x509.RevokedCertificate:
    # Backdated like the CRL itself, so that no entry is later than the list that holds it.
    date = _naive_utc(revocation.revoked_at - BACKDATE_SECONDS)
    extensions = _reason_extensions(revocation.reason)
    return x509.RevokedCertificateBuilder(int(revocation.serial, 16), date, extensions).build()


def _naive_utc(seconds: int) -> datetime:
    """A Unix time as cryptography's builders take it: UTC, without a zone."""
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)
