"""The one place where decisions and results are observed, by the audit log and the metrics."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from mtlsgw.audit.records import AuditEntry, cap, digest
from mtlsgw.audit.writer import AuditLog
from mtlsgw.backends.connection import TimedOut, Unanswered
from mtlsgw.backends.health import Ending
from mtlsgw.backends.rpc import Permit
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.gateway.context import RequestContext
from mtlsgw.gateway.decide import Decision
from mtlsgw.protocol.refusals import Reason, Refused

LATENCY_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)
ANSWERED: tuple[Ending, ...] = ("ok", "tool_error", "error")


class Latency:
    """A histogram over `LATENCY_BUCKETS`."""

    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BUCKETS) + 1)
        self.total = 0.0


class Observer:
    """Writes audit records and counts requests. No metric's label is ever a caller's own text."""

    def __init__(self, audit: AuditLog, digest_key: bytes, supervisor: Supervisor) -> None:
        self._audit, self._supervisor = audit, supervisor
        self.digest = partial(digest, digest_key)  # As the log digests arguments.
        # By method, tool, outcome and reason.
        self.requests: Counter[tuple[str, str, str, Reason | None]] = Counter()
        self.latency: dict[str, Latency] = defaultdict(Latency)  # By backend.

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
        if context.sent is False:
            context.entry.extra = (context.entry.extra or {}) | {"sent": False}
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
        pool = self._supervisor.pools.get(tool.backend) if tool else None
        is_replay = context.call and context.call.state.replay
        if tool and pool and not is_replay and (ending := _ending(end)):
            # An answer's own text is part of a result, which administrators never see.
            why = "it answered with an error" if isinstance(end, str) else end.detail or end.message
            identity, what = context.exchange.caller.key, f"tool {tool.name}: {why}"
            pool.backend.health.count(
                time.monotonic(), identity, ending, what, tool.settings.shared
            )


def _ending(end: str | Refused) -> Ending | None:
    """None if this outcome or refusal says nothing about the backend."""
    if isinstance(end, str):
        return next((each for each in ANSWERED if each == end), None)
    if isinstance(end, Unanswered):
        return "timeout" if isinstance(end, TimedOut) else "lost"
    return "unsent" if end.reason is Reason.BACKEND_UNAVAILABLE else None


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
