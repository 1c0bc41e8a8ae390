"""What only callers with tokens need: their port's connection handler, and step-up."""

import ssl
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mtlsgw import offload
from mtlsgw.audit.records import AuditEntry
from mtlsgw.catalog.view import CallerView
from mtlsgw.gateway import routes
from mtlsgw.gateway.context import RequestContext
from mtlsgw.gateway.http import Peer
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.calls import finish_check, within_ceilings
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.ratelimit import FixedWindow
from mtlsgw.settings.model import Limits
from mtlsgw.transport.server import Link
from pki.grant import Access

if TYPE_CHECKING:
    from mtlsgw.identity.oauth import Tokens  # Only a gateway with `oauth` loads it.

REFUSED_GRACE_SECONDS = 5  # A refused connection stays open long enough to be told why.

# For all unauthenticated peers of the token port together.
HANDSHAKES_PER_SECOND = 200
REQUESTS_PER_SECOND = 500
RECORDS_PER_MINUTE = 20
# A connection counts as authenticated for this long after its last good token. The sweep sees the
# token of an open request more often than that.
AUTHENTICATED_SECONDS = 2

UNGRANTED = (
    Reason.TOOL_NOT_ALLOWED,
    Reason.ACCESS_NOT_ALLOWED,
    Reason.PROMPT_NOT_ALLOWED,
    Reason.RESOURCE_NOT_ALLOWED,
)


class TokenPort:
    """The connection handler of the token port, where anyone can complete the handshake.

    Until it shows a good token, a peer is unauthenticated. Such peers are limited in number, in
    time, and in their share of the processor and the log, so that they cannot crowd out others.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._unauthenticated: dict[Peer, float] = {}  # With when each must go, oldest first.
        self._handshakes = FixedWindow(HANDSHAKES_PER_SECOND, 1)
        self._requests = FixedWindow(REQUESTS_PER_SECOND, 1)
        self._records = FixedWindow(RECORDS_PER_MINUTE, 60)
        self._summaries = FixedWindow(1, 60)
        self._unrecorded: Counter[str] = Counter()
        self._limits: tuple[Limits, Limits] | None = None  # The gateway's, and the port's.

    def limits(self) -> Limits:
        """The port has a cap of its own, and takes nothing from `total_connections`."""
        settings = self._runtime.settings
        if self._limits is None or self._limits[0] is not settings.limits:
            assert settings.oauth is not None
            own = replace(settings.limits, total_connections=settings.oauth.connections)
            self._limits = settings.limits, own
        return self._limits[1]

    def context(self) -> ssl.SSLContext:
        if not self._handshakes.allow():
            raise Refused(Reason.TOO_MANY_CONNECTIONS, "the token port has too many handshakes")
        context = self._runtime.snapshot.token_tls
        assert context is not None
        return context

    def connected(self, link: Link) -> Peer:
        peer = Peer(link, routes.TOKEN)
        self._mark_unauthenticated(peer)
        return peer

    def disconnected(self, peer: object) -> None:
        assert isinstance(peer, Peer)
        self._unauthenticated.pop(peer, None)
        peer.close()

    def rejected(self, address: str, refusal: Refused, claimed_name: str | None) -> None:
        self.record(AuditEntry(None, address, "handshake"), refusal)

    def authenticated(self, peer: Peer, caller: Caller, now: float) -> None:
        """The connection counts against the first caller who shows a good token on it."""
        peer.last_token = now
        if peer.account is None:
            peer.count(self._runtime.accounts, caller)
            self._unauthenticated.pop(peer, None)

    def had_no_token(self, peer: Peer) -> None:
        """Called after each request that had no good token."""
        if peer.account is None:
            if not self._requests.allow():
                self._drop(peer)
        elif time.time() - peer.last_token > AUTHENTICATED_SECONDS:
            peer.uncount()
            self._mark_unauthenticated(peer)

    def record(self, entry: AuditEntry, refusal: Refused) -> None:
        """Record a refusal, or only count it. Every client's first request lacks a token."""
        if refusal.reason is not Reason.TOKEN_REQUIRED and self._records.allow():
            self._runtime.observer.rejected(entry, refusal)
        else:
            self._runtime.observer.count_refusal(refusal.reason)
            self._unrecorded[refusal.reason.value] += 1

    def clean_up(self) -> None:
        now = time.monotonic()
        for peer, due in list(self._unauthenticated.items()):
            if now > due + REFUSED_GRACE_SECONDS:
                self._drop(peer)
            elif now > due:
                peer.link.finish()
        if self._unrecorded and self._summaries.allow():
            self._runtime.audit.event("strangers_refused", reasons=dict(self._unrecorded))
            self._unrecorded.clear()

    def _mark_unauthenticated(self, peer: Peer) -> None:
        limits = self.limits()
        self._unauthenticated[peer] = time.monotonic() + limits.handshake
        if len(self._unauthenticated) > max(1, limits.total_connections // 2):
            self._drop(next(iter(self._unauthenticated)))

    def _drop(self, peer: Peer) -> None:
        self._unauthenticated.pop(peer, None)
        peer.link.cut()


async def step_up(context: RequestContext, refusal: Refused, tokens: "Tokens | None") -> Refused:
    """`insufficient_scope` with the fewest scopes that would help, or else the refusal as it is.

    So what no scope would allow still looks like something that does not exist.
    """
    token = context.exchange.caller.token
    if token is None or tokens is None or context.parent or refusal.reason not in UNGRANTED:
        return refusal
    own_view = context.view

    def view_with(scopes: list[str]) -> CallerView:
        return CallerView(tokens.widened(context.exchange.caller, scopes), own_view.merged)

    needed = [scope for scope in tokens.settings.scopes if scope not in token.scopes]
    widest = view_with(needed)
    allows = await _test_for(context, refusal.reason, widest)
    if not allows(widest):
        return refusal
    for scope in needed[::-1]:  # So the earliest in the configuration are the ones that stay.
        if allows(view_with(fewer := [each for each in needed if each != scope])):
            needed = fewer
    resource = tokens.delegated if context.exchange.caller.delegate else tokens.alone
    if not needed or resource is None:
        return refusal
    # The token's own scopes are named too, since not every client adds them itself.
    data = {"scope": " ".join([*sorted(token.scopes), *needed])}
    message = f"This needs a token with the scope {' '.join(needed)}."
    refusal = Refused(Reason.INSUFFICIENT_SCOPE, message, detail=refusal.detail, data=data)
    if context.exchange.request_id is not None:  # A challenged batch would be sent again, whole.
        context.exchange.challenge = resource.challenge(refusal)
    return refusal


async def _test_for(
    context: RequestContext, reason: Reason, widest: CallerView
) -> Callable[[CallerView], bool]:
    subject = (context.decision and context.decision.subject) or ""
    needs = (
        await _class_of(context, widest, subject)
        if context.request.method == "tools/call"
        else None
    )

    def allows(view: CallerView) -> bool:
        with suppress(Refused):
            if needs is not None:
                return within_ceilings(view.caller, view.tool(subject), needs)
            if reason is Reason.PROMPT_NOT_ALLOWED:
                return bool(view.prompt(subject))
            return bool(view.resource(subject))
        return False

    return allows


async def _class_of(context: RequestContext, widest: CallerView, name: str) -> Access:
    """The access that the call needs, which can depend on its arguments. None if those are bad."""
    arguments = context.request.mapping("arguments")
    try:
        tool = widest.tool(name)
        prepared = await offload.prepare_check(widest.caller, tool, arguments)
        return finish_check(widest.caller, tool, arguments, prepared).access or ~Access(0)
    except Refused as refusal:
        return ~Access(0) if refusal.without_frames().reason in UNGRANTED else Access(0)
