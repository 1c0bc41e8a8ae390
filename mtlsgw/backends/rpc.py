"""The JSON-RPC conversation with one backend.

Two guarantees hold here for every kind of connection:

- A caller's request, or its answer to a server request, is sent only with a `Permit`. The backend
  gets the permit's params, the caller's answers, and `_meta` without the gateway's own keys. With
  no permit the gateway sends only `OWN_METHODS`, and the protocol's own notifications and errors.
- Secrets are scrubbed from every message and log line before anything else reads it.

A request can wait for a busy backend to read it. Its method is therefore its last member: until
that is written, the request can be withdrawn by turning it into a `ping`, which does nothing.

Request ids and progress tokens are the gateway's own, so two clients' can never collide.
"""

import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass

import msgspec

from mtlsgw.backends import parsing
from mtlsgw.backends.connection import BackendConnection, never_sent, timed_out, unanswered
from mtlsgw.backends.mailbox import Mailbox
from mtlsgw.backends.output import OutputLogger
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol import backend_side
from mtlsgw.protocol.messages import (
    CALLER_KEY,
    CLIENT_INFO_KEY,
    SUBSCRIPTION_KEY,
    Json,
    Reply,
    Request,
    RequestId,
    encode,
    notification,
    response,
    wants_log,
)
from mtlsgw.protocol.refusals import INTERNAL_ERROR, METHOD_NOT_FOUND, Reason, Refused
from mtlsgw.secrets.scrub import Scrubber

ENVELOPE_ROOM = 2**16  # What the gateway may add to a request of the largest size.
BACKLOG_REQUESTS = 4  # How many of the largest requests may wait for a backend that does not read.
MAX_SERVER_REQUESTS = 16  # Unanswered, for each call.


class Permit(msgspec.Struct, frozen=True):
    """Proof that a request was allowed, and that the audit log has the record of it.

    Only `Observer.allowed` constructs one, after writing that record.
    """

    caller: Caller
    request: Request
    backend: str | None
    params: Json  # What was checked. The backend gets these in place of the client's own.
    revalidate: Callable[[], Awaitable[bool]] | None = None  # Whether it still holds, or Refused.


@dataclass(frozen=True, slots=True)
class ServerRequest:
    """A legacy backend's request to the client, made in the middle of a call."""

    id: RequestId
    body: Json

    @property
    def key(self) -> str:
        return f"ask-{self.id}"


class Call(Mailbox[Reply | Refused | ServerRequest | Json]):
    """An open request. `get` gives notifications and server requests, then a Reply or a Refused."""

    __slots__ = (
        *("deadline", "id", "last_byte", "method_size", "offered", "on_change", "pending"),
        *("request", "revalidate", "rpc", "sent"),
    )

    def __init__(self, rpc: "RpcClient", seconds: float, request: Request | None) -> None:
        super().__init__()
        self.rpc = rpc
        self.id = rpc.last_id = rpc.last_id + 1
        self.deadline = time.monotonic() + seconds
        self.request = request  # None: the gateway's own.
        self.offered: Json = {}  # The capabilities of the client that the backend may use.
        self.pending: list[ServerRequest] = []  # Not yet answered.
        self.on_change: Callable[[], None] | None = None  # Told when `awaits` may have changed.
        self.revalidate: Callable[[], Awaitable[bool]] | None = None  # Its permit's.
        self.last_byte = self.method_size = 0
        self.sent = True  # False once it is certain that the backend will never act on it.

    @property
    def failed(self) -> bool:
        return bool(self.items) and isinstance(self.items[-1], Refused)

    def awaits(self, key: str) -> bool:
        """Whether the backend still wants an answer to this server request."""
        return not self.failed and any(each.key == key for each in self.pending)

    def resume(self, permit: Permit) -> None:
        """Pass on the client's answers to the pending server requests."""
        assert permit.backend == self.rpc.backend
        answers = permit.request.mapping("inputResponses")
        for pending in list(self.pending):
            answer = answers.get(pending.key)
            if isinstance(answer, backend_side.Declined):
                self._answer(pending, Reply(error=answer.error))
            elif isinstance(answer, dict):
                self._answer(pending, Reply(result=answer))
        if self.failed:
            self.cancel()

    def withdraw(self, id: object) -> None:
        """Forget a server request that the backend has cancelled."""
        for pending in [each for each in self.pending if each.id == id]:
            self.pending.remove(pending)
            with suppress(ValueError):
                self.items.remove(pending)
            self._changed()

    def fail(self, refusal: Refused) -> None:
        self.put(refusal)
        self._changed()

    def cancel(self) -> None:
        for pending in list(self.pending):
            self._answer(pending, Reply(error=backend_side.NO_ANSWER))
        if self.rpc.calls.pop(self.id, None) and not self.rpc.withdraw(self):
            self.rpc.notify("notifications/cancelled", {"requestId": self.id})

    async def reply(self) -> Reply:
        """The reply to one of the gateway's own requests, which get nothing else."""
        item = await self.get()
        if isinstance(item, Refused):
            raise item
        assert isinstance(item, Reply)
        return item

    def _answer(self, pending: ServerRequest, reply: Reply) -> None:
        self.pending.remove(pending)
        self.rpc.respond(pending.id, reply)
        self._changed()

    def _changed(self) -> None:
        if self.on_change:
            self.on_change()


class RpcClient:
    """Sends requests over a connection, and routes what comes back to the call that it is for."""

    def __init__(
        self,
        backend: str,
        connection: BackendConnection,
        offered: Json,
        request_size: int,
        output: OutputLogger,
        on_notification: Callable[[str, Json, int], None],
        on_closed: Callable[[str], None],
    ) -> None:
        self.backend = backend
        self.offered = offered  # The most that this backend may ask of any client.
        self.modern = True
        self.last_id = 0  # Notifications and responses use up an id too: see `NamelessErrors`.
        self.calls: dict[int, Call] = {}
        self.replies = 0  # Only replies show life: the timers of a hung server still run.
        self.served = False  # It has answered a caller's request.
        self.on_stream: Callable[[int, bool], None] = lambda id, ended: None  # Ended, or has begun.
        self.nameless = backend_side.NamelessErrors()
        self.explained = connection.explained
        self._connection, self._output = connection, output
        self._on_notification, self._on_closed = on_notification, on_closed
        self._max_message = request_size + ENVELOPE_ROOM
        self._scrubber: Scrubber | None = None
        self._closed: str | None = None  # Why.
        self._early_roots_request: ServerRequest | None = None

    def open(self) -> AbstractAsyncContextManager[None]:
        """Open the connection, which must have been prepared."""
        if secrets := self._connection.secrets:
            self._scrubber = Scrubber(secrets)
        return self._connection.open(self)

    # Sending

    def forward(self, permit: Permit, seconds: float, state: str | None = None) -> Call:
        """Send a caller's request. `state` is the backend's `requestState` of the last round."""
        assert permit.backend == self.backend
        request, params = permit.request, permit.params
        call = Call(self, seconds, request)
        call.revalidate = permit.revalidate
        if "inputResponses" in request.params:
            answers = backend_side.allowed_answers(request.mapping("inputResponses"), self.offered)
            for answer in answers.values():
                if isinstance(answer, backend_side.Declined):  # The client's error ends the call.
                    call.put(Reply(error=answer.error))
                    return call
            params = params | {"inputResponses": answers} if answers else params
        if state is not None:
            params = params | {"requestState": state}
        meta = backend_side.forwarded_meta(request.meta) if request.meta else {}
        meta[CALLER_KEY] = permit.caller.metadata
        if "progressToken" in request.meta:
            meta["progressToken"] = call.id
        if request.capabilities and self.offered:
            call.offered = backend_side.relayed(request.capabilities, self.offered)
        if self.modern:
            # A shared backend's log messages could not be told apart, so it is asked for none.
            level = request.log_level if self.offered else None
            meta |= backend_side.envelope(call.offered, level, request.meta.get(CLIENT_INFO_KEY))
        return self._send(call, request.method, {**params, "_meta": meta})

    def forward_notification(self, permit: Permit) -> None:
        assert permit.backend == self.backend
        self.notify(permit.request.method, permit.params)

    def request(self, method: str, params: Json, seconds: float) -> Call:
        """Send one of the gateway's own requests."""
        if method not in backend_side.OWN_METHODS:
            raise ValueError(f"{method} needs a permit")
        params = {**params, "_meta": backend_side.envelope({})} if self.modern else params
        return self._send(Call(self, seconds, None), method, params)

    def listen(self, wanted: Json) -> int:
        """Open a stream of notifications, which has no reply to wait for. Returns its id."""
        call = self.request("subscriptions/listen", {"notifications": wanted}, 0)
        return self.calls.pop(call.id).id

    def notify(self, method: str, params: Json) -> None:
        self._send_one_way(notification(method, params))

    def respond(self, id: RequestId, reply: Reply) -> None:
        if not self._backed_up:
            self._send_one_way(response(id, reply))

    def _send_one_way(self, message: Json) -> None:
        self.last_id += 1
        self.nameless.sent(self.last_id, time.monotonic())
        self._connection.send(encode(message))

    def _send(self, call: Call, method: str, params: Json) -> Call:
        if self._closed:
            raise never_sent(self.backend, self._closed)
        message = encode({"jsonrpc": "2.0", "id": call.id, "params": params, "method": method})
        if len(message) > self._max_message:  # A longer one hangs some servers for good.
            raise Refused(Reason.TOO_LARGE, "The request is too large once it is re-encoded.")
        if self._backed_up:
            raise Refused(Reason.OVERLOADED, f"Backend {self.backend} is behind; try again soon.")
        call.last_byte, call.method_size = self._connection.queued + len(message), len(method)
        self._connection.send(message)
        self.calls[call.id] = call
        self.nameless.sent(call.id)
        if self._early_roots_request:
            waiting, self._early_roots_request = self._early_roots_request, None
            self._route_request(waiting)
        return call

    def withdraw(self, call: Call) -> bool:
        """Keep the backend from acting on a request, unless it is too late. Returns which."""
        ending = b'ping"}'.ljust(call.method_size + 2)
        if in_time := (offset := call.last_byte - len(ending)) >= self._connection.written:
            self._connection.overwrite(offset, ending)
            call.sent = False
        return in_time

    async def before_resuming(self) -> None:
        """Withdraw each waiting request whose permit no longer holds."""
        for call in [c for c in self.calls.values() if c.last_byte > self._connection.written]:
            with suppress(Refused):
                if call.revalidate is None or await call.revalidate():
                    continue
            if call.id in self.calls and self.withdraw(call):
                self.calls.pop(call.id).fail(never_sent(self.backend, "it was withdrawn"))

    @property
    def _backed_up(self) -> bool:
        unread = self._connection.queued - self._connection.written
        return unread > BACKLOG_REQUESTS * self._max_message

    # Receiving: the connection's `Receiver`

    def on_message(self, data: bytes) -> Awaitable[None] | None:
        if parsed := parsing.parse_quickly(data, self._scrubber):
            self._route(parsed)
        return None if parsed else self._on_slow_message(data)

    async def _on_slow_message(self, data: bytes) -> None:
        try:
            self._route(await parsing.parse_in_worker(data, self._scrubber, self._connection.share))
        except Refused as refusal:
            self._drop(data, refusal.without_frames())

    def _route(self, parsed: parsing.Parsed) -> None:
        if (line := parsed.line) is None:
            self._output.log("not MCP, on stdout", parsed.start)
            self.replies += parsed.answers in self.calls
            self._fail(parsed.answers, "its reply was not valid JSON-RPC")
        elif line.method is None:
            self.replies += 1
            self._route_reply(line, parsed.size)
        elif line.id is None or isinstance(line.id, float):
            self._route_notification(line.method, line.params or {}, parsed.size)
        elif line.method == "ping":
            self.respond(line.id, Reply(result={}))
        else:
            body = {"method": line.method, "params": line.params or {}}
            self._route_request(ServerRequest(line.id, body))

    def on_oversized(self, ends: bytes, limit: str = "limits.reply_size") -> None:
        self._drop(ends, parsing.too_large(f"it does not fit in {limit}"))

    def _drop(self, ends: bytes, refusal: Refused) -> None:
        self._output.log("a message was dropped", f"{refusal.detail}".encode())
        if call := self.calls.pop(backend_side.answered_id(ends) or 0, None):
            call.fail(refusal)

    def on_diagnostic(self, line: bytes) -> None:
        self._output.stderr(self._scrub(line))

    def on_closed(self, why: str) -> None:
        self._on_closed(self._scrub(why.encode()).decode())

    def _scrub(self, data: bytes) -> bytes:
        return self._scrubber(data) if self._scrubber else data

    def _route_reply(self, line: backend_side.Line, size: int) -> None:
        id = line.id if isinstance(line.id, int) else 0
        if line.id is None:
            self._output.log("an error that names no request", encode(line.error))
        elif (call := self.calls.get(id)) is None:
            self.on_stream(id, True)  # Or it is late: the call was cancelled, or ran out of time.
        else:
            read = backend_side.as_reply if call.request else backend_side.as_own_reply
            try:
                call.put(read(line, size))
            except (ValueError, RecursionError) as error:
                self._fail(id, f"its reply was unusable ({error})")
            else:
                del self.calls[id]
                self.served = self.served or call.request is not None
        for failed in self.nameless.settle(None if line.id is None else id, time.monotonic()):
            self._fail(failed, "it answered with an error that names no request")

    def _route_notification(self, method: str, params: Json, size: int) -> None:
        meta = params.get("_meta")
        stream = meta.pop(SUBSCRIPTION_KEY, None) if isinstance(meta, dict) else None
        if method == "notifications/progress":
            call = self.calls.get(backend_side.own_id(params.get("progressToken")))
            if call and call.request:
                call.put_or_drop(notification(method, params), size)
        elif method == "notifications/subscriptions/acknowledged":
            self.on_stream(backend_side.own_id(stream), False)
        elif method == "notifications/message" and (call := self._log_reader(params.get("level"))):
            call.put_or_drop(notification(method, params), size)
        elif method == "notifications/cancelled":
            self.on_stream(backend_side.own_id(params.get("requestId")), True)
            for call in self.calls.values():
                call.withdraw(params.get("requestId"))
        else:
            self._on_notification(method, params, size)

    def _log_reader(self, level: object) -> Call | None:
        """The newest call that wants this log level. A log message does not name its call.

        Only a backend that serves one identity is offered capabilities, so none is another's.
        """
        newest_first = reversed(self.calls.values()) if self.offered else ()
        readers = (c for c in newest_first if c.request and wants_log(c.request.log_level, level))
        return next(readers, None)

    def _route_request(self, request: ServerRequest) -> None:
        """Give a server request to an open call whose client can answer it, or decline it."""
        method = request.body["method"]
        calls = [
            call
            for call in reversed(self.calls.values())
            if call.request and call.request.method in backend_side.INPUT_METHODS
        ]
        able = [
            call
            for call in calls
            if backend_side.can_answer(call.offered, request.body)
            and len(call.pending) < MAX_SERVER_REQUESTS
        ]
        may_wait = "roots" in self.offered and not (calls or self._early_roots_request)
        if able and not self.modern:
            call = min(able, key=lambda call: len(call.pending))
            call.pending.append(request)
            call.put(request)
        elif method == "roots/list" and may_wait:
            self._early_roots_request = request  # Servers ask at start-up, before any call.
        elif method in backend_side.CAPABILITY_FOR:
            self.respond(request.id, Reply(error=backend_side.unanswerable({method}).as_error()))
        else:
            error = {"code": METHOD_NOT_FOUND, "message": "No such method"}
            self.respond(request.id, Reply(error=error))

    # Ending calls

    def expire(self, now: float) -> bool:
        """End the calls that are past their deadline, and say whether there were any."""
        late = [call for call in self.calls.values() if call.deadline <= now]
        for call in late:
            call.cancel()
            call.fail(timed_out(self.backend, call.sent))
        return bool(late)

    def close(self, why: str) -> None:
        """End every open call, and tell each whether it can have run.

        A call has certainly not run if its last byte was never written. A connection counts what
        it writes at once, and writes no more after this.
        """
        calls, self.calls, self._closed = self.calls, {}, why
        for call in calls.values():
            call.sent = call.last_byte <= self._connection.written
            call.fail((unanswered if call.sent else never_sent)(self.backend, why))

    def _fail(self, id: int | None, why: str) -> None:
        if (call := self.calls.pop(id or 0, None)) and call.request:
            call.fail(unanswered(self.backend, why))
        elif call:
            call.put(Reply(error={"code": INTERNAL_ERROR, "message": why}))
