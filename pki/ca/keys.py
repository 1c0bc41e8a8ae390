"""Making keys and certificate requests, and encoding them.

A request (CSR) lets a key stay on its holder's machine.

cryptography's own PKCS#8 encryption is fixed at 2,048 rounds, so we build that structure ourselves
(RFC 5958, section 3; RFC 8018, appendix A). OpenSSL and cryptography both read it.
"""

import base64
import hashlib
import os
import textwrap
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat import asn1
from cryptography.hazmat.primitives import ciphers, hashes, padding, serialization
from cryptography.hazmat.primitives.asymmetric import ec, types
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from pki.ca.signer import subject_named
from pki.errors import UserError
from pki.files import replace_file, write_new_key
from pki.identity_folder import KEY_FILE, REQUEST_FILE
from pki.names import check_name
from pki.verify import check_key_strength

KDF_ROUNDS = 600_000

PBES2 = x509.ObjectIdentifier("1.2.840.113549.1.5.13")
PBKDF2 = x509.ObjectIdentifier("1.2.840.113549.1.5.12")
HMAC_WITH_SHA256 = x509.ObjectIdentifier("1.2.840.113549.2.9")
AES_256_CBC = x509.ObjectIdentifier("2.16.840.1.101.3.4.1.42")


@asn1.sequence
class _Algorithm:
    identifier: x509.ObjectIdentifier
    parameters: asn1.TLV


@asn1.sequence
class _Pbkdf2Parameters:
    salt: bytes
    rounds: int
    function: _Algorithm


@asn1.sequence
class _Pbes2Parameters:
    derivation: _Algorithm
    encryption: _Algorithm


@asn1.sequence
class _EncryptedPrivateKeyInfo:
    algorithm: _Algorithm
    ciphertext: bytes


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_id(key: types.PublicKeyTypes) -> str:
    """The SHA-256 of the public key in DER, by which the ledger knows a key."""
    der = key.public_bytes(Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()


def key_as_pem(key: types.PrivateKeyTypes, passphrase: str | None = None) -> bytes:
    """The key in PKCS#8, encrypted if there is a passphrase."""
    if not passphrase:
        return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    plain = key.private_bytes(Encoding.DER, PrivateFormat.PKCS8, NoEncryption())
    body = textwrap.fill(base64.b64encode(_encrypted(plain, passphrase)).decode(), 64)
    label = "ENCRYPTED PRIVATE KEY"
    return f"-----BEGIN {label}-----\n{body}\n-----END {label}-----\n".encode()


def _encrypted(plain: bytes, passphrase: str) -> bytes:
    salt, iv = os.urandom(16), os.urandom(16)
    secret = hashlib.pbkdf2_hmac("sha256", passphrase.encode(), salt, KDF_ROUNDS)
    padder = padding.PKCS7(128).padder()
    cipher = ciphers.Cipher(ciphers.algorithms.AES256(secret), ciphers.modes.CBC(iv)).encryptor()
    ciphertext = cipher.update(padder.update(plain) + padder.finalize()) + cipher.finalize()
    info = _EncryptedPrivateKeyInfo(algorithm=_scheme(salt, iv), ciphertext=ciphertext)
    return asn1.encode_der(info)


def _scheme(salt: bytes, iv: bytes) -> _Algorithm:
    hmac = _algorithm(HMAC_WITH_SHA256, asn1.Null())
    derivation = _algorithm(PBKDF2, _Pbkdf2Parameters(salt=salt, rounds=KDF_ROUNDS, function=hmac))
    encryption = _algorithm(AES_256_CBC, iv)
    return _algorithm(PBES2, _Pbes2Parameters(derivation=derivation, encryption=encryption))


def _algorithm(identifier: x509.ObjectIdentifier, parameters: object) -> _Algorithm:
    opaque = asn1.decode_der(asn1.TLV, asn1.encode_der(parameters))
    return _Algorithm(identifier=identifier, parameters=opaque)


# Certificate requests


def make_request(name: str, out: Path, passphrase: str | None) -> x509.CertificateSigningRequest:
    """Write a new key, and a request for it, into the folder `out`."""
    check_name(name)
    key = new_key()
    builder = x509.CertificateSigningRequestBuilder(subject_named(name))
    request = builder.sign(key, hashes.SHA256())
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_new_key(out / KEY_FILE, key_as_pem(key, passphrase))
    replace_file(out / REQUEST_FILE, request.public_bytes(Encoding.PEM))
    return request


def read_request(path: Path) -> x509.CertificateSigningRequest:
    data = path.read_bytes()
    load = x509.load_pem_x509_csr if b"-----BEGIN" in data else x509.load_der_x509_csr
    try:
        return load(data)
    except (ValueError, x509.InvalidVersion):
        raise UserError(
            f"{path} is not a certificate request in PEM or DER; make one with"
            " `mtlsgw-ca request NAME` or `openssl req -new`"
        ) from None


def requested_key(path: Path) -> types.CertificatePublicKeyTypes:
    """The public key of a request, after checking its strength and the request's signature.

    Nothing else is taken from a request: its subject and extensions are the sender's own claims.
    """
    request = read_request(path)
    try:
        key = request.public_key()
        check_key_strength(key)
    except (ValueError, UnsupportedAlgorithm, UserError) as error:
        raise UserError(f"the key in {path} cannot be used: {error}") from None
    if not request.is_signature_valid:
        raise UserError(
            f"the signature on {path} is wrong, or weaker than SHA-256; ask for a new request"
        )
    return key
