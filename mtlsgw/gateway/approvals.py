"""Requests for approval, as the store holds them. Change one only under its identity's lock."""

from contextlib import suppress
from typing import Literal

import msgspec

from mtlsgw.gateway.vault import Vault
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Approvals
from mtlsgw.store.records import Transaction

KIND = "approval"  # By id.
ARGUMENTS = "approval-arguments"  # By id. Apart, since only approvers read them.
LATEST = "approval-latest"  # By a call as shown, its newest request. As sent, the last one used.
QUEUE = "approval-queue"  # By identity and id, while it is pending.
HISTORY_SECONDS = 24 * 3600  # How long after it expires a request can be looked at.


class Subject(msgspec.Struct, frozen=True):
    """All that an approver is shown of a call, but its arguments."""

    identity: str
    attributes: dict[str, str]
    backend: str
    tool: str
    description: str
    classes: list[str]
    consequence: str | None
    reversible: bool | None


class ApproverDecision(msgspec.Struct, frozen=True):
    by: str
    certificate: bytes  # To check that the approver still has standing when the call runs.
    time: float
    note: str


class Approval(msgspec.Struct):
    id: str
    subject: Subject
    names: list[str]  # Who may not decide it.
    own_name: str
    contested: bool
    size: int  # Of its arguments.
    requested: float
    expires: float
    state: Literal["pending", "approved", "denied", "used"] = "pending"
    decision: ApproverDecision | None = None
    run: str | None = None
    outcome: str | None = None  # Once the run has ended.
    earlier: str | None = None  # The request before it, for the very same call.

    @property
    def forgotten(self) -> float:
        return self.expires + HISTORY_SECONDS

    def state_at(self, now: float) -> str:
        lapsed = self.state in ("pending", "approved") and self.expires <= now
        return "expired" if lapsed else self.state


class ApprovalBook:
    def __init__(self, vault: Vault, records: Transaction) -> None:
        self._vault, self._records = vault, records

    def get(self, id: str) -> Approval | None:
        return self._vault.get(self._records, KIND, id, Approval)

    def latest(self, fingerprint: str) -> Approval | None:
        id = self._vault.get(self._records, LATEST, fingerprint, str)
        return self.get(id) if id else None

    def arguments(self, id: str) -> Json | None:
        encoded = self._vault.get(self._records, ARGUMENTS, id, bytes)
        return None if encoded is None else msgspec.json.decode(encoded)

    def pending(self) -> list[Approval]:
        found = []
        for id in self._records.scan(QUEUE).values():
            with suppress(Refused):  # One that cannot be read must not hide the others.
                found.append(self.get(id))
        return sorted(filter(None, found), key=lambda approval: approval.requested)

    def open(
        self, approval: Approval, fingerprint: str, arguments: bytes, settings: Approvals
    ) -> None:
        if len(arguments) > settings.arguments_size:
            message = (
                "This call needs a person's approval, so its arguments may have at most"
                f" {settings.arguments_size} bytes. Send less at a time."
            )
            raise Refused(Reason.INVALID_ARGUMENTS, message, detail="approvals.arguments_size")
        if len(self._records.scan(QUEUE, self._queue_of(approval))) >= settings.pending:
            message = (
                f"You have {settings.pending} calls waiting for approval already. This one was"
                " not added; repeat it when one of those has been decided."
            )
            raise Refused(Reason.OVERLOADED, message, detail="approvals.pending")
        self._vault.put(self._records, ARGUMENTS, approval.id, arguments, approval.forgotten)
        self._vault.put(self._records, LATEST, fingerprint, approval.id, approval.forgotten)
        self.save(approval)

    def use(self, approval: Approval, sent: str, run: str) -> None:
        approval.state, approval.run = "used", run
        self._vault.put(self._records, LATEST, sent, approval.id, approval.forgotten)
        self.save(approval)

    def save(self, approval: Approval) -> None:
        records, place = self._records, self._queue_of(approval) + approval.id
        self._vault.put(records, KIND, approval.id, approval, approval.forgotten)
        if approval.state == "pending":
            records.put(QUEUE, place, approval.id, approval.expires)
        else:
            records.delete(QUEUE, place)

    def _queue_of(self, approval: Approval) -> str:
        return self._vault.fingerprint(approval.subject.identity) + "/"
