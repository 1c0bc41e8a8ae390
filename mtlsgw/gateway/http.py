"""One HTTP request and its response: JSON, or an event stream once there is a notification."""

from collections.abc import Awaitable, Callable, Iterator, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio
from msgspec import UNSET, Raw

from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway import routes
from mtlsgw.gateway.limits import Account, Accounts
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.trust import Trust
from mtlsgw.protocol import client_side
from mtlsgw.protocol.counting import BYTE_SECONDS, ValueCount
from mtlsgw.protocol.messages import (
    SMALL_BODY,
    Json,
    Message,
    Reply,
    count_values,
    encode,
    member,
    outline,
    parse_body,
    refusal_reply,
    response,
    subject_of,
    too_many_values,
)
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Limits
from mtlsgw.transport.server import Link

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]
RefusalPage = Callable[["HttpExchange", Refused], Awaitable[None]]

LARGE_ANSWER, PIECE, MOST_PIECES = 2**22, 2**20, 256
EVENT_START, EVENT_END = b"event: message\ndata: ", b"\n\n"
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
        self.link.charge_to(account.connection_share)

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
    body_values: int = 0  # Counted against `limits.values`. A small body's are not.
    body_cost: float = 0  # About how many seconds one pass over a large body's values takes.
    counted: bool = False  # Against `rate` and `in_flight`, before its body was parsed.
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
        is_page = f"{self.scope['path']}/".startswith("/console/")
        return bool(
            (is_page or self.route.handler == "console_home") and self.peer.link.certificate
        )

    def require_json(self) -> None:
        if not self.headers.get(b"content-type", b"").lower().startswith(b"application/json"):
            raise Refused(Reason.WRONG_CONTENT_TYPE, "Send Content-Type: application/json.")

    def try_reserve(self, size: int) -> bool:
        """Count memory against the caller until the exchange ends, if its limits allow."""
        if not self.account.share.try_reserve(size):
            return False
        self.buffered += size
        return True

    def reserve(self, size: int) -> None:
        """`try_reserve`, or refuse."""
        if not self.try_reserve(size):
            message = "Too much data is in flight; try again soon, or send less."
            raise Refused(Reason.OVERLOADED, message)

    def add_values(self, added: ValueCount) -> None:
        """Count more values as if the body had held them, or refuse."""
        if self.body_values + added.values > (most := self.account.share.all.limits.values):
            raise too_many_values(most)
        self.reserve(added.memory)
        self.body_values += added.values
        self.body_cost += added.seconds(0)

    def release(self, keep: int = 0) -> None:
        """Stop counting memory against the caller, except for `keep` bytes."""
        if self.buffered > keep:
            self.account.share.release(self.buffered - keep)
            self.buffered = keep

    async def read_body(self, limit: int) -> bytes:
        """The whole body, once it may be parsed."""
        body = await self._join(await self.receive_body(limit, self.reserve))
        await self._admit(body)
        return body

    async def read_message(self, limits: Limits) -> Message | list[Raw]:
        """The body as an MCP message, or as a batch, from a caller who is still valid.

        Call it in the same step of the event loop as the caller's authentication.
        """
        share = self.account.share
        mark = share.mark()
        parts = await self.receive_body(limits.request_size, self.reserve)
        is_small = len(parts) == 1 and len(body := parts[0]) <= min(SMALL_BODY, limits.values)
        # The usual case: a small body came with its headers, and nothing has waited or must wait.
        at_once = is_small and share.may_skip_turn(mark)
        if not at_once and len(body := await self._join(parts)) > SMALL_BODY:
            self._count_unparsed(body)
        try:
            if not at_once:
                await self._admit(body)
            message = parse_body(body, limits.nesting)
        except Refused:
            if not self.counted:  # So that a flood of malformed requests uses up the rate.
                with suppress(Refused):
                    self.account.count_request()
            raise
        self.describe(message)
        if self.body_cost:
            await self._pause()
        return message

    def describe(self, message: object) -> None:
        """Note what a message asks for, for a refusal that comes from outside the pipeline."""
        if isinstance(message, Message) and message.method is not None:
            self.request_id = None if message.id is UNSET else message.id
            self.method = message.method
            self.subject = subject_of(message.method, message.params or {})

    def _count_unparsed(self, body: bytes) -> None:
        """Apply `rate` and `in_flight` before a large body is parsed.

        Past those limits, only its outline is read. An answer, a notification or a later round
        still goes on, since a call that is already in flight may wait for it.
        """
        try:
            self.account.count_request()
            self.counted = True
        except Refused:
            self.describe(message := outline(body))
            if not message or (
                self.request_id is not None and member(message.params, "requestState") is None
            ):
                raise

    async def _join(self, parts: list[bytes]) -> bytes:
        """Wait for the caller's turn for new work, and take the body out of `parts`."""
        await self.account.share.turn(BYTE_SECONDS * self.buffered)
        body = b"".join(parts)
        parts.clear()
        return body

    async def _admit(self, body: bytes) -> None:
        """Refuse a body that is too costly to parse. Else wait until it may be, and revalidate."""
        share = self.account.share
        if len(body) <= min(SMALL_BODY, most := share.all.limits.values):
            return await self.revalidate()
        for count in count_values(body, most):  # noqa: B007
            await share.pause()
        self.body_values, self.body_cost = count.values, count.seconds(len(body))
        await self._pause()
        self.reserve(count.memory)

    async def _pause(self) -> None:
        """Let others go first if need be, before a pass over a large body's values."""
        await self.account.share.pause(self.body_cost)
        if self.hung_up:  # A legacy client's cancellation may have arrived meanwhile.
            raise HungUp
        await self.revalidate()

    async def receive_body(self, limit: int, reserve: Callable[[int], None]) -> list[bytes]:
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
                return parts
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
        if self.buffered > LARGE_ANSWER and status == 200 and message and not headers:
            await self._send_in_pieces(message)
        elif self.streaming:
            await self._stream(b"" if message is None else _event(message), more=False)
        else:
            await self._send_whole(status, message, headers)
        if self.on_delivered and await self.peer.link.flush() and not self.hung_up:
            for callback in self.on_delivered:
                await callback()

    async def _send_in_pieces(self, message: object) -> None:
        """Send a message that may hold long results, without first copying them into one."""
        pieces, as_event = list(_pieces(message, depth=3)), self.streaming
        if not as_event:
            head = [(b"content-length", b"%d" % sum(map(len, pieces))), JSON]
            await self.send({"type": "http.response.start", "status": 200, "headers": head})
        *first, last = [EVENT_START, *pieces, EVENT_END] if as_event else pieces
        for piece in first:
            for start in range(0, len(piece), PIECE):
                body = bytes(memoryview(piece)[start : start + PIECE])
                body = body.replace(b"\r", b" ") if as_event else body
                await self.send({"type": "http.response.body", "body": body, "more_body": True})
                await self.account.share.pause()
        await self.send({"type": "http.response.body", "body": bytes(last)})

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
        if self.method and refusal.reason in (Reason.RATE_LIMITED, Reason.OVERLOADED):
            reply = refusal_reply(self.method, refusal)  # As step 1 of the pipeline would give.
            if not client_side.has_legacy_header(self.headers):
                client_side.for_modern(self.method, reply)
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
    return b"".join((EVENT_START, encode(message).replace(b"\r", b" "), EVENT_END))


def _pieces(value: object, depth: int) -> Iterator[bytes | Raw]:
    """A value's JSON. Down to `depth`, each part that is JSON already is a piece by itself."""
    if not (depth and isinstance(value, dict | list) and 0 < len(value) <= MOST_PIECES):
        yield value if isinstance(value, Raw) else encode(value)
        return
    is_object = isinstance(value, dict)
    before, end = (b"{", b"}") if is_object else (b"[", b"]")
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield before + encode(key) + b":" if is_object else before
        yield from _pieces(item, depth - 1)
        before = b","
    yield end
