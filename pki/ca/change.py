"""One act of the CA: all of it is recorded or none, and it ends with a fresh CRL."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding

from pki.ca.folder import CaFolder
from pki.ca.keys import key_id
from pki.ca.ledger import Entry, Ledger
from pki.ca.outlook import succession
from pki.ca.signer import Profile, Signer
from pki.durations import BACKDATE_SECONDS
from pki.errors import UserError


@dataclass
class Change:
    folder: CaFolder
    ledger: Ledger
    signer: Signer
    now: int = field(default_factory=lambda: int(time.time()))
    crl_lifetime: float | None = None  # For this CRL only. None: the CA's usual.
    # Run after the commit, so that no certificate exists which the ledger could not revoke.
    deliveries: list[tuple[Entry, Callable[[], None]]] = field(default_factory=list)

    def certify(
        self, holder: str, name: str, profile: Profile, key: CertificatePublicKeyTypes, life: float
    ) -> Entry:
        self._check_can_sign(life)
        earlier = [entry for entry in self.ledger.with_key(key_id(key)) if entry.name == name]
        if earlier:
            self._move_past(earlier[-1].issued_at)
        not_after = min(self.now + int(life), self.folder.not_after)
        certificate = self.signer.certify(profile, key, self.now, not_after)
        entry = Entry(
            serial=f"{certificate.serial_number:x}",
            holder=holder,
            name=name,
            key_id=key_id(key),
            issued_at=self.now,
            not_after=not_after,
            lifetime=int(life),
            is_renewal=bool(earlier),
            is_delivered=bool(earlier),  # A renewal reaches renewed/ whatever happens.
            der=certificate.public_bytes(Encoding.DER),
        )
        self.ledger.add(entry)
        return entry

    def finish(self) -> None:
        self._sign_crl()
        self.ledger.commit()
        self.folder.write_public_files(self.ledger)
        for entry, deliver in self.deliveries:
            deliver()
            self.ledger.mark_delivered(entry)
            self.ledger.commit()

    def _sign_crl(self) -> None:
        # By the clock too, so that a CA restored from a backup is still heard.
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
                f" `{succession(self.folder)}`"
            )

    def _move_past(self, issued_at: int) -> None:
        """Dates have whole seconds, and by them alone a gateway knows a renewal as the newer."""
        if issued_at == self.now:
            time.sleep(max(0, min(1, self.now + 1 - time.time())))
            self.now += 1
