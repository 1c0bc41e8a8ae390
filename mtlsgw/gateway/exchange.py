"""One HTTP request and its response: plain JSON, or an event stream once there is news."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any

import trio

from mtlsgw.audit.records import AuditEntry
from mtlsgw.gateway.accounts import Account
from mtlsgw.gateway.door import Peer
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.messages import Json, Reply, encode, response
from mtlsgw.protocol.refusals import Reason, Refused

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]
RefusalPage = Callable[["Exchange", Refused], Awaitable[None]]

MCP_PATHS = ("/mcp", "/mcp/")
JSON = (b"content-type", b"application/json")
EVENT_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


class HungUp(Exception):
    """The client went before its request had arrived."""


class Exchange:
    caller: Caller
    account: Account
    headers: dict[bytes, bytes]
    claimant: Caller | None = None  # Whose verified token it has, whether or not that stands.
    challenge: bytes | None = None  # WWW-Authenticate, should the answer be a refusal.

    def __init__(self, scope: Scope, receive: Receive, send: Send, page: RefusalPage) -> None:
        self.scope = scope
        self.peer: Peer = scope["state"]["peer"]
        self._receive = receive
        self.send = send
        self._refusal_page = page
        # A stale CRL locks everyone out, but not from bringing a fresh one.
        self.publishing: bool = scope["path"] == "/api/v1/publish"
        self.life = trio.CancelScope()
        self.interruption: Refused | None = None
        self.held = 0
        self.body_size = 0
        self.waited = False  # The body came in more than one piece.
        self.streaming = False
        self.answered = False
        # For a refusal that comes before the one path, or cuts it short.
        self.request_id: object = None
        self.method: str | None = None
        self.subject: str | None = None

    def interrupt(self, refusal: Refused | None = None) -> None:
        self.interruption = self.interruption or refusal
        self.life.cancel()

    def end_on_hangup(self) -> None:
        self.scope["hangup"].callback = self.interrupt
        if self.hung_up:
            self.interrupt()

    @property
    def hung_up(self) -> bool:
        return bool(self.scope["hangup"].happened)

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

    def hold(self, size: int) -> bool:
        if not self.account.hold(size):
            return False
        self.held += size
        return True

    def reserve(self, size: int) -> None:
        if not self.hold(size):
            message = "Too much data is in flight; try again soon, or send less."
            raise Refused(Reason.OVERLOADED, message)

    async def read_body(self, limit: int, *, counted: bool = True) -> bytes:
        declared = self.headers.get(b"content-length", b"")
        size = int(declared) if declared.isdigit() and len(declared) < 20 else 0
        parts, received = [], 0
        while size <= limit:
            event = await self._receive()
            if event["type"] != "http.request":
                raise HungUp
            parts.append(part := event.get("body", b""))
            if counted:
                self.reserve(len(part))
            size = received = received + len(part)
            if not event.get("more_body") and size <= limit:
                self.body_size = size
                return b"".join(parts)
            self.waited = True
        raise Refused(Reason.TOO_LARGE, f"The request is larger than {limit} bytes.")

    async def await_turn(self) -> None:
        await self.account.take_turn()
        self.waited = True
        if self.hung_up:  # Its cancellation may have overtaken it.
            raise HungUp

    async def notify(self, message: Json) -> None:
        if self.streaming or self.takes_events:
            await self._stream(_event(message), more=True)

    async def keep_alive(self) -> None:
        await self._stream(b":\n\n", more=True)

    async def answer(self, status: int, message: object, headers: Headers = ()) -> None:
        """The last message of the response. None for none."""
        self.answered = True
        if self.streaming:
            return await self._stream(b"" if message is None else _event(message), more=False)
        body = b"" if message is None else encode(message)
        head = [(b"content-length", b"%d" % len(body)), *headers]
        if body:
            head.append(JSON)
        if status > 400 and self.challenge:
            head.append((b"www-authenticate", self.challenge))
        await self.send({"type": "http.response.start", "status": status, "headers": head})
        await self.send({"type": "http.response.body", "body": body})

    async def end_unanswered(self) -> None:
        """A cancelled request gets no response, so its stream just ends."""
        self.answered = True
        await self._stream(b"", more=False)

    async def _stream(self, body: bytes, *, more: bool) -> None:
        if not self.streaming:
            self.streaming = True
            await self.send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        await self.send({"type": "http.response.body", "body": body, "more_body": more})

    def status_for(self, refusal: Refused) -> int:
        if refusal.reason.status == 200 and self.request_id is None:
            return 429 if refusal.reason is Reason.RATE_LIMITED else 503
        return refusal.reason.status

    async def refuse(self, refusal: Refused) -> None:
        if self.in_console:
            return await self._refusal_page(self, refusal)
        status = self.status_for(refusal)
        if status == 401 and not self.challenge:
            # It was let in, and at a 401 clients send it again with a new token.
            status = 403 if self.request_id is None else 200
            refusal = Refused(refusal.reason, f"{refusal.message} This request may have run.")
        allow = [(b"allow", b"POST")] if status == 405 else []
        reply = Reply(error=refusal.as_error())
        await self.answer(status, response(self.request_id, reply), allow)

    def entry(self) -> AuditEntry:
        method = self.method or f"{self.scope['method']} {self.scope['path']}"
        caller = getattr(self, "caller", None) or self.claimant or self.peer.caller
        return AuditEntry(caller, self.peer.link.address, method, self.subject)


def _event(message: object) -> bytes:
    # Outside strings, a backend's JSON may hold a carriage return, which would end the line.
    return b"event: message\ndata: %b\n\n" % encode(message).replace(b"\r", b" ")
