"""The state of one MCP request on its way through the pipeline."""

from dataclasses import dataclass, field

from mtlsgw.audit.records import AuditEntry
from mtlsgw.backends.listeners import Listener
from mtlsgw.backends.rpc import Call
from mtlsgw.catalog.view import CallerView
from mtlsgw.controls.gate import AuthorizedCall, ControlState, Round
from mtlsgw.controls.records import EncryptedRecords
from mtlsgw.gateway.decide import Decision
from mtlsgw.gateway.http import HttpExchange
from mtlsgw.protocol.counting import ValueCount
from mtlsgw.protocol.messages import IDEMPOTENCY_KEY, KEY_HEADER, Request, notification
from mtlsgw.protocol.refusals import Reason, Refused

LONGEST_KEY = 255


@dataclass(slots=True, eq=False)
class RequestContext:
    """One request. An exchange can carry several: a batch, later rounds, or a read-back."""

    exchange: HttpExchange
    request: Request
    parent: "RequestContext | None" = None  # Set if the gateway made it on that one's behalf.
    counted: bool = False  # It has been counted against the identity's limits.
    progress: int = 0  # How many progress notifications the gateway itself has sent.
    listener: Listener | None = None  # The stream or legacy session that a subscription is for.
    is_read_back: bool = False

    # Set by the steps
    view: CallerView = field(init=False)
    decision: Decision | None = None
    repair_counted: bool = False
    previous: Round | None = None  # The round that it continues.
    call: AuthorizedCall | None = None  # If it needs the controls.
    entry: AuditEntry = field(init=False)  # Once it is recorded as allowed,
    started: float = 0  # and when that was.
    sent: bool | None = None  # Whether a backend may act on it. None: it was not queued for one.
    parked: Call | None = None  # A legacy backend's call, if that now waits for the client.
    next_round: Round | None = None
    outcome: str = "cancelled"  # For the audit log, should the request be cut short.

    def derive(self, request: Request, *, counted: bool = True) -> "RequestContext":
        """A further request that the gateway makes for this one, as the same caller."""
        return RequestContext(self.exchange, request, self, counted, self.progress)

    @property
    def has_history(self) -> bool:
        """Whether the store may know this call, even if its tool has no stateful rule."""
        return (
            IDEMPOTENCY_KEY in self.request.meta
            or KEY_HEADER in self.exchange.headers
            or self.call is not None
            or (self.previous is not None and self.previous.execution is not None)
        )

    def control_state(self) -> ControlState:
        """The state of earlier passes through the controls, or a new one."""
        if self.call:
            return self.call.state
        key = None if self.is_read_back else self._idempotency_key()
        exchange = self.exchange
        return ControlState(
            self.request,
            key,
            self.previous,
            self.is_read_back,
            exchange.account.parked,
            self._report_progress,
            lambda: exchange.on_hangup(exchange.interrupt),
        )

    def count_repair(self, added: ValueCount) -> None:
        """Count the values that a repair added as part of the body, once. Raises Refused."""
        if not self.repair_counted:
            self.exchange.add_values(added)
            self.repair_counted = True

    def abandon(self) -> None:
        """Cancel the parked call, since nobody will answer what its backend asked."""
        if self.parked:
            self.parked.deadline = 0
            self.parked.cancel()

    def _idempotency_key(self) -> str | None:
        key, header = self.request.meta.get(IDEMPOTENCY_KEY), self.exchange.headers.get(KEY_HEADER)
        if header is not None:
            text = header.decode(errors="backslashreplace").strip()
            if len(text) > 1 and text[0] == text[-1] == '"':  # Many clients send it in quotes.
                text = text[1:-1]
            if key not in (None, text):
                why = f"The Idempotency-Key header and _meta's {IDEMPOTENCY_KEY} differ; send one."
                raise Refused(Reason.BAD_PARAMS, why)
            key = text
        if key is None or (isinstance(key, str) and 0 < len(key) <= LONGEST_KEY):
            return key
        why = f"An idempotency key is a string of 1 to {LONGEST_KEY} characters."
        raise Refused(Reason.BAD_PARAMS, why)

    async def _report_progress(self, message: str) -> None:
        if (token := self.request.meta.get("progressToken")) is not None:
            params = {"progressToken": token, "progress": self.progress, "message": message}
            self.progress += 1
            await self.exchange.notify(notification("notifications/progress", params))


def authorized_call(
    view: CallerView, decision: Decision, state: ControlState, encrypted: EncryptedRecords
) -> AuthorizedCall:
    """An allowed tool call, as the controls take it."""
    tool, checked, arguments = decision.tool, decision.checked, decision.arguments
    assert tool and checked and arguments is not None
    settings = view.merged.settings
    return AuthorizedCall(view.caller, tool, arguments, checked, settings, state, encrypted)
