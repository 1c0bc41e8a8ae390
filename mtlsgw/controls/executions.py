"""An execution after the gate has begun it: confirming it, ending it, and delivering its end.

`idempotency` has the records and their states. This module makes each change in a transaction of
its own, also if the request has been cancelled.
"""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import trio

from mtlsgw.controls.gate import AuthorizedCall, Round
from mtlsgw.controls.idempotency import LEASE_SECONDS, ExecutionTable
from mtlsgw.controls.leases import Leases
from mtlsgw.controls.records import EncryptedRecords, lock_of
from mtlsgw.controls.results import UNKNOWN, StoredResult
from mtlsgw.protocol.messages import Reply
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Settings
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store

log = logging.getLogger(__name__)
T = TypeVar("T")

END_PAUSES = (0, 0.5, 2)  # Before each attempt to store an execution's end.


class Executions:
    """Once the gate has begun an execution, the pipeline must call `finish` or `release`."""

    def __init__(self, store: Store, encrypted: EncryptedRecords, leases: Leases) -> None:
        self._store, self._encrypted, self._leases = store, encrypted, leases

    async def confirm(self, call: AuthorizedCall) -> None:
        """Refuse if another gateway has taken the execution for lost. Else renew its lease.

        That happens if this node pauses, and the caller may then have asked for the call anew. The
        store is always asked, also for new blocks, since a paused machine's clock may stand still.
        """
        if not (self._store.shared and (execution := call.state.execution)):
            return None
        call.state.confirmed = time.time()
        with trio.CancelScope(shield=True):
            if await self.change(call, lambda table: table.extend(execution, call.longest)):
                return await self._store.synchronize()
        message = (
            "The gateway was interrupted and did not send this call. It may have been asked for"
            " anew meanwhile: check whether it took effect before you repeat it."
        )
        raise Refused(Reason.OUTCOME_UNKNOWN, message, detail="its lease had lapsed")

    def is_confirmed(self, call: AuthorizedCall) -> bool:
        """Whether `confirm` still holds. It does not wait, so it can come last before sending."""
        confirmed = call.state.confirmed
        return confirmed is None or abs(time.time() - confirmed) < LEASE_SECONDS / 2

    async def finish(
        self,
        call: AuthorizedCall,
        end: Reply | Refused | None,
        request_id: str,
        next_round: Round | None,
    ) -> None:
        """Store how the execution's round ended, for its duplicates. None: it is not known."""
        execution = call.state.execution
        assert execution is not None
        result = UNKNOWN if end is None else StoredResult.of(end)
        execution.request = request_id
        if next_round and isinstance(end, Reply):
            execution.round = next_round.number
            until, parked = next_round.expires, next_round.parked
            return await self._settle(call, lambda t: t.ask(execution, result, until, parked))
        outcome = end.outcome if isinstance(end, Reply) else str(result.reason)
        call.state.tell(execution, end if isinstance(end, Refused) else None)
        # An end is final, so it is the only change that is safe to try again.
        await self._settle(call, lambda table: table.end(execution, result, outcome), END_PAUSES)

    async def release(self, call: AuthorizedCall) -> None:
        """Give back the execution and approval of a call that was never sent, but not its rate."""
        if execution := call.state.execution:
            await self._settle(call, lambda table: table.release(execution))

    def delivery(self, call: AuthorizedCall, execution: str) -> Callable[[], Awaitable[None]]:
        """To call once a client has been sent the execution's end. The same call is then a new one.

        If that is not stored, a repeat gets the result once more, which is safe.
        """
        name, settings = call.caller.name, call.settings  # The rest of the call can be freed.

        async def deliver() -> None:
            with trio.CancelScope(shield=True), suppress(Refused):
                await self._store.transact(
                    lambda t: self.table(t, settings).deliver(execution), lock=lock_of(name)
                )

        return deliver

    def table(self, records: Transaction, settings: Settings) -> ExecutionTable:
        alive = self._leases.may_be_alive
        return ExecutionTable(self._encrypted, records, settings.idempotency, alive)

    async def change(self, call: AuthorizedCall, change: Callable[[ExecutionTable], T]) -> T:
        """One transaction on the caller's executions and approvals."""
        lock = lock_of(call.caller.name)
        return await self._store.transact(lambda t: change(self.table(t, call.settings)), lock=lock)

    async def _settle(
        self,
        call: AuthorizedCall,
        change: Callable[[ExecutionTable], None],
        pauses: tuple[float, ...] = (0,),
    ) -> None:
        """Make an execution's last change, and drop its lease.

        If the store fails, the lease lapses and duplicates get `outcome_unknown`, which is safe.
        """
        execution = call.state.execution
        assert execution is not None
        call.state.execution = call.state.confirmed = None
        try:
            with trio.CancelScope(shield=True):
                for pause in pauses:
                    await trio.sleep(pause)
                    try:
                        return await self.change(call, change)
                    except Refused as refusal:
                        what = execution.request or "an unsent call"
                        log.warning("how %s ended is not in the store: %s", what, refusal.detail)
        finally:
            self._leases.executions.discard(execution.id)
