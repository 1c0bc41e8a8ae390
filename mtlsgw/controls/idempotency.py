"""Executions: the store's records of calls that must run at most once.

A call has one if it is approved, carries an idempotency key, or its tool has `dedupe`. The record
is committed before the call is sent, so a duplicate always finds it.

    From     To       Method   When
    (none)   running  begin    the call passes the gate
    running  ended    end      it has a result, which is stored for its duplicates
    running  asking   ask      the backend needs the client's input
    asking   running  begin    the next round passes the gate
    running  (back)   release  the call, or this round of it, was never sent
    running  ended    lose     its lease has lapsed
    asking   ended    lose     its time has passed

While an execution is running, its gateway renews a lease. If the lease lapses, that gateway has
died or is paused, and the execution is *lost*: it ends as `outcome_unknown`, and is never started
again. Only its real result can replace that. Every change but a renewal is made under the lock of
the caller's name.
"""

import secrets
from collections.abc import Callable, Container
from typing import Literal

import msgspec

from mtlsgw.controls.approvals import ApprovalTable
from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.controls.results import NOT_KEPT, UNKNOWN, StoredResult, reserve
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Idempotency
from mtlsgw.store.records import Transaction

# The kinds of record.
KIND = "run"  # By id.
KEYS = "run-claim"  # An execution's id, by its key.
RESULTS = "run-reply"  # By id.
LEASES = "run-lease"  # By id. Kept apart, so that a renewal wakes no waiting duplicate.

LEASE_SECONDS = 10
THIS_PROCESS = secrets.token_hex(8)
ANY_CALL = ""  # The fingerprint of a restored execution, whose call is not known.


class ExecutionKey(msgspec.Struct, frozen=True):
    """What makes two calls duplicates: an idempotency key, or for `dedupe` the call itself."""

    key: str
    seconds: float  # For how long after the execution's end the key leads to it.


class LoggedExecution(msgspec.Struct):
    """What the audit log keeps, so that a key stays used even if the store goes back."""

    id: str
    key: str
    keep: float
    limit: float  # Seconds that it can last.


class Execution(msgspec.Struct):
    """One call that runs at most once, over all its rounds."""

    id: str
    identity: str
    sent: str  # The fingerprint of the call as the client sent it,
    forwarded: str  # and with defaults filled in.
    defaults: bytes  # Those defaults, as JSON.
    keep: float  # For how long after `until` the record is kept.
    key: ExecutionKey | None = msgspec.field(name="claim")
    approval: str | None = None
    program: str | None = None  # If approved: the digest of the only program that may run it.
    state: Literal["running", "asking", "ended"] = "running"
    round: int = 0  # How many questions the backend has asked.
    until: float = 0  # When it ended, if that is known. Else the latest that it can last.
    parked: tuple[str, str] | None = None  # The process and key of a legacy backend's open call.
    request: str = ""  # The audit log's id for the request that ran last.
    delivered: bool = msgspec.field(default=False, name="heard")  # A client was sent its end.

    @property
    def records(self) -> list[tuple[str, str]]:
        """The kinds and keys of the records that change when it ends or is lost."""
        return [(KIND, self.id), (LEASES, self.id)]

    def audit_fields(self, limit: float) -> Json:
        key = self.key
        logged = key and LoggedExecution(self.id, key.key, key.seconds, limit)
        return {"execution": msgspec.to_builtins(logged)} if logged else {}


def renew_lease(records: Transaction, execution: str) -> None:
    records.put(LEASES, execution, True, records.now + LEASE_SECONDS)


class ExecutionTable:
    """The executions, and the approvals that they use, within one transaction."""

    def __init__(
        self,
        encrypted: EncryptedRecords,
        records: Transaction,
        limits: Idempotency,
        may_be_alive: Callable[[str], bool] = lambda _: False,
    ) -> None:
        self._encrypted, self._records, self._limits = encrypted, records, limits
        self._may_be_alive = may_be_alive
        self.approvals = ApprovalTable(encrypted, records)

    def get(self, id: str | None) -> Execution | None:
        return self._encrypted.get(self._records, KIND, id, Execution) if id else None

    def by_key(self, key: ExecutionKey) -> Execution | None:
        return self.get(self._encrypted.get(self._records, KEYS, key.key, str))

    def result(self, execution: Execution) -> StoredResult:
        return self._encrypted.get(self._records, RESULTS, execution.id, StoredResult) or UNKNOWN

    def is_lost(self, execution: Execution, parked_here: Container[str] | None = None) -> bool:
        """Whether it can never end. `parked_here` has the keys of this process's parked calls."""
        if execution.state == "running":
            return not (self._records.get(LEASES, execution.id) or self._may_be_alive(execution.id))
        if execution.state == "asking" and execution.parked and parked_here is not None:
            process, key = execution.parked
            if process == THIS_PROCESS and key not in parked_here:
                return True
        return execution.state == "asking" and execution.until < self._records.now

    def begin(self, execution: Execution, longest: float) -> None:
        """Start the first round, or the next."""
        if execution.round == 0 and not self._reserve(execution, calls=1):
            message = "Too many of your calls are on record to promise that this one runs once."
            raise Refused(Reason.OVERLOADED, message, detail="idempotency.calls")
        self._run_for(execution, longest)

    def extend(self, execution: Execution, longest: float) -> bool:
        """Count its time from now, unless it is lost. Returns whether it may still be sent."""
        if running := self._is_running(execution):
            self._run_for(execution, longest)
        return running

    def ask(
        self, execution: Execution, question: StoredResult, until: float, parked: str | None
    ) -> None:
        """End a round with the backend's question, which a duplicate gets too."""
        if not self._is_running(execution):
            return
        execution.state, execution.until = "asking", until
        execution.parked = (THIS_PROCESS, parked) if parked else None
        self._store_result(execution, question)

    def end(self, execution: Execution, result: StoredResult, outcome: str) -> None:
        self._end(execution, result, outcome, self._records.now)

    def lose(self, execution: Execution) -> None:
        """One that was running may still be, so its key holds for as long as it could last."""
        until = max(self._records.now, execution.until if execution.state == "running" else 0)
        self._end(execution, UNKNOWN, Reason.OUTCOME_UNKNOWN.value, until)

    def deliver(self, id: str) -> None:
        if (execution := self.get(id)) and execution.state == "ended":
            execution.delivered = True
            self.save(execution)

    def release(self, execution: Execution) -> None:
        """Undo `begin`, for a round that was never sent. Its key and approval can be used again."""
        if not self._is_running(execution):
            return
        if execution.round:
            execution.state = "asking"
            self.save(execution)
            return
        self._records.delete(KIND, execution.id)  # Its key now leads nowhere, and so is free.
        self._reserve(execution, calls=-1)
        if approval := self.approvals.get(execution.approval):
            approval.state, approval.execution, approval.outcome = "approved", None, None
            self.approvals.save(approval)

    def restore(self, id: str, identity: str, key: ExecutionKey, until: float) -> None:
        """For a store that went back: this execution has begun a round, which it may not know."""
        if (known := self.get(id)) is None and until + key.seconds > self._records.now:
            lost = Execution(id, identity, ANY_CALL, ANY_CALL, b"{}", key.seconds, key)
            self._end(lost, UNKNOWN, Reason.OUTCOME_UNKNOWN.value, until)
        elif known and known.state == "asking":
            self.lose(known)

    def void(self, id: str) -> None:
        """For a store that went back: let nothing more run under this approval."""
        if (approval := self.approvals.get(id)) is None:
            return
        if (execution := self.get(approval.execution)) and execution.state == "asking":
            self.lose(execution)
        elif approval.state in ("pending", "approved"):
            approval.expires = min(approval.expires, self._records.now)
            self.approvals.save(approval)

    def add_key(self, execution: Execution, key: ExecutionKey) -> None:
        """Make a second key lead to the same execution."""
        expires = max(execution.until, self._records.now) + key.seconds
        self._encrypted.put(self._records, KEYS, key.key, execution.id, expires)

    def save(self, execution: Execution) -> None:
        until, key = execution.until, execution.key
        self._encrypted.put(self._records, KIND, execution.id, execution, until + execution.keep)
        # One that was taken for lost may still end later, when its key belongs to a newer one.
        if key and (self.by_key(key) or execution).id == execution.id:
            self._encrypted.put(self._records, KEYS, key.key, execution.id, until + key.seconds)

    def _is_running(self, execution: Execution) -> bool:
        """By the store. A gateway's own copy does not show that another has taken it for lost."""
        stored = self.get(execution.id)
        return stored is not None and stored.state == "running"

    def _run_for(self, execution: Execution, longest: float) -> None:
        execution.state, execution.until = "running", self._records.now + longest
        renew_lease(self._records, execution.id)
        self.save(execution)

    def _end(self, execution: Execution, result: StoredResult, outcome: str, until: float) -> None:
        execution.state, execution.until = "ended", until
        self._store_result(execution, result)
        if approval := self.approvals.get(execution.approval):
            approval.outcome = outcome
            self.approvals.save(approval)

    def _store_result(self, execution: Execution, result: StoredResult) -> None:
        size = len(result.reply)
        if size and (size > self._limits.result_size or not self._reserve(execution, size=size)):
            result = NOT_KEPT
        expires = execution.until + execution.keep
        self._encrypted.put(self._records, RESULTS, execution.id, result, expires)
        self.save(execution)

    def _reserve(self, execution: Execution, calls: int = 0, size: int = 0) -> bool:
        key = self._encrypted.fingerprint(execution.identity)
        return reserve(self._records, self._limits, key, execution.keep, calls, size)
