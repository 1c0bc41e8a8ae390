"""Verifying the whole audit log again and again while the gateway runs, and remembering damage.

A *pass* verifies this gateway's files and, in a fleet, every chain in the store. It runs in a
thread that gives way to calls, and reads only the parts that changed since the pass before.

The store keeps two things, sealed, so that they outlast a restart and reach every node:

- Each chain's newest verified checkpoint. It shows an end, or a whole chain, that goes missing.
- Each damage that was found. It is reported until an administrator accepts it, even if the log
  is repaired meanwhile.

Rotation and pruning can mislead one pass, so damage counts once two passes in a row have found it.
"""

import logging
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import islice
from typing import Literal, TypeVar

import msgspec
import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit.chains import ChainCopy, DiskCopy, Part, Place, check_chain, file_state
from mtlsgw.audit.format import Head, rotated_files, stamp
from mtlsgw.audit.verify import VerifyReport, verify
from mtlsgw.audit.writer import AuditLog
from mtlsgw.protocol.refusals import Refused
from mtlsgw.protocol.sealing import BrokenSeal
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

# The kinds of record in the store. DAMAGE is also the lock for changing either.
DAMAGE = "audit-damage"  # By `Damage.id`.
HEADS = "audit-head"  # By place and chain.
FORMAT = 1

LOOK_SECONDS = 5  # Between looks for a file that was removed or changed.
SHORTEST_PAUSE = 0.2  # Seconds before a pass that is wanted at once.
PATIENCE_SECONDS = 3  # How long a status request waits for such a pass.
PAUSE_FACTOR = 50  # The pause after a pass, over the time of the work that each pass repeats.
REREAD_SECONDS = 7 * 86400  # A failing disk changes a file without a trace, so read it again.
# The thread holds the GIL for under a millisecond, and then rests: longer if the gateway is busy.
LINES_AT_ONCE = 256
REST_SECONDS, BUSY_REST_SECONDS = 0.002, 0.05

READ_ERRORS = (Refused, UserError, OSError)
State = Literal["verifying", "intact", "damaged", "accepted", "unverified"]


class Damage(msgspec.Struct):
    """A problem in one copy of one chain. `text` continues the phrase "record SEQ ..."."""

    place: Place
    chain: str
    node: str | None
    seq: int
    text: str
    found: float = msgspec.field(default_factory=time.time)
    accepted_by: str | None = None

    @property
    def id(self) -> str:
        return sha256(f"{self.place} {self.chain} {self.seq} {self.text}".encode()).hexdigest()[:32]

    def __str__(self) -> str:
        where = {"disk": " on the disk of ", "store": " in the store, from "}[self.place]
        return f"record {self.seq}{f'{where}{self.node},' if self.node else ''} {self.text}"


class _KnownHead(msgspec.Struct):
    head: Head
    node: str | None
    last_time: str  # The chain reached this time, or a later one.


@dataclass
class _Pass:
    """What one pass has found."""

    damage: dict[str, Damage] = field(default_factory=dict)
    heads: dict[str, _KnownHead | None] = field(default_factory=dict)  # Changes. None: forget it.
    reports: dict[Hashable, VerifyReport] = field(default_factory=dict)  # By part and its state.
    # Seconds that the next pass will not spend again: on rests, and on parts that no longer grow.
    spent_once: float = 0

    def add(self, damage: Damage) -> None:
        self.damage[damage.id] = damage


class BackgroundVerifier:
    """Knows whether the audit log is intact. Call `refresh` before showing that to a person."""

    def __init__(self, audit: AuditLog, store: Store, keys: Keys) -> None:
        self.verified: float | None = None  # When the last finished pass began.
        self.error: str | None = None  # Why the last pass could not finish.
        self._audit, self._store, self._keys = audit, store, keys
        self._sealer = keys.sealer("audit-verification")
        self._place: Place = "store" if store.shared else "disk"  # Of the log that is shown.
        self._stored: dict[str, Damage] = {}  # As last read from the store.
        self._found: dict[str, Damage] = {}  # What the last pass found, and had found before.
        self._suspected: set[str] = set()  # What only the last pass found.
        self._reports: dict[Hashable, VerifyReport] = {}
        self._doubted: set[int] = set()  # Records whose parts the next pass must read again.
        self._outline: Hashable = None
        self._wanted, self._settled = trio.Event(), trio.Event()

    @property
    def damage(self) -> list[Damage]:
        """All that is not yet accepted, and all accepted that is still there. Oldest first."""
        known = self._found | self._stored
        shown = (each for id, each in known.items() if not each.accepted_by or id in self._found)
        return sorted(shown, key=lambda each: (bool(each.accepted_by), each.found, each.seq))

    @property
    def unaccepted(self) -> list[Damage]:
        return [each for each in self.damage if not each.accepted_by]

    @property
    def state(self) -> State:
        if self.unaccepted:
            return "damaged"
        if self.error:
            return "unverified"
        if not self._settled.is_set():
            return "verifying"
        return "accepted" if self._found else "intact"

    def disk_copy(self) -> DiskCopy:
        audit = self._audit
        return DiskCopy(audit.folder, audit.public_key, audit.head, audit.kept_from)

    def shown_copies(self, disk: DiskCopy) -> dict[str, ChainCopy]:
        """The copies that searches read, by chain: a fleet's in the store, or `disk`. Blocks."""
        if not self._store.shared:
            return {disk.head.chain: disk}
        from mtlsgw.audit.fleet import stored_copies  # Only a fleet needs it in memory.

        return stored_copies(self._store, self._keys)

    def doubt(self, records: Iterable[int]) -> None:
        """These records failed a check. If the log counts as intact, verify it again at once."""
        if (doubted := set(records)) and not (self._found or self.unaccepted):
            self._doubted |= doubted
            self._want_pass()

    async def refresh(self) -> None:
        """Notice what is quick to notice. If that calls for a pass, wait a moment for it."""
        await self._look()
        if self.verified:  # The first pass may be long.
            with trio.move_on_after(PATIENCE_SECONDS):
                await self._settled.wait()

    async def accept(self, by: str) -> list[Damage]:
        """Accept all damage that is known, and return it. Damage found later is reported anew."""

        def mark(records: Transaction) -> list[Damage]:
            known = found | self._read(records, DAMAGE, Damage)
            fresh = (each for each in known.values() if not each.accepted_by)
            accepted = [msgspec.structs.replace(each, accepted_by=by) for each in fresh]
            for each in accepted:
                self._put(records, DAMAGE, each.id, each)
            return accepted

        found = self._found
        accepted = await self._store.transact(mark, lock=DAMAGE)
        self._stored |= {each.id: each for each in accepted}
        return accepted

    async def run(self) -> None:
        """Verify the log, for as long as the gateway runs."""
        while True:
            self._wanted, pause = trio.Event(), 0.0
            try:
                pause = PAUSE_FACTOR * await self.verify()
            except READ_ERRORS as error:
                self._fail(error)
            except Exception as error:  # A forged record must not be able to stop the gateway.
                if self.error is None:
                    log.exception("verifying the audit log failed")
                self._fail(error)
            if not self._wanted.is_set():
                self._settled.set()
            await self._pause(pause)

    async def _pause(self, seconds: float) -> None:
        """Wait that long, but no longer than until a pass is wanted, or an error can be retried."""
        due = trio.current_time() + seconds
        await trio.sleep(SHORTEST_PAUSE)
        while True:
            with trio.move_on_after(LOOK_SECONDS):
                await self._wanted.wait()
            if self._wanted.is_set() or self.error or trio.current_time() >= due:
                return
            await self._look()

    def _want_pass(self) -> None:
        self._wanted.set()
        if self._settled.is_set():
            self._settled = trio.Event()

    def _fail(self, error: Exception) -> None:
        why = str(error.detail if isinstance(error, Refused) else error) or repr(error)
        if self.error is None:
            log.warning("the audit log cannot be verified: %s", why)
        self.error = why

    async def _look(self) -> None:
        """Learn what other nodes have found, and want a pass if the log's outline has changed."""
        try:
            self._stored = await self._store.transact(lambda r: self._read(r, DAMAGE, Damage))
            if await trio.to_thread.run_sync(self._read_outline) != self._outline:
                self._want_pass()
        except READ_ERRORS as error:
            self._fail(error)

    def _read_outline(self) -> Hashable:
        """What appending never changes: the finished files, and where the store's chains begin."""
        files = tuple(map(file_state, rotated_files(self._audit.folder).values()))
        if not self._store.shared:
            return files
        from mtlsgw.audit.fleet import beginnings

        return files, self._store.transact_here(beginnings)

    # One pass

    async def verify(self) -> float:
        """Make one pass. Returns the seconds of the work that every pass repeats."""

        def read(records: Transaction) -> tuple[dict[str, Damage], dict[str, _KnownHead], float]:
            heads = self._read(records, HEADS, _KnownHead, f"{self._place}/")
            return self._read(records, DAMAGE, Damage), heads, records.now

        began, started = time.time(), time.monotonic()
        self._stored, heads, now = await self._store.transact(read)
        self._outline = await trio.to_thread.run_sync(self._read_outline)
        doubted, self._doubted = self._doubted, set()
        self._reports = {
            state: report
            for state, report in self._reports.items()
            if not any(report.first <= seq <= report.last for seq in doubted)
        }
        result = await trio.to_thread.run_sync(self._check_all, self.disk_copy(), heads, now)
        repeated = time.monotonic() - started - result.spent_once
        self._adopt(result)
        if self._suspected:
            result.heads.clear()  # The next pass needs the same ones, to confirm what this found.
            self._want_pass()
        else:
            self.verified, self.error = began, None
        await self._save(result.heads)
        return repeated

    def _adopt(self, result: _Pass) -> None:
        known = self._found | self._stored
        unknown = result.damage.keys() - known.keys()
        new, self._suspected = unknown & self._suspected, unknown - self._suspected
        self._reports = result.reports
        self._found = {
            id: known.get(id, each)
            for id, each in result.damage.items()
            if id not in self._suspected
        }
        if first := next((each for id, each in result.damage.items() if id in new), None):
            log.error("the audit log is damaged: %s", first)
            about = {"in_chain": first.chain, "first": str(first), "problems": len(new)}
            self._audit.event("audit_damaged", **about)

    async def _save(self, heads: dict[str, _KnownHead | None]) -> None:
        """Store new damage and heads. Forget accepted damage that is gone, so a repeat shows."""
        found, own = self._found, self._audit.head.chain
        gone = [
            id
            for id, each in self._stored.items()
            if each.accepted_by and id not in found
            if each.place == self._place or each.chain == own  # Not another node's disk.
        ]

        def save(records: Transaction) -> dict[str, Damage]:
            for id in found.keys() - self._read(records, DAMAGE, Damage).keys():
                self._put(records, DAMAGE, id, found[id])
            for id in gone:
                records.delete(DAMAGE, id)
            for key, head in heads.items():
                self._put(records, HEADS, key, head) if head else records.delete(HEADS, key)
            return self._read(records, DAMAGE, Damage)

        if heads or gone or found.keys() - self._stored.keys():
            await self._audit.sync()  # A power cut must not take a head's record back.
            self._stored = await self._store.transact(save, lock=DAMAGE)

    def _check_all(self, disk: DiskCopy, heads: dict[str, _KnownHead], now: float) -> _Pass:
        result, copies = _Pass(), self.shown_copies(disk)
        if self._store.shared:
            own = copies.get(disk.head.chain)
            disk.node = own.node if own else f"chain {disk.head.chain}"
            self._check(result, disk, None)
        for name, copy in copies.items():
            key = f"{self._place}/{name}"
            known = heads.pop(key, None)
            signed = self._check(result, copy, known)
            if signed and not (known and known.head == signed):
                result.heads[key] = _KnownHead(signed, copy.node, copy.last_time)
        # Only the store prunes a whole chain, once its last record is older than `audit.keep`.
        keep = self._audit.settings.keep if self._store.shared else None
        for key, known in heads.items():
            result.heads[key] = None
            if keep is None or known.last_time >= stamp(max(now - keep, 0)):
                text = f"is missing, with all of chain {known.head.chain}"
                result.add(Damage(self._place, known.head.chain, known.node, known.head.seq, text))
        return result

    def _check(self, result: _Pass, copy: ChainCopy, known: _KnownHead | None) -> Head | None:
        """Add one copy's damage to the result, and return its newest verified checkpoint."""
        is_newest, week = True, time.time() // REREAD_SECONDS

        def verify_part(part: Part, key: Ed25519PublicKey) -> VerifyReport:
            nonlocal is_newest
            state = copy.place, copy.head.chain, part.start, part.state, week
            if (report := self._reports.get(state)) is None:
                started, rests = time.monotonic(), list[float]()
                report = verify(_paced(part.lines, rests), key, partial=True)
                result.spent_once += sum(rests) if is_newest else time.monotonic() - started
            result.reports[state], is_newest = report, False
            return report

        trio.from_thread.check_cancelled()
        report = check_chain(copy, [known.head] if known else [], verify_part)
        for problem in report.problems:
            result.add(Damage(copy.place, copy.head.chain, copy.node, problem.seq, problem.text))
        return report.signed

    # The store's records

    def _read(
        self, records: Transaction, kind: str, shape: type[T], prefix: str = ""
    ) -> dict[str, T]:
        """A record that does not open counts as absent. Damage that lasts is then found again."""
        found = {}
        for key, sealed in records.scan(kind, prefix).items():
            with suppress(BrokenSeal):
                version, value = self._sealer.open(sealed, [kind, key])
                if version != FORMAT:
                    raise UserError(f"the store's {kind} records are of a newer mtlsgw")
                found[key] = msgspec.convert(value, shape)
        return found

    def _put(self, records: Transaction, kind: str, key: str, value: msgspec.Struct) -> None:
        records.put(kind, key, self._sealer.seal([FORMAT, msgspec.to_builtins(value)], [kind, key]))


def _paced(lines: Iterator[bytes], rests: list[float]) -> Iterator[bytes]:
    """Yield the lines with rests in between, and add the seconds of each rest to `rests`."""
    while some := list(islice(lines, LINES_AT_ONCE)):
        yield from some
        trio.from_thread.check_cancelled()
        started, used = time.monotonic(), time.process_time()
        time.sleep(REST_SECONDS)
        if time.process_time() - used > REST_SECONDS / 2:  # Other threads worked meanwhile.
            time.sleep(BUSY_REST_SECONDS)
        rests.append(time.monotonic() - started)
