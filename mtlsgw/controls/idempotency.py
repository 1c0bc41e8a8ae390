"""Executions: the store's records of calls that must run at most once.

A call has one if it is approved, carries an idempotency key, or its tool has `dedupe`. The record
is committed before the call is sent, so a duplicate always finds it.

    From     To       Method   When
    (none)   running  begin    the call passes the gate
    running  ended    end      it has a result, which is stored for its duplicates
    running  asking   ask      the backend needs the client's input
    asking   running  begin    the next round passes the gate
    running  (back)   release  the call, or this round of it, was never sent

While an execution is running, its gateway renews a lease. If the lease lapses, that gateway has
died and the execution is *lost*: it ends as `outcome_unknown`, and is never started again. So is
one that stays `asking` past its time. Every change but a renewal is made under the lock of the
caller's name.
"""

import secrets
from collections.abc import Container
from typing import Literal

import msgspec
from msgspec import Raw

from mtlsgw.controls.approvals import ApprovalTable
from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.protocol.messages import Json, Reply, decoded, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Idempotency
from mtlsgw.store.records import Transaction

# The kinds of record.
KIND = "run"  # By id.
KEYS = "run-claim"  # An execution's id, by its key.
RESULTS = "run-reply"  # By id.
LEASES = "run-lease"  # By id. Kept apart, so that a renewal wakes no waiting duplicate.
USAGE = "run-usage"  # By identity.

LEASE_SECONDS = 10
USAGE_SLICES = 24
THIS_PROCESS = secrets.token_hex(8)
DECODED_MEMBERS = ("_meta", "resultType", "requestState", "inputRequests")

Usage = dict[int, tuple[int, int]]  # How many calls and bytes are kept, by when they expire.


class ExecutionKey(msgspec.Struct, frozen=True):
    """What makes two calls duplicates: an idempotency key, or for `dedupe` the call itself."""

    key: str
    seconds: float  # For how long after the execution's end the key leads to it.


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
    until: float = 0  # If running or asking, the latest that this can last. Else when it ended.
    parked: tuple[str, str] | None = None  # The process and key of a legacy backend's open call.
    request: str = ""  # The audit log's id for the request that ran last.
    delivered: bool = msgspec.field(default=False, name="heard")  # A client was told its end.


class _EncodedReply(msgspec.Struct):
    result: dict[str, Raw] | None
    error: Json | None


class StoredResult(msgspec.Struct, frozen=True):
    """What a duplicate is told: a reply as JSON, or a refusal."""

    reply: bytes = b""
    reason: Reason | None = None
    message: str = ""

    @classmethod
    def of(cls, end: Reply | Refused) -> "StoredResult":
        if isinstance(end, Refused):
            return cls(reason=end.reason, message=end.message)
        return cls(encode(_EncodedReply(end.result, end.error)))

    def replay(self) -> Reply:
        """Return the stored reply, or raise the stored refusal."""
        if self.reason:
            raise Refused(self.reason, self.message)
        kept = msgspec.json.decode(self.reply, type=_EncodedReply)
        result = kept.result and {
            name: decoded(value) if name in DECODED_MEMBERS else value
            for name, value in kept.result.items()
        }
        return Reply(result, kept.error, size=len(self.reply))


UNKNOWN = StoredResult(
    reason=Reason.OUTCOME_UNKNOWN,
    message="This call was started, but how it ended is not known. It was not run again: check"
    " whether it took effect before you ask for it anew.",
)
NOT_KEPT = StoredResult(
    reason=Reason.REPLY_TOO_LARGE,
    message="This call has run already, and was not run again. Its result was too large to keep.",
)


def renew_lease(records: Transaction, execution: str) -> None:
    records.put(LEASES, execution, True, records.now + LEASE_SECONDS)


class ExecutionTable:
    """The executions, and the approvals that they use, within one transaction."""

    def __init__(
        self, encrypted: EncryptedRecords, records: Transaction, limits: Idempotency
    ) -> None:
        self._encrypted, self._records, self._limits = encrypted, records, limits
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
            return self._records.get(LEASES, execution.id) is None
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
        execution.state, execution.until = "running", self._records.now + longest
        renew_lease(self._records, execution.id)
        self.save(execution)

    def ask(
        self, execution: Execution, question: StoredResult, until: float, parked: str | None
    ) -> None:
        """End a round with the backend's question, which a duplicate gets too."""
        execution.state, execution.until = "asking", until
        execution.parked = (THIS_PROCESS, parked) if parked else None
        self._store_result(execution, question)

    def end(self, execution: Execution, result: StoredResult, outcome: str) -> None:
        execution.state, execution.until = "ended", self._records.now
        self._store_result(execution, result)
        if approval := self.approvals.get(execution.approval):
            approval.outcome = outcome
            self.approvals.save(approval)

    def release(self, execution: Execution) -> None:
        """Undo `begin`, for a round that was never sent. Its key and approval can be used again."""
        if execution.round:
            execution.state = "asking"
            return self.save(execution)
        self._records.delete(KIND, execution.id)  # Its key now leads nowhere, and so is free.
        self._reserve(execution, calls=-1)
        if approval := self.approvals.get(execution.approval):
            approval.state, approval.execution, approval.outcome = "approved", None, None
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

    def _store_result(self, execution: Execution, result: StoredResult) -> None:
        size = len(result.reply)
        if size and (size > self._limits.result_size or not self._reserve(execution, size=size)):
            result = NOT_KEPT
        expires = execution.until + execution.keep
        self._encrypted.put(self._records, RESULTS, execution.id, result, expires)
        self.save(execution)

    def _reserve(self, execution: Execution, calls: int = 0, size: int = 0) -> bool:
        """Count towards what one identity may keep, unless that would pass a limit."""
        key, now = self._encrypted.fingerprint(execution.identity), self._records.now
        before: Usage = self._records.get(USAGE, key) or {}
        usage = {expires: counts for expires, counts in before.items() if expires > now}
        width = 1 + int(execution.keep / USAGE_SLICES)
        expires = (int(now + execution.keep) // width + 1) * width
        so_far = usage.get(expires, (0, 0))
        usage[expires] = max(0, so_far[0] + calls), so_far[1] + size
        all_calls, all_bytes = map(sum, zip(*usage.values(), strict=True))
        if (calls > 0 and all_calls > self._limits.calls) or (
            size and all_bytes > self._limits.stored
        ):
            return False
        self._records.put(USAGE, key, usage, max(usage))
        return True
