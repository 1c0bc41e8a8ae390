"""Verifying the whole audit log again and again while the gateway runs, and remembering damage.

A *pass* verifies this gateway's files and, in a fleet, every chain in the store. It runs in a
thread that gives way to calls, and reads only the parts that changed since the pass before.

- Damage is reported until an administrator accepts it, even if the log is repaired meanwhile.
  An acceptance covers the damaged data exactly as it was then.
- Each chain's newest verified checkpoint is remembered, as is any that has gone missing since.
  So every pass finds a loss again, until the records are back or their retention has ended.

Rotation and pruning can mislead one pass, so damage counts once two passes in a row have found it.
After a fleet's database was restored, a loss counts once the nodes have had time to ship again.
"""

import logging
import time
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import Literal

import msgspec
import trio

from mtlsgw.audit.chains import ChainCopy, DiskCopy, PartReport, Place, file_state
from mtlsgw.audit.damage import Damage, KnownHead, SealedRecords
from mtlsgw.audit.format import rotated_files
from mtlsgw.audit.passes import VerificationPass
from mtlsgw.audit.writer import AuditLog
from mtlsgw.protocol.refusals import Refused
from mtlsgw.store.heartbeat import seconds_since_repair
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.errors import UserError

log = logging.getLogger(__name__)

# The kinds of record in the store. DAMAGE is also the lock for changing either.
DAMAGE = "audit-damage"  # By `Damage.id`.
HEADS = "audit-head"  # By place and head.
HEADS_FILE = "audit-heads.json"  # In the state folder of a fleet's node.

LOOK_SECONDS = 5  # Between looks for a file that was removed or changed.
SHORTEST_PAUSE = 0.2  # Seconds before a pass that is wanted at once.
PATIENCE_SECONDS = 3  # How long a status request waits for such a pass.
RESHIP_SECONDS = 120  # For the nodes to ship again what a restored database lacks.
PAUSE_FACTOR = 50  # The pause after a pass, over the time of the work that each pass repeats.

READ_ERRORS = (Refused, UserError, OSError)
State = Literal["verifying", "intact", "damaged", "accepted", "unverified"]


class BackgroundVerifier:
    """Knows whether the audit log is intact. Call `refresh` before showing that to a person."""

    def __init__(self, audit: AuditLog, store: Store, keys: Keys) -> None:
        self.verified: float | None = None  # When the last finished pass began.
        self.error: str | None = None  # Why the last pass could not finish.
        self.unsigned: list[str] = []  # A sentence on each chain whose end stays unsigned.
        self._audit, self._store, self._keys = audit, store, keys
        self._damage_records = SealedRecords(keys, DAMAGE, Damage)
        self._head_records = SealedRecords(keys, HEADS, KnownHead)
        self._heads_file = audit.folder.parent / HEADS_FILE
        self._heads: dict[str, KnownHead] = {}  # As the last pass left them.
        self._place: Place = "store" if store.shared else "disk"  # Of the log that is shown.
        self._stored: dict[str, Damage] = {}  # As last read from the store.
        self._found: dict[str, Damage] = {}  # What the last pass found, and had found before.
        self._suspected: set[str] = set()  # What only the last pass found.
        self._awaited_since: float | None = None  # While losses may still be shipped again.
        self._reports: dict[Hashable, PartReport] = {}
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
        if self._awaited_since is not None or not self._settled.is_set():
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
            known = found | self._damage_records.read(records)
            fresh = (each for each in known.values() if not each.accepted_by)
            accepted = [msgspec.structs.replace(each, accepted_by=by) for each in fresh]
            self._damage_records.update(records, {each.id: each for each in accepted})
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
        self._unsettle()

    def _unsettle(self) -> None:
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
            self._stored = await self._store.transact(self._damage_records.read)
            if await trio.to_thread.run_sync(self._read_outline) != self._outline:
                self._want_pass()
        except READ_ERRORS as error:
            self._fail(error)

    def _read_outline(self) -> Hashable:
        """What appending never changes: the finished files, and where the store's chains begin.

        The current file's start reveals a file that was finished and removed since the last look.
        """
        finished = rotated_files(self._audit.folder).values()
        files = (*map(file_state, finished), self._audit.current_from)
        if not self._store.shared:
            return files
        from mtlsgw.audit.fleet import beginnings

        return files, self._store.transact_here(beginnings)

    async def verify(self) -> float:
        """Make one pass. Returns the seconds of the work that every pass repeats."""

        def read(records: Transaction) -> tuple[dict[str, Damage], dict[str, KnownHead], float]:
            heads = self._head_records.read(records, f"{self._place}/")
            return self._damage_records.read(records), heads, records.now

        def check(disk: DiskCopy) -> None:
            on_disk = self._head_records.read_file(self._heads_file) if self._store.shared else {}
            copies = self.shown_copies(disk)
            if self._store.shared:
                own = copies.get(disk.head.chain)
                disk.node = own.node if own else f"chain {disk.head.chain}"
                result.check_copy(disk, [])
            heads = on_disk | self._heads | stored_heads
            result.check_all(copies, heads.values(), self._audit.settings.keep)

        began, started = time.time(), time.monotonic()
        stored, stored_heads, now = await self._store.transact(read)
        outline = await trio.to_thread.run_sync(self._read_outline)
        if outline != self._outline:  # From here on, `refresh` cannot see that change.
            self._unsettle()
        self._stored, self._outline = stored, outline
        doubted, self._doubted = self._doubted, set()
        earlier = {
            s: r for s, r in self._reports.items() if not any(n in r.records for n in doubted)
        }
        result = VerificationPass(self._place, now, earlier)
        await trio.to_thread.run_sync(check, self.disk_copy())
        repeated = time.monotonic() - started - result.spent_once
        await self._await_shipping(result)
        self._adopt(result)
        if self._suspected:
            self._want_pass()
        else:
            await self._save_heads(result.heads, stored_heads)
        await self._save_damage(result.damage, stored)
        if self._awaited_since is not None:
            self.error = None
            return 0
        if not self._suspected:
            self.verified, self.error, self.unsigned = began, None, result.unsigned
        return repeated

    async def _await_shipping(self, result: VerificationPass) -> None:
        """Just after a repair, leave out new losses that can still end. Their heads are kept."""
        known = self._found | self._stored
        losses = [id for id, each in result.damage.items() if each.can_end and id not in known]
        since = time.monotonic() if self._awaited_since is None else self._awaited_since
        if (
            losses
            and not self._suspected.intersection(losses)
            # Our own clock bounds the wait too, since anyone with the database can note a repair.
            and time.monotonic() - since < RESHIP_SECONDS
            and await self._store.transact(seconds_since_repair) < RESHIP_SECONDS
        ):
            self._awaited_since = since
            for id in losses:
                del result.damage[id]
        else:
            self._awaited_since = None

    def _adopt(self, result: VerificationPass) -> None:
        known, found = self._found | self._stored, result.damage
        new = {id for id, each in found.items() if each.is_new(known.get(id))}
        confirmed, self._suspected = new & self._suspected, new - self._suspected
        self._reports = result.reports
        self._found = {
            id: each.merged(known.get(id))
            for id, each in found.items()
            if id not in self._suspected
        }
        self._stored = self._stored | self._found
        if first := next((each for id, each in found.items() if id in confirmed), None):
            log.error("the audit log is damaged: %s", first)
            about = {"in_chain": first.chain, "first": str(first), "problems": len(confirmed)}
            self._audit.event("audit_damaged", **about)

    async def _save_heads(self, heads: dict[str, KnownHead], stored: dict[str, KnownHead]) -> None:
        changes = {key: heads.get(key) for key in heads.keys() ^ stored.keys()}
        if not changes and heads.keys() == self._heads.keys():
            return
        await self._audit.sync()  # A power cut must not take a head's record back.
        self._heads = heads
        if self._store.shared:
            with suppress(OSError):  # On a full disk, memory and the store still have them.
                await trio.to_thread.run_sync(
                    self._head_records.write_file, self._heads_file, heads
                )
        await self._store.transact(lambda r: self._head_records.update(r, changes), lock=DAMAGE)

    async def _save_damage(self, seen: dict[str, Damage], before: dict[str, Damage]) -> None:
        """Store what was found. Forget accepted damage that is gone, so that a repeat shows."""
        found, own = self._found, self._audit.head.chain
        gone = {
            id: None
            for id, each in before.items()
            if (each.accepted_by or each.can_end) and id not in seen
            if each.place == self._place or each.chain == own  # Not another node's disk.
        }

        def save(records: Transaction) -> dict[str, Damage]:
            stored = self._damage_records.read(records)  # It may have been accepted meanwhile.
            merged = {id: each.merged(stored.get(id)) for id, each in found.items()}
            self._damage_records.update(records, {**merged, **gone})
            return self._damage_records.read(records)

        if gone or any(before.get(id) != each for id, each in found.items()):
            self._stored = await self._store.transact(save, lock=DAMAGE)
