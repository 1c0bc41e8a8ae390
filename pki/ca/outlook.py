"""What needs the operator's attention, and the command that mends it."""

import os
import shlex
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pki.ca.folder import CRL_FILE, CaFolder
from pki.ca.ledger import Entry, Holder
from pki.errors import UserError
from pki.pem import read_crls


@dataclass(frozen=True)
class Deadline:
    kind: str  # ca, crl, identity or server
    name: str
    not_after: int
    mend: str


def dir_flag(folder: Path) -> str:
    return "" if folder == Path("ca") else f" --dir {quoted(folder)}"


def quoted(word: object) -> str:
    """For a command that the reader will paste."""
    text = str(word)
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)


def succession(ca: CaFolder) -> str:
    """The command that replaces the highest CA to expire first: none beneath it can outlast it."""
    ends = [certificate.not_valid_after_utc.timestamp() for certificate in ca.chain]
    height = max(index for index, end in enumerate(ends) if end == ca.not_after)
    old, *above = [ca.path, *ca.parents][min(height, len(ca.parents)) :]
    parent = f" --parent {quoted(above[0])}" if above else ""
    return f"mtlsgw-ca init --dir NEW{parent} --replaces {quoted(old)}"


def own_deadlines(ca: CaFolder) -> list[Deadline]:
    """The CA's certificate and CRL, and the CRLs of the CAs above where they are within reach."""
    crls = (_crl_deadline(folder) for folder in (ca.path, *ca.parents))
    return [Deadline("ca", ca.name, ca.not_after, succession(ca)), *filter(None, crls)]


def due(ca: CaFolder, entries: list[Entry], window: float, now: float) -> list[Deadline]:
    """What has just expired counts too, or an alarm would fall silent at the worst moment."""
    in_force = {entry.name for entry in entries if entry.is_live(now)}
    certificates = [
        Deadline(entry.holder, entry.name, entry.not_after, _mend(ca, entry))
        for entry in entries
        if entry.is_renewable
        and (entry.is_live(now) or (entry.name not in in_force and now - entry.not_after < window))
    ]
    everything = sorted([*own_deadlines(ca), *certificates], key=lambda each: each.not_after)
    return [each for each in everything if each.not_after <= now + window]


def revoked_above(ca: CaFolder) -> list[Path]:
    """The CRLs within reach that revoke this CA or one above it."""
    found = []
    for certificate, folder in zip(ca.chain, ca.parents, strict=False):
        with suppress(UserError):
            crl = read_crls(folder / CRL_FILE)[0]
            if crl.get_revoked_certificate_by_serial_number(certificate.serial_number):
                found.append(folder / CRL_FILE)
    return found


def relatives_serving(ca: CaFolder, name: str, now: float) -> list[Path]:
    """The related CAs within reach at which the name is in force. A gateway sees one name."""
    found = []
    for folder in ca.relatives:
        with suppress(UserError), CaFolder(folder).ledger() as ledger:
            if any(entry.is_live(now) for entry in ledger.named(name)):
                found.append(folder)
    return found


def _crl_deadline(folder: Path) -> Deadline | None:
    try:
        next_update = read_crls(folder / CRL_FILE)[0].next_update_utc
    except UserError:
        return None  # A root is often kept on another machine.
    assert next_update
    mend = f"mtlsgw-ca crl{dir_flag(folder)}"
    return Deadline("crl", str(folder / CRL_FILE), int(next_update.timestamp()), mend)


def _mend(ca: CaFolder, entry: Entry) -> str:
    if entry.holder == Holder.CA:
        return f"mtlsgw-ca init --dir NEW --parent {quoted(ca.path)} --replaces OLD"
    return f"mtlsgw-ca renew {quoted(entry.name)}{dir_flag(ca.path)}"
