"""Calls that run at most once, as the store holds them. Change one only under its name's lock.

A run is on record before its call leaves. The gateway that runs it renews a lease; a run whose
lease has lapsed died with that gateway, and is never started again.
"""

import secrets
from collections.abc import Container
from typing import Literal

import msgspec

from mtlsgw.gateway.approvals import ApprovalBook
from mtlsgw.gateway.vault import Vault
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Idempotency
from mtlsgw.store.records import Transaction

KIND = "run"  # By id.
CLAIMS = "run-claim"  # By what makes two calls the same one: the id of their run.
REPLIES = "run-reply"  # By id.
LEASES = "run-lease"  # By id. Apart, so that renewing one wakes nobody.
USAGE = "run-usage"  # By identity.
LEASE_SECONDS = 10
USAGE_SLICES = 24
THIS_PROCESS = secrets.token_hex(8)

Usage = dict[int, tuple[int, int]]  # How many calls and bytes are kept, by when they are gone.


class Claim(msgspec.Struct, frozen=True):
    """An idempotency key, or for `dedupe` the call itself."""

    key: str
    seconds: float  # For how long after its end the call counts as made.


class Run(msgspec.Struct):
    id: str
    identity: str
    sent: str  # The fingerprint of the call as it came,
    forwarded: str  # and of its arguments with defaults filled in.
    defaults: bytes  # Those defaults, as JSON.
    keep: float
    claim: Claim | None
    approval: str | None
    program: str | None = None  # The only one that its approval lets it go to.
    state: Literal["running", "asking", "ended"] = "running"
    round: int = 0  # How many questions it has asked.
    until: float = 0  # When running or asking, the latest that this can last. Else when it ended.
    parked: tuple[str, str] | None = None  # The process and key of an older child's open call.
    request: str = ""  # The audit log's id for the request that ran last.
    heard: bool = False  # Whether some client was there to be told how it ended.


class Stored(msgspec.Struct, frozen=True):
    """What a repeat is told: a reply as JSON, or a refusal."""

    reply: bytes = b""
    reason: Reason | None = None
    message: str = ""

    def refusal(self) -> Refused:
        assert self.reason is not None
        return Refused(self.reason, self.message)


UNKNOWN = Stored(
    reason=Reason.OUTCOME_UNKNOWN,
    message="This call was started, but how it ended is not known. It was not run again: check"
    " whether it took effect before you ask for it anew.",
)
NOT_KEPT = Stored(
    reason=Reason.REPLY_TOO_LARGE,
    message="This call has run already, and was not run again. Its result was too large to keep.",
)


class RunBook:
    def __init__(self, vault: Vault, records: Transaction, settings: Idempotency) -> None:
        self._vault, self._records, self._settings = vault, records, settings
        self.approvals = ApprovalBook(vault, records)

    def get(self, id: str | None) -> Run | None:
        return self._vault.get(self._records, KIND, id, Run) if id else None

    def claimed(self, claim: Claim) -> Run | None:
        return self.get(self._vault.get(self._records, CLAIMS, claim.key, str))

    def stored(self, run: Run) -> Stored:
        return self._vault.get(self._records, REPLIES, run.id, Stored) or UNKNOWN

    def is_lost(self, run: Run, parked_here: Container[str] | None = None) -> bool:
        if run.state == "running":
            return self._records.get(LEASES, run.id) is None
        if run.state == "asking" and run.parked and parked_here is not None:
            process, key = run.parked
            if process == THIS_PROCESS and key not in parked_here:
                return True
        return run.state == "asking" and run.until < self._records.now

    def begin(self, run: Run, longest: float) -> None:
        """The first round, or the next."""
        if run.round == 0 and not self._reserve(run, calls=1):
            message = "Too many of your calls are on record to promise that this one runs once."
            raise Refused(Reason.OVERLOADED, message, detail="idempotency.calls")
        run.state, run.until = "running", self._records.now + longest
        self.renew(run)
        self.save(run)

    def renew(self, run: Run) -> None:
        self._records.put(LEASES, run.id, True, self._records.now + LEASE_SECONDS)

    def share(self, run: Run, claim: Claim) -> None:
        """Make a second claim lead to the same run."""
        expires = max(run.until, self._records.now) + claim.seconds
        self._vault.put(self._records, CLAIMS, claim.key, run.id, expires)

    def ask(self, run: Run, question: Stored, round: int, until: float, parked: str | None) -> None:
        run.state, run.round, run.until = "asking", round, until
        run.parked = (THIS_PROCESS, parked) if parked else None
        self._keep(run, question)

    def end(self, run: Run, stored: Stored, outcome: str) -> None:
        run.state, run.until = "ended", self._records.now
        self._keep(run, stored)
        if run.approval and (approval := self.approvals.get(run.approval)):
            approval.outcome = outcome
            self.approvals.save(approval)

    def take_back(self, run: Run) -> None:
        """This round never left, so its key, approval or question is as good as before."""
        if run.round:
            run.state = "asking"
            return self.save(run)
        self._records.delete(KIND, run.id)  # A claim that leads nowhere is no claim.
        self._reserve(run, calls=-1)
        if run.approval and (approval := self.approvals.get(run.approval)):
            approval.state, approval.run, approval.outcome = "approved", None, None
            self.approvals.save(approval)

    def save(self, run: Run) -> None:
        self._vault.put(self._records, KIND, run.id, run, run.until + run.keep)
        # A run that was given up for lost may yet end, when its claim has passed to another.
        if run.claim and (self.claimed(run.claim) or run).id == run.id:
            expires = run.until + run.claim.seconds
            self._vault.put(self._records, CLAIMS, run.claim.key, run.id, expires)

    def _keep(self, run: Run, stored: Stored) -> None:
        size = len(stored.reply)
        if size and (size > self._settings.result_size or not self._reserve(run, size=size)):
            stored = NOT_KEPT
        self._vault.put(self._records, REPLIES, run.id, stored, run.until + run.keep)
        self.save(run)

    def _reserve(self, run: Run, calls: int = 0, size: int = 0) -> bool:
        """Count towards what one identity may keep, unless that would pass a limit."""
        key, now = self._vault.fingerprint(run.identity), self._records.now
        before: Usage = self._records.get(USAGE, key) or {}
        usage = {gone: counts for gone, counts in before.items() if gone > now}
        width = 1 + int(run.keep / USAGE_SLICES)
        gone = (int(now + run.keep) // width + 1) * width
        so_far = usage.get(gone, (0, 0))
        usage[gone] = max(0, so_far[0] + calls), so_far[1] + size
        all_calls, all_bytes = map(sum, zip(*usage.values(), strict=True))
        if (calls > 0 and all_calls > self._settings.calls) or (
            size and all_bytes > self._settings.stored
        ):
            return False
        self._records.put(USAGE, key, usage, max(usage))
        return True
