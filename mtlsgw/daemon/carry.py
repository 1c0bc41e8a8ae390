"""Carrying what is newer and safer from the present state over to an unpacked backup.

Only the unpacked backup is changed. The present state may be damaged, gone, older than the backup,
or another gateway's. Whatever can be read of it only ever restricts the backup further, except
that a block is lifted where the log shows that this very block was.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from mtlsgw.audit import format
from mtlsgw.audit.appender import log_files
from mtlsgw.audit.background import HEADS
from mtlsgw.audit.format import Segment, audit_folder, hash_of, key_path
from mtlsgw.audit.query import Filter
from mtlsgw.audit.reader import Reader
from mtlsgw.daemon.backup import APPROVAL_KINDS
from mtlsgw.identity import blocks, crl_store, restored
from mtlsgw.protocol.refusals import Refused
from mtlsgw.secrets import broker
from mtlsgw.secrets.storage import is_store_empty
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError

# Kinds of record that are not simply copied: they come from the backup, or are merged.
NOT_COPIED = (*broker.KINDS, blocks.KIND, crl_store.HEADERS, crl_store.SERIALS, restored.KIND)
# These are true only of a state that went on from the backup.
ONLY_IF_NEWER = (*APPROVAL_KINDS, HEADS)
ROWS_AT_ONCE = 100


# The audit log.


def log_continues(present: Path, backup: Path) -> bool:
    """Whether the present log is the backup's log, as long or longer, and can be continued."""
    reader = Reader(audit_folder(present))
    try:
        ours, theirs = reader.summary(), Reader(audit_folder(backup)).summary()
        key = format.read_private_key(key_path(backup)).public_key()
    except (UserError, OSError):
        return False
    last = theirs.last.seq
    if ours.chain != theirs.chain or ours.last.seq < last:
        return False
    # The same chain can have another history, after an earlier restore.
    shared = _line(reader, last)
    if shared and hash_of(shared) != hash_of(_line(Reader(audit_folder(backup)), last)):
        return False
    return format.is_signed(key, _line(reader, ours.signed.seq))


def _line(reader: Reader, seq: int) -> bytes:
    return next(reader.lines(seq, seq + 1), b"")


def reduce_log_to_repairs(present: Path, backup: Path) -> None:
    """Leave in the backup's log only files that the present log lacks, or has in a damaged form.

    Each is named as the present log names it, and gets that file's newer records.
    """
    ours, reader = _by_first_record(audit_folder(present)), Reader(audit_folder(present))
    checkpoint = format.read_checkpoint(_line(reader, reader.summary().signed.seq))
    for first, path in _by_first_record(audit_folder(backup)).items():
        pruned = checkpoint and first < checkpoint.kept_from
        if pruned or (first in ours and _begins_with(ours[first], path)):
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


def _begins_with(longer: Path, start: Path) -> bool:
    with Segment(longer) as ours, Segment(start) as theirs:
        blocks = (
            (at, min(at + format.BLOCK, theirs.size)) for at in range(0, theirs.size, format.BLOCK)
        )
        return all(ours.read(*block) == theirs.read(*block) for block in blocks)


def _append_newer(source: Path, target: Path) -> None:
    with Segment(source) as ours, Segment(target) as theirs:
        last = theirs.last()
        start = ours.find(lambda position: last is None or position.seq > last.seq)
    with source.open("rb") as newer, target.open("ab") as out:
        newer.seek(start)
        shutil.copyfileobj(newer, out)


def logs_since(
    started: float, present: Path, backup: Path, continues: bool
) -> list[tuple[Reader, int]]:
    """The logs that may show what happened after the backup began, each with where to start."""
    logs, (ours, theirs) = [], (Reader(audit_folder(state)) for state in (present, backup))
    for reader in [ours] if continues else [theirs, ours]:
        with suppress(UserError):  # There is no such log.
            start = reader.span(Filter(since=started))[0]
            if continues:  # The clock may have been set back since.
                start = min(start, theirs.summary().last.seq + 1)
            logs.append((reader, start))
    return logs


# The store.


def carry_store(records: Transaction, present: Path, is_newer: bool) -> bool:
    """Add what the present store has to the backup's. Return whether it could all be read.

    Each part is tried even if the one before failed, since damage may affect only some records.
    """
    parts: list[Callable[[Transaction], object]] = [
        lambda ours: _carry_restrictions(records, ours, is_newer),
        lambda ours: crl_store.keep_newer(records, ours),
        lambda ours: _copy_rows(records, ours, is_newer),
        is_sound,
    ]
    try:
        if is_store_empty(present):
            return False
        with closing(Store.open(present)) as store:
            return not [part for part in parts if not _succeeds(store, part)]
    except UserError:  # It is damaged, or from a newer version.
        return False


def is_sound(records: Transaction) -> bool:
    return records.execute("PRAGMA quick_check") == [("ok",)]


def _succeeds(store: Store, part: Callable[[Transaction], object]) -> bool:
    try:
        return bool(store.transact_here(part))
    except Refused:
        return False


def _carry_restrictions(records: Transaction, ours: Transaction, is_newer: bool) -> bool:
    blocks.put_back(records, blocks.read_blocks(ours).values())
    if is_newer:
        broker.withdraw_grants(records, ours)
    if unconfirmed := restored.read(ours):
        restored.require_confirmation(records, unconfirmed.checks)
    return True


def _copy_rows(records: Transaction, ours: Transaction, is_newer: bool) -> bool:
    """Copy used keys, nonces, rates, flows and the rest. Only a newer store's rows replace any."""
    insert = f"INSERT OR {'REPLACE' if is_newer else 'IGNORE'} INTO records VALUES (?, ?, ?, ?)"
    for row in _rows(ours):
        if row[0] not in NOT_COPIED and (is_newer or row[0] not in ONLY_IF_NEWER):
            records.execute(insert, row)
    return True


def _rows(records: Transaction) -> Iterator[tuple[object, ...]]:
    query = "SELECT rowid, * FROM records WHERE rowid > ? ORDER BY rowid LIMIT ?"
    rows = records.execute(query, (-1, ROWS_AT_ONCE))
    while rows:
        yield from (row[1:] for row in rows)
        rows = records.execute(query, (rows[-1][0], ROWS_AT_ONCE))
