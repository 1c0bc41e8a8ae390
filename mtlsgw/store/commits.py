"""How a single gateway knows that its store has gone back to an earlier state.

Each commit is counted in a record, and then in a file in the audit log's folder. A store whose
count is below the file's is older than that log: it was put back from a copy or a snapshot. The
record also says how far the log had come, so a repair knows where to begin.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from mtlsgw.store import typed
from mtlsgw.store.records import Transaction
from pki.errors import UserError

KIND = "last-commit_v1"  # One record, whose key is empty.
CONTENT = re.compile(rb"mtlsgw-commits-v1 ([0-9]{16})\s*")


class LastCommit(msgspec.Struct):
    """A commit's number, and the audit log's chain and last record when a gateway last wrote."""

    number: int = 0
    chain: str = ""
    seq: int = 0


def commits_path(state_dir: Path) -> Path:
    return state_dir / "audit" / "commits"


def last_commit(records: Transaction) -> LastCommit:
    return typed.read(records, KIND, "", LastCommit, LastCommit()) or LastCommit()


class CommitCounter:
    """The count for one state folder. Its methods block."""

    def __init__(self, state_dir: Path) -> None:
        self._path = commits_path(state_dir)
        # Gives the log's chain and last record. Only the process that writes the log sets it.
        self.log_position: Callable[[], tuple[str, int]] | None = None
        self.reached = 0  # The highest number that is known to be committed.
        with suppress(FileNotFoundError):
            content = self._path.read_bytes()
            if found := CONTENT.fullmatch(content):
                self.reached = int(found[1])
            elif content.strip(b"\0"):  # A power cut can leave a new file blank.
                raise UserError(
                    f"{self._path} is damaged or from a newer mtlsgw; remove it or upgrade"
                )

    def has_gone_back(self, records: Transaction) -> bool:
        return last_commit(records).number < self.reached

    def count(self, records: Transaction) -> int | None:
        """Number this commit, unless the store has gone back: only a repair may hide that."""
        last = last_commit(records)
        return None if last.number < self.reached else self._write(records, last)

    def mark_repaired(self, records: Transaction) -> None:
        self._write(records, last_commit(records))

    def remember(self, number: int) -> None:
        """Call this after the commit. The file is not synced: a count that is too low is safe."""
        self.reached = number
        with suppress(OSError):  # There may be no log yet.
            file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(file, b"mtlsgw-commits-v1 %016d\n" % number)
            finally:
                os.close(file)

    def _write(self, records: Transaction, last: LastCommit) -> int:
        last.number = max(last.number, self.reached) + 1
        if self.log_position:
            last.chain, last.seq = self.log_position()
        records.put(KIND, "", msgspec.structs.asdict(last))
        return last.number
