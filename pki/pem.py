"""Reading certificates and CRLs: PEM or DER, alone or in bundles.

`load_*` take bytes and `read_*` a path. Each returns at least one item, or raises UserError.
"""

import base64
import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from pki.errors import UserError

T = TypeVar("T")
BEGIN = re.compile(rb"-----BEGIN ([A-Z0-9 ]{1,40})-----")
# A SEQUENCE with a long-form length. No text starts so, in ASCII or UTF-8.
DER_START = re.compile(rb"\x30[\x81-\x84]")


def load_certificates(data: bytes) -> list[x509.Certificate]:
    return _load(data, b"CERTIFICATE", "certificate", x509.load_der_x509_certificate)


def load_crls(data: bytes) -> list[x509.CertificateRevocationList]:
    return _load(data, b"X509 CRL", "CRL", x509.load_der_x509_crl)


def read_certificates(path: Path) -> list[x509.Certificate]:
    return _read(path, load_certificates)


def read_crls(path: Path) -> list[x509.CertificateRevocationList]:
    return _read(path, load_crls)


def _read(path: Path, load: Callable[[bytes], T]) -> T:
    try:
        return load(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _load(data: bytes, label: bytes, noun: str, parse: Callable[[bytes], T]) -> list[T]:
    """Parse every item of a bundle. One damaged item fails it all, so none is silently skipped."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError("it is saved as UTF-16; save it as UTF-8")
    parts = _der_parts(data) if DER_START.match(data) else _pem_parts(data, label)
    try:
        found = [parse(part) for part in parts]
    except (ValueError, x509.InvalidVersion):
        raise UserError(f"it is cut short, damaged or not a {noun}; copy it again") from None
    if not found:
        others = ", ".join(sorted({name.decode() for name in BEGIN.findall(data)}))
        instead = f", only {others}" if others else " in PEM or DER"
        raise UserError(f"it holds no {noun}{instead}; check that it is the right file")
    return found


def _der_parts(data: bytes) -> Iterator[bytes]:
    """Split DER values that follow one another, by the length in the header of each."""
    start = 0
    while DER_START.match(data, start):
        body = start + 2 + data[start + 1] - 0x80
        end = body + int.from_bytes(data[start + 2 : body])
        yield data[start:end]
        start = end
    if data[start:].strip():
        raise ValueError("trailing bytes")


def _pem_parts(data: bytes, label: bytes) -> Iterator[bytes]:
    begin, end = b"-----BEGIN %s-----" % label, b"-----END %s-----" % label
    before, *blocks = data.split(begin)
    if end in before:
        raise ValueError("a block has no first line")
    for block in blocks:
        body, _stray_text = block.split(end)
        yield base64.b64decode(body.translate(None, b" \t\r\n"), validate=True)


def as_pem(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)
