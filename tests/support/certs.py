"""Certificates and CRLs for tests: sound by default, and with one defect for each argument.

    ca = Issuer()
    alice = ca.issue("alice", tools=["search"])
    old = ca.issue("bob", starts=-2 * DAY, ends=-DAY)     # seconds from now
    path.write_bytes(ca.crl(alice))

They are built without `pki.ca`, so they also stand for the work of other CAs.
"""

import itertools
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from mtlsgw.protocol.refusals import Reason
from pki.extension import encode
from pki.grant import DEFAULT_OID, Grant, Kind, Selector

HOUR, DAY = 3600, 86400
CLIENT, SERVER = ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH
USUAL = object()


def new_key():
    return ec.generate_private_key(ec.SECP256R1())


def named(*common_names):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name) for name in common_names])


def key_usage(*granted):
    bits = "digital_signature content_commitment key_encipherment data_encipherment key_agreement"
    bits += " key_cert_sign crl_sign encipher_only decipher_only"
    return x509.KeyUsage(**{bit: bit in granted for bit in bits.split()})


def unknown_extension():
    return x509.UnrecognizedExtension(x509.ObjectIdentifier("2.999.1"), b"\x05\x00")


def _in(seconds):
    return datetime.fromtimestamp(time.time() + seconds, UTC).replace(tzinfo=None)


def _hash_for(key):
    return None if isinstance(key, ed25519.Ed25519PrivateKey) else hashes.SHA256()


@dataclass
class Holder:
    certificate: x509.Certificate
    key: object
    issuer: "Issuer | None"

    @property
    def der(self):
        return self.certificate.public_bytes(Encoding.DER)

    @property
    def pem(self):
        return self.certificate.public_bytes(Encoding.PEM)

    @property
    def serial(self):
        return f"{self.certificate.serial_number:x}"

    @property
    def lineage(self):
        """Itself, then each CA up to the root."""
        return [self, *(self.issuer.lineage if self.issuer else [])]

    def save(self, folder):
        """Write an identity folder, and return it."""
        folder.mkdir(parents=True, exist_ok=True)
        *chain, root = self.lineage
        (folder / "cert.pem").write_bytes(b"".join(holder.pem for holder in chain or [root]))
        (folder / "ca.pem").write_bytes(root.pem)
        (folder / "key.pem").touch(mode=0o600)
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / "key.pem").write_bytes(self.key.private_bytes(Encoding.PEM, *plain))
        return folder


def _certify(subject, key, issuer, *, starts, ends, critical, extensions, serial=None):
    signer = issuer.key if issuer else key
    builder = x509.CertificateBuilder(
        issuer_name=issuer.certificate.subject if issuer else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=serial or x509.random_serial_number(),
        not_valid_before=_in(starts),
        not_valid_after=_in(ends),
    )
    identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    return _extended(builder, critical, [*extensions, *identifiers]).sign(signer, _hash_for(signer))


def _extended(builder, critical, extensions):
    for is_critical, values in ((True, critical), (False, extensions)):
        for value in values:
            if value is not None:
                builder = builder.add_extension(value, is_critical)
    return builder


class Issuer(Holder):
    """A root, or with `parent` an intermediate."""

    def __init__(
        self,
        name="Test CA",
        parent=None,
        *,
        key=None,
        starts=-30 * DAY,
        ends=3650 * DAY,
        is_ca=True,
        path_length=None,
        usage=("key_cert_sign", "crl_sign"),
        critical=(),
        extensions=(),
    ):
        key = key or new_key()
        usual = [x509.BasicConstraints(is_ca, path_length), key_usage(*usage) if usage else None]
        options = {"critical": [*usual, *critical], "extensions": extensions}
        certificate = _certify(named(name), key, parent, starts=starts, ends=ends, **options)
        super().__init__(certificate, key, parent)
        self._crl_numbers = itertools.count(1)

    def issue(
        self,
        name="alice",
        *,
        tools=("echo",),
        grant=USUAL,  # A Grant, the extension's bytes, or None for no extension.
        oid=DEFAULT_OID,
        key=None,
        starts=-HOUR,
        ends=90 * DAY,
        serial=None,
        is_ca=False,
        usage=("digital_signature",),
        purposes=(CLIENT,),
        critical=(),
        extensions=(),
    ):
        if grant is USUAL:
            grant = Grant(allow=tuple(Selector(Kind.TOOL, tool) for tool in tools))
        if grant is not None:
            value = encode(grant) if isinstance(grant, Grant) else grant
            grant = x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), value)
        key = key or new_key()
        certificate = _certify(
            name if isinstance(name, x509.Name) else named(name),
            key,
            self,
            starts=starts,
            ends=ends,
            serial=serial,
            critical=[x509.BasicConstraints(is_ca, None), key_usage(*usage), *critical],
            extensions=[grant, x509.ExtendedKeyUsage(purposes) if purposes else None, *extensions],
        )
        return Holder(certificate, key, self)

    def issue_server(self, host="localhost", **defects):
        names = x509.SubjectAlternativeName([x509.DNSName(host)])
        return self.issue(host, grant=None, purposes=[SERVER], extensions=[names], **defects)

    def crl(
        self,
        *revoked,  # Holders, or serial numbers.
        number=USUAL,  # The next one; None for none.
        starts=-60,
        ends=180 * DAY,
        key=None,
        encoding=Encoding.PEM,
        critical=(),
        extensions=(),
        entry_critical=(),
        entry_extensions=(),
    ):
        number = next(self._crl_numbers) if number is USUAL else number
        serials = [r if isinstance(r, int) else r.certificate.serial_number for r in revoked]
        date = _in(starts)
        entries = (x509.RevokedCertificateBuilder(serial, date) for serial in serials)
        builder = x509.CertificateRevocationListBuilder(
            issuer_name=self.certificate.subject,
            last_update=date,
            next_update=_in(ends),
            revoked_certificates=[
                _extended(entry, entry_critical, entry_extensions).build() for entry in entries
            ],
        )
        numbered = [None if number is None else x509.CRLNumber(number), *extensions]
        key = key or self.key
        crl = _extended(builder, critical, numbered).sign(key, _hash_for(key))
        return crl.public_bytes(encoding)


# Client certificates with one defect each: how a trusted Issuer makes one, and why it is refused.
DEFECTS = {
    "foreign CA": (lambda ca: Issuer("Foreign CA").issue(), Reason.UNKNOWN_CA),
    "namesake CA": (lambda ca: Issuer().issue(), Reason.UNKNOWN_CA),
    "unlisted intermediate": (lambda ca: Issuer("Branch", ca).issue(), Reason.UNKNOWN_CA),
    "expired": (lambda ca: ca.issue(starts=-2 * DAY, ends=-DAY), Reason.EXPIRED),
    "not yet valid": (lambda ca: ca.issue(starts=DAY), Reason.NOT_YET_VALID),
    "RSA-1024": (lambda ca: ca.issue(key=rsa.generate_private_key(65537, 1024)), Reason.WEAK_KEY),
    "P-224": (lambda ca: ca.issue(key=ec.generate_private_key(ec.SECP224R1())), Reason.WEAK_KEY),
    "for servers": (lambda ca: ca.issue(purposes=[SERVER]), Reason.WRONG_USAGE),
    "no purpose": (lambda ca: ca.issue(purposes=None), Reason.WRONG_USAGE),
    "cannot sign": (lambda ca: ca.issue(usage=["key_agreement"]), Reason.WRONG_USAGE),
    "a CA": (lambda ca: ca.issue(is_ca=True), Reason.WRONG_USAGE),
    "no grant": (lambda ca: ca.issue(grant=None), Reason.NO_GRANT),
    "another OID": (lambda ca: ca.issue(oid="2.999.2"), Reason.NO_GRANT),
    "malformed grant": (lambda ca: ca.issue(grant=b"\x30\x03\x02\x01"), Reason.MALFORMED_GRANT),
    "newer grant": (lambda ca: ca.issue(grant=b"0\x05\x02\x01\x020\x00"), Reason.MALFORMED_GRANT),
    "another gateway": (lambda ca: ca.issue(grant=Grant(gateways=("x",))), Reason.WRONG_GATEWAY),
    "critical": (lambda ca: ca.issue(critical=[unknown_extension()]), Reason.BAD_CERTIFICATE),
    "two names": (lambda ca: ca.issue(named("alice", "root")), Reason.BAD_CERTIFICATE),
    "no name": (lambda ca: ca.issue(x509.Name.from_rfc4514_string("O=x")), Reason.BAD_CERTIFICATE),
    "path as name": (lambda ca: ca.issue("../alice"), Reason.BAD_CERTIFICATE),
    "line break in name": (lambda ca: ca.issue("alice\nbob"), Reason.BAD_CERTIFICATE),
}
