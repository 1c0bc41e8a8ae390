"""Parses an identity's certificate, key and CA files, and explains what is wrong with them.

It reads more formats than `ssl` does, such as DER and encrypted keys. It imports `cryptography`, so
`connect` imports it lazily.
"""

import getpass
import os
import ssl
import tempfile
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat

from mtlsgw.client.failures import Failure, renewal_advice
from mtlsgw.client.target import Target
from mtlsgw.protocol.refusals import IDENTITY_REFUSED, Reason
from pki.errors import UserError
from pki.identity_folder import PassphraseNeeded, load_private_key, read_passphrase
from pki.names import common_name
from pki.pem import as_pem, load_certificates, read_certificates


def validity(certificate: x509.Certificate) -> tuple[float, float]:
    """A certificate's start and end, as Unix times. The newer certificate has the greater pair."""
    return certificate.not_valid_before_utc.timestamp(), certificate.not_valid_after_utc.timestamp()


class Holder:
    """A certificate holder's parsed files. Raises UserError if they cannot be used."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._typed_passphrase: str | None = None
        self.read()

    def read(self) -> None:
        """Read the files again. If that raises UserError, nothing has changed."""
        target = self._target
        chain, authorities = read_certificates(target.cert), read_certificates(target.ca)
        key = self._read_key()
        if chain[0].public_key() != key.public_key():
            message = f"{target.cert} is not the certificate of the key in {target.key}"
            raise UserError(f"{message}; use the two files that were made together")
        self.chain, self.key, self._authorities = chain, key, authorities

    @property
    def name(self) -> str:
        return common_name(self.chain[0].subject)

    @property
    def issuer(self) -> str:
        return common_name(self.chain[0].issuer)

    @property
    def not_after(self) -> float:
        return validity(self.chain[0])[1]

    def out_of_date(self) -> Failure | None:
        """The failure to report if the certificate has expired or is not valid yet."""
        start, end = self.chain[0].not_valid_before_utc, self.chain[0].not_valid_after_utc
        if time.time() >= end.timestamp():
            message = f"your certificate expired on {end:%Y-%m-%d at %H:%M} UTC"
            advice = renewal_advice(self.name, self._target.cert, expired=True)
            return Failure(Reason.EXPIRED, f"{message}; {advice}", IDENTITY_REFUSED)
        if time.time() < start.timestamp():
            message = f"your certificate is not valid before {start:%Y-%m-%d %H:%M} UTC"
            return Failure(Reason.NOT_YET_VALID, f"{message}; check the clock", IDENTITY_REFUSED)
        return None

    def check_renewal(self, pem: bytes) -> list[x509.Certificate] | None:
        """Return the chain in `pem` if it is newer than the current one, or else None.

        Raises UserError if it is for another key or name, or is not valid now. Installing such a
        certificate would lock the holder out.
        """
        chain = load_certificates(pem)
        new = chain[0]
        if new.public_key() != self.key.public_key():
            raise UserError("it is for another key")
        if common_name(new.subject) != self.name:
            raise UserError(f"it is for another name, {common_name(new.subject)!r}")
        start, end = validity(new)
        if not start <= time.time() < end:
            raise UserError("it is not valid now; check this machine's clock")
        return chain if (start, end) > validity(self.chain[0]) else None

    def configure(self, context: ssl.SSLContext) -> ssl.SSLContext:
        """Load the CAs, the certificate and the key into a TLS context, and return it."""
        # `ssl` reads a key only from a PEM file. So that the key is never on disk unencrypted, the
        # temporary file has a random passphrase.
        passphrase = os.urandom(32).hex().encode()
        encryption = serialization.BestAvailableEncryption(passphrase)
        key = self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption)
        try:
            context.load_verify_locations(cadata=as_pem(self._authorities).decode())
            with tempfile.TemporaryDirectory() as folder:
                bundle = Path(folder, "identity.pem")
                bundle.write_bytes(as_pem(self.chain) + key)
                context.load_cert_chain(bundle, password=passphrase)
        except OSError as error:
            raise UserError(f"cannot use {self._target.cert} for TLS: {error}") from None
        return context

    def _read_key(self) -> PrivateKeyTypes:
        path, file = self._target.key, self._target.passphrase_file
        try:
            return load_private_key(path, read_passphrase(file) if file else self._typed_passphrase)
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
        except PassphraseNeeded:
            if not self._target.may_prompt:
                raise
        self._typed_passphrase = getpass.getpass(f"Passphrase for {path}: ")
        return load_private_key(path, self._typed_passphrase)
