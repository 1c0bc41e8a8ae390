"""Whether an unpacked backup is fit to restore.

`archive` has compared its digest, so it is as it was written. A backup of version 0.1.0 has no
digest. Instead, all is checked in it that can be: its store, its sealed values and its audit log.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from mtlsgw.audit.format import audit_folder, key_path, read_private_key
from mtlsgw.audit.reader import Reader
from mtlsgw.audit.verify import verify
from mtlsgw.backups.archive import unusable
from mtlsgw.daemon.state import STORE, require_known_formats
from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets import broker
from mtlsgw.secrets.storage import LOG_FILES, has_history, is_store_lost
from mtlsgw.store.keys import Keys, master_path
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError


def require_usable(backup: Path, is_node: bool) -> None:
    """Raise UserError unless a gateway, or a fleet's node, could start on this state."""
    has_store = (backup / STORE).exists()
    if is_node and has_store:
        raise UserError(
            "this is a single gateway's backup, but `store` is set; restore it without that"
            " setting, then run `mtlsgw store migrate`"
        )
    if not (is_node or has_store):
        raise UserError(
            "this backup is of a fleet's node, and holds no store; set `store` as it was there"
        )
    try:
        require_known_formats(backup)
        if has_store:
            _require_store(backup)
        if any(backup.glob(LOG_FILES)) and not key_path(backup).exists():
            raise UserError("it lacks the audit log's key")
    except Refused as refusal:
        raise unusable(f"its store is damaged: {refusal.detail}") from None
    except UserError as error:  # Its advice is for a gateway's own state.
        what = str(error).partition("; ")[0]
        raise unusable(what.replace(f"{backup}/", "its ")) from None


def _require_store(backup: Path) -> None:
    if is_store_lost(backup):
        raise UserError("its store was emptied")
    if not master_path(backup).exists():
        raise UserError("it lacks the master key")
    with closing(Store.open(backup)) as store:
        if not store.transact_here(is_sound):
            raise UserError("its store is damaged")


def is_sound(records: Transaction) -> bool:
    return records.execute("PRAGMA integrity_check") == [("ok",)]


def flaws_of(backup: Path, present: Path) -> list[str]:
    """For a backup with no digest: what is damaged in it, and not in the present state too.

    The file may have decayed in other places as well, so it never replaces a gateway's state.
    """
    flaws = list(_flaws(backup))
    if flaws and has_history(present):
        known = set(_flaws(present))
        if new := [flaw for flaw in flaws if flaw not in known]:
            raise unusable(f"{new[0]}. If there is no other backup, first rename {present}")
    return flaws


def _flaws(state: Path) -> Iterator[str]:
    with suppress(UserError, OSError):  # There is no log to check.
        key = read_private_key(key_path(state)).public_key()
        for problem in verify(Reader(audit_folder(state)).every_line(), key).problems:
            yield f"audit record {problem.seq} {problem.text}"
    with suppress(UserError, Refused):
        if (state / STORE).exists() and master_path(state).exists():
            with closing(Store.open(state)) as store:
                yield from store.transact_here(lambda r: _store_flaws(r, Keys.load(state)))


def _store_flaws(records: Transaction, keys: Keys) -> list[str]:
    flaws = [
        f"the secret {key:.40} cannot be decrypted" for key in broker.unreadable(records, keys)
    ]
    for (kind,) in records.execute("SELECT DISTINCT kind FROM records"):
        try:
            records.scan(kind)
        except Refused as refusal:
            flaws.append(str(refusal.detail))
    return flaws
