"""Copying the state: into a backup while the gateway runs, or into a fleet's database."""

import sqlite3
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, Any

from mtlsgw.audit.format import CURRENT, Segment, audit_folder, rotated_files
from mtlsgw.audit.writer import sole_writer
from mtlsgw.backups.archive import HomePacker, add_digest, add_manifest
from mtlsgw.controls import approvals
from mtlsgw.daemon.state import STORE, store_has_gone_back
from mtlsgw.sandbox.paths import real, within
from mtlsgw.sandbox.plan import Planner
from mtlsgw.secrets.storage import (
    FLEET,
    connect_store,
    is_store_lost,
    load_keys,
    require_key,
    require_no_restore,
    require_whole_state,
)
from mtlsgw.settings.backend import Sandbox
from mtlsgw.settings.model import Config
from mtlsgw.store import commits
from mtlsgw.store.heartbeat import Heartbeat, heartbeat_path
from mtlsgw.store.keys import Keys, master_path
from mtlsgw.store.records import Transaction
from mtlsgw.store.sqlite import store_path
from mtlsgw.store.store import Store
from pki.errors import UserError
from pki.files import sync_folder

APPROVAL_KINDS = (approvals.KIND, approvals.ARGUMENTS, approvals.LATEST, approvals.QUEUE)


def write_backup(config: Config, out: IO[bytes]) -> list[str]:
    """Archive the store, the audit log, the keys and the homes. Return what went wrong in homes."""
    state_dir = config.settings.state_dir
    require_no_restore(state_dir)
    if config.settings.store is None:  # A fleet's is not on its nodes.
        require_whole_state(state_dir)
        _require_current_store(state_dir)
    has_store = (state_dir / STORE).exists()
    if not (has_store or audit_folder(state_dir).exists()):
        raise UserError(f"there is nothing to back up in {state_dir}; has the gateway run?")
    with tarfile.open(fileobj=out, mode="w") as archive:
        add_manifest(archive, time.time())
        if has_store:
            _add_store(archive, state_dir)
        if audit_folder(state_dir).exists():
            _add_log(archive, audit_folder(state_dir))
        for path in _beside_the_records(state_dir):  # After them, so none that they need is missed.
            archive.add(path.resolve(), str(path.relative_to(state_dir)), recursive=False)
        homes = HomePacker(archive, out)
        homes.add_all(state_dir)
        add_digest(archive)
    out.flush()
    return homes.problems


def _require_current_store(state_dir: Path) -> None:
    """A copy of a store that has gone back would no longer show that."""
    if store_has_gone_back(state_dir):
        raise UserError(
            f"{state_dir / STORE} is older than the audit log; put the newer one back, or start"
            " the gateway on it once, which repairs it"
        )


def exposure(config: Config, file: Path) -> str | None:
    """A warning, if a backend could read this backup. Backends run as the state's owner."""
    state_dir, backends = config.settings.state_dir, config.settings.backends
    if file.stat().st_uid != state_dir.stat().st_uid or within(real(file), [real(state_dir)]):
        return None
    if not any(_is_given(config, name, real(file)) for name in backends):
        return None
    return (
        f"backends run as the owner of {file}, so they can read the keys in it; move it off this"
        f" host or into {state_dir}"
    )


def _is_given(config: Config, backend: str, file: Path) -> bool:
    """Whether a backend has no sandbox, or one that names a folder which holds this file."""
    if not isinstance(box := config.settings.backends[backend].sandbox, Sandbox):
        return True
    access = Planner(config, backend, None, {}).access(box, ())
    return within(file, map(real, (*access.read, *access.write, *access.named)))


def _add_store(archive: tarfile.TarFile, state_dir: Path) -> None:
    """Copy through SQLite, since the file alone lacks what is still in the write-ahead log."""
    with tempfile.NamedTemporaryFile(dir=state_dir, prefix=".backup-") as copy:
        try:
            with closing(sqlite3.connect(state_dir / STORE)) as store:
                store.execute("VACUUM INTO ?", (copy.name,))
            _drop_approvals(copy.name)
        except sqlite3.Error as error:
            raise UserError(f"cannot copy the store {state_dir / STORE}: {error}") from None
        archive.add(copy.name, STORE)


def _drop_approvals(path: str) -> None:
    """Remove approvals, so that one used after the backup cannot work again after a restore."""
    with closing(sqlite3.connect(path)) as copy, copy:
        copy.executemany("DELETE FROM records WHERE kind = ?", [(kind,) for kind in APPROVAL_KINDS])


def _add_log(archive: tarfile.TarFile, folder: Path) -> None:
    """The newest file is opened first, so a rotation meanwhile can neither hide nor repeat it."""
    archive.add(folder.resolve(), folder.name, recursive=False)
    with ExitStack() as held:
        current = None
        with suppress(FileNotFoundError):  # For a moment, during a rotation.
            current = held.enter_context(Segment(folder / CURRENT))
        first = current.first() if current else None
        for seq, path in rotated_files(folder).items():
            if first is None or seq < first.seq:
                archive.add(path, f"{folder.name}/{path.name}")
        if current:
            entry = archive.gettarinfo(folder.resolve(), f"{folder.name}/{CURRENT}")
            entry.type, entry.mode, entry.size = tarfile.REGTYPE, 0o600, current.end
            archive.addfile(entry, _Reading(current))


class _Reading:
    def __init__(self, segment: Segment) -> None:
        self._segment, self._offset = segment, 0

    def read(self, size: int = 0) -> bytes:
        self._offset += size
        return self._segment.read(self._offset - size, self._offset)


def _beside_the_records(state_dir: Path) -> Iterator[Path]:
    for pattern in ("audit/configs", "audit/configs/[!.]*", "audit/*.bin", "keys", "keys/[!.]*"):
        yield from sorted(state_dir.glob(pattern))


# Moving a lone gateway's store into a fleet's database.

Rows = list[tuple[Any, ...]]
ALL_RECORDS = "SELECT kind, key, value, expires FROM records WHERE kind NOT IN (?, ?)"
NOT_MOVED = FLEET, commits.KIND


def migrate(config: Config) -> tuple[Counter[str], Path]:
    """How many records of each kind were moved, and where the old file now lies.

    All move or none does, and after an interruption it can be run again.
    """
    state_dir = config.settings.state_dir
    old, kept = store_path(state_dir), state_dir / "store.migrated.db"
    _require_movable(config, old, kept)
    audit_folder(state_dir).mkdir(mode=0o700, exist_ok=True)
    with sole_writer(audit_folder(state_dir)):  # So no gateway runs on this state meanwhile.
        with closing(Store.open(state_dir)) as lone:
            rows = lone.transact_here(lambda records: records.execute(ALL_RECORDS, NOT_MOVED))
        with closing(connect_store(config)) as fleet:
            fleet.transact_here(lambda records: _fill(records, config, rows), lock=FLEET)
        # Without a heartbeat, the log that is yet to be shipped would mean a restored database.
        heartbeat_path(state_dir).unlink(missing_ok=True)
        Heartbeat(state_dir)
        old.rename(kept)
        sync_folder(state_dir)
    return Counter(kind for kind, *_ in rows), kept


def _require_movable(config: Config, old: Path, kept: Path) -> None:
    state_dir = config.settings.state_dir
    if config.settings.store is None:
        raise UserError(f"set `store: postgresql://...` in {config.path} first")
    if not old.exists():
        raise UserError(f"there is no {old} to migrate")
    require_no_restore(state_dir)
    if is_store_lost(state_dir):
        require_whole_state(state_dir)
    _require_current_store(state_dir)
    if kept.exists():
        raise UserError(f"{kept} is left from an earlier migration; move it away")
    # Sealed values, digests and session ids all rest on that key.
    if master_path(state_dir).exists() and (
        Keys.load(state_dir).fingerprint != load_keys(config).fingerprint
    ):
        raise UserError(
            f"what is sealed in {old} opens only with the key in {master_path(state_dir)};"
            " make that file's content the secret in `store_key`"
        )


def _fill(records: Transaction, config: Config, rows: Rows) -> None:
    present = set(records.execute(ALL_RECORDS, NOT_MOVED))
    if present and present != set(rows):
        raise UserError(
            "the database is already in use, and two states cannot be merged;"
            " migrate into an empty one, before any other node starts"
        )
    require_key(records, config)
    for row in () if present else rows:
        records.execute("INSERT INTO records (kind, key, value, expires) VALUES (?, ?, ?, ?)", row)
        records.changed.add(row[0])
