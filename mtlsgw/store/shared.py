"""The store of a fleet: it hears what other nodes change, and knows when it cannot."""

import logging
import time
from contextlib import ExitStack

import psycopg
import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.postgres import Ear, Postgres, Silent
from mtlsgw.store.records import PATIENCE_SECONDS, describe
from mtlsgw.store.store import Store

log = logging.getLogger(__name__)

ECHO_SECONDS = 1
RECONNECT_SECONDS = 0.25
CLOCK_TOLERANCE_SECONDS = 2


class SharedStore(Store):
    shared = True
    threads = 8

    def __init__(self, database: Postgres) -> None:
        super().__init__(database)
        self._postgres = database
        self._heard = time.monotonic()  # All that was changed before this has been announced.
        self._clock_lead = 0.0

    def good_for(self, outage: float) -> float:
        left = self._heard + outage - time.monotonic()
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
                    await self._lose(describe(error))

    async def _lose(self, why: str) -> None:
        before, self.last_error = self.last_error, why
        self._postgres.close()  # The idle connections have most likely gone the same way.
        if before is None:
            log.error("calls that need the store are refused: %s", why)
        else:
            await trio.sleep(RECONNECT_SECONDS)

    async def _listen(self) -> None:
        with ExitStack() as held:
            ear = await trio.to_thread.run_sync(held.enter_context, self._postgres.listen())
            asked = await self._await_echo(ear)
            self.announce(list(self._changes))  # Anything may have changed while we did not listen.
            if self.last_error:
                log.warning("the store can be reached again")
            self.last_error = None
            while True:
                self._heard = asked
                with trio.move_on_after(ECHO_SECONDS):
                    while True:
                        await self._hear(ear)
                asked = await self._await_echo(ear)

    async def _await_echo(self, ear: Ear) -> float:
        """Returns when it was asked for."""
        asked = time.monotonic()
        await trio.to_thread.run_sync(self._call, ear)
        with trio.move_on_after(PATIENCE_SECONDS):
            while not await self._hear(ear):
                pass
            return asked
        raise Silent("its notifications do not arrive; connect directly, not by a pooler")

    def _call(self, ear: Ear) -> None:
        with self.database.transaction(None) as transaction:
            theirs = ear.call(transaction)
            # Their clock was read at some moment between these two readings of ours.
            self._clock_lead = min(max(theirs, transaction.now), time.time()) - theirs

    async def _hear(self, ear: Ear) -> bool:
        await trio.lowlevel.wait_readable(ear.fileno())
        kinds, echoed = ear.hear()
        self.announce(kinds)
        return echoed
