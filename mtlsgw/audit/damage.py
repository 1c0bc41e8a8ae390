"""What verifying the audit log remembers: damage, and the heads that show a loss.

Both are sealed in the store, so that they outlast a restart and reach every node. A fleet's
database can lose its heads together with the records, so each node also has them in a file.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from mtlsgw.audit.chains import Place
from mtlsgw.audit.format import Head
from mtlsgw.protocol.sealing import BrokenSeal
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from pki.errors import UserError
from pki.files import replace_file

T = TypeVar("T")
FORMAT = 1


class Damage(msgspec.Struct):
    """A problem in one copy of one chain. `text` continues the phrase "record SEQ ..."."""

    place: Place
    chain: str
    node: str | None
    seq: int
    text: str
    digest: str = ""  # Of the damaged data. An acceptance holds only while this stays the same.
    # Whether it ends without acceptance once it is gone: nodes ship again what a store has lost.
    can_end: bool = False
    found: float = msgspec.field(default_factory=time.time)
    accepted_by: str | None = None

    @property
    def id(self) -> str:
        return sha256(f"{self.place} {self.chain} {self.seq} {self.text}".encode()).hexdigest()[:32]

    def is_new(self, known: "Damage | None") -> bool:
        """Whether this calls for an alarm, given what is known under its id."""
        return known is None or bool(known.accepted_by and known.digest != self.digest)

    def merged(self, known: "Damage | None") -> "Damage":
        """What to remember now that this is found."""
        if known is None or self.is_new(known):
            return self
        return msgspec.structs.replace(known, digest=self.digest)

    def __str__(self) -> str:
        where = {"disk": " on the disk of ", "store": " in the store, from "}[self.place]
        return f"record {self.seq}{f'{where}{self.node},' if self.node else ''} {self.text}"


class KnownHead(msgspec.Struct):
    """A checkpoint that was verified. Its chain must hold it until it is pruned."""

    head: Head
    node: str | None
    last_time: str  # The chain reached this time, or a later one.


class SealedRecords(Generic[T]):
    """One kind of record. One that does not open counts as absent."""

    def __init__(self, keys: Keys, kind: str, shape: type[T]) -> None:
        self._sealer, self._kind, self._shape = keys.sealer("audit-verification"), kind, shape

    def read(self, records: Transaction, prefix: str = "") -> dict[str, T]:
        return self._open(records.scan(self._kind, prefix))

    def update(self, records: Transaction, changes: Mapping[str, T | None]) -> None:
        """None deletes."""
        for key, value in changes.items():
            if value is None:
                records.delete(self._kind, key)
            else:
                records.put(self._kind, key, self._seal(key, value))

    def read_file(self, path: Path) -> dict[str, T]:
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return self._open(msgspec.json.decode(path.read_bytes(), type=dict[str, bytes]))
        return {}

    def write_file(self, path: Path, values: Mapping[str, T]) -> None:
        sealed = {key: self._seal(key, value) for key, value in values.items()}
        replace_file(path, msgspec.json.encode(sealed), 0o600)

    def _seal(self, key: str, value: T) -> bytes:
        return self._sealer.seal([FORMAT, msgspec.to_builtins(value)], [self._kind, key])

    def _open(self, sealed: Mapping[str, bytes]) -> dict[str, T]:
        found = {}
        for key, each in sealed.items():
            with suppress(BrokenSeal):
                version, value = self._sealer.open(each, [self._kind, key])
                if version != FORMAT:
                    raise UserError(f"the {self._kind} records are of a newer mtlsgw")
                found[key] = msgspec.convert(value, self._shape)
        return found
