"""The controls as the pipeline uses them: running the gate, and waiting as it says."""

import math
import time
from collections.abc import Callable
from typing import Literal

import msgspec
import trio

from mtlsgw import offload
from mtlsgw.controls import approvals, flows, idempotency
from mtlsgw.controls.approvals import Approval
from mtlsgw.controls.executions import Executions
from mtlsgw.controls.gate import AuthorizedCall, Duplicate, Gate, Go, Held, Round
from mtlsgw.controls.idempotency import Execution, ExecutionTable
from mtlsgw.controls.leases import Leases
from mtlsgw.controls.rates import RefusalCache
from mtlsgw.controls.records import EncryptedRecords, lock_of
from mtlsgw.controls.results import StoredResult
from mtlsgw.controls.signed import require_signature
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.trust import Trust
from mtlsgw.policy.calls import finish_check
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Settings
from mtlsgw.store.keys import Keys
from mtlsgw.store.records import Transaction
from mtlsgw.store.store import Store
from mtlsgw.store.watch import RECHECK_SECONDS, Versions, Watcher, read_versions
from pki.durations import describe_duration

TICKETS = "round"  # The kind of record for a used `Round.ticket`.
TICKET_MARGIN = 600  # Seconds that it outlives its round, in case two gateways' clocks differ.
PROGRESS_SECONDS = 5


class Controls:
    """Admits calls. What follows for one that runs at most once is in `executions`."""

    def __init__(
        self,
        store: Store,
        keys: Keys,
        trust: Callable[[], Trust],
        announce: Callable[[str, Approval], None],
    ) -> None:
        self.encrypted, self.leases = EncryptedRecords(keys), Leases(store)
        self.executions = Executions(store, self.encrypted, self.leases)
        self.table, self.awaited = self.executions.table, self.leases.awaited
        self._store, self._trust, self._announce = store, trust, announce
        self._rate_refusals = RefusalCache()
        self._decisions = Watcher(store, approvals.KIND)
        self._endings = Watcher(store, idempotency.KIND)

    def stop_waiting(self) -> None:
        """From now on, no call waits for an approver."""
        self._decisions.close()

    async def admit(self, call: AuthorizedCall) -> bool:
        """Return True if the call may be sent, or `state.replay` answers it. Or refuse.

        False means that it has waited, or its approver was verified. Much can change meanwhile,
        so the pipeline revalidates and decides it again, and then calls this again.
        """
        state = call.state
        if state.continues is None:
            state.continues = await self._continues(call.caller, state.previous)
        if call.tool.signed and not (state.continues or "signature" in state.audit_fields):
            state.audit_fields["signature"] = await require_signature(call, self._store)
        verdict, seen = await self._evaluate(call)
        match verdict:
            case Go(execution):
                state.execution, state.rate_counted = execution, True
                if execution:
                    self.leases.executions.add(execution.id)
                    state.audit_fields |= execution.audit_fields(call.longest)
                return True
            case Duplicate(execution, StoredResult() as result):
                await _replay(call, execution, result)
                return True
            case Duplicate(execution):
                await self._await_duplicate(call, execution, seen)
            case Held(approval, is_new):
                state.approval = state.joined[call.as_shown] = approval.id
                if is_new:
                    self._announce("approval_requested", approval)
                if approval.state == "denied":
                    raise _denied(approval)
                if approval.state != "used" and state.cancel_on_hangup:
                    state.cancel_on_hangup()  # An approval runs nothing for a client that has left.
                if approval.state == "pending":
                    await self._await_approver(call, approval, seen)
                else:  # Approved, or used by an earlier round of this call.
                    await self._verify_approver(call, approval)
        return False

    async def preview(self, call: AuthorizedCall) -> Literal["go", "held", "duplicate"]:
        """What `admit` would do with a properly signed call. Only for a store in a dry run."""
        assert self._store.dry_run
        match (await self._evaluate(call))[0]:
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

    async def _continues(self, caller: Caller, previous: Round | None) -> bool:
        """Whether this round belongs to a call that was counted and signed. Uses up its ticket."""
        if previous is None or (ticket := previous.ticket) is None:
            return bool(previous and previous.execution)

        def use(records: Transaction) -> bool:
            unused = records.get(TICKETS, ticket) is None
            records.put(TICKETS, ticket, 1, previous.expires + TICKET_MARGIN)
            return unused

        return await self._store.transact(use, lock=lock_of(caller.name))

    async def _evaluate(self, call: AuthorizedCall) -> tuple[Go | Held | Duplicate, Versions]:
        """The gate's verdict, and the records whose change would end a wait."""
        state, tool, lock = call.state, call.tool, lock_of(call.caller.name)

        def evaluate(records: Transaction) -> tuple[Go | Held | Duplicate, Versions]:
            table = self.table(records, call.settings)
            match verdict := Gate(call, records, table).evaluate():
                case Held(approval):
                    return verdict, read_versions(records, *table.approvals.records_of(approval))
                case Duplicate(execution, None):
                    return verdict, read_versions(records, *execution.records)
            return verdict, {}

        if call.key or call.checked.hold or tool.in_flow or state.joined or state.previous:
            return await self._store.transact(evaluate, lock=lock)
        if not tool.rates or state.rate_counted:
            return Go(), {}
        with self._rate_refusals.remembering(call.caller, tool):  # Only its rate can stop it.
            return await self._store.transact(evaluate, lock=lock)

    async def _await_duplicate(
        self, call: AuthorizedCall, execution: Execution, seen: Versions
    ) -> None:
        call.state.awaited, call.state.verified = execution.id, None
        # If the lease has lapsed already, no record changes when the execution counts as lost.
        with trio.move_on_after(RECHECK_SECONDS if None in seen.values() else math.inf):
            await _wait(call, self._endings, seen, "Waiting for this same call, which is under way")

    async def _verify_approver(self, call: AuthorizedCall, approval: Approval) -> None:
        """Let the gate's next pass say Go if the approver is valid, or else void the approval."""
        await self._trust().refresh()
        if self.approver_is_valid(approval, call.settings):
            call.state.verified = approval
        elif approval.state == "used":
            why = f"The approver of request {approval.id} is no longer valid, so this call stops."
            refusal = Refused(Reason.APPROVAL_DENIED, why, data={"approval": approval.id})
            if stopped := await self.executions.change(call, lambda t: _stop(t, approval, refusal)):
                call.state.tell(stopped, refusal)
            raise refusal
        elif await self.executions.change(call, lambda table: _reopen(table, approval)):
            self._announce("approval_reopened", approval)

    async def _await_approver(
        self, call: AuthorizedCall, approval: Approval, seen: Versions
    ) -> None:
        """Wait until a pending request is decided or expires. Refuse once the wait is used up."""
        state = call.state
        if state.wait_until is None:
            state.wait_until = trio.current_time() + call.settings.approvals.wait
        if trio.current_time() >= state.wait_until or self._decisions.closed:
            raise _approval_required(approval)
        why = f"Waiting for a person to approve request {approval.id}"
        with self.leases.awaiting(approval.id), trio.move_on_at(state.wait_until):
            await _wait(call, self._decisions, seen, why)

    async def release(self, call: AuthorizedCall) -> None:
        """Undo what `admit` did for a call that was never sent."""
        state = call.state
        state.replay = state.verified = state.ended = None
        for field in ("replay_of", "execution"):
            state.audit_fields.pop(field, None)
        await self.executions.release(call)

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


async def _wait(call: AuthorizedCall, watcher: Watcher, seen: Versions, why: str) -> None:
    """Wait for one of these records to change, at any gateway, and keep the client informed."""
    while True:
        if call.state.report_progress:
            await call.state.report_progress(why)
        with trio.move_on_after(PROGRESS_SECONDS):
            return await watcher.wait(seen)


async def _replay(call: AuthorizedCall, execution: Execution, result: StoredResult) -> None:
    """Take the stored result, if policy also allows the call with the defaults that it ran with."""
    if execution.forwarded != call.as_forwarded:
        arguments = call.arguments | msgspec.json.decode(execution.defaults)
        prepared = await offload.prepare_check(call.caller, call.tool, arguments)
        finish_check(call.caller, call.tool, arguments, prepared)
    refusal = Refused(result.reason, result.message) if result.reason else None
    if execution.state == "ended":
        call.state.tell(execution, refusal)
    if refusal:
        raise refusal
    call.state.replay = result.replay()
    call.state.audit_fields["replay_of"] = execution.request


def _reopen(table: ExecutionTable, approval: Approval) -> bool:
    """Make it pending again, unless it has changed. Returns whether it did."""
    if table.approvals.get(approval.id) != approval:
        return False
    table.approvals.save(msgspec.structs.replace(approval, state="pending", decision=None))
    return True


def _stop(table: ExecutionTable, approval: Approval, refusal: Refused) -> Execution | None:
    """End the approved call between two of its rounds. The same call then needs a new approval."""
    if (execution := table.get(approval.execution)) and execution.state == "asking":
        table.end(execution, StoredResult.of(refusal), refusal.reason.value)
        return execution
    return None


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
