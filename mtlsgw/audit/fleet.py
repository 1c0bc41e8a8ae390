"""Reading the log of a whole fleet. Blocking, and safe from any thread.

Its rows also name their `node` and `chain`; `seq` counts within that chain. While the store is
away, every method raises Refused.
"""

import heapq
import hmac
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import shipping
from mtlsgw.audit.format import END, Head, Totals, audit_folder, place_of, stamp
from mtlsgw.audit.query import MOST_DECODED, WINDOW, Filter, Joiner, Page, Row
from mtlsgw.audit.reader import Reader, Summary, between
from mtlsgw.audit.shipping import COLUMNS, KEY_PURPOSE, MINUTE, Block, Chain
from mtlsgw.audit.verify import Finding, VerifyReport
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError

# The nodes' chains as one run of rows, in the order of their times.
#
# Time never goes back within a block. So blocks are fetched in the order of their near ends, and a
# row is given once no block still to come can hold a nearer one.

BATCH = 64  # Blocks, each of about 64 KiB at most.
SLOTS = 4096  # More than the lines in a block. The last slot stands for the block's far side.
LAST_ID = END - 1

Position = tuple[str, int, int]  # A time, a block and a slot in it.


class Merge:
    """Of `chains` as they stood: what was shipped since is left out."""

    def __init__(self, store: Store, chains: dict[str, Chain], wanted: Filter) -> None:
        self.passed = self.decoded = self.unreadable = 0  # Blocks, lines and lines.
        self._store, self._chains, self._wanted = store, chains, wanted
        self._since, self._until = wanted.times

    def oldest_first(self) -> Iterator[Row]:
        waiting: list[tuple[Position, Row]] = []
        for block in self._blocks("first_time", ">", (self._since[:MINUTE], 0), self._until):
            while waiting and waiting[0][0] < (block.first_time, block.id, 0):
                yield heapq.heappop(waiting)[1]
            for each in self._rows(block):
                heapq.heappush(waiting, each)
        yield from (row for _, row in sorted(waiting))

    def newest_first(self, cursor: int | None = None) -> Iterator[tuple[int, Row | None]]:
        """Each row with its cursor. None in place of a row shows how far the search has come."""
        start = (self._until, 0, 0) if cursor is None else self._position(cursor)
        waiting: list[tuple[Position, Row | None]] = []
        top = min(start[0], self._until)[:MINUTE] + "~", LAST_ID
        for block in self._blocks("last_time", "<", top, self._since, not_after=start[0]):
            edge = block.last_time, block.id, SLOTS - 1
            while waiting and waiting[-1][0] > edge:
                yield _with_cursor(*waiting.pop())
            waiting += [each for each in [*self._rows(block), (edge, None)] if each[0] < start]
            waiting.sort(key=lambda each: each[0])
        yield from (_with_cursor(*each) for each in reversed(waiting))

    def last(self, count: int) -> list[Row]:
        return list(islice((row for _, row in self.newest_first() if row), count))[::-1]

    def _position(self, cursor: int) -> Position:
        number, slot = divmod(min(max(cursor, 0), LAST_ID), SLOTS)
        for block in _fetch(self._store, "lines", "id = ?", number):
            places = filter(None, map(place_of, (block.lines or b"").split(b"\n")))
            times = (each.time for each in places if each.seq - block.first_seq >= slot)
            return next(times, block.last_time), number, slot
        return "", 0, 0  # It has been pruned, with all before it.

    def _blocks(
        self, end: str, way: str, start: tuple[str, int], stop: str, not_after: str = "~"
    ) -> Iterator[Block]:
        order, limit = ("ASC", "<=") if way == ">" else ("DESC", ">=")
        lines = "CASE WHEN position(? IN lines) > 0 THEN lines END"
        where = (
            f"({end}, id) {way} (?, ?) AND {end} {limit} ? AND first_time <= ?"
            f" ORDER BY {end} {order}, id {order} LIMIT {BATCH}"
        )
        while batch := _fetch(
            self._store, lines, where, self._wanted.needle, *start, stop, not_after
        ):
            yield from batch
            start = getattr(batch[-1], end), batch[-1].id

    def _rows(self, block: Block) -> list[tuple[Position, Any]]:
        self.passed += 1
        chain = self._chains.get(block.chain)
        if not (chain and block.lines and chain.first <= block.first_seq <= chain.reach):
            return []
        joiner, lines = Joiner(self._wanted), block.lines.split(b"\n")
        rows = list(joiner.feed(lines))
        self.decoded += len(lines)
        self.unreadable += joiner.unreadable
        rows += self._await_results(joiner, block)
        return [
            ((row["time"], block.id, row["seq"] - block.first_seq), row)
            for row in named(rows, chain)
            if row["seq"] <= block.last_seq
        ]

    def _await_results(self, joiner: Joiner, block: Block) -> Iterator[Row]:
        later = chain_lines(self._store, block.chain, block.last_seq + 1, block.last_seq + WINDOW)
        while joiner.is_waiting and (line := next(later, None)) is not None:
            if (place := place_of(line)) and place.type == "result":
                yield from joiner.feed([line])
        yield from joiner.release()


def chain_lines(store: Store, chain: str, start: int, through: int) -> Iterator[bytes]:
    """The blocks that hold those records. The first alone is fetched first: it often will do."""
    where, most = "chain = ? AND last_seq >= ? ORDER BY last_seq LIMIT ?", 1
    while start <= through and (batch := _fetch(store, "lines", where, chain, start, most)):
        for block in batch:
            if start <= through:
                yield from (block.lines or b"").split(b"\n")
                start = block.last_seq + 1
        most = min(4 * most, BATCH)


def named(rows: Iterable[Row], chain: Chain) -> Iterator[Row]:
    return (row | {"node": chain.node, "chain": chain.chain} for row in rows)


def _with_cursor(position: Position, row: Row | None) -> tuple[int, Row | None]:
    return position[1] * SLOTS + position[2], row


def _fetch(store: Store, lines: str, where: str, *parameters: object) -> list[Block]:
    statement = f"SELECT {COLUMNS}, {lines} FROM audit_blocks WHERE {where}"
    return [Block(*row) for row in store.transact_here(lambda r: r.execute(statement, parameters))]


# Reading the log of a whole fleet. Blocking, and safe from any thread.
#
# Its rows also name their `node` and `chain`; `seq` counts within that chain. While the store is
# away, every method raises Refused.

POLL = 0.75  # Seconds. Longer than between shipments, so a quick call has its result in its row.
MOST_PASSED = 1024  # Blocks that one page may look at.


def trail(store: Store, state_dir: Path) -> "Reader | FleetReader":
    """The log as this gateway should show it: its own, or its whole fleet's."""
    return FleetReader(store) if store.shared else Reader(audit_folder(state_dir))


class FleetSummary(Summary):
    """The sum of all nodes' logs. `chain` and `signed` are those of the one written to last."""

    nodes: list[Chain]


class FleetReader:
    def __init__(self, store: Store) -> None:
        self._store = store

    def chains(self) -> dict[str, Chain]:
        return self._store.transact_here(shipping.read_chains)

    def every_line(self, chain: Chain) -> Iterator[bytes]:
        """For the verifier."""
        return chain_lines(self._store, chain.chain, chain.first, chain.reach)

    def page(self, wanted: Filter, limit: int = 100, before: int | None = None) -> Page:
        """`before` is an earlier page's cursor, which is no record's number."""
        merge, page = Merge(self._store, self.chains(), wanted), Page([], None)
        for cursor, row in merge.newest_first(before):
            page.rows += [row] if row else []
            spent = merge.decoded >= MOST_DECODED or merge.passed >= MOST_PASSED
            if spent or len(page.rows) >= limit:
                page.cursor = cursor
                break
        page.unreadable = merge.unreadable
        return page

    def rows(self, tally: Joiner, last: int | None, follow: bool) -> Iterator[Row | None]:
        """Oldest first. Followed, it never ends, and gives None before each wait."""
        chains = self.chains()
        merge = Merge(self._store, chains, tally.wanted)
        yield from merge.oldest_first() if last is None else merge.last(last)
        tally.unreadable += merge.unreadable
        if follow:
            yield from self._follow(tally.wanted, {name: c.reach for name, c in chains.items()})

    def _follow(self, wanted: Filter, seen: dict[str, int]) -> Iterator[Row | None]:
        joiners: dict[str, Joiner] = defaultdict(lambda: Joiner(wanted))
        for name, reach in seen.items():  # Results of calls before then are rows of their own.
            yield from joiners[name].release(reach)
        while True:
            rows: list[Row] = []
            for name, chain in self.chains().items():
                joiner, before = joiners[name], seen.get(name, 0)
                lines = chain_lines(self._store, name, before + 1, chain.reach)
                rows += named([*joiner.feed(lines), *joiner.release(before)], chain)
                seen[name] = chain.reach
            yield from sorted(rows, key=lambda row: row["time"])
            yield None
            time.sleep(POLL)

    def counts(self, edges: Sequence[float]) -> list[Totals]:
        """Decisions between each pair of these ascending times."""

        def count(records: Transaction) -> list[Totals]:
            chains = shipping.read_chains(records)
            return [_totals_at(records, chains, stamp(edge)) for edge in edges]

        return between(self._store.transact_here(count))

    def summary(self) -> FleetSummary:
        def read(records: Transaction) -> tuple[list[Chain], list[tuple[bytes]]]:
            oldest = "SELECT lines FROM audit_blocks ORDER BY first_time, id LIMIT 1"
            return list(shipping.read_chains(records).values()), records.execute(oldest)

        chains, oldest = self._store.transact_here(read)
        if not (chains and oldest and (first := place_of(oldest[0][0]))):
            raise UserError("no node has shipped an audit log to the store yet")
        newest = max(chains, key=lambda chain: chain.last.time if chain.last else "")
        return FleetSummary(
            chain=newest.chain,
            first=first,
            last=newest.last or first,
            signed=Head(newest.chain, *newest.signed),
            closed=all(chain.closed for chain in chains),
            totals=_sum([chain.totals for chain in chains]),
            files=len(chains),
            size=sum(chain.size for chain in chains),
            nodes=sorted(chains, key=lambda chain: chain.node),
        )


def _totals_at(records: Transaction, chains: dict[str, Chain], moment: str) -> Totals:
    """Each chain's running totals, from its first block that ends at that moment or later."""
    totals = {name: chain.totals for name, chain in chains.items()}
    for name, allowed, refused, block in records.execute(
        "SELECT c.chain, allowed, refused, CASE WHEN first_time < ? THEN lines ELSE '' END"
        " FROM audit_chains c, LATERAL (SELECT * FROM audit_blocks b WHERE b.chain = c.chain"
        " AND last_time >= ? ORDER BY last_time, id LIMIT 1) next",
        (moment, moment),
    ):
        totals[name] = Totals(allowed, refused)
        lines = block.split(b"\n")
        totals[name].add(line for line in lines if (at := place_of(line)) and at.time < moment)
    return _sum(list(totals.values()))


def _sum(totals: list[Totals]) -> Totals:
    return Totals(sum(each.allowed for each in totals), sum(each.refused for each in totals))


# Checking every chain in a fleet's database, which is itself trusted with nothing.

Verify = Callable[
    [Iterator[bytes], Ed25519PublicKey, list[Head], int], VerifyReport
]  # Last, a size.
UNKNOWN_NODE = "an unknown node"


def verify_fleet(
    reader: FleetReader, keys: Keys, heads: list[Head], verify: Verify
) -> Iterator[tuple[str, VerifyReport]]:
    """Each chain's node and report. The chain of each of `heads` must be among them."""
    chains = reader.chains()
    for chain in sorted(chains.values(), key=lambda chain: chain.node):
        yield chain.node, _check(reader, chain, keys, heads, verify)
    for name in sorted({head.chain for head in heads} - chains.keys()):
        yield UNKNOWN_NODE, _bad(name, 1, f"is missing, with all of chain {name}")


def _check(
    reader: FleetReader, chain: Chain, keys: Keys, heads: list[Head], verify: Verify
) -> VerifyReport:
    if not hmac.compare_digest(chain.proof, chain.proof_under(keys.derive(KEY_PURPOSE))):
        return _bad(chain.chain, chain.first, "is signed by a key that no node of this fleet gave")
    reached = Head(chain.chain, chain.reach, chain.hash.decode(errors="replace"))
    own = [reached, *(head for head in heads if head.chain == chain.chain)]
    key = Ed25519PublicKey.from_public_bytes(chain.key)
    return verify(reader.every_line(chain), key, own, chain.size)


def _bad(chain: str, seq: int, text: str) -> VerifyReport:
    return VerifyReport(problems=[Finding(seq, text)], chain=chain)
