"""Encrypted records of calls in the store, under keys that reveal nothing of their arguments."""

from typing import Any, TypeVar

import msgspec

from mtlsgw.audit.records import digest
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import BrokenSeal
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction

T = TypeVar("T")
FORMAT = 1


def lock_of(name: str) -> str:
    """The store's lock for all of one name's approvals, executions, flows and rates."""
    return f"calls {name}"


class EncryptedRecords:
    """Reads and writes records sealed with the master key.

    Someone who can write to the database, but lacks that key, cannot forge an approval.
    """

    def __init__(self, keys: Keys) -> None:
        self._sealer = keys.sealer("calls")
        self._key = keys.derive("fingerprints")

    def fingerprint(self, *parts: object) -> str:
        """A keyed digest: equal for equal parts, and of no use to someone without the key."""
        return digest(self._key, {"of": parts})

    def get(self, records: Transaction, kind: str, key: str, shape: type[T]) -> T | None:
        """Refuses a damaged record. Treating it as missing could let a call run again."""
        if (sealed := records.get(kind, key)) is None:
            return None
        try:
            version, value = self._sealer.open(sealed, [kind, key])
        except BrokenSeal:
            message = "The gateway's record of this call is damaged; tell its administrator."
            detail = f"the store's {kind} record {key} does not open under the master key"
            raise Refused(Reason.STORE_UNAVAILABLE, message, detail=detail) from None
        if version != FORMAT:
            message = "This call is on record with a newer gateway; try again later."
            raise Refused(Reason.STORE_UNAVAILABLE, message)
        return msgspec.convert(value, shape)

    def put(self, records: Transaction, kind: str, key: str, value: Any, expires: float) -> None:
        plain = msgspec.to_builtins(value, builtin_types=[bytes])
        records.put(kind, key, self._sealer.seal([FORMAT, plain], [kind, key]), expires)
