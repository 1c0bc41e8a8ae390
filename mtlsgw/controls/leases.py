"""Telling other gateways what this one is doing: running a call, or waiting for an approver.

Both are records that lapse unless they are renewed, so they end when a gateway dies.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio

from mtlsgw.controls import idempotency
from mtlsgw.controls.idempotency import LEASE_SECONDS, THIS_PROCESS
from mtlsgw.protocol.refusals import Refused
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store

AWAITED = "approval-awaited"  # The kind of record: by process, the requests that callers wait for.
RENEW_SECONDS = LEASE_SECONDS / 5
REST_SECONDS = 0.1  # So that many changes share one write.
LAST_WRITE_SECONDS = 1


class Leases:
    """The executions that this gateway runs, and the approvals for which its callers wait."""

    def __init__(self, store: Store) -> None:
        self.executions: set[str] = set()
        self._store = store
        self._awaited: Counter[str] = Counter()
        self._awaited_changed = trio.Event()

    def may_be_alive(self, execution: str) -> bool:
        """Whether a lapsed lease proves nothing. None can be renewed while the store is away."""
        return execution in self.executions or self._store.recovered_within(LEASE_SECONDS)

    @contextmanager
    def awaiting(self, approval: str) -> Iterator[None]:
        self._count(approval, 1)
        try:
            yield
        finally:
            self._count(approval, -1)

    def awaited(self, records: Transaction) -> set[str]:
        """The approvals for which a caller is waiting, at any gateway."""
        elsewhere = records.scan(AWAITED) | {THIS_PROCESS: list(self._awaited)}
        return {id for ids in elsewhere.values() for id in ids}

    async def run(self) -> None:
        """Runs for as long as the gateway does."""
        async with trio.open_nursery() as tasks:
            if self._store.shared:
                tasks.start_soon(self._publish_awaited)
            while True:
                await trio.sleep(RENEW_SECONDS)
                if self.executions:
                    with suppress(Refused):
                        await self._store.transact(partial(_renew, list(self.executions)))

    def _count(self, approval: str, change: int) -> None:
        self._awaited[approval] += change
        if not self._awaited[approval]:
            del self._awaited[approval]
        self._awaited_changed.set()

    async def _publish_awaited(self) -> None:
        try:
            while True:
                with trio.move_on_after(RENEW_SECONDS if self._awaited else float("inf")):
                    await self._awaited_changed.wait()
                await self._publish_now()
                await trio.sleep(REST_SECONDS)
        finally:  # A node that stops has answered its callers, and says so.
            if self._awaited_changed.is_set():
                with trio.move_on_after(LAST_WRITE_SECONDS, shield=True):
                    await self._publish_now()

    async def _publish_now(self) -> None:
        self._awaited_changed = trio.Event()
        try:
            with suppress(Refused):
                await self._store.transact(partial(_publish, list(self._awaited)))
        except trio.Cancelled:
            self._awaited_changed.set()
            raise


def _renew(executions: list[str], records: Transaction) -> None:
    for execution in executions:
        idempotency.renew_lease(records, execution)


def _publish(approvals: list[str], records: Transaction) -> None:
    records.put(AWAITED, THIS_PROCESS, approvals, records.now + LEASE_SECONDS)
