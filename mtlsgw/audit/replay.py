"""Reading administrators' acts back from the audit log, for a store that has lost them.

Where the log leaves a doubt, the outcome is the one that restricts. An act with no result, as after
a crash, may have happened: so it counts if it blocks or forgets, and not if it lifts a block.
The same holds for every act in a log that does not verify.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit.format import END, MAX_UNSIGNED, parse_stamp
from mtlsgw.audit.query import WINDOW
from mtlsgw.audit.reader import Reader
from mtlsgw.audit.verify import verify
from mtlsgw.identity import blocks
from mtlsgw.protocol.refusals import Refused
from mtlsgw.store.records import Transaction

BLOCK, UNBLOCK, FORGET, LOGOUT = "admin/block", "admin/unblock", "admin/forget", "admin/logout"
MOVE = "admin/move"
METHODS = BLOCK, UNBLOCK, FORGET, LOGOUT, MOVE
SPAN = 10 * WINDOW  # An act's result is at most this many records after its decision.


class LoggedRecord(msgspec.Struct):
    """The fields of a decision or a result that an act is rebuilt from."""

    seq: int
    time: str
    request: str = ""
    identity: str = ""
    method: str = ""
    decision: str = ""
    tool: str = ""  # The name or serial, as it was typed.
    values: dict[str, Any] = {}
    of: int | None = None
    outcome: str = ""
    block_at: float | None = None  # The `at` of the block that was set or lifted.


class Act(NamedTuple):
    """A block, unblock, forget, logout or move that took effect, or may have."""

    decision: LoggedRecord
    result: LoggedRecord | None

    @property
    def time(self) -> float:
        return parse_stamp(self.decision.time)


def verifies(reader: Reader, start: int, key: Ed25519PublicKey) -> bool:
    """Whether all that `read_acts` reads is as it was written. This blocks."""
    lines = reader.lines(max(start - SPAN - MAX_UNSIGNED - 1, 0), END)  # So from a checkpoint.
    report = verify(lines, key, partial=True)
    return report.ok and report.first <= max(start, report.kept_from)


def reaches_back(reader: Reader, start: int) -> bool:
    """Whether the log still has record `start`. Acts in a part that was pruned are unknown."""
    return reader.summary().first.seq <= max(start, 1)


def read_acts(reader: Reader, start: int, verified: bool) -> list[Act]:
    """The acts that ended at or after record `start`, oldest first. This blocks.

    A long log takes a while, so call it before the transaction that uses the acts.
    """
    acts = []
    for decision in _records(reader, max(start - SPAN, 0), END, b'"method":"admin/'):
        if decision.decision != "allowed" or decision.method not in METHODS:
            continue
        if decision.method in (UNBLOCK, MOVE) and not verified:
            continue
        later = _records(reader, decision.seq + 1, decision.seq + SPAN, decision.request.encode())
        result = next((each for each in later if each.of == decision.seq), None)
        if result is None:
            if decision.method != UNBLOCK and decision.seq >= start:
                acts.append(Act(decision, None))
        elif result.outcome == "ok" and result.seq >= start:
            acts.append(Act(decision, result))
    return acts


def replay_blocks(records: Transaction, acts: Iterable[Act]) -> list[str]:
    """Bring the blocks up to date with these acts. Hold the lock `blocks.KIND`.

    No block is narrowed, and an unblock lifts only the very block that it lifted before. So the
    nodes of a fleet can replay their logs in any order, and more than once.

    Returns the targets that stay blocked although their last act is an unblock.
    """
    last: dict[str, str] = {}
    replayed: dict[str, float] = {}
    for decision, result in acts:
        at = result.block_at if result else None
        for entry in _blocks_of(decision, at):
            target = blocks.target_of(entry)
            if decision.method in (BLOCK, UNBLOCK):
                last[target] = decision.method
            if decision.method == BLOCK:
                blocks.put_back(records, [entry])
                replayed[target] = entry["at"]
            elif decision.method == UNBLOCK:  # Version 0.1.0 did not record `block_at`.
                blocks.lift_if_same(records, target, at or replayed.get(target))
    return [target for target in blocks.read_blocks(records) if last.get(target) == UNBLOCK]


def logged_out_of(logout: Act) -> list[str]:
    """The backend's name, and the earlier ones under which an older store may have the login."""
    earlier = logout.decision.values.get("earlier")
    return [logout.decision.tool, *map(str, earlier if isinstance(earlier, list) else ())]


def moves(acts: Iterable[Act]) -> list[tuple[str, str]]:
    """The old and the new name in each move, oldest first."""
    decisions = (act.decision for act in acts if act.decision.method == MOVE)
    return [(each.tool, str(each.values.get("to"))) for each in decisions]


def _records(reader: Reader, start: int, stop: int, text: bytes) -> Iterator[LoggedRecord]:
    """Yield the records that contain `text`. Damaged lines are left to the verifier."""
    for line in reader.lines(start, stop, text):
        if text in line:
            with suppress(ValueError):
                record = msgspec.json.decode(line, type=LoggedRecord)
                parse_stamp(record.time)
                yield record


def _blocks_of(decision: LoggedRecord, at: float | None) -> Iterator[blocks.Block]:
    """Version 0.1.0 did not record whether the target was a name or a serial, so try both."""
    values = decision.values
    name, serial = values.get("identity"), values.get("serial")
    either = [(decision.tool, None), (None, decision.tool)]
    for target in [(name, serial)] if name or serial else either:
        with suppress(Refused):
            yield blocks.new_block(
                name=target[0],
                serial=target[1],
                issued_before=values.get("issued_before"),
                by=decision.identity,
                note=values.get("note", ""),
                at=at or parse_stamp(decision.time),
            )
