"""The state machine of the controls: whether an authorized call may go, is held, or is a duplicate.

One transaction, under the lock of the caller's name, reads keys, approvals, flows and rates, and
records the call as made. So of any number of duplicates, at any number of gateways, only one goes.
A refusal rolls back all that the transaction wrote. The first row that fits applies:

    The call...                                          Result
    1. is a later round of an execution                  Go, or Duplicate if already answered
    2. has a key that leads to an execution              Duplicate; refused if it is another call
    3. is a later round of any other call                Go; refused if it now needs approval
    4. has a request for approval that is
         used, with a result not yet delivered           Duplicate
         approved, and its approver just verified        Go, and the approval becomes used
         pending, denied, or approved but not verified   Held
    5. needs approval, by its class, a rule or a flow    Held, under a new request
    6. is any other                                      Go

Go also counts the call against rates and flows, and begins an execution if the call has a key or an
approval. `approvals` and `idempotency` describe the states of their records.
"""

import secrets
from dataclasses import dataclass

from mtlsgw.controls import flows, rates
from mtlsgw.controls.approvals import Approval
from mtlsgw.controls.call import AuthorizedCall, Round, start_again
from mtlsgw.controls.idempotency import UNKNOWN, Execution, ExecutionTable, StoredResult
from mtlsgw.protocol.messages import encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.store.records import Transaction

SHORTEST_KEEP = 60  # So that a waiting duplicate finds the result, however short the `dedupe`.


@dataclass(frozen=True)
class Go:
    """The call may be sent."""

    execution: Execution | None = None


@dataclass(frozen=True)
class Held:
    """The call may not be sent yet, or at all, because of this request for approval."""

    approval: Approval
    is_new: bool = False


@dataclass(frozen=True)
class Duplicate:
    """The call must not be sent, because it has been already."""

    execution: Execution
    result: StoredResult | None  # None: it is still running.


class Gate:
    """One pass of one call through the table above. It runs in the store's thread."""

    def __init__(self, call: AuthorizedCall, records: Transaction) -> None:
        self._call, self._state, self._settings = call, call.state, call.settings
        self._records = records
        self._executions = ExecutionTable(call.encrypted, records, call.settings.idempotency)
        self._approvals = self._executions.approvals

    def evaluate(self) -> Go | Held | Duplicate:
        call, previous = self._call, self._state.previous
        if previous and previous.execution:  # 1
            return self._next_round(previous)
        if call.key and (  # 2
            found := self._executions.get(self._state.awaited) or self._executions.by_key(call.key)
        ):
            if found.sent != call.as_sent and found.forwarded != call.as_forwarded:
                raise _conflict()
            return self._duplicate(found)
        if previous:  # 3
            self._refuse_if_held()
        elif approval := self._find_approval():  # 4
            return self._under(approval)
        elif self._held_by_flow() or call.checked.hold:  # 5
            return Held(self._request_approval(), is_new=True)
        return self._go(None)  # 6

    def _find_approval(self) -> Approval | None:
        """The request for approval that this call falls under, if one still applies."""
        call, state = self._call, self._state
        if state.is_read_back or not (call.checked.hold or call.tool.in_flow or state.joined):
            return None
        # This call waited under that request, and a duplicate of it went first.
        joined = self._approvals.get(state.joined.get(call.as_shown))
        if joined and self._executions.get(joined.execution):
            return joined
        latest = self._approvals.latest(call.as_shown)
        for used in filter(None, [self._approvals.latest(call.as_sent), latest]):
            if self._is_undelivered(used):
                return used
        is_open = latest and latest.state != "used" and latest.expires > self._records.now
        return latest if is_open else None

    def _is_undelivered(self, approval: Approval) -> bool:
        """Whether its call has run recently, and no client has got the result.

        The same call is then a retry that wants this result. Once the result is delivered, the
        same call is a new one, and needs a new approval.
        """
        execution = self._executions.get(approval.execution)
        since = self._records.now - self._settings.approvals.expire
        return execution is not None and not execution.delivered and execution.until > since

    def _under(self, approval: Approval) -> Go | Held | Duplicate:
        call, state = self._call, self._state
        state.approval = state.joined[call.as_shown] = approval.id
        if execution := self._executions.get(approval.execution):
            if call.key:
                self._executions.add_key(execution, call.key)
            return self._duplicate(execution)
        self._held_by_flow()  # No approval lifts a flow that denies.
        verified = state.verified and state.verified.decision
        if approval.state == "approved" and approval.decision == verified:
            return self._go(approval)
        return Held(approval)

    def _request_approval(self) -> Approval:
        call, now, limits = self._call, self._records.now, self._settings.approvals
        rates.check(self._records, call.caller, call.tool)  # Ask nobody about a hopeless call.
        if self._state.is_read_back:
            message = "It needs approval, which a read-back never asks for."
            raise Refused(Reason.APPROVAL_REQUIRED, message)
        earlier = self._approvals.latest(call.as_shown) or self._approvals.latest(call.as_sent)
        arguments = encode(call.checked.arguments)
        approval = Approval(
            id=secrets.token_hex(6),
            subject=call.subject,
            names=sorted(call.caller.names),
            own_name=call.tool.own_name,
            contested=call.tool.contested,
            size=len(arguments),
            requested=now,
            expires=now + limits.expire,
            earlier=earlier.id if earlier else None,
        )
        self._approvals.add(approval, call.as_shown, arguments, limits)
        return approval

    def _go(self, approval: Approval | None) -> Go:
        call, settings = self._call, self._settings
        if not (self._state.continues or self._state.rate_counted):
            rates.count(self._records, call.caller, call.tool)
        flows.mark(self._records, settings.flows, call.caller, call.tool.tags)
        if not (call.key or approval):
            return Go()
        keep = max(SHORTEST_KEEP, call.key.seconds if call.key else 0)
        if approval:
            keep = max(keep, settings.idempotency.keep, settings.approvals.expire)
        execution = Execution(
            id=secrets.token_hex(16),
            identity=call.caller.name,
            sent=call.as_sent,
            forwarded=call.as_forwarded,
            defaults=encode(call.defaults),
            keep=float(keep),
            key=call.key,
            approval=approval.id if approval else None,
            program=call.program if approval else None,
        )
        if approval:
            self._approvals.use(approval, call.as_sent, execution.id)
        return self._begin(execution)

    def _next_round(self, previous: Round) -> Go | Duplicate:
        """Each question is answered once. The same `requestState` sent again is a duplicate."""
        if (execution := self._executions.get(previous.execution)) is None:
            raise start_again("The call that this continues is no longer on record.")
        self._state.approval = execution.approval
        is_open = execution.state == "asking" and execution.round == previous.number
        if not is_open or self._is_lost(execution):
            return self._duplicate(execution)
        if execution.approval:
            self._held_by_flow()  # No approval lifts a flow that denies.
        else:
            self._refuse_if_held()
        flows.mark(self._records, self._settings.flows, self._call.caller, self._call.tool.tags)
        return self._begin(execution)

    def _begin(self, execution: Execution) -> Go:
        limits = self._settings.limits
        timeout = self._call.tool.settings.timeout or limits.call
        self._executions.begin(execution, longest=2 * limits.backend_start + timeout)
        return Go(execution)

    def _duplicate(self, execution: Execution) -> Duplicate:
        self._state.approval = execution.approval
        if self._is_lost(execution):
            self._executions.end(execution, UNKNOWN, Reason.OUTCOME_UNKNOWN.value)
        if execution.state == "running":
            return Duplicate(execution, None)
        if execution.state == "ended" and execution.approval and not execution.delivered:
            execution.delivered = True
            self._executions.save(execution)
        return Duplicate(execution, self._executions.result(execution))

    def _is_lost(self, execution: Execution) -> bool:
        """Also true if a reload between two rounds changed its defaults or its approved program."""
        call = self._call
        if execution.state == "asking" and (
            execution.forwarded != call.as_forwarded
            or (execution.program and execution.program != call.program)
        ):
            return True
        return self._executions.is_lost(execution, self._state.parked)

    def _held_by_flow(self) -> bool:
        """Whether a flow asks for approval. Raises Refused if one denies the call."""
        call = self._call
        return flows.check(self._records, self._settings.flows, call.caller, call.tool.tags)

    def _refuse_if_held(self) -> None:
        """A later round cannot be approved: the approver would not see the answers in it."""
        if self._held_by_flow() or self._call.checked.hold:
            raise start_again("Since this call began, it has come to need approval.")


def _conflict() -> Refused:
    message = (
        "This idempotency key was used for another call: another tool, other arguments, or a"
        " certificate with other attributes. Nothing ran. Use a new key for a new call."
    )
    return Refused(Reason.IDEMPOTENCY_CONFLICT, message)
