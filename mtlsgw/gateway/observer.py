"""The one place where decisions and results are observed, by the audit log and the metrics."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from mtlsgw.audit.records import AuditEntry, cap, digest
from mtlsgw.audit.writer import AuditLog
from mtlsgw.backends.health import CallHealth
from mtlsgw.backends.rpc import Permit
from mtlsgw.gateway.context import RequestContext
from mtlsgw.gateway.decide import Decision
from mtlsgw.protocol.refusals import Reason, Refused

LATENCY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)


class Latency:
    """A histogram over `LATENCY_BUCKETS`."""

    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BUCKETS) + 1)
        self.total = 0.0


class Observer:
    """Writes audit records and counts requests. No metric's label is ever a caller's own text."""

    def __init__(self, audit: AuditLog, digest_key: bytes) -> None:
        self._audit = audit
        self.digest = partial(digest, digest_key)  # As the log digests arguments.
        # By method, tool, outcome and reason.
        self.requests: Counter[tuple[str, str, str, Reason | None]] = Counter()
        self.latency: dict[str, Latency] = defaultdict(Latency)  # By backend.
        self.health: dict[str, CallHealth] = defaultdict(CallHealth)  # By backend.

    def allowed(
        self,
        context: RequestContext,
        decision: Decision,
        revalidate: Callable[[], Awaitable[bool]] | None = None,
    ) -> Permit:
        """Write an allowed decision's record, and return its permit. No record, no call."""
        self._record_allowed(context, decision)
        caller, request = context.exchange.caller, context.request
        return Permit(caller, request, decision.backend, decision.params, revalidate)

    def _record_allowed(self, context: RequestContext, decision: Decision) -> None:
        assert decision.refusal is None
        entry = context.entry = _entry(context, decision)
        if context.call and context.call.state.audit_fields:
            entry.extra = (entry.extra or {}) | context.call.state.audit_fields
        self._audit.allowed(entry)  # Refuses if the log cannot be written.
        context.started = time.perf_counter()

    async def sync(self) -> None:
        """Wait until the records so far are on the disk, or refuse."""
        await self._audit.sync()

    def refused(self, context: RequestContext, refusal: Refused) -> None:
        """Record a refusal by any step of the pipeline, with what had been decided by then."""
        decision = context.decision or Decision(context.request.subject)
        self._audit.refused(_entry(context, decision), refusal)
        self.count_refusal(refusal.reason, context.request.method, _tool_label(decision))
        if refusal.reason is Reason.BACKEND_UNAVAILABLE:
            self._count_call(context, refusal)

    def finished(self, context: RequestContext, outcome: str, reason: Reason | None = None) -> None:
        """Record how an allowed request ended."""
        seconds, entry = time.perf_counter() - context.started, context.entry
        self._audit.finished(entry, outcome, seconds, reason)
        self.requests[entry.method, _tool_label(context.decision), outcome, reason] += 1
        if entry.backend:
            latency = self.latency[entry.backend]
            latency.counts[bisect_left(LATENCY_BUCKETS, seconds)] += 1
            latency.total += seconds
            self._count_call(context, outcome)

    def failed(self, context: RequestContext, error: BaseException) -> None:
        """`finished`, for a request that ended with a refusal, a bug or a cancellation."""
        if isinstance(error, Exception):
            reason = error.reason if isinstance(error, Refused) else Reason.INTERNAL_ERROR
            if isinstance(error, Refused):
                self._count_call(context, error)
                if detail := error.detail:
                    context.entry.extra = (context.entry.extra or {}) | {"detail": cap(detail)}
            return self.finished(context, "failed", reason)
        cause = context.exchange.interruption
        self.finished(context, context.outcome, cause.reason if cause else None)

    def cancelled_unsent(self, context: RequestContext, decision: Decision) -> None:
        """Record an allowed request whose client gave up during step 5. It gets no permit."""
        if context.exchange.interruption is None:  # Else the app records the sweep's refusal.
            with suppress(Refused):
                self._record_allowed(context, decision)
                context.entry.extra = {"sent": False}
                self.finished(context, "cancelled")

    def rejected(self, entry: AuditEntry, refusal: Refused) -> None:
        """Record a refusal outside the pipeline: of a connection, a caller or a message."""
        self._audit.refused(entry, refusal)
        self.count_refusal(refusal.reason)

    def count_refusal(self, reason: Reason, method: str = "", tool: str = "") -> None:
        self.requests[method, tool, "refused", reason] += 1

    def _count_call(self, context: RequestContext, end: str | Refused) -> None:
        tool = context.decision.tool if context.decision else None
        if tool and not (context.call and context.call.state.replay):
            caller = context.exchange.caller
            self.health[tool.backend].count(time.monotonic(), caller.key, tool.name, end)


def _entry(context: RequestContext, decision: Decision) -> AuditEntry:
    tool, checked, arguments = decision.tool, decision.checked, decision.arguments
    entry = AuditEntry(
        context.exchange.caller,
        context.exchange.peer.link.address,
        context.request.method,
        decision.subject,
        decision.backend,
        checked.access if checked else None,
        arguments,
        tool.audited(checked.arguments if checked else arguments or {}) if tool else None,
        context.call.state.approval if context.call else None,
    )
    if context.call and (approval := context.call.state.verified) and approval.decision:
        entry.approver = approval.decision.by
    if context.is_read_back and context.parent:
        entry.extra = {"read_back_of": context.parent.entry.id}
    return entry


def _tool_label(decision: Decision | None) -> str:
    return decision.tool.name if decision and decision.tool else ""
