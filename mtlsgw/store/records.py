"""The store's key-value table: records by kind and key, which may expire."""

import time
from collections.abc import Sequence
from typing import Any, Protocol

import cbor2

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import canonical

NEVER = 1e18
AFTER_ALL_KEYS = "\U0010ffff"
TIMEOUT_SECONDS = 5  # For a free thread, for a connection, and for each answer.
# Kinds whose changes a fleet is not notified of. They change with every call and nobody waits for
# them, and PostgreSQL commits transactions that notify only one at a time.
UNWATCHED = frozenset(
    {"rate", "flow", "nonce", "round", "run-lease", "approval-awaited", "heartbeat"}
)
KEYS_AT_ONCE = 500  # In one statement. Older SQLite versions take 999 parameters at most.


class Execute(Protocol):
    """How a Transaction runs SQL on its database."""

    def __call__(self, sql: str, parameters: Sequence[Any] = (), /) -> list[tuple[Any, ...]]:
        """Run one statement, with `?` for each parameter, and return its rows."""


class Transaction:
    """Access to the records within one transaction. A value is anything that CBOR can hold.

    An expired record reads as absent. `changed` collects the kinds that were written. In a fleet,
    `now` is the database's time, so that all nodes agree on what has expired.
    """

    def __init__(self, execute: Execute, now: float | None = None) -> None:
        self.execute = execute
        self.now = time.time() if now is None else now
        self.changed: set[str] = set()

    @property
    def earliest_now(self) -> float:
        """The time by which to delete. One clock that is fast, ours or the store's, is ignored."""
        return min(self.now, time.time())

    def get(self, kind: str, key: str) -> Any:
        """Return the value, or None if there is none."""
        rows = self.execute(
            "SELECT value FROM records WHERE kind = ? AND key = ? AND expires > ?",
            (kind, key, self.now),
        )
        return _decode(kind, key, rows[0][0]) if rows else None

    def get_encoded(self, kind: str, keys: Sequence[str]) -> dict[str, bytes]:
        """Return those of the records that exist, as they are stored."""
        found: dict[str, bytes] = {}
        for start in range(0, len(keys), KEYS_AT_ONCE):
            some = keys[start : start + KEYS_AT_ONCE]
            found |= self.execute(
                "SELECT key, value FROM records WHERE kind = ? AND expires > ?"
                f" AND key IN ({', '.join('?' * len(some))})",
                (kind, self.now, *some),
            )
        return found

    def scan(self, kind: str, prefix: str = "") -> dict[str, Any]:
        """Return the records whose keys begin with `prefix`, in the order of their keys."""
        rows = self.execute(
            "SELECT key, value FROM records"
            " WHERE kind = ? AND key >= ? AND key < ? AND expires > ? ORDER BY key",
            (kind, prefix, prefix + AFTER_ALL_KEYS, self.now),
        )
        return {key: _decode(kind, key, value) for key, value in rows}

    def put(self, kind: str, key: str, value: Any, expires: float = NEVER) -> None:
        """Add or replace a record. `expires` is a Unix time."""
        self.execute(
            "INSERT INTO records (kind, key, value, expires) VALUES (?, ?, ?, ?) ON CONFLICT"
            " (kind, key) DO UPDATE SET value = excluded.value, expires = excluded.expires",
            (kind, key, canonical(value), expires),
        )
        self.changed.add(kind)

    def delete(self, kind: str, key: str) -> None:
        self.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
        self.changed.add(kind)

    def purge(self) -> bool:
        """Delete expired records. Return whether there may be more."""
        self.execute("DELETE FROM records WHERE expires <= ?", (self.now,))
        return False


def _decode(kind: str, key: str, value: bytes) -> Any:
    """Refuse a damaged record: to take it for missing could lift a restriction. See `typed`."""
    try:
        return cbor2.loads(value)
    except (cbor2.CBORError, TypeError):
        message = "A record in the gateway's store is damaged; tell its administrator."
        detail = f"the {kind} record {key!r:.100} is damaged"
        raise Refused(Reason.STORE_UNAVAILABLE, message, detail=detail) from None


def describe(error: BaseException) -> str:
    """A database's error message on one line."""
    return " ".join(str(error).split())
