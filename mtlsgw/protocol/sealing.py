"""A caller's signature on a call: what is signed, and how."""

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

from mtlsgw.protocol.messages import Json

# Values that leave the gateway's memory and must come back unread and unchanged.

FORMAT = b"\x01"
NONCE_END = len(FORMAT) + 12


class BrokenSeal(Exception):
    """The bytes were changed, or were sealed under another key or to something else."""


def canonical(value: Any) -> bytes:
    """The one byte form of a value, for whatever is sealed, hashed or signed."""
    return cbor2.dumps(value, canonical=True)


class Sealer:
    """Authenticated encryption. A value opens only with the `bound_to` that sealed it."""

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
        return base64.urlsafe_b64encode(self.seal(value, bound_to)).decode()

    def open_text(self, text: str | bytes, bound_to: Any) -> Any:
        try:
            sealed = base64.b64decode(text, altchars=b"-_", validate=True)
        except ValueError:
            raise BrokenSeal from None
        return self.open(sealed, bound_to)


# A caller's signature on a call: what is signed, and how.

PURPOSE = "mtlsgw signed call"  # So that nothing else signed with this key can pass for a call.
NONCE_BYTES = 16


class Signature(msgspec.Struct, frozen=True):
    """As `_meta` carries it. JSON has the bytes in base64."""

    version: Literal[1]
    time: Annotated[int, msgspec.Meta(ge=0, le=2**40)]  # Unix seconds.
    nonce: Annotated[bytes, msgspec.Meta(min_length=NONCE_BYTES, max_length=64)]
    value: Annotated[bytes, msgspec.Meta(max_length=2048)]


class Proof(Signature, frozen=True):
    """As the audit log keeps it: all that checking it takes, but the CA."""

    gateway: str | None
    tool: str
    digest: bytes
    certificates: list[bytes]  # DER, the caller's first.

    @property
    def statement(self) -> bytes:
        return statement(self.gateway, self.tool, self.time, self.nonce, self.digest)


def statement(gateway: str | None, tool: str, time: int, nonce: bytes, digest: bytes) -> bytes:
    return canonical([PURPOSE, 1, gateway, tool, time, nonce, digest])


def arguments_digest(nonce: bytes, arguments: Json) -> bytes:
    return hashlib.sha256(canonical([nonce, _whole_numbers(arguments)])).digest()


def _whole_numbers(value: Any) -> Any:
    """JSON libraries turn 1.0 into 1 and back, so both are signed as 1."""
    if isinstance(value, dict):
        return {name: _whole_numbers(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def sign(private_key: Any, signed: bytes) -> bytes:
    return bytes(private_key.sign(signed, *_scheme(private_key.public_key())))


def signature_matches(public_key: Any, signed: bytes, signature: bytes) -> bool:
    try:
        public_key.verify(signature, signed, *_scheme(public_key))
    except InvalidSignature:
        return False
    return True


def _scheme(public_key: object) -> tuple[object, ...]:
    """The key decides, so a message has no algorithm to lie about."""
    if isinstance(public_key, ec.EllipticCurvePublicKey):
        return (ec.ECDSA(SHA256()),)
    if isinstance(public_key, rsa.RSAPublicKey):
        return padding.PSS(padding.MGF1(SHA256()), padding.PSS.DIGEST_LENGTH), SHA256()
    return ()  # Ed25519 and Ed448.
