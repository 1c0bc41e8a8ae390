"""Transactions off the event loop, and word of what they changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Protocol, Self, TypeVar

import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.records import PATIENCE_SECONDS, UNWATCHED, Transaction, describe
from mtlsgw.store.sqlite import Sqlite, store_path

T = TypeVar("T")
PURGE_SECONDS = 60
CONFLICT_RETRIES = 8


class Database(Protocol):
    errors: tuple[type[Exception], ...]
    conflicts: tuple[type[Exception], ...]  # Those by which the database says that it rolled back.

    def transaction(self, lock: str | None) -> AbstractContextManager[Transaction]: ...
    def close(self) -> None: ...


class _RollBack(Exception):
    """Leaves a transaction without a commit."""


class Store:
    shared = False  # Whether other gateways use it too.
    threads = 4

    def __init__(self, database: Database) -> None:
        self.database = database
        self.last_error: str | None = None  # While the database is known to be away, why.
        # If set, every transaction is rolled back. For commands that must change nothing.
        self.dry_run = False
        self._changes: dict[str, trio.Event] = defaultdict(trio.Event)
        self._turns = trio.Semaphore(self.threads)
        # Its own threads, so that a slow database holds up nothing else.
        self._threads = trio.CapacityLimiter(self.threads)

    @classmethod
    def open(cls, state_dir: Path) -> Self:
        """A lone gateway's. `settings.storage.open_store` opens the one that is configured."""
        return cls(Sqlite(store_path(state_dir)))

    async def transact(self, work: Callable[[Transaction], T], lock: str | None = None) -> T:
        """Run `work` in a thread, all or nothing, and durably.

        Transactions that name the same `lock` never overlap: take one to read and then write.
        Work with no lock sees one moment, and starts again if another wrote what it writes.
        After a refusal the work may have been committed or not; it is never repeated.
        """

        def noting(transaction: Transaction) -> tuple[T, set[str]]:
            return work(transaction), transaction.changed

        await self._take_turn()
        try:
            result, changed = await trio.to_thread.run_sync(
                self.transact_here, noting, lock, limiter=self._threads
            )
        finally:
            self._turns.release()
        self.announce(changed)
        return result

    def transact_here(self, work: Callable[[Transaction], T], lock: str | None = None) -> T:
        """For code that has a thread of its own. It blocks, and wakes nobody in this process."""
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

    async def _take_turn(self) -> None:
        if not self.last_error:
            with trio.move_on_after(PATIENCE_SECONDS):
                return await self._turns.acquire()
        await trio.lowlevel.checkpoint()
        raise _unavailable(self.last_error or f"it has been busy for {PATIENCE_SECONDS} seconds")

    def next_change(self, kind: str) -> trio.Event:
        """Set when records of this kind next change. Take it before reading, then wait on it."""
        assert kind not in UNWATCHED
        return self._changes[kind]

    def announce(self, kinds: Iterable[str]) -> None:
        for kind in kinds:
            if kind in self._changes:
                self._changes.pop(kind).set()

    def good_for(self, outage: float) -> float:
        """For how many more seconds what was read may be relied on, given the `outage` allowed.

        Refuses once changes may have gone unheard for longer. A lone gateway misses none.
        """
        return math.inf

    def warnings(self) -> list[str]:
        return []

    async def run(self) -> None:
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
