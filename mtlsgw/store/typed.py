"""Reading a record that may be damaged, where the reader knows a safe value to use instead."""

from typing import Any, TypeVar

import cbor2
import msgspec

from mtlsgw.store.records import AFTER_ALL_KEYS, Transaction

T = TypeVar("T")


def decode(value: Any, shape: type[T], if_damaged: T) -> T:
    """Decode a row's `value` column, and check that it has this shape."""
    try:
        return msgspec.convert(cbor2.loads(value), shape)
    except (cbor2.CBORError, ValueError, TypeError):
        return if_damaged


def read(records: Transaction, kind: str, key: str, shape: type[T], if_damaged: T) -> T | None:
    """Read a record of a kind that never expires. None if there is none."""
    rows = records.execute("SELECT value FROM records WHERE kind = ? AND key = ?", (kind, key))
    return decode(rows[0][0], shape, if_damaged) if rows else None


def scan(
    records: Transaction, kind: str, prefix: str, shape: type[T], if_damaged: T
) -> dict[str, T]:
    """Like `Transaction.scan`."""
    query = "SELECT key, value FROM records WHERE kind = ? AND key >= ? AND key < ? AND expires > ?"
    rows = records.execute(query, (kind, prefix, prefix + AFTER_ALL_KEYS, records.now))
    return {key: decode(value, shape, if_damaged) for key, value in sorted(rows)}
