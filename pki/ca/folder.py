"""A CA's folder: reading one without its key, and creating one.

The ledger is the source of truth. crl.pem and renewed/ are copies of what it holds, written after
each commit. If a command dies in between, the next one to open the folder writes them.
"""

import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from cryptography import x509

from pki.ca.ledger import Holder, Ledger
from pki.errors import UserError
from pki.files import replace_file, sync_folder, write_new_key
from pki.grant import DEFAULT_OID
from pki.names import as_file_name, common_name
from pki.pem import as_pem, read_certificates, read_crls

CHAIN_FILE = "ca.pem"  # This CA's certificate, then those above it.
CRL_FILE = "crl.pem"
KEY_FILE = "ca-key.pem"
LEDGER_FILE = "ledger.sqlite"
PREVIOUS_ROOT_FILE = "previous-root.pem"  # The operator deletes it when a rotation is over.
# Servers have their own folder, because `mtlsgw publish` hands renewed/*.pem to clients.
RENEWED_FOLDERS = {Holder.IDENTITY: "renewed", Holder.SERVER: "renewed-servers"}

# In the order of writing. The ledger is last, because a folder that has one counts as a CA.
CA_FILES = (KEY_FILE, CHAIN_FILE, PREVIOUS_ROOT_FILE, CRL_FILE, LEDGER_FILE)
STANDARD_ARCS = ("2.5.29.", "1.3.6.1.5.5.7.")


class CaFolder:
    """An existing CA's certificates, settings and ledger. It needs no passphrase."""

    def __init__(self, path: Path) -> None:
        if not (path / LEDGER_FILE).is_file():
            raise UserError(
                f"there is no CA in {path} (it has no {LEDGER_FILE}); name the CA's folder with"
                " --dir, or make one with `mtlsgw-ca init`"
            )
        self.path = path
        self.chain = read_certificates(path / CHAIN_FILE)
        self.certificate = self.chain[0]
        self.name = common_name(self.certificate.subject)
        self.not_after = int(min(each.not_valid_after_utc.timestamp() for each in self.chain))
        with self.ledger() as ledger:
            self.oid: str = ledger.setting("oid")
            # The folders of the CAs above, nearest first, where they were at `init`.
            self.parents = [Path(parent) for parent in ledger.setting("parents")]
            # The folders of all related CAs: above, beneath, replaced and replacing.
            self.relatives = [Path(relative) for relative in ledger.setting("relatives")]

    @property
    def trusted_pem(self) -> bytes:
        """The content of a holder's ca.pem: this CA's chain, and the root that it replaces.

        The gateway's own certificate may still come from the old root.
        """
        previous = self.path / PREVIOUS_ROOT_FILE
        return as_pem(self.chain + (read_certificates(previous) if previous.exists() else []))

    def chain_pem(self, leaf: x509.Certificate) -> bytes:
        """The content of a holder's cert.pem: the leaf and any intermediates, without the root."""
        return as_pem([leaf, *self.chain[:-1]])

    def renewal_path(self, holder: str, name: str, serial: str) -> Path:
        return self.path / RENEWED_FOLDERS[Holder(holder)] / _renewal_file(name, serial)

    def ledger(self) -> AbstractContextManager[Ledger]:
        """Open the ledger without locking it."""
        return Ledger.open(self.path / LEDGER_FILE)

    @contextmanager
    def reading(self) -> Iterator[Ledger]:
        """Lock the ledger, and bring crl.pem and renewed/ up to date with it."""
        with self.ledger() as ledger:
            ledger.lock()
            self.write_public_files(ledger)
            yield ledger

    def add_relative(self, folder: Path) -> None:
        with self.reading() as ledger:
            ledger.set(relatives=[*ledger.setting("relatives"), str(folder.resolve())])
            ledger.commit()

    def write_public_files(self, ledger: Ledger) -> None:
        """Make crl.pem and renewed/ match the ledger, but keep a crl.pem that is newer than it."""
        if not self._has_crl_of(ledger) and self.newer_crl(ledger) is None:
            replace_file(self.path / CRL_FILE, ledger.setting("crl").encode())
        for holder in RENEWED_FOLDERS:
            self._write_renewals(ledger, holder)
        for leftover in self.path.glob(f".{CRL_FILE}.*"):
            leftover.unlink()

    def newer_crl(self, ledger: Ledger) -> x509.CertificateRevocationList | None:
        """crl.pem, if this CA signed it and it is newer than the ledger's CRL.

        That happens when only the ledger was restored from a backup.
        """
        if self._has_crl_of(ledger):
            return None
        try:
            crl = read_crls(self.path / CRL_FILE)[0]
        except UserError:
            return None
        return crl if self.signed(crl) and crl_number(crl) > ledger.setting("crl_number") else None

    def signed(self, crl: x509.CertificateRevocationList) -> bool:
        """Whether this CA signed the CRL."""
        return crl.is_signature_valid(self.certificate.public_key())  # type: ignore[arg-type]

    def _has_crl_of(self, ledger: Ledger) -> bool:
        path = self.path / CRL_FILE
        return path.exists() and path.read_bytes() == ledger.setting("crl").encode()

    def _write_renewals(self, ledger: Ledger, holder: Holder) -> None:
        folder = self.path / RENEWED_FOLDERS[holder]
        renewals = ledger.live_renewals(holder, time.time())
        wanted = {_renewal_file(name, serial): serial for name, serial in renewals}
        present = {path.name for path in folder.iterdir()} if folder.exists() else set()
        for name in present - wanted.keys():
            if name.endswith(".pem") or ".pem." in name:  # The latter is left by a crash.
                (folder / name).unlink()
        for name in wanted.keys() - present:
            folder.mkdir(exist_ok=True)
            (entry,) = ledger.with_serial(wanted[name])
            replace_file(folder / name, self.chain_pem(entry.certificate))


def crl_number(crl: x509.CertificateRevocationList) -> int:
    return crl.extensions.get_extension_for_class(x509.CRLNumber).value.crl_number


def _renewal_file(name: str, serial: str) -> str:
    return f"{as_file_name(name)}-{serial[:16]}.pem"


# Creating a CA's folder


def default_name(is_root: bool) -> str:
    """A name with a random suffix, since old and new CAs are trusted side by side."""
    return f"mtlsgw-{'root' if is_root else 'intermediate'}-{secrets.token_hex(3)}"


def check_no_ca(folder: Path) -> None:
    """Raise UserError if a new CA in `folder` would overwrite anything."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file; choose another --dir")
    for path in (folder / name for name in CA_FILES):
        if path.exists():
            raise UserError(
                f"{path} already exists, and a CA is never overwritten; use another --dir"
            )


def settings_for(
    parent: CaFolder | None, related: Sequence[CaFolder], oid: str | None, crl_lifetime: float
) -> dict[str, object]:
    """The ledger settings of a new CA. `related` are its parent and the CA that it replaces."""
    parents = [parent.path, *parent.parents] if parent else []
    relatives = (path.resolve() for each in related for path in (each.path, *each.relatives))
    return {
        "oid": _choose_oid(oid, related),
        "crl_lifetime": int(crl_lifetime),
        "parents": [str(path.resolve()) for path in parents],
        "relatives": [str(path) for path in dict.fromkeys(relatives)],
    }


def _choose_oid(wanted: str | None, relatives: Sequence[CaFolder]) -> str:
    """The extension's OID. Related CAs must share one, because a gateway reads only one."""
    oids = {relative.oid for relative in relatives} | ({parse_oid(wanted)} if wanted else set())
    if len(oids) > 1:
        raise UserError(f"related CAs must share one OID, not {' and '.join(sorted(oids))}")
    return oids.pop() if oids else DEFAULT_OID


def parse_oid(text: str) -> str:
    try:
        oid = x509.ObjectIdentifier(text.strip()).dotted_string
    except ValueError:
        raise UserError(f"{text!r} is not an OID; write it as in 1.3.6.1.4.1.32473.1") from None
    if oid.startswith(STANDARD_ARCS):
        raise UserError(f"{oid} is among the standard extensions; use your organisation's own arc")
    return oid


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and move its files to `folder` if the block raises nothing."""
    existed = folder.exists()
    home = folder if existed else folder.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home, prefix=".new-ca-") as scratch:
        draft = Path(scratch, "ca")
        draft.mkdir()
        yield draft
        check_no_ca(folder)
        if existed:
            write_new_key(folder / KEY_FILE, (draft / KEY_FILE).read_bytes())
            for name in CA_FILES[1:]:
                if (draft / name).exists():
                    os.replace(draft / name, folder / name)
        else:
            draft.rename(folder)
        sync_folder(home)


def write_ca_files(
    draft: Path,
    key_pem: bytes,
    chain: Sequence[x509.Certificate],
    predecessor: CaFolder | None,
    settings: dict[str, object],
) -> None:
    """Write a new CA's key, chain and ledger, with what it inherits from `predecessor`."""
    write_new_key(draft / KEY_FILE, key_pem)
    replace_file(draft / CHAIN_FILE, as_pem(chain))
    if predecessor and predecessor.chain[-1] != chain[-1]:
        replace_file(draft / PREVIOUS_ROOT_FILE, as_pem(predecessor.chain[-1:]))
    Ledger.create(draft / LEDGER_FILE)
    with Ledger.open(draft / LEDGER_FILE) as ledger:
        ledger.lock()
        ledger.set(crl="", crl_number=0, **settings)
        if predecessor:
            with predecessor.reading() as old:
                ledger.retire(old.retired_names())
                ledger.mark_suspect(old.suspect_keys())
        ledger.commit()
