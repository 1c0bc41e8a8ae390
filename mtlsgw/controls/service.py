"""The controls as the pipeline uses them: running the gate, waiting, and ending executions."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, TypeVar

import msgspec
import trio

from mtlsgw import symlinks
from mtlsgw.controls import approvals, flows, idempotency
from mtlsgw.controls.approvals import Approval
from mtlsgw.controls.gate import AuthorizedCall, Duplicate, Gate, Go, Held, Round
from mtlsgw.controls.idempotency import UNKNOWN, Execution, ExecutionTable, StoredResult
from mtlsgw.controls.rates import RefusalCache
from mtlsgw.controls.records import EncryptedRecords, lock_of
from mtlsgw.controls.signed import require_signature
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.trust import Trust
from mtlsgw.policy.calls import check_call
from mtlsgw.protocol.messages import Reply
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Settings
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from pki.durations import describe_duration

log = logging.getLogger(__name__)
T = TypeVar("T")

TICKETS = "round"  # The kind of record for a used `Round.ticket`.
TICKET_MARGIN = 600  # Seconds that it outlives its round, in case two gateways' clocks differ.
RENEW_SECONDS = idempotency.LEASE_SECONDS / 5
END_PAUSES = (0, 0.5, 2)  # Before each attempt to store an execution's end.
RECHECK_SECONDS = 1  # The store reports changes, but not a lapsed lease or a stopping gateway.
REST_SECONDS = 0.02  # So that a busy store is not read once for each of its changes.
PROGRESS_SECONDS = 5


class Controls:
    """After `admit` has begun an execution, the pipeline must call `finish` or `release`."""

    def __init__(
        self,
        store: Store,
        keys: Keys,
        trust: Callable[[], Trust],
        announce: Callable[[str, Approval], None],
    ) -> None:
        self.encrypted = EncryptedRecords(keys)
        self.stopping = False  # Once set, no call waits for an approver.
        self._store, self._trust, self._announce = store, trust, announce
        self._rate_refusals = RefusalCache()
        self._leased: set[str] = set()  # The executions that this gateway is running.

    # Before the call is sent

    async def admit(self, call: AuthorizedCall) -> bool:
        """Return True if the call may be sent, or `state.replay` answers it. Or refuse.

        False means that it has waited, or its approver was verified. Much can change meanwhile,
        so the pipeline revalidates and decides it again, and then calls this again.
        """
        state = call.state
        if state.continues is None:
            state.continues = await self._continues(state.previous)
        if call.tool.signed and not (state.continues or "signature" in state.audit_fields):
            state.audit_fields["signature"] = await require_signature(call, self._store)
        match await self._evaluate(call):
            case Go(execution):
                state.execution, state.rate_counted = execution, True
                if execution:
                    self._leased.add(execution.id)
                return True
            case Duplicate(execution, StoredResult() as result):
                state.replay = await _replay(call, execution, result)
                return True
            case Duplicate(execution):
                await self._await_duplicate(call, execution)
            case Held(approval, is_new):
                state.approval = state.joined[call.as_shown] = approval.id
                if is_new:
                    self._announce("approval_requested", approval)
                if approval.state == "denied":
                    raise _denied(approval)
                if approval.state == "pending":
                    await self._await_approver(call, approval)
                else:  # Approved, or used by an earlier round of this call.
                    await self._verify_approver(call, approval)
        return False

    async def preview(self, call: AuthorizedCall) -> Literal["go", "held", "duplicate"]:
        """What `admit` would do with a properly signed call. Only for a store in a dry run."""
        assert self._store.dry_run
        match await self._evaluate(call):
            case Held(approval) if approval.state == "denied":
                raise _denied(approval)
            case Held(approval) if not self.approver_is_valid(approval, call.settings):
                return "held"
            case Duplicate(execution, result):
                if result:
                    await _replay(call, execution, result)
                return "duplicate"
        return "go"

    async def admit_read(self, caller: Caller, tags: frozenset[str], settings: Settings) -> None:
        """Apply flows to reading a resource of a backend that has these tags."""

        def apply(records: Transaction) -> None:
            if flows.check(records, settings.flows, caller, tags):
                why = (
                    "After what you have done, this needs approval, which only tool calls can get."
                )
                raise Refused(Reason.FLOW_NOT_ALLOWED, why)
            flows.mark(records, settings.flows, caller, tags)

        if any(flow.after in tags or flow.then in tags for flow in settings.flows):
            await self._store.transact(apply, lock=lock_of(caller.name))

    def approver_is_valid(self, approval: Approval, settings: Settings) -> bool:
        """Whether someone has decided it who is still valid, and still may decide it."""
        if approval.decision is None:
            return False
        trust, now = self._trust(), time.time()
        try:
            approver = trust.identify(approval.decision.certificate, now)
            trust.check(approver, now)
        except Refused:
            return False
        return approvals.objection(settings, approver, approval) is None

    async def _continues(self, previous: Round | None) -> bool:
        """Whether this round belongs to a call that was counted and signed. Uses up its ticket."""
        if previous is None or (ticket := previous.ticket) is None:
            return bool(previous and previous.execution)

        def use(records: Transaction) -> bool:
            unused = records.get(TICKETS, ticket) is None
            records.put(TICKETS, ticket, 1, previous.expires + TICKET_MARGIN)
            return unused

        return await self._store.transact(use, lock=f"{TICKETS} {ticket}")

    async def _evaluate(self, call: AuthorizedCall) -> Go | Held | Duplicate:
        state, tool, lock = call.state, call.tool, lock_of(call.caller.name)
        if call.key or call.checked.hold or tool.in_flow or state.joined or state.previous:
            return await self._store.transact(lambda t: Gate(call, t).evaluate(), lock=lock)
        if not tool.rates or state.rate_counted:
            return Go()
        with self._rate_refusals.remembering(call.caller, tool):  # Only its rate can stop it.
            return await self._store.transact(lambda t: Gate(call, t).evaluate(), lock=lock)

    async def _await_duplicate(self, call: AuthorizedCall, execution: Execution) -> None:
        def has_ended(table: ExecutionTable, _: float) -> bool:
            latest = table.get(execution.id)
            return latest is None or latest.state != "running" or table.is_lost(latest)

        call.state.awaited, call.state.verified = execution.id, None
        why = "Waiting for this same call, which is under way"
        await self._wait(call, idempotency.KIND, has_ended, why, math.inf)

    async def _verify_approver(self, call: AuthorizedCall, approval: Approval) -> None:
        """Let the gate's next pass say Go if the approver is valid, or else void the approval."""
        await self._trust().refresh()
        if self.approver_is_valid(approval, call.settings):
            call.state.verified = approval
        elif approval.state == "used":
            why = f"The approver of request {approval.id} is no longer valid, so this call stops."
            refusal = Refused(Reason.APPROVAL_DENIED, why, data={"approval": approval.id})
            await self._change(call, lambda table: _stop(table, approval, refusal))
            raise refusal
        elif await self._change(call, lambda table: _reopen(table, approval)):
            self._announce("approval_reopened", approval)

    async def _await_approver(self, call: AuthorizedCall, approval: Approval) -> None:
        """Wait until a pending request is decided or expires. Refuse once the wait is used up."""

        def is_decided(table: ExecutionTable, now: float) -> bool:
            latest = table.approvals.get(approval.id)
            return self.stopping or latest is None or latest.state_at(now) != "pending"

        state = call.state
        if state.wait_until is None:
            state.wait_until = trio.current_time() + call.settings.approvals.wait
        if trio.current_time() >= state.wait_until or self.stopping:
            raise _approval_required(approval)
        why = f"Waiting for a person to approve request {approval.id}"
        await self._wait(call, approvals.KIND, is_decided, why, state.wait_until)

    async def _wait(
        self,
        call: AuthorizedCall,
        kind: str,
        is_over: Callable[[ExecutionTable, float], bool],
        why: str,
        until: float,
    ) -> None:
        """Wait for records of a kind to change, at any gateway, and keep the client informed."""
        reported = -math.inf
        while trio.current_time() < until:
            change = self._store.next_change(kind)
            if await self._store.transact(lambda t: is_over(self._table(call, t), t.now)):
                return
            if call.state.report_progress and trio.current_time() - reported >= PROGRESS_SECONDS:
                reported = trio.current_time()
                await call.state.report_progress(why)
            with trio.move_on_at(min(until, trio.current_time() + RECHECK_SECONDS)):
                await trio.sleep(REST_SECONDS)
                await change.wait()

    # After the call was sent, or was not

    async def finish(
        self,
        call: AuthorizedCall,
        end: Reply | Refused | None,
        request_id: str,
        delivered: bool,
        next_round: Round | None,
    ) -> None:
        """Store how the execution's round ended, for its duplicates. None: it is not known."""
        execution = call.state.execution
        assert execution is not None
        result = UNKNOWN if end is None else StoredResult.of(end)
        execution.request = request_id
        if next_round and isinstance(end, Reply):
            execution.round, until, parked = (
                next_round.number,
                next_round.expires,
                next_round.parked,
            )
            return await self._settle(call, lambda t: t.ask(execution, result, until, parked))
        outcome = end.outcome if isinstance(end, Reply) else str(result.reason)
        execution.delivered = delivered
        # An end is final, so it is the only change that is safe to try again.
        await self._settle(call, lambda table: table.end(execution, result, outcome), END_PAUSES)

    async def release(self, call: AuthorizedCall) -> None:
        """Give back the execution and approval of a call that was never sent, but not its rate."""
        call.state.replay = None
        call.state.audit_fields.pop("replay_of", None)
        call.state.verified = None
        if execution := call.state.execution:
            await self._settle(call, lambda table: table.release(execution))

    async def mark_flows(self, caller: Caller, tags: frozenset[str], settings: Settings) -> None:
        """Start the flows' time again when the result arrives, since a call can outlast a flow."""
        if any(flow.after in tags for flow in settings.flows):
            try:
                await self._store.transact(
                    lambda t: flows.mark(t, settings.flows, caller, tags), lock=lock_of(caller.name)
                )
            except Refused as refusal:
                message = "The call ran, but its result is withheld: the gateway's store is down."
                raise Refused(refusal.reason, message, detail=refusal.detail) from None

    async def renew_leases(self) -> None:
        """Runs for as long as the gateway does."""

        def renew(records: Transaction) -> None:
            for execution in leased:
                idempotency.renew_lease(records, execution)

        while True:
            await trio.sleep(RENEW_SECONDS)
            if leased := list(self._leased):
                with suppress(Refused):
                    await self._store.transact(renew)

    async def _settle(
        self,
        call: AuthorizedCall,
        change: Callable[[ExecutionTable], None],
        pauses: tuple[float, ...] = (0,),
    ) -> None:
        """Make an execution's last change, even if the request is cancelled, and drop its lease.

        If the store fails, the lease lapses and duplicates get `outcome_unknown`, which is safe.
        """
        execution, call.state.execution = call.state.execution, None
        assert execution is not None
        try:
            with trio.CancelScope(shield=True):
                for pause in pauses:
                    await trio.sleep(pause)
                    try:
                        return await self._change(call, change)
                    except Refused as refusal:
                        what = execution.request or "an unsent call"
                        log.warning("how %s ended is not in the store: %s", what, refusal.detail)
        finally:
            self._leased.discard(execution.id)

    async def _change(self, call: AuthorizedCall, change: Callable[[ExecutionTable], T]) -> T:
        lock = lock_of(call.caller.name)
        return await self._store.transact(lambda t: change(self._table(call, t)), lock=lock)

    def _table(self, call: AuthorizedCall, records: Transaction) -> ExecutionTable:
        return ExecutionTable(self.encrypted, records, call.settings.idempotency)


async def _replay(call: AuthorizedCall, execution: Execution, result: StoredResult) -> Reply:
    """The stored result, if policy also allows the call with the defaults that it ran with."""
    if execution.forwarded != call.as_forwarded:
        arguments = call.arguments | msgspec.json.decode(execution.defaults)
        links = await symlinks.resolve(call.tool.paths(call.caller, arguments))
        check_call(call.caller, call.tool, arguments, links)
    reply = result.replay()
    call.state.audit_fields["replay_of"] = execution.request
    return reply


def _reopen(table: ExecutionTable, approval: Approval) -> bool:
    """Make it pending again, unless it has changed. Returns whether it did."""
    if table.approvals.get(approval.id) != approval:
        return False
    table.approvals.save(msgspec.structs.replace(approval, state="pending", decision=None))
    return True


def _stop(table: ExecutionTable, approval: Approval, refusal: Refused) -> None:
    """End the approved call between two of its rounds. The same call then needs a new approval."""
    if (execution := table.get(approval.execution)) and execution.state == "asking":
        execution.delivered = True
        table.end(execution, StoredResult.of(refusal), refusal.reason.value)


def _approval_required(approval: Approval) -> Refused:
    left = describe_duration(max(1, round(approval.expires - time.time())))
    message = (
        f"This call has not run: it needs a person's approval, as request {approval.id}. Tell the"
        " user so. Once it is approved, repeat the same call with exactly the same arguments, and"
        f" it will run once. The request expires in {left}."
    )
    return Refused(Reason.APPROVAL_REQUIRED, message, data={"approval": approval.id})


def _denied(approval: Approval) -> Refused:
    assert approval.decision is not None
    note = f" Their note: {approval.decision.note}" if approval.decision.note else ""
    message = (
        f"{approval.decision.by} denied request {approval.id}, so this call has not run."
        f" Do not repeat it.{note}"
    )
    return Refused(Reason.APPROVAL_DENIED, message, data={"approval": approval.id})
