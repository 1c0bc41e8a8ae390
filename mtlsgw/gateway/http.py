"""One HTTP request and its response: JSON, or an event stream once there is a notification."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import trio

from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway import routes
from mtlsgw.gateway.limits import Account, Accounts
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.trust import Trust
from mtlsgw.protocol.messages import Json, Reply, encode, response
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.transport.server import Link

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]
RefusalPage = Callable[["HttpExchange", Refused], Awaitable[None]]

LARGE_BODY = 2**18  # Bytes. A dense one this long takes tens of milliseconds to parse.
JSON = (b"content-type", b"application/json")
EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class HungUp(Exception):
    """The client went before its request had arrived."""


class Peer:
    """The far end of one connection."""

    __slots__ = ("account", "caller", "closed", "last_token", "link", "listener", "trust")

    def __init__(self, link: Link, listener: routes.ListenerKind) -> None:
        self.link, self.listener = link, listener
        self.caller: Caller | None = None  # The holder of its certificate,
        self.trust: Trust | None = None  # as verified under this configuration.
        self.account: Account | None = None  # Set while the connection is counted.
        self.last_token = 0.0  # When a good token was last seen on it.
        self.closed = False  # Its requests can outlast it.

    def count(self, accounts: Accounts, caller: Caller) -> None:
        """Count the connection against the caller's limit, or refuse."""
        if self.closed:
            return
        account, limit = accounts.of(caller.name), accounts.limits.connections
        if account.connections >= limit:
            message = f"{caller.name} already has {limit} connections; close one."
            raise Refused(Reason.TOO_MANY_CONNECTIONS, message)
        account.connections += 1
        self.account = account

    def uncount(self) -> None:
        if self.account:
            self.account.connections -= 1
            self.account = None

    def close(self) -> None:
        self.uncount()
        self.closed = True


@dataclass(slots=True, eq=False)
class HttpExchange:
    """Reads the request, writes the response, and holds the scope by which it is cancelled."""

    scope: Scope
    _receive: Receive
    send: Send
    peer: Peer
    route: routes.Route
    _validate: Callable[["HttpExchange"], Awaitable[None]]
    _refusal_page: RefusalPage

    # Set by authentication.
    headers: dict[bytes, bytes] = field(init=False)
    caller: Caller = field(init=False)
    account: Account = field(init=False)
    token_holder: Caller | None = None  # Whose verified token it has, valid or not.
    challenge: bytes | None = None  # WWW-Authenticate, should the answer be a refusal.

    # Once the body is parsed, for a refusal that comes from outside the pipeline.
    request_id: object = None
    method: str | None = None
    subject: str | None = None

    cancel_scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    _shields: tuple[trio.CancelScope, ...] = ()
    interruption: Refused | None = None  # Why the sweep ended it.
    buffered: int = 0  # Bytes counted against the account.
    body_size: int = 0
    streaming: bool = False
    answered: bool = False
    on_delivered: tuple[Callable[[], Awaitable[None]], ...] = ()  # See `answer`.

    def revalidate(self) -> Awaitable[None]:
        """`Authenticator.validate`: refuse unless the caller is still valid."""
        return self._validate(self)

    # Cancellation

    def interrupt(self, refusal: Refused | None = None) -> None:
        """Cancel the request: with a refusal for the sweep, and with none for the client."""
        self.interruption = self.interruption or refusal
        self.cancel_scope.cancel()
        for scope in self._shields if refusal else ():
            scope.shield = False

    def shielded_from_client(self) -> trio.CancelScope:
        """A scope that the client cannot cancel. The sweep still can."""
        self._shields += (trio.CancelScope(shield=self.interruption is None),)
        return self._shields[-1]

    def on_hangup(self, callback: Callable[[], None] | None) -> None:
        """Call this when the client leaves, or now if it has left."""
        self.scope["hangup"].callback = callback
        if callback and self.hung_up:
            callback()

    @property
    def hung_up(self) -> bool:
        return bool(self.scope["hangup"].happened)

    # The request

    @property
    def takes_events(self) -> bool:
        accept = self.headers.get(b"accept", b"*/*")
        return b"text/event-stream" in accept or b"*/*" in accept

    @property
    def in_console(self) -> bool:
        return bool(f"{self.scope['path']}/".startswith("/console/") and self.peer.link.certificate)

    def require_json(self) -> None:
        if not self.headers.get(b"content-type", b"").lower().startswith(b"application/json"):
            raise Refused(Reason.WRONG_CONTENT_TYPE, "Send Content-Type: application/json.")

    def try_reserve(self, size: int) -> bool:
        """Count memory against the caller until the exchange ends, if its limits allow."""
        if not self.account.try_reserve(size):
            return False
        self.buffered += size
        return True

    def reserve(self, size: int) -> None:
        """`try_reserve`, or refuse."""
        if not self.try_reserve(size):
            message = "Too much data is in flight; try again soon, or send less."
            raise Refused(Reason.OVERLOADED, message)

    async def read_body(self, limit: int) -> bytes:
        """The whole body, counted against the caller, who is revalidated once it has arrived."""
        body = await self.receive_body(limit, self.reserve)
        self.body_size = len(body)
        if self.body_size > LARGE_BODY:
            await self.account.take_turn()
            if self.hung_up:  # A legacy client's cancellation may have arrived before it.
                raise HungUp
        await self.revalidate()
        return body

    async def receive_body(self, limit: int, reserve: Callable[[int], None]) -> bytes:
        declared = self.headers.get(b"content-length", b"")
        size = int(declared) if declared.isdigit() and len(declared) < 20 else 0
        parts, received = [], 0
        while size <= limit:
            event = await self._receive()
            if event["type"] != "http.request":
                raise HungUp
            parts.append(part := event.get("body", b""))
            reserve(len(part))
            size = received = received + len(part)
            if not event.get("more_body") and size <= limit:
                return b"".join(parts)
        raise Refused(Reason.TOO_LARGE, f"The request is larger than {limit} bytes.")

    # The response

    async def notify(self, message: Json) -> None:
        """Send a message before the answer, unless the client takes no event stream."""
        if self.streaming or self.takes_events:
            await self._stream(_event(message), more=True)

    async def keep_alive(self) -> None:
        await self._stream(b":\n\n", more=True)

    async def answer(self, status: int, message: object, headers: Headers = ()) -> None:
        """End the response with this message, or with none.

        If all of it is written and the client is still there, `on_delivered` is then called.
        """
        self.answered = True
        if self.streaming:
            await self._stream(b"" if message is None else _event(message), more=False)
        else:
            await self._send_whole(status, message, headers)
        if self.on_delivered and await self.peer.link.flush() and not self.hung_up:
            for callback in self.on_delivered:
                await callback()

    async def _send_whole(self, status: int, message: object, headers: Headers) -> None:
        body = b"" if message is None else encode(message)
        head = [(b"content-length", b"%d" % len(body)), *headers]
        if body:
            head.append(JSON)
        if status > 400 and self.challenge:
            head.append((b"www-authenticate", self.challenge))
        elif status == 401:
            # The token expired after the request was let in, so a part of it may have run. At a
            # 401, clients would send all of it again with a new token.
            status = 403 if self.request_id is None else 200
        await self.send({"type": "http.response.start", "status": status, "headers": head})
        await self.send({"type": "http.response.body", "body": body})

    async def end_unanswered(self) -> None:
        """A cancelled request gets no JSON-RPC response, so its stream just ends."""
        self.answered = True
        await self._stream(b"", more=False)

    async def refuse(self, refusal: Refused) -> None:
        """Answer with a refusal that came from outside the pipeline."""
        self.on_delivered = ()  # The results that it waited for are not in this answer.
        if self.in_console:
            return await self._refusal_page(self, refusal)
        status = self.status_for(refusal)
        if status == 401 and not self.challenge:
            refusal = Refused(refusal.reason, f"{refusal.message} This request may have run.")
        allow = [(b"allow", b"POST")] if status == 405 else []
        reply = Reply(error=refusal.as_error())
        await self.answer(status, response(self.request_id, reply), allow)

    def status_for(self, refusal: Refused) -> int:
        """With no JSON-RPC request to answer, only the status can say that it failed."""
        if refusal.reason.status == 200 and self.request_id is None:
            return 429 if refusal.reason is Reason.RATE_LIMITED else 503
        return refusal.reason.status

    def audit_entry(self) -> AuditEntry:
        """All that is known of the request, for a refusal that comes from outside the pipeline."""
        method = self.method or f"{self.scope['method']} {self.scope['path']}"
        caller = getattr(self, "caller", None) or self.token_holder or self.peer.caller
        return AuditEntry(caller, self.peer.link.address, method, self.subject)

    async def _stream(self, body: bytes, *, more: bool) -> None:
        if not self.streaming:
            self.streaming = True
            await self.send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        await self.send({"type": "http.response.body", "body": body, "more_body": more})


def _event(message: object) -> bytes:
    # Outside strings, a backend's JSON may hold a carriage return, which would end the line.
    return b"event: message\ndata: %b\n\n" % encode(message).replace(b"\r", b" ")
