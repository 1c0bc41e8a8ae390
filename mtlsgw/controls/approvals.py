"""Requests for approval: how the store holds them, and who may decide one.

    From      To                When
    pending   approved, denied  an approver decides it
    approved  used              the caller's same call passes the gate, and gets an execution
    approved  pending           its approver has lost the right to approve it
    used      approved          that call was never sent

A request that is still pending or approved at `expires` has expired, which is not stored. Every
change is made under the lock of the caller's name.
"""

from contextlib import suppress
from typing import Literal

import msgspec

from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.grants import approves
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Approvals, Settings
from mtlsgw.store.records import Transaction

# The kinds of record.
KIND = "approval"  # By id.
ARGUMENTS = "approval-arguments"  # By id. Kept apart, since only approvers read them.
# An id, by a call's fingerprint: as shown, its newest request; as sent, the one that it last used.
LATEST = "approval-latest"
QUEUE = "approval-queue"  # By identity and id, while it is pending.

HISTORY_SECONDS = 24 * 3600  # How long after it expires a request can be looked at.


class Subject(msgspec.Struct, frozen=True):
    """All that an approver is shown of a call, except its arguments."""

    identity: str
    attributes: dict[str, str]
    backend: str
    tool: str
    description: str
    classes: list[str]
    consequence: str | None
    reversible: bool | None


class ApproverDecision(msgspec.Struct, frozen=True):
    """Who approved or denied a request."""

    by: str
    certificate: bytes  # To check that the approver is still valid when the call runs.
    time: float
    note: str


class Approval(msgspec.Struct):
    """One request for approval. It covers exactly one call, and is used at most once."""

    id: str
    subject: Subject
    names: list[str]  # The caller's names. Nobody who has one of them may decide it.
    own_name: str  # The backend's name for the tool.
    contested: bool
    size: int  # Of its arguments.
    requested: float
    expires: float
    state: Literal["pending", "approved", "denied", "used"] = "pending"
    decision: ApproverDecision | None = None
    execution: str | None = msgspec.field(default=None, name="run")  # Once it is used.
    outcome: str | None = None  # Once that execution has ended.
    earlier: str | None = None  # The request before it, for the very same call.

    @property
    def kept_until(self) -> float:
        return self.expires + HISTORY_SECONDS

    def state_at(self, now: float) -> str:
        expired = self.state in ("pending", "approved") and self.expires <= now
        return "expired" if expired else self.state


class ApprovalTable:
    """The requests, within one transaction."""

    def __init__(self, encrypted: EncryptedRecords, records: Transaction) -> None:
        self._encrypted, self._records = encrypted, records

    def get(self, id: str | None) -> Approval | None:
        return self._encrypted.get(self._records, KIND, id, Approval) if id else None

    def latest(self, fingerprint: str) -> Approval | None:
        return self.get(self._encrypted.get(self._records, LATEST, fingerprint, str))

    def arguments(self, id: str) -> Json | None:
        encoded = self._encrypted.get(self._records, ARGUMENTS, id, bytes)
        return None if encoded is None else msgspec.json.decode(encoded)

    def pending(self) -> list[Approval]:
        """Everyone's, oldest first."""
        found = []
        for id in self._records.scan(QUEUE).values():
            with suppress(Refused):  # One that cannot be read must not hide the others.
                found.append(self.get(id))
        return sorted(filter(None, found), key=lambda approval: approval.requested)

    def add(self, approval: Approval, as_shown: str, arguments: bytes, limits: Approvals) -> None:
        if len(arguments) > limits.arguments_size:
            message = (
                "This call needs a person's approval, so its arguments may have at most"
                f" {limits.arguments_size} bytes. Send less at a time."
            )
            raise Refused(Reason.INVALID_ARGUMENTS, message, detail="approvals.arguments_size")
        if len(self._records.scan(QUEUE, self._queue_of(approval))) >= limits.pending:
            message = (
                f"You have {limits.pending} calls waiting for approval already. This one was"
                " not added; repeat it when one of those has been decided."
            )
            raise Refused(Reason.OVERLOADED, message, detail="approvals.pending")
        self._encrypted.put(self._records, ARGUMENTS, approval.id, arguments, approval.kept_until)
        self._encrypted.put(self._records, LATEST, as_shown, approval.id, approval.kept_until)
        self.save(approval)

    def use(self, approval: Approval, as_sent: str, execution: str) -> None:
        approval.state, approval.execution = "used", execution
        self._encrypted.put(self._records, LATEST, as_sent, approval.id, approval.kept_until)
        self.save(approval)

    def save(self, approval: Approval) -> None:
        records, queue_key = self._records, self._queue_of(approval) + approval.id
        self._encrypted.put(records, KIND, approval.id, approval, approval.kept_until)
        if approval.state == "pending":
            records.put(QUEUE, queue_key, approval.id, approval.expires)
        else:
            records.delete(QUEUE, queue_key)

    def _queue_of(self, approval: Approval) -> str:
        return self._encrypted.fingerprint(approval.subject.identity) + "/"


# Who may decide. This is checked when they do, and again just before the call is sent.


def may_decide(settings: Settings, approver: Caller, approval: Approval) -> bool:
    entitled = is_approver(approver) and covers(settings, approver, approval)
    return entitled and not is_own(approver, approval)


def is_approver(caller: Caller) -> bool:
    """Only a certificate's own holder can approve: never a token, and never a delegate."""
    certified = caller.token is None and not caller.needs_token
    return certified and all(grant.approves for grant in caller.grants)


def is_own(approver: Caller, approval: Approval) -> bool:
    return not approver.names.isdisjoint(approval.names)


def covers(settings: Settings, approver: Caller, approval: Approval) -> bool:
    """Whether the approver's `approves` selectors match the tool, by the tags that it has now."""
    backend, own_name = approval.subject.backend, approval.own_name
    if backend not in settings.backends:
        return False
    tags = Tool(backend, settings.backends[backend], {"name": own_name}).tags
    return approves(approver, backend, own_name, approval.subject.tool, tags, approval.contested)
