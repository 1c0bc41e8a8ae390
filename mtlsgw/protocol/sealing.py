"""The cryptography on values: sealing them, and signing calls.

Sealing is authenticated encryption, for values that leave the gateway's memory and must come back
unread and unchanged: session ids, request state, and records in the store.

A signature proves that the holder of a certificate's key made a certain call. Both use canonical
CBOR, so that equal values always give equal bytes.
"""

import base64
import hashlib
import os
from typing import Annotated, Any, Literal

import cbor2
import msgspec
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from cryptography.hazmat.primitives.hashes import SHA256

from mtlsgw.protocol.messages import Json, normalize_numbers

# A sealed value is this byte, then a nonce, then the AES-GCM-SIV ciphertext.
FORMAT = b"\x01"
NONCE_END = len(FORMAT) + 12

PURPOSE = "mtlsgw signed call"  # Signed too, so no other use of the key yields a valid call.
NONCE_BYTES = 16  # The shortest nonce of a signature.


def canonical(value: Any) -> bytes:
    """Encode a value as canonical CBOR, to seal, hash or sign it."""
    return cbor2.dumps(value, canonical=True)


# Sealing


class BrokenSeal(Exception):
    """The sealed bytes were changed, or were sealed with another key or another `bound_to`."""


class Sealer:
    """Seals values under one key, and opens them again. Opening raises BrokenSeal on failure.

    `bound_to` says what a value is for and whose it is. It is authenticated but not stored, and a
    value opens only with the same `bound_to`. So it cannot be reused in another context.
    """

    def __init__(self, key: bytes) -> None:
        self._cipher = AESGCMSIV(key)

    def seal(self, value: Any, bound_to: Any) -> bytes:
        nonce = os.urandom(NONCE_END - len(FORMAT))
        return FORMAT + nonce + self._cipher.encrypt(nonce, canonical(value), canonical(bound_to))

    def open(self, sealed: bytes, bound_to: Any) -> Any:
        if not sealed.startswith(FORMAT):
            raise BrokenSeal
        nonce, body = sealed[len(FORMAT) : NONCE_END], sealed[NONCE_END:]
        try:
            return cbor2.loads(self._cipher.decrypt(nonce, body, canonical(bound_to)))
        except (InvalidTag, ValueError):
            raise BrokenSeal from None

    def seal_text(self, value: Any, bound_to: Any) -> str:
        """As `seal`, in URL-safe base64."""
        return base64.urlsafe_b64encode(self.seal(value, bound_to)).decode()

    def open_text(self, text: str | bytes, bound_to: Any) -> Any:
        try:
            sealed = base64.b64decode(text, altchars=b"-_", validate=True)
        except ValueError:
            raise BrokenSeal from None
        return self.open(sealed, bound_to)


# Signed calls


class Signature(msgspec.Struct, frozen=True):
    """A caller's signature on a call, as `_meta` carries it. In JSON the bytes are base64."""

    version: Literal[1]
    time: Annotated[int, msgspec.Meta(ge=0, le=2**40)]  # Unix seconds.
    nonce: Annotated[bytes, msgspec.Meta(min_length=NONCE_BYTES, max_length=64)]
    value: Annotated[bytes, msgspec.Meta(max_length=2048)]


class Proof(Signature, frozen=True):
    """A signature as the audit log keeps it, with all that is needed to check it except the CA."""

    gateway: str | None
    tool: str
    digest: bytes
    certificates: list[bytes]  # DER, the caller's first.

    @property
    def statement(self) -> bytes:
        return statement(self.gateway, self.tool, self.time, self.nonce, self.digest)


def statement(gateway: str | None, tool: str, time: int, nonce: bytes, digest: bytes) -> bytes:
    """The bytes that a caller signs. `digest` comes from `arguments_digest`."""
    return canonical([PURPOSE, 1, gateway, tool, time, nonce, digest])


def arguments_digest(nonce: bytes, arguments: Json) -> bytes:
    """Hash a call's arguments. 1.0 is hashed as 1, since JSON libraries convert between them."""
    return hashlib.sha256(canonical([nonce, normalize_numbers(arguments)])).digest()


def sign(private_key: Any, signed: bytes) -> bytes:
    return bytes(private_key.sign(signed, *_scheme(private_key.public_key())))


def signature_matches(public_key: Any, signed: bytes, signature: bytes) -> bool:
    try:
        public_key.verify(signature, signed, *_scheme(public_key))
    except InvalidSignature:
        return False
    return True


def _scheme(public_key: object) -> tuple[object, ...]:
    """The signature algorithm for a key. A message names none, so it cannot pick a weaker one."""
    if isinstance(public_key, ec.EllipticCurvePublicKey):
        return (ec.ECDSA(SHA256()),)
    if isinstance(public_key, rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH), SHA256()
    return ()  # Ed25519 and Ed448.
