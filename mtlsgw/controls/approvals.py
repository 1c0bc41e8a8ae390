"""Requests for approval: how the store holds them, and who may decide one.

    From      To                When
    pending   approved, denied  an approver decides it
    approved  used              the caller's same call passes the gate, and gets an execution
    approved  pending           its approver is not valid, or may no longer decide it
    used      approved          that call was never sent

A request that is still pending or approved at `expires` has expired, which is not stored. Every
change is made under the lock of the caller's name.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import msgspec
from cryptography.hazmat.primitives.serialization import Encoding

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
# An id, under two fingerprints of a call. `as_shown` leads to the call's newest request, and
# `as_sent` to the request that the call last used.
LATEST = "approval-latest"
QUEUE = "approval-queue"  # By identity and id, while it is pending.

ID = re.compile("[0-9a-f]{12}")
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
    # The caller's credential, to tell the approver if it is no longer valid. 0.1.0 kept none.
    certificate: bytes | None = None  # Its own, or its delegate's.
    person: tuple[str, str, float] | None = None  # A token's subject, person and time of issue.
    program: str | None = None  # Its backend's, to tell the approver if that changes.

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
        return self._readable(self._records.scan(QUEUE).values())

    def all(self) -> list[Approval]:
        return self._readable(self._records.scan(KIND))

    def _readable(self, ids: Iterable[str]) -> list[Approval]:
        found = []
        for id in ids:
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

    def find_for(self, settings: Settings, approver: Caller, id: str) -> Approval:
        """A request that this approver may see and decide, or refuse."""
        if (approval := self.get(id) if ID.fullmatch(id) else None) is None:
            message = f"There is no request {id[:40]!r}; `mtlsgw approvals list` shows what waits."
            raise Refused(Reason.NOT_FOUND, message)
        if why := objection(settings, approver, approval):
            raise Refused(Reason.CANNOT_APPROVE, why)
        return approval

    def undecided(self, settings: Settings, approver: Caller, id: str) -> Approval:
        approval = self.find_for(settings, approver, id)
        if approval.decision:
            verb = "denied" if approval.state == "denied" else "approved"
            message = f"{approval.decision.by} has {verb} request {approval.id} already."
            raise Refused(Reason.CANNOT_APPROVE, message)
        if approval.expires <= self._records.now:
            message = f"Request {approval.id} has expired; the caller must make the call again."
            raise Refused(Reason.CANNOT_APPROVE, message)
        return approval

    def decide(self, settings: Settings, approver: Caller, id: str, yes: bool, note: str) -> None:
        """The only way from pending to approved or denied. The API and the console call it."""
        approval = self.undecided(settings, approver, id)
        certificate = approver.chain[0].public_bytes(Encoding.DER)
        approval.state = "approved" if yes else "denied"
        approval.decision = ApproverDecision(approver.name, certificate, self._records.now, note)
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

    def records_of(self, approval: Approval) -> list[tuple[str, str]]:
        """The kinds and keys of the records that change when it is decided or expires."""
        return [(KIND, approval.id), (QUEUE, self._queue_of(approval) + approval.id)]

    def _queue_of(self, approval: Approval) -> str:
        return self._encrypted.fingerprint(approval.subject.identity) + "/"


def is_approver(caller: Caller) -> bool:
    """Only a certificate's own holder can approve: never a token, and never a delegate."""
    certified = caller.token is None and not caller.needs_token
    return certified and all(grant.approves for grant in caller.grants)


def objection(settings: Settings, approver: Caller, approval: Approval) -> str | None:
    """Why this caller may not decide this request. Asked again before each round is sent."""
    if not approver.names.isdisjoint(approval.names):
        return "This call is your own; someone else must decide it."
    backend, own_name, name = approval.subject.backend, approval.own_name, approval.subject.tool
    if is_approver(approver) and backend in settings.backends:
        tags = Tool(backend, settings.backends[backend], {"name": own_name}).tags  # As of now.
        if approves(approver, backend, own_name, name, tags, approval.contested):
            return None
    return "Your certificate's `--approves` does not cover this call's tool."
