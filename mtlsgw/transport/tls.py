"""The server side of TLS 1.3: its configuration, and the handshake.

OpenSSL verifies the client's chain during the handshake. When that fails, this module works out
the reason and the name in the rejected certificate, so that the operator can see who was refused.
"""

import ssl
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import Certificate

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.transport.wire import Wire
from pki.errors import UserError
from pki.pem import as_pem, read_certificates

HANDSHAKE_RECORD, CERTIFICATE_MESSAGE = 22, 11
LONGEST_NAME = 64

# The keys are OpenSSL's X509_V_ERR_ numbers.
VERIFY_REASONS = {
    **dict.fromkeys((2, 18, 19, 20, 21, 27), Reason.UNKNOWN_CA),
    9: Reason.NOT_YET_VALID,
    10: Reason.EXPIRED,
    26: Reason.WRONG_USAGE,
    **dict.fromkeys((66, 67, 68), Reason.WEAK_KEY),
}
VERIFY_MESSAGES = {
    Reason.UNKNOWN_CA: "the client's certificate is not from a CA in trust.ca",
    Reason.NOT_YET_VALID: "the client's certificate, or its CA's, is not valid yet; check clocks",
    Reason.EXPIRED: "the client's certificate, or its CA's, has expired",
    Reason.WRONG_USAGE: "the client's certificate is not for client authentication",
    Reason.WEAK_KEY: "the client's certificate, or its CA's, has too weak a key or signature",
    Reason.BAD_CERTIFICATE: "the client's certificate does not verify",
}
HANDSHAKE_MESSAGES = {
    "HTTP_REQUEST": "the client spoke plain HTTP; its URL must begin with https://",
    "UNSUPPORTED_PROTOCOL": "the client does not offer TLS 1.3",
    "TLSV1_ALERT_UNKNOWN_CA": "the client does not trust the gateway's CA; give it ca.pem",
    "SSLV3_ALERT_BAD_CERTIFICATE": "the client refused the gateway's certificate; check the host",
    "SSLV3_ALERT_CERTIFICATE_EXPIRED": "the client says that the gateway's certificate has expired",
}


def server_context(
    cert: Path, key: Path, authorities: Sequence[Certificate] | None
) -> ssl.SSLContext:
    """Build a context that requires a client certificate from one of `authorities`.

    If `authorities` is None, clients are not asked for a certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols(["h2", "http/1.1"])
    context.num_tickets = 0  # No resumption: every connection proves that it holds its key.
    _present(context, cert, key)
    if authorities is not None:
        _require_certificate(context, authorities)
    return context


def _require_certificate(context: ssl.SSLContext, authorities: Sequence[Certificate]) -> None:
    if not authorities:
        raise UserError("trust.ca holds no certificate; name the CA's ca.pem there")
    context.verify_mode = ssl.CERT_REQUIRED
    # Python's default flags differ by version. A trusted CA need not be a root.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(
        cadata=b"".join(authority.public_bytes(Encoding.DER) for authority in authorities)
    )


def _present(context: ssl.SSLContext, cert: Path, key: Path) -> None:
    def refuse_to_prompt() -> NoReturn:
        raise UserError(
            f"the TLS key {key} has a passphrase, which a daemon cannot ask for; "
            "save it without one (openssl pkey), readable only by the gateway"
        )

    # `ssl` loads only files of clean PEM, and the operator's may be DER or have a BOM.
    chain = as_pem(read_certificates(cert))
    with tempfile.NamedTemporaryFile(buffering=0) as clean:
        clean.write(chain)
        try:
            context.load_cert_chain(clean.name, key, refuse_to_prompt)
        except ssl.SSLError as error:
            raise UserError(_why_unusable(error, cert, key)) from None
        except OSError as error:
            raise UserError(f"cannot read the TLS key {key}: {error.strerror}") from None


def _why_unusable(error: ssl.SSLError, cert: Path, key: Path) -> str:
    remedy = "`mtlsgw-ca issue-server` makes a pair"
    if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return f"the TLS key {key} does not belong to the first certificate in {cert}; {remedy}"
    if error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
        return f"the certificate {cert} has too weak a key or signature; {remedy}"
    return f"the TLS key {key} is not a private key in PEM; convert it (openssl pkey), or {remedy}"


class TlsHandshake:
    """One TLS handshake. It keeps the certificate that the client sent, even if that is refused."""

    def __init__(self) -> None:
        self.begun = False  # Stays False for a port scan, which is not audited.
        self._certificates = b""

    async def perform(self, wire: Wire, context: ssl.SSLContext) -> None:
        """Complete the handshake, or raise Refused. The caller must then flush the TLS alert."""
        await wire.feed_handshake()
        self.begun = True
        try:
            while not self._step(wire, context):
                await wire.flushed()
                await wire.feed_handshake()
        except ssl.SSLError as error:
            raise _refusal(error) from None

    @property
    def claimed_name(self) -> str | None:
        """The common name in the client's certificate: not verified, but safe to log."""
        # RFC 8446, 4.4.2: type, length, an empty context, the list's length, then the leaf's.
        length = int.from_bytes(self._certificates[8:11])
        try:
            leaf = x509.load_der_x509_certificate(self._certificates[11 : 11 + length])
            name = str(leaf.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)[0].value)
        except Exception:  # cryptography raises many kinds of error for untrusted bytes.
            return None
        return "".join(c if c.isprintable() else "?" for c in name[:LONGEST_NAME])

    def _step(self, wire: Wire, context: Any) -> bool:
        """Advance the handshake with the bytes received so far. Return True when it is done."""
        # `ssl` shows a refused certificate only to its message callback. The context is shared,
        # so the callback is set only for this step, during which no other task runs.
        context._msg_callback = self._capture_certificates
        try:
            tls = wire.tls or wire.start_tls(context)
            tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            context._msg_callback = None
        # This removes the callback from the connection, where it would slow every record.
        tls.context = context
        return True

    def _capture_certificates(
        self, _tls: object, direction: str, _version: int, record: int, message: int, data: bytes
    ) -> None:
        if (direction, record, message) == ("read", HANDSHAKE_RECORD, CERTIFICATE_MESSAGE):
            self._certificates = data


def _refusal(error: ssl.SSLError) -> Refused:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = VERIFY_REASONS.get(error.verify_code, Reason.BAD_CERTIFICATE)
        return Refused(reason, VERIFY_MESSAGES[reason], detail=error.verify_message)
    if error.reason == "PEER_DID_NOT_RETURN_A_CERTIFICATE":
        return Refused(Reason.NO_CERTIFICATE, "the client sent no certificate")
    message = HANDSHAKE_MESSAGES.get(error.reason, "the TLS handshake failed")
    return Refused(Reason.HANDSHAKE_FAILED, message, detail=error.reason)
