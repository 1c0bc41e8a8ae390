"""Waiting for particular records to change. However many tasks wait, only one reads the store."""

import math
from collections import defaultdict
from contextlib import suppress

import trio

from mtlsgw.protocol.refusals import Refused
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store

# Records as they are stored, by kind and key. None: absent or expired.
Versions = dict[tuple[str, str], bytes | None]

RECHECK_SECONDS = 1  # The store announces changes, but not that a record has expired.
# The pause between two reads. It grows with the tasks that wait, so that reading stays cheap.
REST_SECONDS, REST_PER_TASK = 0.02, 0.0002


def read_versions(records: Transaction, *wanted: tuple[str, str]) -> Versions:
    keys = defaultdict(list)
    for kind, key in wanted:
        keys[kind].append(key)
    found = {kind: records.get_encoded(kind, keys[kind]) for kind in keys}
    return {(kind, key): found[kind].get(key) for kind, key in wanted}


class Watcher:
    """Wakes tasks when their records change: at once for `kind`, and within a second for others."""

    def __init__(self, store: Store, kind: str) -> None:
        self._store, self._kind = store, kind
        self.closed = False
        self._waiting: dict[trio.CancelScope, Versions] = {}
        self._reading = trio.Lock()  # Its holder reads for all who wait.
        self._change, self._last_read = trio.Event(), -math.inf

    async def wait(self, seen: Versions) -> None:
        """Return once a record differs from `seen`, the store cannot be read, or this is closed."""
        if self.closed:
            return await trio.lowlevel.checkpoint()
        with trio.CancelScope() as scope:
            self._waiting[scope] = seen
            try:
                async with self._reading:
                    while True:
                        await self._poll()
            finally:
                del self._waiting[scope]

    def close(self) -> None:
        self.closed = True
        for scope in self._waiting:
            scope.cancel()

    async def _poll(self) -> None:
        with trio.move_on_at(self._last_read + RECHECK_SECONDS):
            await self._change.wait()
        await trio.sleep_until(self._last_read + REST_SECONDS + REST_PER_TASK * len(self._waiting))
        change, waiting = self._store.next_change(self._kind), dict(self._waiting)
        wanted = {record for seen in waiting.values() for record in seen}
        current: Versions = {}
        with suppress(Refused):
            current = await self._store.transact(lambda records: read_versions(records, *wanted))
        for scope, seen in waiting.items():
            if not seen.items() <= current.items():
                scope.cancel()
        self._change, self._last_read = change, trio.current_time()
