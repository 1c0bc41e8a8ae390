"""What needs the operator's attention, such as an expiry, and the command that fixes it.

Related CAs are checked only if their folders can be read: a root is often kept on another machine.
"""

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
    """Something that expires."""

    kind: str  # ca, crl, identity or server
    name: str
    not_after: int
    remedy: str  # The command to run.


def dir_flag(folder: Path) -> str:
    """The `--dir` option for a suggested command; empty for the default folder."""
    return "" if folder == Path("ca") else f" --dir {quoted(folder)}"


def quoted(word: object) -> str:
    """One word of a suggested command, quoted for this system's shell."""
    text = str(word)
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)


def replacement_command(ca: CaFolder) -> str:
    """The command that replaces the CA in this chain that expires first.

    Of several, it is the one nearest the root, since no CA is valid for longer than those above it.
    """
    ends = [certificate.not_valid_after_utc.timestamp() for certificate in ca.chain]
    height = max(index for index, end in enumerate(ends) if end == ca.not_after)
    old, *above = [ca.path, *ca.parents][min(height, len(ca.parents)) :]
    parent = f" --parent {quoted(above[0])}" if above else ""
    return f"mtlsgw-ca init --dir NEW{parent} --replaces {quoted(old)}"


def own_deadlines(ca: CaFolder) -> list[Deadline]:
    """The expiry of the CA's certificate, of its CRL, and of the CRLs of the CAs above it."""
    crls = (_crl_deadline(folder) for folder in (ca.path, *ca.parents))
    return [Deadline("ca", ca.name, ca.not_after, replacement_command(ca)), *filter(None, crls)]


def due(ca: CaFolder, entries: list[Entry], window: float, now: float) -> list[Deadline]:
    """The deadlines within `window` seconds from now, earliest first.

    A certificate that expired less than `window` ago counts too, unless its name has a live one.
    Otherwise the alert would stop just when the holder loses access.
    """
    in_force = {entry.name for entry in entries if entry.is_live(now)}
    certificates = [
        Deadline(entry.holder, entry.name, entry.not_after, _remedy(ca, entry))
        for entry in entries
        if entry.is_renewable
        and (entry.is_live(now) or (entry.name not in in_force and now - entry.not_after < window))
    ]
    everything = sorted([*own_deadlines(ca), *certificates], key=lambda each: each.not_after)
    return [each for each in everything if each.not_after <= now + window]


def revoked_above(ca: CaFolder) -> list[Path]:
    """The CRL files of the CAs above that revoke this CA or one of its parents."""
    found = []
    for certificate, folder in zip(ca.chain, ca.parents, strict=False):
        with suppress(UserError):
            crl = read_crls(folder / CRL_FILE)[0]
            if crl.get_revoked_certificate_by_serial_number(certificate.serial_number):
                found.append(folder / CRL_FILE)
    return found


def relatives_with_name(ca: CaFolder, name: str, now: float) -> list[Path]:
    """The related CAs at which `name` has a live certificate. To a gateway it is the same name."""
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
        return None
    assert next_update
    remedy = f"mtlsgw-ca crl{dir_flag(folder)}"
    return Deadline("crl", str(folder / CRL_FILE), int(next_update.timestamp()), remedy)


def _remedy(ca: CaFolder, entry: Entry) -> str:
    if entry.holder == Holder.CA:
        return f"mtlsgw-ca init --dir NEW --parent {quoted(ca.path)} --replaces OLD"
    return f"mtlsgw-ca renew {quoted(entry.name)}{dir_flag(ca.path)}"
