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

from mtlsgw.store.records import Transaction
from pki.errors import UserError
from pki.files import replace_file

KIND = "heartbeat"
CONTENT = re.compile(rb"mtlsgw-heartbeat-v1 ([0-9a-f]{16}) ([0-9]{16})\s*")


class Heartbeat:
    """One node's record and file. Its methods block."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "heartbeat"
        # The latest time that is known to be committed: the database's, in milliseconds.
        self.last = 0
        if not self._path.exists():
            self.node = secrets.token_hex(8)
            replace_file(self._path, self._content(), 0o600)
        elif found := CONTENT.fullmatch(self._path.read_bytes()):
            self.node, self.last = found[1].decode(), int(found[2])
        else:
            raise UserError(f"{self._path} is damaged or from a newer mtlsgw; remove it or upgrade")

    def read(self, records: Transaction) -> int:
        return int(records.get(KIND, self.node) or 0)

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
