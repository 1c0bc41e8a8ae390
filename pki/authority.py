"""The offline CA with its key unlocked: the entry point for all that signs."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from pki.ca import folder as folders
from pki.ca import issuing, revoking
from pki.ca.addresses import parse_host
from pki.ca.change import Change
from pki.ca.delivery import Delivery
from pki.ca.folder import CHAIN_FILE, KEY_FILE, CaFolder
from pki.ca.issuing import Issued, Order, check_holder, issue_identity, issue_leaf
from pki.ca.keys import key_as_pem, new_key
from pki.ca.ledger import Entry, Holder
from pki.ca.reasons import UNSPECIFIED
from pki.ca.signer import Signer, ca_profile, server_profile, subject_named
from pki.durations import CRL_SECONDS, INTERMEDIATE_SECONDS, LEAF_SECONDS, ROOT_SECONDS
from pki.errors import UserError
from pki.files import replace_file
from pki.grant import Grant
from pki.identity_folder import load_private_key
from pki.names import check_common_name


class Authority:
    """A CA that can sign.

    Each method is one `Change`: all of it is recorded or none, and it ends with a new CRL. Several
    processes may use one folder; the ledger's lock makes them take turns.
    """

    def __init__(self, folder: CaFolder, key: ec.EllipticCurvePrivateKey) -> None:
        self.folder = folder
        self._signer = Signer(key, folder.certificate.subject)

    @classmethod
    def open(cls, folder: Path, passphrase: str | None = None) -> "Authority":
        """Unlock the CA in `folder`. Raises PassphraseNeeded if its key needs one."""
        ca = CaFolder(folder)
        key = load_private_key(folder / KEY_FILE, passphrase)
        is_ours = key.public_key() == ca.certificate.public_key()
        if not is_ours or not isinstance(key, ec.EllipticCurvePrivateKey):
            raise UserError(
                f"{folder / KEY_FILE} is not the key of {folder / CHAIN_FILE}; restore the CA's"
                " folder from a backup"
            )
        return cls(ca, key)

    @classmethod
    def create(
        cls,
        folder: Path,
        name: str | None = None,
        passphrase: str | None = None,
        *,
        parent: "Authority | None" = None,
        replaces: CaFolder | None = None,
        oid: str | None = None,
        lifetime: float | None = None,
        crl_lifetime: float = CRL_SECONDS,
    ) -> "Authority":
        """Make a CA in `folder`: a root, or an intermediate under `parent`.

        It inherits the revoked names and suspect keys of the CA that it `replaces`.
        """
        name = folders.default_name(is_root=parent is None) if name is None else name
        check_common_name(name, "the CA's name")
        folders.check_no_ca(folder)
        above = parent.folder if parent else None
        related = [each for each in (above, replaces) if each]
        settings = folders.settings_for(above, related, oid, crl_lifetime)
        key = new_key()
        with folders.staged(folder) as draft:
            if parent:
                chain = parent._certify_ca(name, key.public_key(), lifetime or INTERMEDIATE_SECONDS)
            else:
                chain = [_self_signed(name, key, lifetime or ROOT_SECONDS)]
            folders.write_ca_files(draft, key_as_pem(key, passphrase), chain, replaces, settings)
            cls(CaFolder(draft), key).sign_crl()
        for relative in related:
            relative.add_relative(folder)
        return cls(CaFolder(folder), key)

    @contextmanager
    def change(self) -> Iterator[Change]:
        """Lock the ledger for one change, and commit it if the block raises nothing."""
        with self.folder.ledger() as ledger:
            ledger.lock()
            change = Change(self.folder, ledger, self._signer)
            if (newer := self.folder.newer_crl(ledger)) is not None:
                revoking.adopt(change, newer)
            yield change
            change.finish()

    def issue(
        self,
        name: str,
        grant: Grant,
        out: Path,
        lifetime: float = LEAF_SECONDS,
        *,
        url: str | None = None,
    ) -> Issued:
        """Issue an identity folder with a new key. For programs: it needs no answers.

        A revoked name is reused, and the name's other certificates stay in force.
        """
        order = Order(
            name=name,
            grant=grant,
            lifetime=lifetime,
            delivery=Delivery(out, url),
            reuse_name=True,
            replace_wider=False,
        )
        return self.fill(order)

    def fill(self, order: Order) -> Issued:
        """Issue the identity certificate that `order` describes."""
        with self.change() as change:
            return issue_identity(change, order)

    def issue_server(
        self,
        hosts: Sequence[str],
        out: Path,
        lifetime: float = LEAF_SECONDS,
        *,
        public_key: CertificatePublicKeyTypes | None = None,
    ) -> Issued:
        """Issue a TLS server certificate. The ledger records it under its first host."""
        addresses = list(dict.fromkeys(map(parse_host, hosts)))
        if not addresses:
            raise UserError("name at least one host, as clients will dial it")
        name, profile, delivery = str(addresses[0].value), server_profile(addresses), Delivery(out)
        with self.change() as change:
            delivery.check(profile.subject, public_key)
            check_holder(change.ledger, Holder.SERVER, name, public_key)
            return issue_leaf(change, Holder.SERVER, name, profile, lifetime, delivery, public_key)

    def renew(self, name: str, lifetime: float | None = None) -> list[Issued]:
        """Renew the name's certificate for each key that it still uses."""
        with self.change() as change:
            entries = issuing.entries_to_renew(change.ledger, name, change.now)
            return [issuing.renew(change, entry, lifetime) for entry in entries]

    def revoke(self, name: str, reason: str = UNSPECIFIED) -> list[Entry]:
        """Revoke the name's certificates, and return those that were not revoked before."""
        with self.change() as change:
            return revoking.revoke_name(change, name, reason)

    def sign_crl(self, lifetime: float | None = None) -> None:
        """Sign a new CRL. A `lifetime` applies to this one only."""
        with self.change() as change:
            change.crl_lifetime = lifetime

    def set_passphrase(self, passphrase: str | None) -> None:
        with self.change():
            key_pem = key_as_pem(self._signer.key, passphrase)
            replace_file(self.folder.path / KEY_FILE, key_pem, mode=0o600)

    def _certify_ca(
        self, name: str, key: CertificatePublicKeyTypes, lifetime: float
    ) -> list[x509.Certificate]:
        """Sign an intermediate CA's certificate, and return its whole chain."""
        if any(each.subject == subject_named(name) for each in self.folder.chain):
            raise UserError(f"a CA above it is already named {name!r}; choose another --name")
        with self.change() as change:
            if change.ledger.named(name):
                raise UserError(f"the parent has already issued to {name!r}; choose another --name")
            entry = change.certify(Holder.CA, name, ca_profile(name), key, lifetime)
        return [entry.certificate, *self.folder.chain]


def _self_signed(name: str, key: ec.EllipticCurvePrivateKey, lifetime: float) -> x509.Certificate:
    now, profile = int(time.time()), ca_profile(name)
    return Signer(key, profile.subject).certify(profile, key.public_key(), now, now + int(lifetime))
