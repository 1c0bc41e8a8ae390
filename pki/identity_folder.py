"""The files in an identity folder, and reading its key. The CA and the client share these."""

from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from pki.errors import UserError

CERT_FILE = "cert.pem"  # The leaf, then any intermediates.
KEY_FILE = "key.pem"
CA_FILE = "ca.pem"  # What the holder trusts for the other side's certificate.
URL_FILE = "url"  # Optional: the gateway's address, on one line.
REQUEST_FILE = "request.csr"  # Only where `mtlsgw-ca request` made the key.
P12_FILE = "identity.p12"  # Only with `mtlsgw-ca issue --p12`.


class PassphraseNeeded(UserError):
    """The key is encrypted. A command may ask for the passphrase and try again."""


def load_private_key(path: Path, passphrase: str | None = None) -> PrivateKeyTypes:
    """Read a key in PEM or DER. A passphrase that the key does not need is ignored."""
    data = path.read_bytes()
    is_pem = b"-----BEGIN" in data
    load = serialization.load_pem_private_key if is_pem else serialization.load_der_private_key
    try:
        return load(data, None)
    except TypeError:
        if not passphrase:
            message = f"{path} is protected by a passphrase; give it with --passphrase-file"
            raise PassphraseNeeded(message) from None
    except (ValueError, UnsupportedAlgorithm):
        message = f"{path} is not a private key in PEM or DER form; check that it is the right file"
        raise UserError(message) from None
    try:
        return load(data, passphrase.encode())
    except (ValueError, UnsupportedAlgorithm):
        hint = "" if passphrase == passphrase.strip() else "; it starts or ends with a space"
        raise UserError(f"the passphrase for {path} is wrong{hint}") from None


def read_passphrase(path: Path) -> str:
    """The first line of the file, which must not be empty."""
    try:
        passphrase = path.read_text("utf-8-sig").partition("\n")[0]
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not passphrase:
        raise UserError(f"{path} has no passphrase on its first line")
    return passphrase
