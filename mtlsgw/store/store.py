"""Running transactions off the event loop, and notifying tasks of what they changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Protocol, Self, TypeVar
from weakref import WeakValueDictionary

import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.records import TIMEOUT_SECONDS, UNWATCHED, Transaction, describe
from mtlsgw.store.sqlite import Sqlite, store_path

T = TypeVar("T")
PURGE_SECONDS = 60
CONFLICT_RETRIES = 8


class Database(Protocol):
    """What a Store needs from SQLite or PostgreSQL. Its methods block."""

    errors: tuple[type[Exception], ...]
    conflicts: tuple[type[Exception], ...]  # Errors after which it has surely rolled back.

    def transaction(self, lock: str | None) -> AbstractContextManager[Transaction]: ...
    def close(self) -> None: ...


class _RollBack(Exception):
    """Raised to leave a transaction without committing it."""


class Store:
    """The gateway's durable records. A database failure raises Refused (`store_unavailable`).

    This class serves a single gateway. `SharedStore` extends it for a fleet.
    """

    shared = False  # Whether other gateways use it too.
    threads = 4

    def __init__(self, database: Database) -> None:
        self.database = database
        self.last_error: str | None = None  # Why the database is down, while that is known.
        # If set, every transaction is rolled back. For commands that must change nothing.
        self.dry_run = False
        self._changes: dict[str, trio.Event] = defaultdict(trio.Event)
        self._locks: WeakValueDictionary[str, trio.StrictFIFOLock] = WeakValueDictionary()
        self._free_threads = trio.Semaphore(self.threads)
        # Its own threads, so that a slow database delays nothing else.
        self._threads = trio.CapacityLimiter(self.threads)

    @classmethod
    def open(cls, state_dir: Path) -> Self:
        """Open a single gateway's store. `secrets.storage.open_store` opens the configured one."""
        return cls(Sqlite(store_path(state_dir)))

    async def transact(self, work: Callable[[Transaction], T], lock: str | None = None) -> T:
        """Run `work` in a thread, as one atomic and durable transaction.

        Transactions that name the same `lock` never overlap, so take one to read and then write.
        They run in the order of their arrival, and together hold one thread at most, so that many
        of them do not delay other work.

        Work with no lock sees one snapshot, and is run again if another transaction wrote the same
        records. After Refused, the work may or may not have been committed, and it is not retried.
        """

        def with_changes(transaction: Transaction) -> tuple[T, set[str]]:
            return work(transaction), transaction.changed

        with ExitStack() as held:
            await self._take_turn(lock, held)
            result, changed = await trio.to_thread.run_sync(
                self.transact_here, with_changes, lock, limiter=self._threads
            )
        self.announce(changed)
        return result

    def transact_here(self, work: Callable[[Transaction], T], lock: str | None = None) -> T:
        """Like `transact`, but block this thread, and wake no task in this process."""
        if self.last_error:
            raise _unavailable(self.last_error)
        try:
            for _ in range(CONFLICT_RETRIES):
                with suppress(*self.database.conflicts):
                    return self._attempt(work, lock)
        except self.database.errors as error:
            raise _unavailable(describe(error)) from None
        raise _unavailable("other transactions kept writing the same records")

    def _attempt(self, work: Callable[[Transaction], T], lock: str | None) -> T:
        with suppress(_RollBack), self.database.transaction(lock) as records:
            result = work(records)
            if self.dry_run:
                records.changed.clear()
                raise _RollBack
        return result

    async def _take_turn(self, lock: str | None, held: ExitStack) -> None:
        """Wait for the lock's earlier transactions in this process, and then for a thread."""
        if not self.last_error:
            with trio.move_on_after(TIMEOUT_SECONDS):
                if lock is not None:
                    await (queue := self._locks.setdefault(lock, trio.StrictFIFOLock())).acquire()
                    held.callback(queue.release)
                await self._free_threads.acquire()
                held.callback(self._free_threads.release)
                return
        await trio.lowlevel.checkpoint()
        raise _unavailable(self.last_error or f"it has been busy for {TIMEOUT_SECONDS} seconds")

    def next_change(self, kind: str) -> trio.Event:
        """Return an event that is set when records of this kind next change.

        Take it before reading, so that no change is missed.
        """
        assert kind not in UNWATCHED
        return self._changes[kind]

    def announce(self, kinds: Iterable[str]) -> None:
        """Wake the tasks that wait for a change to these kinds."""
        for kind in kinds:
            if kind in self._changes:
                self._changes.pop(kind).set()

    # A single gateway makes every change itself, so these matter only in a fleet.

    async def verify(self) -> None:
        """Raise UserError unless a gateway could follow this store's changes."""

    def is_behind(self) -> bool:
        """Whether `catch_up` must come before a request is served. Cheap enough for each one."""
        return False

    async def catch_up(self) -> None:
        """Wait until the changes made during a pause have been announced, or refuse."""

    async def synchronize(self) -> None:
        """Wait until every change so far has been announced, or refuse.

        From then on, this node would also notice if the store lost one of them.
        """

    def good_for(self, outage: float) -> float:
        """Return for how many more seconds data that was read earlier may be trusted.

        Raises Refused once changes may have been missed for over `outage` seconds.
        """
        return math.inf

    def recovered_within(self, seconds: float) -> bool:
        """Whether an outage has ended so recently. Other nodes may not be back yet."""
        return False

    def warnings(self) -> list[str]:
        return []

    async def run(self) -> None:
        """Purge expired records, for ever."""
        while True:
            with suppress(Refused):
                while await self.transact(lambda records: records.purge(), lock="purge"):
                    pass
            await trio.sleep(PURGE_SECONDS)

    def close(self) -> None:
        self.database.close()


def _unavailable(why: str) -> Refused:
    message = "The gateway cannot reach its store; try again later."
    return Refused(Reason.STORE_UNAVAILABLE, message, detail=why)
