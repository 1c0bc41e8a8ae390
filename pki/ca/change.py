"""One transaction of the CA: all of it is recorded or none, and it ends with a new CRL.

The ledger is committed before any file is written. So a crash can leave a certificate that its
holder never got, but never one that the ledger does not know and cannot revoke.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding

from pki.ca.alerts import replacement_command
from pki.ca.folder import CaFolder
from pki.ca.keys import key_id
from pki.ca.ledger import Entry, Ledger
from pki.ca.signer import Profile, Signer
from pki.durations import BACKDATE_SECONDS
from pki.errors import UserError


@dataclass
class Change:
    """A transaction in progress. `Authority.change` locks the ledger and calls `finish`."""

    folder: CaFolder
    ledger: Ledger
    signer: Signer
    now: int = field(default_factory=lambda: int(time.time()))
    crl_lifetime: float | None = None  # For this CRL only. None: the CA's usual.
    # Functions that write holders' files. They run after the commit.
    deliveries: list[tuple[Entry, Callable[[], None]]] = field(default_factory=list)

    def certify(
        self, holder: str, name: str, profile: Profile, key: CertificatePublicKeyTypes, ttl: float
    ) -> Entry:
        """Sign a certificate and add it to the ledger. It never outlasts the CA."""
        self._check_can_sign(ttl)
        earlier = [entry for entry in self.ledger.with_key(key_id(key)) if entry.name == name]
        if earlier:
            self._wait_until_after(earlier[-1].issued_at)
        not_after = min(self.now + int(ttl), self.folder.not_after)
        certificate = self.signer.certify(profile, key, self.now, not_after)
        entry = Entry(
            serial=f"{certificate.serial_number:x}",
            holder=holder,
            name=name,
            key_id=key_id(key),
            issued_at=self.now,
            not_after=not_after,
            lifetime=int(ttl),
            is_renewal=bool(earlier),
            is_delivered=bool(earlier),  # A renewal is always written to renewed/.
            der=certificate.public_bytes(Encoding.DER),
        )
        self.ledger.add(entry)
        return entry

    def finish(self) -> None:
        """Sign the CRL and commit, then write the CA's public files and the holders' files."""
        self._sign_crl()
        self.ledger.commit()
        self.folder.write_public_files(self.ledger)
        for entry, deliver in self.deliveries:
            deliver()
            self.ledger.mark_delivered(entry)
            self.ledger.commit()

    def _sign_crl(self) -> None:
        # At least the time in milliseconds. A CA that is restored from a backup then still numbers
        # its CRLs above those that gateways have.
        number = max(self.ledger.setting("crl_number") + 1, time.time_ns() // 1_000_000)
        this_update = self.now - BACKDATE_SECONDS
        next_update = self.now + int(self.crl_lifetime or self.ledger.setting("crl_lifetime"))
        listed = self.ledger.take_crl_entries(this_update)
        crl = self.signer.crl(listed, number, this_update, next_update)
        self.ledger.set(crl=crl.public_bytes(Encoding.PEM).decode(), crl_number=number)

    def _check_can_sign(self, lifetime: float) -> None:
        if lifetime < 1:
            raise UserError("a certificate must last at least one second")
        if self.now >= self.folder.not_after:
            raise UserError(
                f"the CA in {self.folder.path} has expired; make its successor with"
                f" `{replacement_command(self.folder)}`"
            )

    def _wait_until_after(self, issued_at: int) -> None:
        """Give a renewal a later second than the certificate before it.

        A gateway tells which of the two is newer only by their dates, which have whole seconds.
        """
        if issued_at == self.now:
            time.sleep(max(0, min(1, self.now + 1 - time.time())))
            self.now += 1
