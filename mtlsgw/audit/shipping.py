"""Copying this node's audit log to the fleet's database, with no gap and no duplicate.

The database holds each node's lines unchanged, in blocks, so they can still be verified. It also
holds one `Chain` for each node's log, which says how far that has been shipped.

Only the database keeps this progress, and one transaction both adds blocks and advances it. So
shipping continues at the right record after a crash, after a commit whose answer was lost, and
after the database is restored from a backup.
"""

import hmac
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count, groupby, islice
from typing import NamedTuple

import msgspec
import trio

from mtlsgw.audit import format
from mtlsgw.audit.format import FORMAT, Position, Totals, hash_of, position_of
from mtlsgw.audit.reader import Reader
from mtlsgw.audit.writer import AuditLog
from mtlsgw.protocol.refusals import Refused
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError

log = logging.getLogger(__name__)

TICK = 0.5  # Seconds.
RECHECK_EVERY = 20  # Ticks. Even with nothing to ship, check that the database has lost nothing.
PRUNE_EVERY = 120  # Ticks.
BLOCKS_AT_ONCE = 64
PRUNED_AT_ONCE = 10_000

# The length of a time up to its minute. No block spans two minutes.
MINUTE = len("2027-01-31T14:00")
KEY_PURPOSE = "audit-chains"
COLUMNS = "id, chain, first_seq, last_seq, first_time, last_time, allowed, refused"


# What the database holds.


class Chain(msgspec.Struct):
    """The state of one node's log in the database."""

    format: int
    chain: str
    node: str
    key: bytes  # The public key for its checkpoints.
    proof: bytes  # A MAC, which shows that a holder of the fleet's key registered that public key.
    first: int = 0  # The first record that the database keeps.
    last: Position | None = None
    hash: bytes = b""  # The hash of `last`.
    signed: tuple[int, str] = (0, "")  # The last checkpoint's number and hash.
    closed: bool = False
    kept_from: int = 1
    totals: Totals = msgspec.field(default_factory=Totals)
    size: int = 0

    @property
    def last_seq(self) -> int:
        """The sequence number of the last record that was shipped, or 0."""
        return self.last.seq if self.last else 0

    def proof_under(self, secret: bytes) -> bytes:
        return hmac.digest(secret, self.key + self.chain.encode(), "sha256")


class Block(NamedTuple):
    """Consecutive lines of one chain, all from one file and one minute."""

    id: int
    chain: str
    first_seq: int
    last_seq: int
    first_time: str
    last_time: str
    allowed: int  # The chain's totals before this block.
    refused: int
    lines: bytes | None  # None where a search has left them out.


def read_chains(records: Transaction) -> dict[str, Chain]:
    rows = records.execute("SELECT chain, state FROM audit_chains ORDER BY chain")
    return {name: _decode(name, state) for name, state in rows}


def read_chain(records: Transaction, name: str) -> Chain | None:
    rows = records.execute("SELECT state FROM audit_chains WHERE chain = ?", (name,))
    return _decode(name, rows[0][0]) if rows else None


def save_chain(records: Transaction, chain: Chain) -> None:
    records.execute(
        "INSERT INTO audit_chains VALUES (?, ?)"
        " ON CONFLICT (chain) DO UPDATE SET state = excluded.state",
        (chain.chain, msgspec.msgpack.encode(chain)),
    )


def by_minute(lines: list[bytes]) -> Iterator[tuple[list[bytes], Position, Position]]:
    """Split lines of one file into blocks, each with the positions of its first and last record."""
    first, last = position_of(lines[0]), position_of(lines[-1])
    if first and last and first.time[:MINUTE] == last.time[:MINUTE]:
        yield lines, first, last
        return
    # A line that was damaged on disk has no position, and is left out. `verify` reports the gap.
    placed = [(position, line) for line in lines if (position := position_of(line))]
    for _, group in groupby(placed, lambda each: each[0].time[:MINUTE]):
        minute = list(group)
        yield [line for _, line in minute], minute[0][0], minute[-1][0]


def count_into(totals: Totals, lines: list[bytes]) -> None:
    totals.add([line for line in lines if b'"type":"decision"' in line])


def _decode(name: str, state: bytes) -> Chain:
    with suppress(ValueError):
        if (chain := msgspec.msgpack.decode(state, type=Chain)).format <= FORMAT:
            return chain
    raise UserError(f"the store's entry for audit chain {name} is damaged, or of a newer mtlsgw")


# Shipping and pruning.


class Shipper:
    """Ships one node's log in the background, and prunes the logs in the database.

    While the database is down, records wait on the node's disk and `last_error` says why.
    """

    def __init__(self, audit: AuditLog, store: Store, keys: Keys) -> None:
        self.last_error: str | None = None
        self.shipped = 0  # The last record that the database is known to hold.
        self._audit, self._store = audit, store
        self._reader = Reader(audit.folder)
        self._name = audit.head.chain
        self._node = os.environ.get("MTLSGW_NODE") or socket.gethostname()
        self._secret = keys.derive(KEY_PURPOSE)
        # The hash of the last record that is known to be the same here and in the database.
        self._hash: bytes | None = None

    async def start(self) -> None:
        """Ship nothing, but raise UserError if the database is down or has another history."""
        try:
            await self._step(0)
        except Refused as refusal:
            raise UserError(f"cannot ship the audit log: {refusal.detail}") from None

    async def run(self) -> None:
        for ticks in count(1):
            await trio.sleep(TICK)
            if self.shipped != self._audit.synced or ticks % RECHECK_EVERY == 0:
                await self.ship(prune=ticks % PRUNE_EVERY == 0)

    async def ship(self, *, prune: bool = False) -> None:
        """Ship all records that are synced to disk. A failure is kept in `last_error`.

        Later records must wait: a power cut could lose them, and their numbers would be used again.
        """
        try:
            through = self._audit.synced
            while await self._step(through):
                pass
            if prune and (keep := self._audit.settings.keep) is not None:
                await self._prune(keep)
        except (Refused, UserError, OSError) as error:
            why = str(error.detail if isinstance(error, Refused) else error)
            if self.last_error is None:
                log.warning("the audit log waits on this node's disk, unshipped: %s", why)
            self.last_error = why
        else:
            self.last_error = None

    async def _step(self, through: int) -> bool:
        """Ship one batch, up to record `through`. Return whether there may be more."""
        chain, more = await self._store.transact(
            lambda records: self._extend(records, through), lock=_lock(self._name)
        )
        self.shipped, self._hash = chain.last_seq, chain.hash
        return more

    def _extend(self, records: Transaction, through: int) -> tuple[Chain, bool]:
        chain = read_chain(records, self._name) or self._new_chain()
        if chain.last and chain.hash != self._hash:
            self._require_same_history(chain)
        blocks = list(islice(self._reader.blocks(chain.last_seq + 1, through + 1), BLOCKS_AT_ONCE))
        before = chain.last_seq
        for block in blocks:
            for lines, first, last in by_minute(block.split(b"\n")):
                _append(records, chain, lines, first, last)
        if chain.last_seq > before:
            chain.node = self._node
            save_chain(records, chain)
        return chain, before < chain.last_seq < through

    def _new_chain(self) -> Chain:
        key = self._audit.public_key.public_bytes_raw()
        chain = Chain(FORMAT, self._name, self._node, key, b"")
        chain.proof = chain.proof_under(self._secret)
        return chain

    def _require_same_history(self, chain: Chain) -> None:
        """Raise UserError unless the last shipped record matches ours, or ours was pruned."""
        ours = next(self._reader.lines(chain.last_seq, chain.last_seq + 1), None)
        pruned = ours is None and self._reader.summary().first.seq > chain.last_seq
        if not pruned and hash_of(ours or b"") != chain.hash:
            raise UserError(
                f"the store holds another record {chain.last_seq} of audit chain {chain.chain},"
                f" from {chain.node}: this state was copied from another node, or restored. Move"
                f" {self._audit.folder} away to begin a new chain"
            )

    async def _prune(self, keep: float) -> None:
        for name in await self._store.transact(read_chains):
            while await self._store.transact(partial(_prune, name, keep), lock=_lock(name)):
                pass


def _lock(chain: str) -> str:
    return f"audit {chain}"


def _append(
    records: Transaction, chain: Chain, lines: list[bytes], first: Position, last: Position
) -> None:
    """Insert a block with the chain's totals from before it, and update `chain` from its lines."""
    block = b"\n".join(lines)
    span = first.seq, last.seq, first.time, last.time
    records.execute(
        "INSERT INTO audit_blocks"
        " (chain, first_seq, last_seq, first_time, last_time, allowed, refused, lines)"
        " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (chain.chain, *span, chain.totals.allowed, chain.totals.refused, block),
    )
    chain.first, chain.last, chain.hash = chain.first or first.seq, last, hash_of(lines[-1])
    chain.size, chain.closed = chain.size + len(block) + 1, False
    count_into(chain.totals, lines)
    for index, line in enumerate(lines) if b'"type":"checkpoint"' in block else ():
        if b'"type":"checkpoint"' in line and (checkpoint := format.read_checkpoint(line)):
            chain.signed = first.seq + index, hash_of(line).decode()
            chain.kept_from = checkpoint.kept_from
            chain.closed = checkpoint.closed and line is lines[-1]


def _prune(name: str, keep: float, records: Transaction) -> bool:
    """Delete some of a chain's old blocks, and return whether there may be more.

    Only blocks older than `keep` seconds go. They must also lie before the `kept_from` that their
    node has signed, unless the whole chain is that old. `kept_from` alone is not enough, because
    that node's clock may have been fast.
    """
    if (chain := read_chain(records, name)) is None:
        return False
    cutoff = format.stamp(max(records.earliest_now - keep, 0))
    [(too_recent,)] = records.execute(
        "SELECT EXISTS (SELECT FROM audit_blocks WHERE chain = ? AND last_seq >= ?"
        " AND last_seq < ? AND last_time >= ?)",
        (name, chain.first, chain.kept_from, cutoff),
    )
    if too_recent:  # A chain must begin with a checkpoint, so all before `kept_from` go, or none.
        return False
    ended = chain.last is not None and chain.last.time < cutoff
    chain.first = chain.last_seq + 1 if ended else max(chain.first, chain.kept_from)
    sizes = records.execute(
        "DELETE FROM audit_blocks WHERE id IN (SELECT id FROM audit_blocks"
        " WHERE chain = ? AND last_seq < ? LIMIT ?) RETURNING length(lines) + 1",
        (name, chain.first, PRUNED_AT_ONCE),
    )
    chain.size -= sum(size for (size,) in sizes)
    if ended and len(sizes) < PRUNED_AT_ONCE:
        records.execute("DELETE FROM audit_chains WHERE chain = ?", (name,))
    elif sizes:
        save_chain(records, chain)
    return len(sizes) == PRUNED_AT_ONCE
