"""The ledger: every certificate and revocation of one CA, in SQLite.

Its lock is also the lock of the CA's folder. It keeps two more lists:
- retired names were revoked and not issued since, so their next holder may be someone else;
- suspect keys (the table keys_in_doubt) may have been stolen, and are never certified again.
"""

import enum
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from cryptography import x509

from pki.errors import UserError

SCHEMA_VERSION = 1
LOCK_WAIT_SECONDS = 120

SCHEMA = f"""
CREATE TABLE settings (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE certificates (
    position INTEGER PRIMARY KEY,
    serial TEXT NOT NULL UNIQUE,
    holder TEXT NOT NULL,
    name TEXT NOT NULL,
    key_id TEXT NOT NULL,
    issued_at INTEGER NOT NULL,
    not_after INTEGER NOT NULL,
    lifetime INTEGER NOT NULL,
    is_renewal INTEGER NOT NULL,
    is_delivered INTEGER NOT NULL,
    der BLOB NOT NULL,
    is_newest INTEGER NOT NULL,
    folded_name TEXT NOT NULL
);
CREATE INDEX by_name ON certificates (folded_name);
CREATE INDEX by_key ON certificates (key_id);
CREATE INDEX renewals ON certificates (holder, not_after, name, serial)
    WHERE is_renewal AND is_newest;
CREATE TABLE revocations (
    serial TEXT PRIMARY KEY,
    revoked_at INTEGER NOT NULL,
    reason TEXT NOT NULL,
    not_after INTEGER,
    listed_after_expiry INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE retired_names (folded_name TEXT PRIMARY KEY);
CREATE TABLE keys_in_doubt (key_id TEXT PRIMARY KEY, name TEXT NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
"""

SELECT_ENTRIES = """
SELECT serial, holder, name, key_id, issued_at, certificates.not_after, lifetime, is_renewal,
       is_delivered, der, is_newest, revoked_at, reason
FROM certificates LEFT JOIN revocations USING (serial)
"""


class Holder(enum.StrEnum):
    """The kind of holder that a certificate is for."""

    IDENTITY = "identity"
    SERVER = "server"
    CA = "ca"


@dataclass(frozen=True, slots=True)
class Revocation:
    """One entry of the CRL."""

    serial: str
    revoked_at: int
    reason: str  # One of pki.ca.reasons.REASONS.
    not_after: int | None  # None: a certificate that the ledger never saw, so it is listed forever.


@dataclass(frozen=True, slots=True)
class Entry:
    """One certificate. Times are Unix seconds."""

    serial: str  # In lower-case hex.
    holder: str
    name: str
    key_id: str
    issued_at: int
    not_after: int
    lifetime: int  # As requested, and reused on renewal. The CA's expiry may cut not_after short.
    is_renewal: bool  # For a key that already had a certificate under this name.
    is_delivered: bool  # False if the command died before it had written the holder's files.
    der: bytes
    is_newest: bool = True  # Of those for this name and key.
    revoked_at: int | None = None
    reason: str | None = None

    @property
    def certificate(self) -> x509.Certificate:
        return x509.load_der_x509_certificate(self.der)

    @property
    def is_renewable(self) -> bool:
        return self.is_newest and self.revoked_at is None

    def is_live(self, now: float) -> bool:
        return self.revoked_at is None and now <= self.not_after

    def status(self, now: float) -> str:
        if self.revoked_at is not None:
            return "revoked"
        if now > self.not_after:
            return "expired"
        return "valid" if self.is_newest else "renewed"


class Ledger:
    """An open ledger. To change it: `lock`, then write, then `commit`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection.execute
        self._connection = connection

    @staticmethod
    def create(path: Path) -> None:
        path.touch(mode=0o600, exist_ok=False)
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(f"BEGIN; {SCHEMA} COMMIT;")

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Ledger"]:
        """Open an existing ledger. Changes that are not committed in the block are rolled back."""
        try:
            with closing(sqlite3.connect(path, LOCK_WAIT_SECONDS, isolation_level=None)) as opened:
                _check_version(path, opened.execute("PRAGMA user_version").fetchone()[0])
                yield cls(opened)
        except sqlite3.Error as error:
            raise UserError(f"the ledger {path} cannot be used: {_explain_error(error)}") from None

    def lock(self) -> None:
        """Keep every other command out until the ledger closes, across commits too."""
        self._sql("BEGIN EXCLUSIVE")
        # Set this only once the lock is held. In this mode a waiting command keeps its read lock,
        # so two that wait would deadlock.
        self._sql("PRAGMA locking_mode = EXCLUSIVE")

    def commit(self) -> None:
        """Commit, keep the lock, and begin the next transaction."""
        self._sql("COMMIT")
        self._sql("BEGIN")

    def setting(self, name: str) -> Any:
        row = self._sql("SELECT json FROM settings WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else None

    def set(self, **settings: object) -> None:
        for name, value in settings.items():
            self._sql("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def add(self, entry: Entry) -> None:
        self._sql(
            "INSERT INTO certificates VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*astuple(entry)[:11], entry.name.casefold()),
        )
        self.mark_newest(entry)

    def mark_newest(self, entry: Entry) -> None:
        """Make this the certificate that is watched and renewed for its name and key."""
        self._sql(
            "UPDATE certificates SET is_newest = (serial = ?) WHERE key_id = ? AND name = ?",
            (entry.serial, entry.key_id, entry.name),
        )

    def mark_delivered(self, entry: Entry) -> None:
        self._sql("UPDATE certificates SET is_delivered = 1 WHERE serial = ?", (entry.serial,))

    def entries(self) -> list[Entry]:
        return self._entries("1")

    def named(self, name: str) -> list[Entry]:
        """A name's certificates, oldest first. Case is ignored: no two names differ only in it."""
        return self._entries("folded_name = ?", name.casefold())

    def with_key(self, key_id: str) -> list[Entry]:
        return self._entries("key_id = ?", key_id)

    def with_serial(self, prefix: str) -> list[Entry]:
        """The certificates whose serial starts with `prefix`."""
        # Every hex digit sorts before "g".
        return self._entries("serial >= ? AND serial < ?", prefix, prefix + "g")

    def names(self) -> list[str]:
        return [name for (name,) in self._sql("SELECT DISTINCT name FROM certificates")]

    def live_renewals(self, holder: str, now: float) -> list[tuple[str, str]]:
        """Name and serial of the newest live renewal for each key."""
        return self._sql(
            "SELECT name, serial FROM certificates WHERE is_renewal AND is_newest AND holder = ?"
            " AND not_after >= ? AND serial NOT IN (SELECT serial FROM revocations)",
            (holder, now),
        ).fetchall()

    def revoke(self, revocation: Revocation) -> bool:
        """Record a revocation. Returns False, and changes nothing, if there is one already."""
        insert = "INSERT OR IGNORE INTO revocations VALUES (?, ?, ?, ?, 0)"
        return self._sql(insert, astuple(revocation)).rowcount == 1

    def take_crl_entries(self, this_update: int) -> list[Revocation]:
        """Return the revocations for the next CRL, and note which of them have expired.

        An entry is dropped once one CRL from after its expiry has listed it (RFC 5280, 3.3).
        """
        # Expiry is compared again each time. If the clock was ahead and has been set back, an entry
        # that was dropped too early is listed again.
        rows = self._sql(
            "SELECT serial, revoked_at, reason, not_after FROM revocations"
            " WHERE NOT (listed_after_expiry AND not_after < ?)",
            (this_update,),
        ).fetchall()
        self._sql(
            "UPDATE revocations SET listed_after_expiry = 1"
            " WHERE NOT listed_after_expiry AND not_after < ?",
            (this_update,),
        )
        return [Revocation(*row) for row in rows]

    def retired_names(self) -> list[str]:
        """The retired names, case-folded."""
        return [name for (name,) in self._sql("SELECT folded_name FROM retired_names")]

    def is_retired(self, name: str) -> bool:
        query = "SELECT 1 FROM retired_names WHERE folded_name = ?"
        return self._sql(query, (name.casefold(),)).fetchone() is not None

    def retire(self, names: Iterable[str]) -> None:
        rows = [(name.casefold(),) for name in names]
        self._connection.executemany("INSERT OR IGNORE INTO retired_names VALUES (?)", rows)

    def reinstate(self, name: str) -> None:
        self._sql("DELETE FROM retired_names WHERE folded_name = ?", (name.casefold(),))

    def suspect_keys(self) -> dict[str, str]:
        """Each suspect key's id, with the name that it was certified for."""
        return dict(self._sql("SELECT key_id, name FROM keys_in_doubt").fetchall())

    def suspect_key_owner(self, key_id: str) -> str | None:
        row = self._sql("SELECT name FROM keys_in_doubt WHERE key_id = ?", (key_id,)).fetchone()
        return row[0] if row else None

    def mark_suspect(self, keys: dict[str, str]) -> None:
        insert = "INSERT OR IGNORE INTO keys_in_doubt VALUES (?, ?)"
        self._connection.executemany(insert, keys.items())

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        rows = self._sql(f"{SELECT_ENTRIES} WHERE {condition} ORDER BY position", values)
        return [Entry(*row) for row in rows]


def _check_version(path: Path, version: int) -> None:
    if version > SCHEMA_VERSION:
        raise UserError(f"{path} was written by a newer release; upgrade mtlsgw")
    if version != SCHEMA_VERSION:
        raise UserError(f"{path} is not a ledger; restore the CA's folder from a backup")


def _explain_error(error: sqlite3.Error) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith("SQLITE_BUSY"):
        return f"another command has held it for {LOCK_WAIT_SECONDS} seconds; try again after it"
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return f"{error}; restore the CA's folder from a backup"
    return f"{error}; check the folder's permissions and free space"
