"""One MCP request on its way through the gateway."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec

from mtlsgw.audit.records import AuditEntry
from mtlsgw.backends.listeners import Listener
from mtlsgw.backends.rpc import Call
from mtlsgw.catalog.view import CallerView
from mtlsgw.gateway.approvals import ApproverDecision
from mtlsgw.gateway.exchange import Exchange
from mtlsgw.gateway.runs import Run
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.protocol.messages import IDEMPOTENCY_KEY, KEY_HEADER, Json, Reply, Request

# What a decision permits. It runs only once the decision is in the audit log.
Action = Callable[[], Awaitable[Reply]]


class Round(msgspec.Struct, omit_defaults=True):
    """What a `requestState` holds."""

    expires: float
    state: str | None = None  # A modern child's own.
    parked: str | None = None  # Or the key of an older child's open call.
    run: str | None = None  # Of a call that runs at most once,
    number: int = 0  # and which of its questions this is.
    ticket: str | None = None  # Of another call that was counted or signed: good for one round.


@dataclass
class Passage:
    """What a call has been through at the gate, to which it may come several times."""

    continues: bool  # An earlier round has been counted and signed.
    proof: Json | None = None
    joined: dict[str, str] = field(default_factory=dict)  # Requests for approval, by fingerprint.
    patience: float | None = None  # When it stops waiting for an approver.
    vetted: ApproverDecision | None = None  # Whose approver was just found to be in good standing.
    awaited: str | None = None  # The run of its twin, for which it has waited.
    run: Run | None = None
    asked: Round | None = None


class Job:
    # Most requests leave these as they are.
    previous: Round | None = None  # The round that this request continues.
    passage: Passage | None = None
    progress = 0  # How many progress notifications the gateway itself has sent.
    reads_back = False  # The gateway makes this call, after a write.
    admitted = False  # The gateway repeats it with an older client's answers, so it counts no more.
    sent = False  # A backend may have seen it.
    outcome = "cancelled"  # For the audit log, should the request be cut short.

    def __init__(
        self,
        runtime: Runtime,
        exchange: Exchange,
        request: Request,
        listener: Listener | None = None,
    ) -> None:
        self.runtime = runtime
        self.exchange = exchange
        self.request = request
        self.caller = exchange.caller
        self.listener = listener  # An older client's session, for its subscriptions.
        self.entry = AuditEntry(
            self.caller, exchange.peer.link.address, request.method, request.subject
        )
        self.tool = ""  # Once the catalogue has confirmed the name.
        self.parked: Call | None = None  # The backend's call, if it now waits for an answer.

    @property
    def view(self) -> CallerView:
        return self.runtime.supervisor.views.of(self.caller)

    @property
    def has_history(self) -> bool:
        """Whether the store may know this call, whatever its tool."""
        return (
            IDEMPOTENCY_KEY in self.request.meta
            or KEY_HEADER in self.exchange.headers
            or self.passage is not None
            or (self.previous is not None and self.previous.run is not None)
        )

    def note(self, **fields: object) -> None:
        """For the next audit record of this request."""
        self.entry.extra = (self.entry.extra or {}) | fields

    def abandon(self) -> None:
        """Nobody will answer what the backend asked."""
        if self.parked:
            self.parked.deadline = 0
            self.parked.cancel()


def answering(reply: Reply) -> Action:
    async def action() -> Reply:
        return reply

    return action
