"""The state machine of the controls: whether an authorized call may go, is held, or is a duplicate.

One transaction, under the lock of the caller's name, reads keys, approvals, flows and rates, and
records the call as made. So of any number of duplicates, at any number of gateways, only one goes.
A refusal rolls back all that the transaction wrote. The first row that fits applies:

    The call...                                          Result
    1. is a later round of an execution                  Go, or Duplicate if already answered;
                                                         Held until its approver is verified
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
from collections.abc import Awaitable, Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
from cryptography.hazmat.primitives.serialization import Encoding

from mtlsgw.catalog.backend import program_digest
from mtlsgw.controls import flows, rates
from mtlsgw.controls.approvals import Approval, Subject
from mtlsgw.controls.idempotency import ANY_CALL, Execution, ExecutionKey, ExecutionTable
from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.controls.results import StoredResult
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.access import Choice
from mtlsgw.policy.calls import CheckedCall
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import Json, Reply, Request, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.secrets.broker import forgotten_at
from mtlsgw.settings.model import Settings
from mtlsgw.store.records import Transaction
from pki.grant import Access, flag_names

LONGEST_DESCRIPTION = 4000
SHORTEST_KEEP = 60  # So that a waiting duplicate finds the result, however short the `dedupe`.


class Round(msgspec.Struct, omit_defaults=True):
    """What a sealed `requestState` carries from one round of a call to the next.

    A call has several rounds when its backend asks the client for input.
    """

    expires: float
    state: str | None = None  # A modern backend's own `requestState`,
    parked: str | None = None  # or the key of a legacy backend's open call.
    execution: str | None = msgspec.field(default=None, name="run")  # If it runs at most once,
    number: int = 0  # and which of its questions this is.
    ticket: str | None = None  # Otherwise: good for one round that is not counted or signed again.


def start_again(why: str) -> Refused:
    return Refused(Reason.BAD_STATE, f"{why} Start the call again.")


@dataclass
class ControlState:
    """One request's progress through the controls. It lasts when the request is decided again."""

    request: Request
    idempotency_key: str | None = None
    previous: Round | None = None  # The round that this request continues.
    is_read_back: bool = False
    parked: Container[str] = ()  # The keys of this identity's parked calls.
    report_progress: Callable[[str], Awaitable[None]] | None = None
    cancel_on_hangup: Callable[[], None] | None = None

    # The outcome
    execution: Execution | None = None  # Begun, and not yet ended or released.
    replay: Reply | None = None  # A stored reply, to be returned in place of a call.
    approval: str | None = None  # For the audit log: the request for approval,
    audit_fields: Json = field(default_factory=dict)  # and any signature or replayed request.

    # An approved execution that has ended, and the refusal that says how, if it has no result.
    ended: tuple[str, Refused | None] | None = None
    confirmed: float | None = None  # In a fleet, when the store last confirmed the execution.

    # Kept between passes
    continues: bool | None = None  # An earlier round was counted and signed. None: not yet known.
    rate_counted: bool = False
    joined: dict[str, str] = field(default_factory=dict)  # Approvals' ids, by call as shown.
    wait_until: float | None = None  # When it stops waiting for an approver, on trio's clock.
    verified: Approval | None = None  # The approval whose approver was just found to be valid.
    awaited: str | None = None  # The execution of a duplicate, for which it has waited.

    def tell(self, execution: Execution, refusal: Refused | None) -> None:
        """Note that the client is about to be told how this execution has ended."""
        if execution.approval and not execution.delivered:
            self.ended = execution.id, refusal

    def told_by(self, end: Reply | Refused) -> str | None:
        """That execution, if this is its end, and not some other refusal."""
        refusal = end if isinstance(end, Refused) else None
        return self.ended[0] if self.ended and self.ended[1] is refusal else None


@dataclass
class AuthorizedCall:
    """A tool call that policy allows, under the settings that allowed it."""

    caller: Caller
    tool: Tool
    arguments: Json  # As the client sent them, or repaired. Without the rules' defaults.
    checked: CheckedCall
    settings: Settings
    state: ControlState
    encrypted: EncryptedRecords

    @cached_property
    def as_sent(self) -> str:
        """Identifies the call without defaults, so that a retry matches even after a reload."""
        return self._fingerprint(self.arguments)

    @cached_property
    def as_forwarded(self) -> str:
        """Identifies the call with defaults, as the backend gets it."""
        return self._fingerprint(self.checked.arguments)

    @cached_property
    def as_shown(self) -> str:
        """Identifies what an approval covers: all that the approver sees, and the program."""
        return self._fingerprint(self.as_forwarded, self.program, msgspec.to_builtins(self.subject))

    @cached_property
    def program(self) -> str:
        return program_digest(self.tool.settings)

    @property
    def longest(self) -> float:
        """Seconds that one round can take, with a child that has to be started twice."""
        limits = self.settings.limits
        return 2 * limits.backend_start + (self.tool.settings.timeout or limits.call)

    @property
    def defaults(self) -> Json:
        return {k: v for k, v in self.checked.arguments.items() if k not in self.arguments}

    @cached_property
    def subject(self) -> Subject:
        caller, checked = self.caller, self.checked
        return subject_of(caller.name, caller.attributes, self.tool, checked.access, checked.choice)

    @cached_property
    def key(self) -> ExecutionKey | None:
        """An idempotency key belongs to the caller's name, so it outlasts a new certificate."""
        if self.state.is_read_back:
            return None
        if (key := self.state.idempotency_key) is not None:
            name = self.encrypted.fingerprint(self.caller.name, key)
            return ExecutionKey(f"key {name}", float(self.settings.idempotency.keep))
        dedupe = self.tool.dedupe
        return ExecutionKey(f"call {self.as_sent}", float(dedupe)) if dedupe else None

    def _fingerprint(self, *parts: object) -> str:
        tool, method = self.tool, self.state.request.method
        parts += () if method == "tools/call" else (method,)  # A prompt is not its namesake tool.
        return self.encrypted.fingerprint(self.caller.key, tool.backend, tool.own_name, *parts)


def subject_of(
    identity: str, attributes: Mapping[str, str], tool: Tool, access: Access | None, choice: Choice
) -> Subject:
    description = tool.definition.get("description")
    consequence, reversible = tool.approval_notice(choice)
    return Subject(
        identity=identity,
        attributes=dict(attributes),
        backend=tool.backend,
        tool=tool.name,
        description=description[:LONGEST_DESCRIPTION] if isinstance(description, str) else "",
        classes=list(flag_names(access)) if access else [],
        consequence=consequence,
        reversible=reversible,
    )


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

    def __init__(self, call: AuthorizedCall, records: Transaction, table: ExecutionTable) -> None:
        self._call, self._state, self._settings = call, call.state, call.settings
        self._records, self._executions, self._approvals = records, table, table.approvals

    def evaluate(self) -> Go | Held | Duplicate:
        call, previous = self._call, self._state.previous
        self._state.approval = None  # Until this pass finds one.
        if previous and previous.execution:  # 1
            return self._next_round(previous)
        if call.key and (  # 2
            found := self._executions.get(self._state.awaited) or self._executions.by_key(call.key)
        ):
            if found.sent not in (call.as_sent, ANY_CALL) and found.forwarded != call.as_forwarded:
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
        # If this call waited under a request that a duplicate has since used, share its result.
        joined = self._approvals.get(state.joined.get(call.as_shown))
        if joined and self._executions.get(joined.execution):
            return joined
        # If it is a retry, find the earlier result. `as_sent` matches it even after a reload.
        latest = self._approvals.latest(call.as_shown)
        for candidate in filter(None, [self._approvals.latest(call.as_sent), latest]):
            if self._is_undelivered(candidate):
                return candidate
        # Otherwise, join the newest request for this very call, if that is still open.
        is_open = latest and latest.state != "used" and latest.expires > self._records.now
        is_own = latest and latest.requested > forgotten_at(self._records, call.caller.name)
        return latest if is_open and is_own else None

    def _is_undelivered(self, approval: Approval) -> bool:
        """Whether its call has run recently, and no client has got the result.

        The same call is then a retry that wants this result. Once the result is delivered, the
        same call is a new one, and needs a new approval.
        """
        execution = self._executions.get(approval.execution)
        since = self._records.now - self._settings.approvals.expire
        since = max(since, forgotten_at(self._records, self._call.caller.name))
        return execution is not None and not execution.delivered and execution.until > since

    def _under(self, approval: Approval) -> Go | Held | Duplicate:
        call, state = self._call, self._state
        state.approval = state.joined[call.as_shown] = approval.id
        if execution := self._executions.get(approval.execution):
            if call.key:
                self._executions.add_key(execution, call.key)
            return self._duplicate(execution)
        may_use = self._may_use(approval)
        return self._go(approval) if may_use and approval.state == "approved" else Held(approval)

    def _may_use(self, approval: Approval) -> bool:
        """Whether its approver has just been verified. Refuses if a flow denies the call anyway."""
        self._held_by_flow()
        verified = self._state.verified
        return verified is not None and verified.decision == approval.decision

    def _request_approval(self) -> Approval:
        call, now, limits = self._call, self._records.now, self._settings.approvals
        rates.check(self._records, call.caller, call.tool)  # Ask nobody about a hopeless call.
        if self._state.is_read_back:
            message = "It needs approval, which a read-back never asks for."
            raise Refused(Reason.APPROVAL_REQUIRED, message)
        earlier = self._approvals.latest(call.as_shown) or self._approvals.latest(call.as_sent)
        arguments = encode(call.checked.arguments)
        chain, token = (call.caller.delegate or call.caller).chain, call.caller.token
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
            certificate=chain[0].public_bytes(Encoding.DER) if chain else None,
            person=(token.subject, token.person, token.issued) if token else None,
            program=call.program,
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

    def _next_round(self, previous: Round) -> Go | Held | Duplicate:
        """Each question is answered once. The same `requestState` sent again is a duplicate."""
        if (execution := self._executions.get(previous.execution)) is None:
            raise start_again("The call that this continues is no longer on record.")
        self._state.approval = execution.approval
        is_open = execution.state == "asking" and execution.round == previous.number
        if not is_open or self._is_lost(execution):
            return self._duplicate(execution)
        if not execution.approval:
            self._refuse_if_held()
        elif (approval := self._approvals.get(execution.approval)) is None:
            raise start_again("The approval of this call is no longer on record.")
        elif not self._may_use(approval):
            return Held(approval)
        flows.mark(self._records, self._settings.flows, self._call.caller, self._call.tool.tags)
        return self._begin(execution)

    def _begin(self, execution: Execution) -> Go:
        self._executions.begin(execution, self._call.longest)
        return Go(execution)

    def _duplicate(self, execution: Execution) -> Duplicate:
        if forgotten_at(self._records, execution.identity) >= execution.until:
            raise _conflict()  # It is the call of an earlier holder of this name.
        self._state.approval = execution.approval
        if self._is_lost(execution):
            self._executions.lose(execution)
        if execution.state == "running":
            return Duplicate(execution, None)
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
