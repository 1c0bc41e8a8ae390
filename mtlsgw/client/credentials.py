"""The client's certificate, key and access token, loaded again whenever their files change.

A plain PEM identity is loaded by `ssl` alone. `Holder`, and with it `cryptography`, is imported
only for other formats, for signing, for renewal and for explaining an error.
"""

import logging
import re
import ssl
from contextlib import suppress
from typing import TYPE_CHECKING

from mtlsgw.client.failures import ClientReason, Failure
from mtlsgw.client.target import Target
from mtlsgw.protocol.refusals import IDENTITY_REFUSED
from pki.errors import UserError
from pki.files import file_stamp

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

    from mtlsgw.client.holder import Holder

log = logging.getLogger(__name__)

TOKEN = re.compile(r"(?:bearer +)?([\w.~+/-]{1,16384}=*)", re.ASCII | re.IGNORECASE)


class Credentials:
    """Supplies the current TLS context and access token for a target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._context: ssl.SSLContext | None = None
        self._stamp: object = None
        self._holder: Holder | None = None
        self._token: str | None = None
        self._token_stamp: object = None

    @property
    def holder(self) -> "Holder":
        """The parsed certificate and key. Raises UserError."""
        from mtlsgw.client.holder import Holder

        if self._holder is None:
            self._holder = Holder(self.target)
        return self._holder

    def context(self) -> ssl.SSLContext:
        """The TLS context. It is the same object until one of the files changes.

        If changed files cannot be used, the previous context stays. If there is none, raises
        Failure.
        """
        target = self.target
        stamp = file_stamp(target.cert), file_stamp(target.key), file_stamp(target.ca)
        if self._context is None or stamp != self._stamp:
            self._stamp = stamp
            try:
                self._context = self._load()
            except UserError as error:
                if self._context is None:
                    raise unusable(error) from None
                log.warning("going on with the certificate loaded earlier: %s", error)
        return self._context

    def token(self) -> str | None:
        """The access token, or None if there is no token file. Raises Failure for a bad file.

        A file that has become empty is probably being rewritten, so the previous token stays in
        use.
        """
        if (path := self.target.token_file) is None:
            return None
        if not (stamp := file_stamp(path)) or stamp != self._token_stamp:
            try:
                found = TOKEN.fullmatch(text := path.read_text("utf-8-sig", "replace").strip())
            except OSError as error:
                raise _no_token(f"cannot read {path}: {error.strerror}") from None
            if found:
                self._token, self._token_stamp = found[1], stamp
            elif text or not self._token:
                raise _no_token(f"{path} must hold an access token and nothing else, in UTF-8")
        return self._token

    def use_unsaved(self, chain: "list[Certificate]") -> None:
        """Present this certificate chain, until the files change."""
        self.holder.chain = chain
        self._context = self.holder.configure(_new_context())

    def _load(self) -> ssl.SSLContext:
        if self._holder is None and self.target.passphrase_file is None:
            with suppress(OSError):  # Holder reads more formats, and gives a better error.
                context = _new_context()
                context.load_verify_locations(self.target.ca)
                context.load_cert_chain(self.target.cert, self.target.key, password=b"")
                return context
        if self._holder is not None:
            self._holder.read()
        return self.holder.configure(_new_context())


def unusable(why: object) -> Failure:
    """The failure for a certificate, key or token that cannot be used."""
    return Failure(ClientReason.IDENTITY_UNUSABLE, str(why), IDENTITY_REFUSED)


def _no_token(why: str) -> Failure:
    return unusable(f"{why}; check --token-file")


def _new_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # ca.pem may hold an intermediate.
    context.hostname_checks_common_name = False
    context.set_alpn_protocols(["h2"])
    return context
