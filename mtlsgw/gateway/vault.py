"""Records of calls in the store: sealed, and under keys that say nothing of their arguments."""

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
    """One lock for all that is counted or promised for a name, so one transaction can do it all."""
    return f"calls {name}"


class Vault:
    """Whoever can write to the database, but lacks the key, can forge no approval."""

    def __init__(self, keys: Keys) -> None:
        self._sealer = keys.sealer("calls")
        self._key = keys.derive("fingerprints")

    def fingerprint(self, *parts: object) -> str:
        return digest(self._key, {"of": parts})

    def get(self, records: Transaction, kind: str, key: str, shape: type[T]) -> T | None:
        if (sealed := records.get(kind, key)) is None:
            return None
        try:
            version, value = self._sealer.open(sealed, [kind, key])
        except BrokenSeal:  # Taken for missing, it would let a call run again.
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
