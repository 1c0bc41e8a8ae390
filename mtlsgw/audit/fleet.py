"""Reading and verifying the audit logs of a whole fleet, from its database.

Each node has its own chain, which `shipping` has copied there. Rows also name their `node` and
`chain`, and `seq` counts within that chain.

Everything here blocks, and is safe from any thread. While the store is down, it raises Refused.
"""

import heapq
import hmac
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import shipping
from mtlsgw.audit.chains import ChainCopy, ChainProblem, Part, Place, digest_of
from mtlsgw.audit.format import (
    END,
    MAX_UNSIGNED,
    Head,
    Totals,
    audit_folder,
    is_checkpoint,
    position_of,
    stamp,
)
from mtlsgw.audit.query import MAX_DECODED, WINDOW, Filter, Joiner, Page, Row, SourcedRow
from mtlsgw.audit.reader import Reader, Summary, differences
from mtlsgw.audit.shipping import COLUMNS, KEY_PURPOSE, MINUTE, Block, Chain
from mtlsgw.audit.verify import FOREIGN_KEY, MAX_FINDINGS, Finding, Verify, VerifyReport
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError

POLL = 0.75  # Seconds. Longer than between shipments, so that a quick call's row has its result.
MAX_SCANNED_BLOCKS = 1024  # Blocks that one page may look at.

BATCH = 64  # Blocks, each of about 64 KiB at most.
# A cursor is `block id * SLOTS + slot`, where a slot is a record's index in its block. No block has
# this many lines, so the last slot can stand for the block's end.
SLOTS = 4096
LAST_ID = END - 1
PART_RECORDS = 20_000

UNKNOWN_NODE = "an unknown node"

SortKey = tuple[str, int, int]  # A row's time, its block's id, and its slot.


def open_reader(store: Store, state_dir: Path) -> "Reader | FleetReader":
    """Return the reader for this gateway's log: its own, or its whole fleet's."""
    return FleetReader(store) if store.shared else Reader(audit_folder(state_dir))


class FleetSummary(Summary):
    """The sum of all nodes' logs. `chain` and `signed` are those of the one written to last."""

    nodes: list[Chain]


class FleetReader:
    """Reads all nodes' logs as one. `page`, `counts` and `summary` are like those of `Reader`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def chains(self) -> dict[str, Chain]:
        return self._store.transact_here(shipping.read_chains)

    def every_line(
        self, chain: Chain, problems: list[ChainProblem] | None = None
    ) -> Iterator[bytes]:
        """Yield one chain's lines, for the verifier. Wrong columns are added to `problems`."""
        found = [] if problems is None else problems
        for _, lines in _checked_blocks(self._store, chain, chain.first, found):
            yield from lines

    def page(self, wanted: Filter, limit: int = 100, before: int | None = None) -> Page:
        """`before` is an earlier page's cursor, and not a sequence number as for `Reader`."""
        merge, page = Merge(self._store, self.chains(), wanted), Page([], None)
        for cursor, row in merge.newest_first(before):
            page.rows += [row] if row else []
            exhausted = merge.decoded >= MAX_DECODED or merge.scanned >= MAX_SCANNED_BLOCKS
            if exhausted or len(page.rows) >= limit:
                page.cursor = cursor
                break
        page.unreadable = merge.unreadable
        return page

    def rows(self, joiner: Joiner, last: int | None, follow: bool) -> Iterator[Row | None]:
        """Yield the rows that `joiner` wants, or the `last` so many of them, oldest first.

        With `follow` it never ends, and yields None before each wait. Unreadable lines are added to
        the joiner's count.
        """
        chains = self.chains()
        merge = Merge(self._store, chains, joiner.wanted)
        yield from merge.oldest_first() if last is None else merge.last(last)
        joiner.unreadable += merge.unreadable
        if follow:
            yield from self._follow(joiner.wanted, {name: c.last_seq for name, c in chains.items()})

    def _follow(self, wanted: Filter, seen: dict[str, int]) -> Iterator[Row | None]:
        joiners: dict[str, Joiner] = defaultdict(lambda: Joiner(wanted))
        for name, reach in seen.items():  # Earlier calls' results become rows of their own.
            yield from joiners[name].release(reach)
        while True:
            rows: list[Row] = []
            for name, chain in self.chains().items():
                joiner, before = joiners[name], seen.get(name, 0)
                lines = chain_lines(self._store, name, before + 1, chain.last_seq)
                rows += with_node([*joiner.feed(lines), *joiner.release(before)], chain)
                seen[name] = chain.last_seq
            yield from sorted(rows, key=lambda row: row["time"])
            yield None
            time.sleep(POLL)

    def counts(self, edges: Sequence[float]) -> list[Totals]:
        """Count the decisions between each pair of these ascending times."""

        def count(records: Transaction) -> list[Totals]:
            chains = shipping.read_chains(records)
            return [_totals_at(records, chains, stamp(edge)) for edge in edges]

        return differences(self._store.transact_here(count))

    def summary(self) -> FleetSummary:
        def read(records: Transaction) -> tuple[list[Chain], list[tuple[bytes]]]:
            oldest = "SELECT lines FROM audit_blocks ORDER BY first_time, id LIMIT 1"
            return list(shipping.read_chains(records).values()), records.execute(oldest)

        chains, oldest = self._store.transact_here(read)
        if not (chains and oldest and (first := position_of(oldest[0][0]))):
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
    """Sum the chains' running totals at a moment, each from its first block that reaches it."""
    totals = {name: chain.totals for name, chain in chains.items()}
    for name, allowed, refused, block in records.execute(
        "SELECT c.chain, allowed, refused, CASE WHEN first_time < ? THEN lines ELSE '' END"
        " FROM audit_chains c, LATERAL (SELECT * FROM audit_blocks b WHERE b.chain = c.chain"
        " AND last_time >= ? ORDER BY last_time, id LIMIT 1) next",
        (moment, moment),
    ):
        totals[name] = Totals(allowed, refused)
        lines = block.split(b"\n")
        totals[name].add(line for line in lines if (at := position_of(line)) and at.time < moment)
    return _sum(list(totals.values()))


def _sum(totals: list[Totals]) -> Totals:
    return Totals(sum(each.allowed for each in totals), sum(each.refused for each in totals))


# Merging the chains in the order of time.


class Merge:
    """One search through several chains, which yields their rows in the order of time.

    Time never goes back within a block. So blocks are fetched by their first time (or by their
    last, going back), and a row is yielded once no block still to come can hold one that precedes
    it. Whatever was shipped after `chains` were read is left out.
    """

    def __init__(self, store: Store, chains: dict[str, Chain], wanted: Filter) -> None:
        # The work so far: blocks scanned, lines decoded, and lines that could not be decoded.
        self.scanned = self.decoded = self.unreadable = 0
        self._store, self._chains, self._wanted = store, chains, wanted
        self._since, self._until = wanted.times

    def oldest_first(self) -> Iterator[Row]:
        waiting: list[tuple[SortKey, Row]] = []
        for block in self._blocks("first_time", ">", (self._since[:MINUTE], 0), self._until):
            while waiting and waiting[0][0] < (block.first_time, block.id, 0):
                yield heapq.heappop(waiting)[1]
            for each in self._rows(block):
                heapq.heappush(waiting, each)
        yield from (row for _, row in sorted(waiting))

    def newest_first(self, cursor: int | None = None) -> Iterator[tuple[int, SourcedRow | None]]:
        """Yield each row with its cursor. None in place of a row shows the search's progress."""
        start = (self._until, 0, 0) if cursor is None else self._sort_key_at(cursor)
        waiting: list[tuple[SortKey, SourcedRow | None]] = []
        top = min(start[0], self._until)[:MINUTE] + "~", LAST_ID
        for block in self._blocks("last_time", "<", top, self._since, not_after=start[0]):
            edge = block.last_time, block.id, SLOTS - 1
            while waiting and waiting[-1][0] > edge:
                yield _with_cursor(*waiting.pop())
            waiting += [each for each in [*self._rows(block), (edge, None)] if each[0] < start]
            waiting.sort(key=lambda each: each[0])
        yield from (_with_cursor(*each) for each in reversed(waiting))

    def last(self, count: int) -> list[SourcedRow]:
        return list(islice((row for _, row in self.newest_first() if row), count))[::-1]

    def _sort_key_at(self, cursor: int) -> SortKey:
        number, slot = divmod(min(max(cursor, 0), LAST_ID), SLOTS)
        for block in _fetch(self._store, "lines", "id = ?", number):
            positions = filter(None, map(position_of, (block.lines or b"").split(b"\n")))
            times = (each.time for each in positions if each.seq - block.first_seq >= slot)
            return next(times, block.last_time), number, slot
        return "", 0, 0  # The block has been pruned, and so has everything before it.

    def _blocks(
        self, column: str, operator: str, start: tuple[str, int], stop: str, not_after: str = "~"
    ) -> Iterator[Block]:
        """Yield blocks from `start` to `stop`, ordered by the time in `column`.

        `operator` is ">" to go forward and "<" to go back. A block that does not contain the
        prefilter comes without its lines.
        """
        order, limit = ("ASC", "<=") if operator == ">" else ("DESC", ">=")
        lines = "CASE WHEN position(? IN lines) > 0 THEN lines END"
        where = (
            f"({column}, id) {operator} (?, ?) AND {column} {limit} ? AND first_time <= ?"
            f" ORDER BY {column} {order}, id {order} LIMIT {BATCH}"
        )
        while batch := _fetch(
            self._store, lines, where, self._wanted.prefilter, *start, stop, not_after
        ):
            yield from batch
            start = getattr(batch[-1], column), batch[-1].id

    def _rows(self, block: Block) -> list[tuple[SortKey, Any]]:
        self.scanned += 1
        chain = self._chains.get(block.chain)
        if not (chain and block.lines and chain.first <= block.first_seq <= chain.last_seq):
            return []
        joiner, lines = Joiner(self._wanted), block.lines.split(b"\n")
        rows = list(joiner.feed(lines))
        self.decoded += len(lines)
        self.unreadable += joiner.unreadable
        rows += self._join_results(joiner, block)
        return [
            ((row["time"], block.id, row["seq"] - block.first_seq), row)
            for row in with_node(rows, chain)
            if row["seq"] <= block.last_seq
        ]

    def _join_results(self, joiner: Joiner, block: Block) -> Iterator[SourcedRow]:
        """Read on in the chain for the results of this block's calls."""
        later = chain_lines(self._store, block.chain, block.last_seq + 1, block.last_seq + WINDOW)
        while joiner.is_waiting and (line := next(later, None)) is not None:
            if (position := position_of(line)) and position.type == "result":
                yield from joiner.feed([line])
        yield from joiner.release()


def chain_lines(store: Store, chain: str, start: int, through: int) -> Iterator[bytes]:
    """Yield the lines of the blocks that hold records `start` to `through` of a chain."""
    for block in _chain_blocks(store, chain, start, through):
        yield from (block.lines or b"").split(b"\n")


def _chain_blocks(store: Store, chain: str, start: int, through: int) -> Iterator[Block]:
    """The first fetch takes one block, which is often enough. Later ones take more."""
    where, most = "chain = ? AND last_seq >= ? ORDER BY last_seq LIMIT ?", 1
    while start <= through and (batch := _fetch(store, "lines", where, chain, start, most)):
        for block in batch:
            if start <= through:
                yield block
                start = block.last_seq + 1
        most = min(4 * most, BATCH)


def with_node(rows: Iterable[SourcedRow], chain: Chain) -> Iterator[SourcedRow]:
    for row in rows:
        row.update(node=chain.node, chain=chain.chain)
        yield row


def _with_cursor(key: SortKey, row: SourcedRow | None) -> tuple[int, SourcedRow | None]:
    return key[1] * SLOTS + key[2], row


def _fetch(store: Store, lines: str, where: str, *parameters: object) -> list[Block]:
    statement = f"SELECT {COLUMNS}, {lines} FROM audit_blocks WHERE {where}"
    return [Block(*row) for row in store.transact_here(lambda r: r.execute(statement, parameters))]


# Verifying the chains.


def verify_fleet(
    reader: FleetReader, keys: Keys, heads: list[Head], verify: Verify
) -> Iterator[tuple[str, VerifyReport]]:
    """Verify every chain, and yield its node's name and its report.

    The database is not trusted: each chain's public key must carry a MAC made with the fleet's key.
    A chain that one of `heads` names, but the database lacks, is reported as missing.
    """
    chains = reader.chains()
    for chain in sorted(chains.values(), key=lambda chain: chain.node):
        yield chain.node, _check(reader, chain, keys, heads, verify)
    for name in sorted({head.chain for head in heads} - chains.keys()):
        yield UNKNOWN_NODE, _failed_report(name, 1, f"is missing, with all of chain {name}")


def _check(
    reader: FleetReader, chain: Chain, keys: Keys, heads: list[Head], verify: Verify
) -> VerifyReport:
    if (key := _trusted_key(chain, keys)) is None:
        return _failed_report(chain.chain, chain.first, FOREIGN_KEY)
    own = [_head_of(chain), *(head for head in heads if head.chain == chain.chain)]
    problems: list[ChainProblem] = []
    report = verify(reader.every_line(chain, problems), key, own, chain.size)
    report.problems += [Finding(each.seq, each.text) for each in problems[:MAX_FINDINGS]]
    return report


def _checked_blocks(
    store: Store, chain: Chain, start: int, problems: list[ChainProblem]
) -> Iterator[tuple[Block, list[bytes]]]:
    """Yield a chain's blocks from record `start` on, as far as searches read them.

    Searches and counts rely on a block's other columns, which no signature covers. So each is
    compared with the lines, and any that differs is added to `problems`.
    """

    def check_totals(block: Block, counted: Totals, allowed: int, refused: int) -> None:
        if any(excess := (allowed - counted.allowed, refused - counted.refused)):
            text = "begins a block whose decisions the store counts wrongly"
            problems.append(ChainProblem(block.first_seq, text, digest_of(excess)))

    previous, counted = None, Totals()
    for block in _chain_blocks(store, chain.chain, start, LAST_ID):
        if block.first_seq > chain.last_seq:  # Shipped since `chain` was read.
            continue
        lines = (block.lines or b"").split(b"\n")
        stated = (block.first_seq, block.first_time), (block.last_seq, block.last_time)
        first, last = position_of(lines[0]), position_of(lines[-1])
        if first and last and stated != (first[:2], last[:2]):  # Else the lines are damaged.
            text = "begins a block with wrong times or numbers, so searches can miss it"
            problems.append(ChainProblem(first.seq, text, digest_of(stated)))
        if previous and previous.last_seq + 1 == block.first_seq:
            check_totals(previous, counted, block.allowed, block.refused)
        previous, counted = block, Totals(block.allowed, block.refused)
        shipping.count_into(counted, lines)
        if block.last_seq == chain.last_seq:
            check_totals(block, counted, chain.totals.allowed, chain.totals.refused)
        yield block, lines


def _trusted_key(chain: Chain, keys: Keys) -> Ed25519PublicKey | None:
    is_ours = hmac.compare_digest(chain.proof, chain.proof_under(keys.derive(KEY_PURPOSE)))
    return Ed25519PublicKey.from_public_bytes(chain.key) if is_ours else None


def _head_of(chain: Chain) -> Head:
    return Head(chain.chain, chain.last_seq, chain.hash.decode(errors="replace"))


def _failed_report(chain: str, seq: int, text: str) -> VerifyReport:
    return VerifyReport(problems=[Finding(seq, text)], chain=chain)


class StoreCopy:
    """One node's chain in the database, as a `ChainCopy`. Each PART_RECORDS records are a part."""

    place: Place = "store"
    head_is_trusted = False
    kept_from = 1

    def __init__(self, store: Store, chain: Chain, keys: Keys) -> None:
        self.node: str | None = chain.node
        self.key, self.head = _trusted_key(chain, keys), _head_of(chain)
        self.last_time = chain.last.time if chain.last else ""
        self._store, self._chain = store, chain

    def lines(self, start: int, stop: int) -> Iterator[bytes]:
        return chain_lines(self._store, self.head.chain, max(start, self._chain.first), stop - 1)

    def parts(self) -> Iterator[Part]:
        first, stop, reach = self._chain.first, LAST_ID, LAST_ID
        oldest = self._select("min(last_seq)", first, stop)[0]
        while (newest := self._select("max(last_seq)", first, stop)[0]) is not None:
            start = max(newest - newest % PART_RECORDS, first)
            # `xmin` is the transaction that wrote a row, so any change to a block changes the sum.
            rows = self._select("min(last_seq), count(*), sum(xmin::text::bigint)", start, reach)
            totals = repr(self._chain.totals) if reach > self.head.seq else None
            lead = 0 if rows[0] == oldest else MAX_UNSIGNED
            yield Part((rows, totals, lead), partial(self._read, start, stop, lead))
            stop, reach = start, (rows[0] or start) + MAX_UNSIGNED + SLOTS

    def _read(
        self, start: int, stop: int, lead: int, problems: list[ChainProblem]
    ) -> Iterator[bytes]:
        """Up to `lead` lines before the first checkpoint are left to the part before."""
        run_on = MAX_UNSIGNED
        for block, lines in _checked_blocks(self._store, self._chain, start, problems):
            for line in lines:
                if lead and not is_checkpoint(line):
                    lead -= 1
                else:
                    lead = 0
                    yield line
                if block.last_seq >= stop:
                    if is_checkpoint(line) or not run_on:
                        return
                    run_on -= 1

    def _select(self, columns: str, start: int, stop: int) -> tuple[Any, ...]:
        where = "chain = ? AND last_seq >= ? AND last_seq < ? AND first_seq <= ?"
        statement = f"SELECT {columns} FROM audit_blocks WHERE {where}"
        parameters = self.head.chain, start, min(stop, LAST_ID), self.head.seq
        return self._store.transact_here(lambda records: records.execute(statement, parameters))[0]


def stored_copies(store: Store, keys: Keys) -> dict[str, ChainCopy]:
    """Every chain in the database, but for those that are being pruned whole."""
    chains = store.transact_here(shipping.read_chains)
    return {name: StoreCopy(store, c, keys) for name, c in chains.items() if c.first <= c.last_seq}


def beginnings(records: Transaction) -> tuple[tuple[Any, ...], ...]:
    """Each chain's name, and the end of its first block."""
    first = "SELECT min(last_seq) FROM audit_blocks b WHERE b.chain = c.chain"
    return tuple(records.execute(f"SELECT chain, ({first}) FROM audit_chains c ORDER BY chain"))
