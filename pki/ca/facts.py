"""Describing certificates, CRLs, requests and ledger entries as JSON. Files are untrusted input."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from pki.ca.delivery import zipped_certificate
from pki.ca.folder import CHAIN_FILE, CRL_FILE, LEDGER_FILE, CaFolder
from pki.ca.keys import key_id, read_request
from pki.ca.ledger import Entry, Holder
from pki.ca.revoking import reason_of
from pki.errors import UserError
from pki.extension import MalformedGrant, read_grant
from pki.grant import grant_as_json
from pki.identity_folder import CERT_FILE
from pki.names import common_name
from pki.pem import load_certificates, load_crls, read_certificates, read_crls
from pki.verify import find_extension, is_authority, parsing

Facts = dict[str, Any]
Signed = x509.Certificate | x509.CertificateRevocationList | x509.CertificateSigningRequest


def iso(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


def entry_facts(entry: Entry, oid: str, now: float) -> Facts:
    grant = read_grant(entry.certificate, oid)
    return {
        "name": entry.name,
        "kind": entry.holder,
        "serial": entry.serial,
        "status": entry.status(now),
        "issued_at": iso(entry.issued_at),
        "not_after": iso(entry.not_after),
        "revoked_at": entry.revoked_at and iso(entry.revoked_at),
        "reason": entry.reason,
        "key_id": entry.key_id,
        "grant": grant and grant_as_json(grant),
    }


def read_signed(path: Path) -> list[Signed]:
    """Every certificate, CRL or request in a file, an identity's zip, or a folder.

    The folder may be an identity's or a CA's.
    """
    if (path / LEDGER_FILE).exists():
        return [*read_certificates(path / CHAIN_FILE), *read_crls(path / CRL_FILE)]
    if path.is_dir():
        return [*read_certificates(path / CERT_FILE)]
    data = zipped_certificate(path) if path.suffix == ".zip" else path.read_bytes()
    if b"CERTIFICATE REQUEST-----" in data:
        return [read_request(path)]
    labelled = ((b"CERTIFICATE-----", load_certificates), (b"X509 CRL-----", load_crls))
    try:
        found: list[Signed] = [x for label, load in labelled if label in data for x in load(data)]
        return found or _unlabelled(path, data)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _unlabelled(path: Path, data: bytes) -> list[Signed]:
    with suppress(UserError):
        return [*load_crls(data)]
    with suppress(UserError):
        return [read_request(path)]
    return [*load_certificates(data)]


def facts_of(signed: Signed, oid: str, ca: CaFolder | None, now: float) -> Facts:
    """Describe one item. If `ca` issued it, a certificate's status comes from that ledger."""
    with parsing("it"):
        if isinstance(signed, x509.CertificateRevocationList):
            return _crl_facts(signed, now)
        if isinstance(signed, x509.CertificateSigningRequest):
            return _request_facts(signed)
        facts = _certificate_facts(signed, now) | _grant_facts(signed, oid)
        return facts | _ledger_status(signed, ca, now)


def _certificate_facts(certificate: x509.Certificate, now: float) -> Facts:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    names = find_extension(certificate, x509.SubjectAlternativeName) or ()
    return {
        "kind": _holder(certificate),
        "name": common_name(certificate.subject),
        "serial": f"{certificate.serial_number:x}",
        "issuer": common_name(certificate.issuer),
        "status": _status_by_dates(start, end, now),
        "not_before": iso(start.timestamp()),
        "not_after": iso(end.timestamp()),
        "hosts": [str(n.value) for n in names if isinstance(n, x509.DNSName | x509.IPAddress)],
        "key": _key_kind(certificate.public_key()),
        "key_id": key_id(certificate.public_key()),
        "fingerprint": certificate.fingerprint(hashes.SHA256()).hex(),
    }


def _holder(certificate: x509.Certificate) -> Holder:
    if is_authority(certificate):
        return Holder.CA
    purposes = list(find_extension(certificate, x509.ExtendedKeyUsage) or ())
    return Holder.SERVER if purposes == [x509.OID_SERVER_AUTH] else Holder.IDENTITY


def _grant_facts(certificate: x509.Certificate, oid: str) -> Facts:
    try:
        grant = read_grant(certificate, oid)
    except MalformedGrant as error:
        return {"grant": None, "problem": f"it grants nothing: {error}"}
    if grant is None and _holder(certificate) is Holder.IDENTITY:
        problem = f"it grants nothing: it has no extension {oid}; if its CA uses another, add --oid"
        return {"grant": None, "problem": problem}
    return {"grant": grant and grant_as_json(grant)}


def _ledger_status(certificate: x509.Certificate, ca: CaFolder | None, now: float) -> Facts:
    """The status in the CA's ledger, which knows of revocation. Empty if it is not there."""
    if ca:
        with ca.reading() as ledger:
            for entry in ledger.with_key(key_id(certificate.public_key())):
                if entry.certificate == certificate:
                    return {"status": entry.status(now), "reason": entry.reason}
    return {}


def _crl_facts(crl: x509.CertificateRevocationList, now: float) -> Facts:
    number = find_extension(crl, x509.CRLNumber)
    return {
        "kind": "crl",
        "issuer": common_name(crl.issuer),
        "number": number and number.crl_number,
        "status": _status_by_dates(crl.last_update_utc, crl.next_update_utc, now),
        "not_before": iso(crl.last_update_utc.timestamp()),
        "not_after": crl.next_update_utc and iso(crl.next_update_utc.timestamp()),
        "revoked": [_listed_facts(listed) for listed in crl],
    }


def _listed_facts(listed: x509.RevokedCertificate) -> Facts:
    return {
        "serial": f"{listed.serial_number:x}",
        "revoked_at": iso(listed.revocation_date_utc.timestamp()),
        "reason": reason_of(listed),
    }


def _request_facts(request: x509.CertificateSigningRequest) -> Facts:
    return {
        "kind": "request",
        "name": common_name(request.subject),
        "status": "well signed" if request.is_signature_valid else "badly signed",
        "key": _key_kind(request.public_key()),
        "key_id": key_id(request.public_key()),
    }


def _status_by_dates(start: datetime, end: datetime | None, now: float) -> str:
    if now < start.timestamp():
        return "not yet valid"
    return "expired" if end and now > end.timestamp() else "within its dates"


def _key_kind(key: PublicKeyTypes) -> str:
    if isinstance(key, ec.EllipticCurvePublicKey):
        return f"ECDSA {key.curve.name}"
    if isinstance(key, rsa.RSAPublicKey):
        return f"RSA {key.key_size}"
    return type(key).__name__.removesuffix("PublicKey")
