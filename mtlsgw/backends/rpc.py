"""The JSON-RPC conversation with one child. Ids and progress tokens here are the gateway's own."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from mtlsgw.backends.mailbox import Mailbox
from mtlsgw.backends.stdio import LineWriter
from mtlsgw.protocol import backend_side
from mtlsgw.protocol.messages import (
    CLIENT_INFO_KEY,
    SUBSCRIPTION_KEY,
    Json,
    Reply,
    Request,
    RequestId,
    encode,
    hears,
    notification,
    response,
)
from mtlsgw.protocol.refusals import METHOD_NOT_FOUND, Reason, Refused

ENVELOPE_ROOM = 2**16  # What the gateway may add to a request of the largest size.
BACKLOG_REQUESTS = 4  # How many of the largest requests may wait for a child that does not read.
MAX_ASKS = 16


class NeverSent(Refused):
    """The child ended before it could have read the whole request."""


@dataclass(frozen=True, slots=True)
class ServerRequest:
    """An older child's own request to the client."""

    id: RequestId
    body: Json

    @property
    def key(self) -> str:
        return f"ask-{self.id}"


class Call(Mailbox[Reply | Refused | ServerRequest | Json]):
    """Yields notifications and asks, and then a Reply or a Refused."""

    __slots__ = ("asked", "channel", "deadline", "id", "last_byte", "offered", "request")

    def __init__(self, channel: "Channel", seconds: float, request: Request | None) -> None:
        super().__init__()
        self.channel = channel
        self.id = next(channel.ids)
        self.deadline = time.monotonic() + seconds
        self.request = request  # None: the gateway's own.
        self.offered: Json = {}
        self.asked: list[ServerRequest] = []
        self.last_byte = 0

    @property
    def failed(self) -> bool:
        return bool(self.items) and isinstance(self.items[-1], Refused)

    def answer(self, ask: ServerRequest, reply: Reply) -> None:
        if ask in self.asked:
            self.asked.remove(ask)
            self.channel.respond(ask.id, reply)

    def awaits(self, key: str) -> bool:
        return not self.failed and any(ask.key == key for ask in self.asked)

    def withdraw(self, id: object) -> None:
        for ask in [ask for ask in self.asked if ask.id == id]:
            self.asked.remove(ask)
            with suppress(ValueError):
                self.items.remove(ask)

    def cancel(self) -> None:
        for ask in list(self.asked):
            self.answer(ask, Reply(error=backend_side.NO_ANSWER))
        if self.channel.calls.pop(self.id, None):
            self.channel.notify("notifications/cancelled", {"requestId": self.id})

    async def reply(self) -> Reply:
        """For the gateway's own requests, to which nothing else is routed."""
        item = await self.get()
        if isinstance(item, Refused):
            raise item
        assert isinstance(item, Reply)
        return item


class Channel:
    def __init__(
        self,
        backend: str,
        offered: Json,
        request_size: int,
        on_news: Callable[[str, Json, int], None],
        on_junk: Callable[[bytes], None],
    ) -> None:
        self.backend = backend
        self.offered = offered  # The most that this child may ask of any client.
        self.max_line = request_size + ENVELOPE_ROOM
        self._on_news = on_news
        self._on_junk = on_junk
        self.modern = True
        self.ids = itertools.count(1)
        self.calls: dict[int, Call] = {}
        self.writer = LineWriter()
        self.replies = 0  # Nothing else shows life: the timers of a wedged server still run.
        self.served = False
        self._roots_ask: ServerRequest | None = None

    def start(
        self,
        method: str,
        params: Json,
        seconds: float,
        request: Request | None = None,
        meta: Json | None = None,
    ) -> Call:
        call = Call(self, seconds, request)
        meta = self._stamp(call, meta or {})
        params = {**params, "_meta": meta} if meta else params
        line = encode({"jsonrpc": "2.0", "id": call.id, "method": method, "params": params})
        if len(line) > self.max_line:  # A longer line wedges some servers for good.
            raise Refused(Reason.TOO_LARGE, "The request is too large once it is re-encoded.")
        if self._backed_up:
            raise Refused(Reason.OVERLOADED, f"Backend {self.backend} is behind; try again soon.")
        self.writer.send(line)
        call.last_byte = self.writer.queued - 1
        self.calls[call.id] = call
        if self._roots_ask:
            waiting, self._roots_ask = self._roots_ask, None
            self._route_ask(waiting)
        return call

    def _stamp(self, call: Call, meta: Json) -> Json:
        if (request := call.request) is None:
            return backend_side.envelope({}) if self.modern else meta
        if "progressToken" in request.meta:
            meta["progressToken"] = call.id
        if request.capabilities and self.offered:
            call.offered = backend_side.relayed(request.capabilities, self.offered)
        if self.modern:
            # A shared child's log messages could not be told apart, so it is asked for none.
            level = request.log_level if self.offered else None
            meta |= backend_side.envelope(call.offered, level, request.meta.get(CLIENT_INFO_KEY))
        return meta

    @property
    def _backed_up(self) -> bool:
        return self.writer.queued - self.writer.written > BACKLOG_REQUESTS * self.max_line

    def notify(self, method: str, params: Json) -> None:
        self.writer.send(encode(notification(method, params)))

    def respond(self, id: RequestId, reply: Reply) -> None:
        if not self._backed_up:
            self.writer.send(encode(response(id, reply)))

    def listen(self, wanted: Json) -> int:
        """Open a stream of notifications, which has no reply to wait for. Returns its id."""
        call = self.start("subscriptions/listen", {"notifications": wanted}, 0)
        return self.calls.pop(call.id).id

    def receive(self, data: bytes) -> None:
        line = backend_side.parse_line(data)
        if line is None:
            self._on_junk(data)
            self._fail(backend_side.answered_id(data), "its reply was not valid JSON-RPC")
            return
        if line.method is None:
            self.replies += 1
            self._settle(line, len(data))
        elif line.id is None:
            self._route_notification(line.method, line.params or {}, len(data))
        elif line.method == "ping":
            self.respond(line.id, Reply(result={}))
        else:
            self._route_ask(
                ServerRequest(line.id, {"method": line.method, "params": line.params or {}})
            )

    def receive_oversized(self, ends: bytes) -> None:
        self._on_junk(b"(a line longer than limits.reply_size)")
        if call := self.calls.pop(backend_side.answered_id(ends) or 0, None):
            message = "The call ran, but its result is larger than this gateway allows."
            call.put(Refused(Reason.REPLY_TOO_LARGE, message))

    def _settle(self, line: backend_side.Line, size: int) -> None:
        if not isinstance(line.id, int) or (call := self.calls.get(line.id)) is None:
            return  # Late: the call was cancelled, or ran out of time.
        try:
            call.put(backend_side.as_reply(line, size))
        except (ValueError, RecursionError) as error:
            self._fail(line.id, f"its reply was unusable ({error})")
        else:
            del self.calls[line.id]
            self.served = self.served or call.request is not None

    def _route_notification(self, method: str, params: Json, size: int) -> None:
        if isinstance(params.get("_meta"), dict):
            params["_meta"].pop(SUBSCRIPTION_KEY, None)
        if method == "notifications/progress":
            token = params.get("progressToken")
            call = self.calls.get(token) if type(token) is int else None
            if call and call.request:
                call.offer(notification(method, params), size)
        elif method == "notifications/message" and (call := self._log_reader(params.get("level"))):
            call.offer(notification(method, params), size)
        elif method == "notifications/cancelled":
            for call in self.calls.values():
                call.withdraw(params.get("requestId"))
        else:
            self._on_news(method, params, size)

    def _log_reader(self, level: object) -> Call | None:
        """Nothing on stdio says which call a message is about; all are one identity's."""
        newest_first = reversed(self.calls.values()) if self.offered else ()
        return next(
            (c for c in newest_first if c.request and hears(c.request.log_level, level)), None
        )

    def _route_ask(self, ask: ServerRequest) -> None:
        askers = [
            call
            for call in reversed(self.calls.values())
            if call.request and call.request.method in backend_side.ASKING_METHODS
        ]
        able = [
            c
            for c in askers
            if backend_side.can_answer(c.offered, ask.body) and len(c.asked) < MAX_ASKS
        ]
        may_wait = "roots" in self.offered and not (askers or self._roots_ask)
        if able and not self.modern:
            call = min(able, key=lambda call: len(call.asked))
            call.asked.append(ask)
            call.put(ask)
        elif ask.body["method"] == "roots/list" and may_wait:
            self._roots_ask = ask  # Servers ask at start-up, when no call may be open yet.
        elif ask.body["method"] in backend_side.CAPABILITY_FOR:
            self.respond(
                ask.id, Reply(error=backend_side.unanswerable({ask.body["method"]}).as_error())
            )
        else:
            self.respond(
                ask.id, Reply(error={"code": METHOD_NOT_FOUND, "message": "No such method"})
            )

    def expire(self, now: float) -> bool:
        """End the calls that are past their deadline, and say whether there were any."""
        late = [call for call in self.calls.values() if call.deadline <= now]
        for call in late:
            call.cancel()
            call.put(self._unknown("it did not answer in time"))
        return bool(late)

    def close(self, why: str) -> None:
        calls, self.calls = self.calls, {}
        for call in calls.values():
            if call.last_byte > self.writer.written:
                message = f"Backend {self.backend} is not available; the call did not run."
                call.put(NeverSent(Reason.BACKEND_UNAVAILABLE, message, detail=why))
            else:
                call.put(self._unknown(why))

    def _fail(self, id: int | None, why: str) -> None:
        if call := self.calls.pop(id or 0, None):
            call.put(self._unknown(why))

    def _unknown(self, why: str) -> Refused:
        message = (
            f"Backend {self.backend} took the call, but {why}. It may or may not have run:"
            " check before repeating anything that changes something."
        )
        return Refused(Reason.OUTCOME_UNKNOWN, message, detail=why)
