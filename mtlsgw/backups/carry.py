"""Carrying what is newer and safer from the present state over to an unpacked backup.

Only the unpacked backup is changed. The present state may be damaged, gone, older than the backup,
or another gateway's. Whatever can be read of it only ever restricts the backup further, except
that a block is lifted where the log, or a newer store, shows that this very block was.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import format
from mtlsgw.audit.appender import Appender, log_files, recover
from mtlsgw.audit.background import HEADS
from mtlsgw.audit.format import Segment, audit_folder, hash_of, key_path
from mtlsgw.audit.query import Filter
from mtlsgw.audit.reader import Reader, lines_in
from mtlsgw.audit.verify import verify
from mtlsgw.backups.backup import APPROVAL_KINDS
from mtlsgw.backups.integrity import is_sound
from mtlsgw.controls import idempotency
from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.daemon.rollback import Evidence, read_evidence
from mtlsgw.identity import blocks, crl_store, restored
from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets import broker
from mtlsgw.secrets.storage import is_store_lost
from mtlsgw.store import commits
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError

T = TypeVar("T")

# Kinds of record that are not simply copied: they come from the backup, or are merged.
NOT_COPIED = (
    *(*broker.KINDS, broker.FORGOTTEN, blocks.KIND, restored.KIND, commits.KIND),
    *(crl_store.HEADERS, crl_store.SERIALS),
)
# These are true only of a state that went on from the backup.
ONLY_IF_NEWER = (*APPROVAL_KINDS, HEADS, blocks.LIFTED)
# One of these that does not open under the backup's master key would refuse its calls.
SEALED = (idempotency.KIND, idempotency.KEYS, idempotency.RESULTS)
ROWS_AT_ONCE = 100


# The audit log.


def log_key(state: Path) -> Ed25519PublicKey | None:
    try:
        return format.read_private_key(key_path(state)).public_key()
    except (UserError, OSError):
        return None


def log_continues(present: Path, backup: Path) -> bool:
    """Whether the present log is the backup's log, as long or longer, and can be continued."""
    reader, key = Reader(audit_folder(present)), log_key(backup)
    try:
        ours, theirs = reader.summary(), Reader(audit_folder(backup)).summary()
    except (UserError, OSError):
        return False
    last = theirs.last.seq
    if key is None or ours.chain != theirs.chain or ours.last.seq < last:
        return False
    # The same chain can have another history, after an earlier restore.
    shared = hash_at(present, last)
    if shared and shared != hash_at(backup, last):
        return False
    return format.is_signed(key, _line(reader, ours.signed.seq))


def hash_at(state: Path, seq: int) -> bytes:
    """The hash of a record in this state's log. Empty if there is no such record."""
    return hash_of(_line(Reader(audit_folder(state)), seq))


def _line(reader: Reader, seq: int) -> bytes:
    return next(reader.lines(seq, seq + 1), b"")


def reduce_log_to_repairs(present: Path, backup: Path) -> None:
    """Leave in the backup's log only files that the present log lacks, or has in a damaged form.

    Each is named as the present log names it, and gets that file's newer records. A file that is
    damaged in the backup replaces none.
    """
    ours, reader = _by_first_record(audit_folder(present)), Reader(audit_folder(present))
    checkpoint = format.read_checkpoint(_line(reader, reader.summary().signed.seq))
    for first, path in _by_first_record(audit_folder(backup)).items():
        pruned = checkpoint and first < checkpoint.kept_from
        if pruned or (first in ours and not _repairs(path, ours[first], log_key(backup))):
            path.unlink()
        elif first in ours:
            _append_newer(ours[first], path)
            path.rename(path.with_name(ours[first].name))
        else:
            path.rename(format.rotated_path(path.parent, first))


def _by_first_record(folder: Path) -> dict[int, Path]:
    files = format.rotated_files(folder)
    for path in set(log_files(folder)) - set(files.values()):
        with Segment(path) as segment:
            if first := segment.first():
                files[first.seq] = path
    return files


def _repairs(backed_up: Path, present: Path, key: Ed25519PublicKey | None) -> bool:
    with Segment(present) as ours, Segment(backed_up) as theirs:
        blocks = (
            (at, min(at + format.BLOCK, theirs.size)) for at in range(0, theirs.size, format.BLOCK)
        )
        if all(ours.read(*block) == theirs.read(*block) for block in blocks):
            return False
        return key is not None and verify(lines_in(theirs), key, partial=True).ok


def _append_newer(source: Path, target: Path) -> None:
    with Segment(source) as ours, Segment(target) as theirs:
        last = theirs.last()
        start = ours.find(lambda position: last is None or position.seq > last.seq)
    with source.open("rb") as newer, target.open("ab") as out:
        newer.seek(start)
        shutil.copyfileobj(newer, out)


def close_log(backup: Path) -> None:
    """End the backup's log as a stop does. It was copied while it was open, which is no crash."""
    folder, key = audit_folder(backup), format.read_private_key(key_path(backup))
    with closing(Appender(folder, key, recover(folder, key.public_key())[0])) as file:
        file.checkpoint(closed=True)


def evidence_since(started: float, present: Path, backup: Path, continues: bool) -> Evidence:
    """What the logs show of the time after the backup began."""
    found = []
    for state in [present] if continues else [backup, present]:
        with suppress(UserError):  # There is no such log.
            reader = Reader(audit_folder(state))
            start = reader.span(Filter(since=started))[0]
            if continues:  # The clock may have been set back since.
                start = min(start, Reader(audit_folder(backup)).summary().last.seq + 1)
            if start < format.END:
                found.append(read_evidence(reader, start, log_key(backup if continues else state)))
    return Evidence(
        [act for each in found for act in each.acts],
        [execution for each in reversed(found) for execution in each.executions],
        all(each.verified for each in found),
        all(each.complete for each in found),
    )


# The store.


def read_store(present: Path, work: Callable[[Transaction], T]) -> T | None:
    """What `work` returns on the present store. None if that is lost, damaged or too new."""
    with suppress(UserError, Refused):
        if not is_store_lost(present):
            with closing(Store.open(present)) as store:
                return store.transact_here(work)
    return None


def carry_store(
    records: Transaction,
    encrypted: EncryptedRecords,
    present: Path,
    is_newer: bool,
    moves: list[tuple[str, str]],
) -> bool:
    """Add what the present store has to the backup's. Return whether it could all be read.

    Each part is tried even if the one before failed, since damage may affect only some records.
    """
    parts: list[Callable[[Transaction], object]] = [
        lambda ours: _carry_restrictions(records, ours, is_newer, moves),
        lambda ours: crl_store.keep_newer(records, ours),
        lambda ours: _copy_rows(records, encrypted, ours, is_newer),
        is_sound,
    ]
    return not [part for part in parts if not read_store(present, part)]


def carry_logouts(records: Transaction, present: Path) -> bool:
    """Keep only the logins that the present, newer store has. Return whether it could be read."""

    def carry(ours: Transaction) -> bool:
        broker.withdraw_logins(records, ours)
        return True

    return bool(read_store(present, carry))


def _carry_restrictions(
    records: Transaction, ours: Transaction, is_newer: bool, moves: list[tuple[str, str]]
) -> bool:
    in_force = blocks.read_blocks(ours).values()
    if is_newer:
        blocks.lift_like(records, ours)
    blocks.put_back(records, in_force)
    for name, at in broker.forgotten(ours).items():
        broker.note_forgotten(records, name, at)
    if is_newer:
        broker.withdraw_grants(records, ours, moves)
    if unconfirmed := restored.read(ours):
        restored.require_confirmation(records, unconfirmed.checks)
    return True


def _copy_rows(
    records: Transaction, encrypted: EncryptedRecords, ours: Transaction, is_newer: bool
) -> bool:
    """Copy used keys, nonces, rates, flows and the rest. Only a newer store's rows replace any.

    Returns whether all that is sealed belongs to the backup's master key.
    """
    insert = f"INSERT OR {'REPLACE' if is_newer else 'IGNORE'} INTO records VALUES (?, ?, ?, ?)"
    all_open = True
    for kind, key, *rest in _rows(ours):
        if kind in SEALED and not _opens(encrypted, ours, kind, key):
            all_open = False
        elif kind not in NOT_COPIED and (is_newer or kind not in ONLY_IF_NEWER):
            records.execute(insert, (kind, key, *rest))
    return all_open


def _opens(encrypted: EncryptedRecords, records: Transaction, kind: str, key: str) -> bool:
    try:
        encrypted.get(records, kind, key, object)
    except Refused:
        return False
    return True


def _rows(records: Transaction) -> Iterator[tuple[Any, ...]]:
    query = "SELECT rowid, * FROM records WHERE rowid > ? ORDER BY rowid LIMIT ?"
    rows = records.execute(query, (-1, ROWS_AT_ONCE))
    while rows:
        yield from (row[1:] for row in rows)
        rows = records.execute(query, (rows[-1][0], ROWS_AT_ONCE))
