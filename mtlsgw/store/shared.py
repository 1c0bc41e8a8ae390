"""The store of a fleet: it learns of other nodes' changes, and knows when it might miss one.

A commit that changes records sends a notification, and each node listens on its own connection.
Silence proves nothing, so once a second the node sends a notification to itself, an echo.
Notifications arrive in the order of their commits. When the echo arrives, the node has therefore
seen every change made before it was sent.

    If                                     Then
    the connection or an echo fails        transactions are refused until the node has reconnected,
                                           and `good_for` limits how long cached data is trusted
    the node was paused                    `catch_up` waits for a new echo, or refuses
    its clock is far from the database's   `catch_up` refuses
    the database has gone back             transactions are refused until `repair` has run

After a reconnection, everything counts as changed.
"""

import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import TypeVar

import psycopg
import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.heartbeat import Heartbeat
from mtlsgw.store.postgres import Postgres, PostgresListener, PostgresTimeout
from mtlsgw.store.records import TIMEOUT_SECONDS, Transaction, describe
from mtlsgw.store.store import Store
from pki.errors import UserError

log = logging.getLogger(__name__)
T = TypeVar("T")

# Makes a database safe that has gone back. It gets a store that does not check for that, and the
# last time up to which the database is known to have come.
Repair = Callable[[Store, float], Awaitable[None]]

ECHO_SECONDS = 1
RECONNECT_SECONDS = 0.25
# The clock is read this often. A gap of `PAUSE_SECONDS` between two readings is a pause.
TICK_SECONDS, PAUSE_SECONDS = 0.25, 1
# How far our clock may be from the database's with no warning, and with no refusal.
CLOCK_TOLERANCE_SECONDS, MAX_CLOCK_SKEW_SECONDS = 2, 60
OTHERS_REPAIR_SECONDS = 15


class WentBack(psycopg.OperationalError):
    """The database lacks a commit of this node."""


class SharedStore(Store):
    """A Store on PostgreSQL. `run` must be running for it to see other nodes' changes."""

    shared = True
    threads = 8

    def __init__(self, database: Postgres) -> None:
        super().__init__(database)
        self._postgres = database
        self._guard: tuple[Heartbeat, Repair] | None = None
        # Monotonic times.
        self._current_as_of = time.monotonic()  # Every change before this has been announced.
        self._woke = self._recovered = self._echo_wanted = -math.inf
        self._echoed, self._between_echoes = trio.Event(), trio.CancelScope()
        self._awake: float | None = None  # The wall clock, which also counts a machine's sleep.
        self._clock_lead = 0.0  # Seconds by which our clock is ahead of the server's.

    def guard(self, heartbeat: Heartbeat, repair: Repair) -> None:
        """From now on, use no database that has gone back until `repair` has run on it."""
        self._guard = heartbeat, repair

    async def verify(self) -> None:
        try:
            async with self._listening():
                pass
        except (psycopg.Error, Refused) as error:
            raise UserError(f"cannot use the store: {_why(error)}") from None

    # How current this node is

    def is_behind(self) -> bool:
        self._notice_pause()
        return self._current_as_of < self._woke or abs(self._clock_lead) > MAX_CLOCK_SKEW_SECONDS

    async def catch_up(self) -> None:
        while self._current_as_of < (woke := self._woke):
            if not await self._echo_after(woke) and woke == self._woke:
                raise _out_of_touch("this node was paused, and has not reached the store since")
        if abs(self._clock_lead) > MAX_CLOCK_SKEW_SECONDS:
            message = f"This gateway's clock is {self._clock_lead:+.0f} s from its store's."
            raise Refused(Reason.STORE_UNAVAILABLE, message, detail=self._describe_clock())

    async def synchronize(self) -> None:
        if self.last_error or not await self._echo_after(time.monotonic()):
            raise _out_of_touch(self.last_error)

    def good_for(self, outage: float) -> float:
        if (left := self._current_as_of + outage - time.monotonic()) <= 0:
            raise _out_of_touch(self.last_error)
        return left

    def recovered_within(self, seconds: float) -> bool:
        return time.monotonic() - self._recovered < seconds

    def warnings(self) -> list[str]:
        found = [f"the store cannot be reached: {self.last_error}"] if self.last_error else []
        if abs(self._clock_lead) > CLOCK_TOLERANCE_SECONDS:
            found.append(self._describe_clock())
        return found

    async def _echo_after(self, moment: float) -> bool:
        """Wait for an echo that was sent after this moment. All who wait share one."""
        self._echo_wanted = max(self._echo_wanted, moment)
        self._between_echoes.cancel()
        with trio.move_on_after(max(moment + TIMEOUT_SECONDS - time.monotonic(), 0)):
            while self._current_as_of < moment:
                await self._echoed.wait()
        self._notice_pause()
        return self._current_as_of >= moment

    def _notice_pause(self) -> None:
        """A clock that was set counts as a pause too, so that it is compared again."""
        if self._awake is not None:
            before, self._awake = self._awake, time.time()
            if abs(self._awake - before) > PAUSE_SECONDS:
                self._woke = time.monotonic()

    def _describe_clock(self) -> str:
        return f"this node's clock is {self._clock_lead:+.0f} s from the store's; set it"

    # Transactions

    def _attempt(self, work: Callable[[Transaction], T], lock: str | None) -> T:
        """Every transaction first compares the clocks, and checks the heartbeat."""
        began, heartbeat = time.time(), self._guard[0] if self._guard else None
        last = heartbeat.last if heartbeat else 0  # Taken first, so the transaction sees it.

        def checked(records: Transaction) -> T:
            # The server read its clock at some moment between our two readings.
            self._clock_lead = min(max(records.now, began), time.time()) - records.now
            if heartbeat and heartbeat.read(records) < last:
                raise WentBack("it has gone back to an earlier state")
            return work(records)

        return super()._attempt(checked, lock)

    # Listening

    async def run(self) -> None:
        self._awake = time.time()
        async with trio.open_nursery() as tasks:
            tasks.start_soon(super().run)
            tasks.start_soon(self._tick)
            while True:
                try:
                    async with self._listening() as listener:
                        await self._follow(listener)
                except (psycopg.Error, Refused) as error:
                    await self._handle_outage(_why(error))

    async def _tick(self) -> None:
        while True:
            await trio.sleep(TICK_SECONDS)
            self._notice_pause()

    async def _handle_outage(self, why: str) -> None:
        before, self.last_error = self.last_error, why
        self._postgres.close()  # The idle connections are most likely dead too.
        if before is None:
            log.error("calls that need the store are refused: %s", why)
        else:
            await trio.sleep(RECONNECT_SECONDS)

    @asynccontextmanager
    async def _listening(self) -> AsyncIterator[PostgresListener]:
        """Connect, and enter the block once the store is known to be usable."""
        with ExitStack() as held:
            listener = await trio.to_thread.run_sync(held.enter_context, self._postgres.listen())
            await self._repair_if_gone_back()
            sent = await self._await_echo(listener)
            self.announce(list(self._changes))  # We may have missed any change.
            if self.last_error:
                log.warning("the store can be reached again")
                self.last_error, self._recovered = None, time.monotonic()
            self._note_echo(sent)
            yield listener

    async def _follow(self, listener: PostgresListener) -> None:
        while True:
            rest = 0 if self._current_as_of < self._echo_wanted else ECHO_SECONDS
            with trio.move_on_after(rest) as self._between_echoes:
                while True:
                    await self._receive(listener)
            self._note_echo(await self._await_echo(listener))

    async def _repair_if_gone_back(self) -> None:
        """Also wait a while for the other nodes' repairs, since each knows only its own log.

        The heartbeat is brought up to date after the repair, so an interrupted one is run again.
        """
        if self._guard is None:
            return
        (heartbeat, repair), unchecked = self._guard, Store(self._postgres)
        if await unchecked.transact(heartbeat.read) < heartbeat.last:
            await repair(unchecked, heartbeat.last / 1000)
            others = await unchecked.transact(heartbeat.awaited)
            await unchecked.transact(lambda records: heartbeat.write(records, heartbeat.last))
            with trio.move_on_after(OTHERS_REPAIR_SECONDS):
                while others := others & await unchecked.transact(heartbeat.awaited):
                    await trio.sleep(RECONNECT_SECONDS)
            if others:
                log.warning("%d nodes have not repaired the store yet; going on", len(others))

    async def _await_echo(self, listener: PostgresListener) -> float:
        """Send an echo and wait for it. Return the time at which it was sent."""
        self._notice_pause()
        sent = time.monotonic()
        await trio.to_thread.run_sync(self._send_echo, listener)
        with trio.move_on_after(TIMEOUT_SECONDS):
            while not await self._receive(listener):
                pass
            return sent
        raise PostgresTimeout("its notifications do not arrive; connect directly, not by a pooler")

    def _note_echo(self, sent: float) -> None:
        self._current_as_of = sent
        self._echoed.set()
        self._echoed = trio.Event()

    def _send_echo(self, listener: PostgresListener) -> None:
        if self._guard is None:
            with self.database.transaction(None) as records:  # Committed, even in a dry run.
                return listener.send_echo(records)
        heartbeat = self._guard[0]

        def beat(records: Transaction) -> int:
            listener.send_echo(records)
            return heartbeat.write(records, heartbeat.last)

        heartbeat.remember(self._attempt(beat, f"heartbeat {heartbeat.node}"))

    async def _receive(self, listener: PostgresListener) -> bool:
        """Wait for notifications and announce them. Return whether the echo was among them."""
        await trio.lowlevel.wait_readable(listener.fileno())
        kinds, echoed = listener.receive()
        self.announce(kinds)
        return echoed


def _why(error: Exception) -> str:
    return str(error.detail) if isinstance(error, Refused) else describe(error)


def _out_of_touch(why: str | None) -> Refused:
    message = (
        "This gateway has lost touch with its store, so it cannot tell who has been blocked."
        " Try again later."
    )
    return Refused(Reason.STORE_UNAVAILABLE, message, detail=why)
