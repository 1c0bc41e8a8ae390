"""How a node knows that the fleet's database has gone back to an earlier state.

With each echo (see `shared`) the node writes a rising time into a record of its own, and then into
a file. If the record is ever behind the file, the database has lost commits: it was restored from a
dump, or a standby that lacked them took over.
"""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from mtlsgw.store import typed
from mtlsgw.store.records import Transaction
from pki.errors import UserError
from pki.files import replace_file
from pki.verify import format_time

KIND = "heartbeat"
WENT_BACK = "went-back"  # The kind of the record of the last repair, while status warns of it.
WARNING_SECONDS = 24 * 3600
RUNNING_MS = 30_000  # A node with an older heartbeat than the rest had stopped.
CONTENT = re.compile(rb"mtlsgw-heartbeat-v1 ([0-9a-f]{16}) ([0-9]{16})\s*")


def note_repair(records: Transaction) -> None:
    records.put(WENT_BACK, "", records.now, records.now + WARNING_SECONDS)


def seconds_since_repair(records: Transaction) -> float:
    return abs(records.now - (typed.read(records, WENT_BACK, "", float, 0.0) or 0))


def repair_warnings(records: Transaction) -> list[str]:
    return [
        f"the store had gone back to an earlier state on {format_time(at)}, as after a restore;"
        " publish the newest CRL, check the blocks, and repeat later changes to secrets"
        for at in records.scan(WENT_BACK).values()
    ]


def heartbeat_path(state_dir: Path) -> Path:
    return state_dir / "heartbeat"


class Heartbeat:
    """One node's record and file. Its methods block.

    A missing file is made, as if the database had been seen at the time `reached`.
    """

    def __init__(self, state_dir: Path, reached: float = 0) -> None:
        self._path = heartbeat_path(state_dir)
        # The latest time that is known to be committed: the database's, in milliseconds.
        self.last = round(reached * 1000)
        if not self._path.exists():
            self.node = secrets.token_hex(8)
            replace_file(self._path, self._content(), 0o600)
        elif found := CONTENT.fullmatch(self._path.read_bytes()):
            self.node, self.last = found[1].decode(), int(found[2])
        else:
            raise UserError(f"{self._path} is damaged or from a newer mtlsgw; remove it or upgrade")

    def read(self, records: Transaction) -> int:
        return int(records.get(KIND, self.node) or 0)

    def awaited(self, records: Transaction) -> set[str]:
        """The other nodes that were running in the database's present state, and are not back."""
        stale = {node: beat for node, beat in records.scan(KIND).items() if beat < self.last}
        newest = max(stale.values(), default=0)
        return {node for node, beat in stale.items() if newest - beat < RUNNING_MS} - {self.node}

    def write(self, records: Transaction, before: int) -> int:
        """Write a time that is after `before`. Pass it to `remember` once it is committed."""
        beat = max(round(records.now * 1000), before + 1)
        records.put(KIND, self.node, beat)
        return beat

    def remember(self, beat: int) -> None:
        """The file is overwritten in place and not synced: a time that is too old does no harm."""
        self.last = beat
        with suppress(OSError), self._path.open("r+b") as file:
            os.pwrite(file.fileno(), self._content(), 0)

    def _content(self) -> bytes:
        return f"mtlsgw-heartbeat-v1 {self.node} {self.last:016}\n".encode()
