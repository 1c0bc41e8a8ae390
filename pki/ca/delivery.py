"""Writing a new certificate for its holder: an identity folder, or the same files in one zip.

A private key is never overwritten, and neither is another holder's certificate.
"""

import io
import os
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.hazmat.primitives.serialization import PrivateFormat, pkcs12

from pki import identity_folder
from pki.ca.folder import LEDGER_FILE, CaFolder
from pki.ca.keys import key_as_pem, read_request
from pki.errors import UserError
from pki.files import replace_file, write_new_key
from pki.identity_folder import CA_FILE, CERT_FILE, KEY_FILE, P12_FILE, REQUEST_FILE, URL_FILE
from pki.names import common_name
from pki.pem import load_certificates, read_certificates

SECRET_FILES = (P12_FILE, KEY_FILE)
MAX_CHAIN_BYTES = 1 << 20


@dataclass(frozen=True)
class Delivery:
    """Where and in what form a holder's files are written."""

    out: Path
    url: str | None = None
    as_zip: bool = False
    p12_password: str | None = None

    @property
    def path(self) -> Path:
        if self.as_zip and self.out.suffix != ".zip":
            return Path(f"{self.out if self.out.name else self.out.resolve()}.zip")
        return self.out

    def check(self, subject: x509.Name, public_key: PublicKeyTypes | None) -> None:
        """Raise UserError if the files cannot be written. Call it before signing.

        `public_key` is None if the CA is to make the key.
        """
        if self.p12_password is not None and public_key is not None:
            raise UserError("--p12 needs the private key, which stays with its holder; drop --p12")
        if self.as_zip and self.path.exists():
            raise UserError(f"{self.path} already exists; move it away or choose another --out")
        if not self.as_zip:
            self._check_folder(public_key)
            self._check_same_subject(subject)
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UserError(f"{nearest} is not a folder that you can write; choose another --out")

    def write(
        self, ca: CaFolder, leaf: x509.Certificate, key: ec.EllipticCurvePrivateKey | None
    ) -> None:
        """Write the holder's files. `key` is given only if the CA made it."""
        files = {CA_FILE: ca.trusted_pem, CERT_FILE: ca.chain_pem(leaf)}
        if self._is_renewal(leaf):
            del files[CA_FILE]  # Keep it: the holder may have added the gateway's CA to it.
        if self.url:
            files[URL_FILE] = f"{self.url}\n".encode()
        if key and self.p12_password is not None:
            files[P12_FILE] = _as_p12(key, leaf, ca.chain, self.p12_password)
        if key:
            files[KEY_FILE] = key_as_pem(key)  # Last, so that a folder with a key is complete.
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.as_zip:
            write_new_key(self.path, _as_zip(files))
        else:
            _write_folder(self.path, files)

    def holds(self, leaf: x509.Certificate) -> bool:
        """Whether `write` finished for this certificate."""
        if self.as_zip:
            return self.path.exists() and leaf in load_certificates(zipped_certificate(self.path))
        return folder_key(self.out) == leaf.public_key() and (self.out / CERT_FILE).exists()

    def _existing_certificate(self) -> x509.Certificate | None:
        path = self.out / CERT_FILE
        return read_certificates(path)[0] if not self.as_zip and path.exists() else None

    def _is_renewal(self, leaf: x509.Certificate) -> bool:
        old = self._existing_certificate()
        if old is None or not (self.out / CA_FILE).exists():
            return False
        return old.issuer == leaf.issuer and old.public_key() == leaf.public_key()

    def _check_same_subject(self, subject: x509.Name) -> None:
        if (old := self._existing_certificate()) and old.subject != subject:
            holder = common_name(old.subject)
            raise UserError(f"{self.out} holds {holder}'s certificate; choose another --out")

    def _check_folder(self, public_key: PublicKeyTypes | None) -> None:
        if (self.out / LEDGER_FILE).exists():
            raise UserError(f"{self.out} is a CA's folder; choose another --out")
        if public_key is None:
            for path in (self.out / name for name in reversed(SECRET_FILES)):
                if path.exists():
                    raise UserError(
                        f"{path} already exists, and no key is ever overwritten; choose another"
                        " --out, or keep that key with `mtlsgw-ca renew` or `issue --same-key`"
                    )
        elif folder_key(self.out) not in (None, public_key):
            raise UserError(f"{self.out} belongs to another key; choose another --out")


def folder_key(folder: Path) -> PublicKeyTypes | None:
    """The public half of an identity folder's key, found without its passphrase."""
    if not (folder / KEY_FILE).exists():
        return None
    try:
        return identity_folder.load_private_key(folder / KEY_FILE).public_key()
    except identity_folder.PassphraseNeeded:
        if (folder / CERT_FILE).exists():
            return read_certificates(folder / CERT_FILE)[0].public_key()
        if (folder / REQUEST_FILE).exists():
            return read_request(folder / REQUEST_FILE).public_key()
        return None


def zipped_certificate(path: Path) -> bytes:
    """The content of cert.pem in an identity's zip."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(CERT_FILE) as member:
            return member.read(MAX_CHAIN_BYTES)
    except (KeyError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise UserError(
            f"{path} has no readable {CERT_FILE}; check that it is the right file"
        ) from None


def _write_folder(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    for name, content in files.items():
        if name in SECRET_FILES:
            write_new_key(folder / name, content)
        else:
            replace_file(folder / name, content)


def _as_zip(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)  # Members unpack with mode 0600.
    return buffer.getvalue()


def _as_p12(
    key: ec.EllipticCurvePrivateKey,
    leaf: x509.Certificate,
    chain: list[x509.Certificate],
    password: str,
) -> bytes:
    # Old algorithms, because many keychains import no others. The protection comes from the random
    # password: with any cipher, PKCS#12 makes guesses cheap to test.
    encryption = (
        PrivateFormat.PKCS12.encryption_builder()
        .key_cert_algorithm(pkcs12.PBES.PBESv1SHA1And3KeyTripleDESCBC)
        .hmac_hash(hashes.SHA1())
        .kdf_rounds(50_000)
        .build(password.encode())
    )
    name = common_name(leaf.subject).encode()
    return pkcs12.serialize_key_and_certificates(name, key, leaf, chain, encryption)
