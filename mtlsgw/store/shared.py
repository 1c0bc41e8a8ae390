"""The store of a fleet: it learns of other nodes' changes, and knows when it might miss one.

A commit that changes records sends a notification, and each node listens on its own connection.
Silence proves nothing, so once a second the node sends a notification to itself, an echo.
Notifications arrive in the order of their commits. When the echo arrives, the node has therefore
seen every change made before it was sent.

If the connection or an echo fails, transactions are refused until the node has reconnected. Then
everything counts as changed. `good_for` limits how long cached data is trusted meanwhile.
"""

import logging
import time
from contextlib import ExitStack

import psycopg
import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.postgres import Postgres, PostgresListener, PostgresTimeout
from mtlsgw.store.records import TIMEOUT_SECONDS, describe
from mtlsgw.store.store import Store

log = logging.getLogger(__name__)

ECHO_SECONDS = 1
RECONNECT_SECONDS = 0.25
CLOCK_TOLERANCE_SECONDS = 2


class SharedStore(Store):
    """A Store on PostgreSQL. `run` must be running for it to see other nodes' changes."""

    shared = True
    threads = 8

    def __init__(self, database: Postgres) -> None:
        super().__init__(database)
        self._postgres = database
        self._current_as_of = time.monotonic()  # Every change before this has been announced.
        self._clock_lead = 0.0  # Seconds by which our clock is ahead of the server's.

    def good_for(self, outage: float) -> float:
        left = self._current_as_of + outage - time.monotonic()
        if left <= 0:
            message = (
                "This gateway has lost touch with its store, so it cannot tell who has been"
                " blocked. Try again later."
            )
            raise Refused(Reason.STORE_UNAVAILABLE, message, detail=self.last_error)
        return left

    def warnings(self) -> list[str]:
        found = [f"the store cannot be reached: {self.last_error}"] if self.last_error else []
        if abs(self._clock_lead) > CLOCK_TOLERANCE_SECONDS:
            found.append(f"this node's clock is {self._clock_lead:+.0f} s from the store's; set it")
        return found

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(super().run)
            while True:
                try:
                    await self._listen()
                except psycopg.Error as error:
                    await self._handle_outage(describe(error))

    async def _handle_outage(self, why: str) -> None:
        before, self.last_error = self.last_error, why
        self._postgres.close()  # The idle connections are most likely dead too.
        if before is None:
            log.error("calls that need the store are refused: %s", why)
        else:
            await trio.sleep(RECONNECT_SECONDS)

    async def _listen(self) -> None:
        with ExitStack() as held:
            listener = await trio.to_thread.run_sync(held.enter_context, self._postgres.listen())
            sent = await self._await_echo(listener)
            self.announce(list(self._changes))  # We may have missed any change.
            if self.last_error:
                log.warning("the store can be reached again")
            self.last_error = None
            while True:
                self._current_as_of = sent
                with trio.move_on_after(ECHO_SECONDS):
                    while True:
                        await self._receive(listener)
                sent = await self._await_echo(listener)

    async def _await_echo(self, listener: PostgresListener) -> float:
        """Send an echo and wait for it. Return the time at which it was sent."""
        sent = time.monotonic()
        await trio.to_thread.run_sync(self._send_echo, listener)
        with trio.move_on_after(TIMEOUT_SECONDS):
            while not await self._receive(listener):
                pass
            return sent
        raise PostgresTimeout("its notifications do not arrive; connect directly, not by a pooler")

    def _send_echo(self, listener: PostgresListener) -> None:
        with self.database.transaction(None) as transaction:
            theirs = listener.send_echo(transaction)
            # The server read its clock at some moment between our two readings.
            self._clock_lead = min(max(theirs, transaction.now), time.time()) - theirs

    async def _receive(self, listener: PostgresListener) -> bool:
        """Wait for notifications and announce them. Return whether the echo was among them."""
        await trio.lowlevel.wait_readable(listener.fileno())
        kinds, echoed = listener.receive()
        self.announce(kinds)
        return echoed
