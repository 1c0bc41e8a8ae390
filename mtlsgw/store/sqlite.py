"""The default database: one SQLite file in the state folder."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtlsgw import reserve
from mtlsgw.store.commits import CommitCounter
from mtlsgw.store.records import Transaction
from pki.errors import UserError

# Append only: the position of a step is the schema version that it leads from.
MIGRATIONS = [
    [
        "CREATE TABLE records (kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL,"
        " expires DOUBLE PRECISION NOT NULL, PRIMARY KEY (kind, key))",
        "CREATE INDEX records_by_expiry ON records (expires)",
    ],
]
# The kinds that `block`, `forget` and a start write. A transaction that changes one of them may use
# the last part of the reserve.
URGENT_KINDS = frozenset({"block", "keys_seen_v1", "secret-revision", "lock"})


def store_path(state_dir: Path) -> Path:
    return state_dir / "store.db"


class Sqlite:
    """The `Database` of a single gateway. Opening it creates or migrates the file.

    A commit needs room only in the write-ahead log, so that file has a reserve on the disk.
    """

    errors: tuple[type[Exception], ...] = (sqlite3.Error,)
    conflicts: tuple[type[Exception], ...] = ()

    def __init__(self, path: Path, counter: CommitCounter | None = None) -> None:
        self.counter = counter
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(path, 10, isolation_level=None, check_same_thread=False)
            self._migrate(path)
        except sqlite3.Error as error:
            raise UserError(f"cannot open the store {path}: {error}") from None
        # Closing a file drops the whole process's locks on it, but SQLite takes none on this one.
        self._wal = Path(f"{path.resolve()}-wal").open("r+b", buffering=0)  # noqa: SIM115

    def _migrate(self, path: Path) -> None:
        if self._version() > len(MIGRATIONS):
            raise UserError(f"{path} was written by a newer mtlsgw; upgrade, or restore a backup")
        self._execute("PRAGMA journal_mode = WAL")
        self._execute("PRAGMA secure_delete = ON")
        with self.transaction(None):
            for version in range(self._version(), len(MIGRATIONS)):
                for statement in MIGRATIONS[version]:
                    self._execute(statement)
                self._execute(f"PRAGMA user_version = {version + 1}")

    def _version(self) -> int:
        return int(self._execute("PRAGMA user_version")[0][0])

    def _execute(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._db.execute(sql, parameters).fetchall()

    @contextmanager
    def transaction(self, lock: str | None) -> Iterator[Transaction]:
        """`lock` is ignored: SQLite runs one writer at a time, so no transactions overlap."""
        with self._lock:
            with self._db:
                self._execute("BEGIN IMMEDIATE")
                records = Transaction(self._execute)
                yield records
                if records.changed and not self._has_room(records.changed):
                    raise sqlite3.OperationalError("database or disk is full")
                number = self.counter.count(records) if self.counter and records.changed else None
            if self.counter and number:
                self.counter.remember(number)

    def _has_room(self, kinds: set[str]) -> bool:
        return bool(reserve.refill(self._wal.fileno()) or kinds & URGENT_KINDS)

    def close(self) -> None:
        with self._lock:
            self._db.close()
            self._wal.close()
