"""HTTP/1.1 (RFC 9112), parsed by llhttp, which costs a tenth as much as h11.

Pipelined requests wait in a queue, and the app runs for one at a time, so responses keep their
order. After a parse error, the complete requests before it are answered; then the error is sent
and the connection closes.
"""

import functools
import time
from collections import deque
from http.client import responses

import httptools
from hypercorn.events import Event, RawData
from hypercorn.utils import suppress_body

from mtlsgw.transport import asgi
from mtlsgw.transport.asgi import GRACE, LARGEST_HEAD, AsgiCycle, ConnectionState, Headers
from mtlsgw.transport.wire import TURN

MOST_PIPELINED = 64


class BadRequest(Exception):
    """Raised in a parser callback to refuse the request with `status` and close the connection."""

    def __init__(self, status: int = 400) -> None:
        self.status = status


class Http1Protocol:
    """The HTTP/1.1 side of one connection. The `on_` methods are the parser's callbacks."""

    def __init__(self, state: ConnectionState) -> None:
        self.state = state
        self.parser = httptools.HttpRequestParser(self)
        self.queue: deque[Http1Cycle] = deque()  # The first is being answered.
        self.closing = False  # The last response in the queue will say `connection: close`.
        self.unread = 0  # Bytes of request bodies that the app has not yet taken.
        self._arriving: Http1Cycle | None = None
        self._in_head = self._timing_head = False
        self._target = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._overhead = 0  # Bytes fed since the last head or body part. They are all in memory.
        self._failure: int | None = None

    @property
    def idle(self) -> bool:
        return not (self.queue or self._in_head)

    @property
    def full(self) -> bool:
        """Whether to stop reading until the app has caught up."""
        return self.unread >= TURN or len(self.queue) > 1

    async def initiate(self) -> None:
        """Nothing to send: in HTTP/1.1 the client speaks first."""

    async def handle(self, event: Event) -> None:
        if not isinstance(event, RawData):
            while self.queue:
                self.queue.popleft().close()
        elif self._failure is None:
            self._parse(event.data)

    async def drain(self) -> None:
        """Close after the next response, or after `GRACE` if the connection stays idle."""
        state, until = self.state, self.state.changed.until
        self.closing = True
        while not state.ended:
            await until(lambda: self.idle or state.ended)
            requests = state.requests
            await until(lambda: state.ended, GRACE)
            if self.idle and state.requests == requests:
                state.end()

    def on_message_begin(self) -> None:
        self._in_head = True

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._arriving is None:  # Else it is a trailer.
            self._headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        target, headers, parser = self._target, self._headers, self.parser
        if self._overhead > LARGEST_HEAD and _size(target, headers) > LARGEST_HEAD:
            raise BadRequest(431)
        if len(self.queue) >= MOST_PIPELINED:
            raise BadRequest(429)
        self._target, self._headers, self._overhead, self._in_head = b"", [], 0, False
        version, fields = parser.get_http_version(), dict(headers)
        _check_head(version, headers, fields, upgrade=parser.should_upgrade())
        if not target.startswith(b"/") and target != b"*":
            url = httptools.parse_url(target)
            target = (url.path or b"/") + b"?" + (url.query or b"")
        cycle = self._arriving = Http1Cycle(self, version, target, headers)
        cycle.expects_continue = b"expect" in fields and asgi.expects_continue(headers)
        self.state.requests += 1
        self.queue.append(cycle)
        if len(self.queue) == 1:
            cycle.begin()

    def on_body(self, part: bytes) -> None:
        assert self._arriving is not None
        self._overhead = 0
        self.unread += len(part)
        self._arriving.unread.append(part)
        self._arriving.changed.notify()

    def on_message_complete(self) -> None:
        cycle, self._arriving = self._arriving, None
        assert cycle is not None
        cycle.end_request()

    def advance(self) -> None:
        """Remove the finished request from the queue, then start the next one or close."""
        done = self.queue.popleft()
        self.state.wire.flush()
        self.state.changed.notify()
        if not done.keep_alive:
            self.state.end()
        elif self.queue:
            self.queue[0].begin()
        elif self._failure is not None:
            self._fail(self._failure)

    def _parse(self, data: bytes) -> None:
        self._overhead += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._fail(400)  # We never upgrade. The request is answered, then we close.
        except httptools.HttpParserError as error:
            self._fail(getattr(error.__context__, "status", 400))
        else:
            if self._overhead > LARGEST_HEAD:
                self._fail(431)
            elif self._in_head and not self._timing_head:
                self._timing_head = True
                self.state.shared.pool.start(self._time_head)

    async def _time_head(self) -> None:
        """Answer 408 if a request's head takes too long. Runs only if one arrives in pieces."""
        state = self.state
        while self._in_head and self._failure is None and not state.ended:
            if not await self._next_request(state.requests) and not self.full:
                self._fail(408)
        self._timing_head = False

    async def _next_request(self, seen: int) -> bool:
        state = self.state
        timeout = state.limits().stalled_client
        return await state.changed.until(lambda: state.requests > seen or state.ended, timeout)

    def _fail(self, status: int) -> None:
        """Stop parsing. Send `status` and close, once earlier requests have been answered."""
        self._failure = status
        broken, self._arriving = self._arriving, None
        if broken is not None and broken in self.queue:
            self.queue.pop().close()
        if not self.queue:
            if broken is None or not broken.head_written:
                head = _status_line(status) + b"content-length: 0\r\nconnection: close\r\n"
                date = _field_line(*asgi.date_header(time.time() // 1))
                self.state.wire.write(head + date + b"\r\n")
            self.state.end()


class Http1Cycle(AsgiCycle):
    """One HTTP/1.1 request. A response of unknown length is sent in chunks."""

    def __init__(
        self, protocol: Http1Protocol, version: str, target: bytes, headers: Headers
    ) -> None:
        parser = protocol.parser
        super().__init__(protocol.state, version, parser.get_method().decode(), target, headers)
        self.protocol = protocol
        self.keep_alive = version == "1.1" and parser.should_keep_alive()
        self.keep_alive &= not parser.should_upgrade()
        self.expects_continue = False
        self.head_written = False
        self._may_chunk = version == "1.1"
        self._chunked = False

    def begin(self) -> None:
        if self.expects_continue and self._may_chunk:
            self.state.wire.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.state.wire.flush()
        self.state.start_app(self.scope, self.receive, self.send)

    def consumed(self, size: int) -> None:
        self.protocol.unread -= size
        self.state.changed.notify()

    def encode_head(self, status: int, headers: Headers, *, sized: bool) -> bytes:
        head = _status_line(status) + b"".join([_field_line(n, v) for n, v in headers])
        self._chunked = self._may_chunk and not sized and not suppress_body(self.method, status)
        return head + b"transfer-encoding: chunked\r\n" if self._chunked else head

    def write_head(self, head: bytes, *, last: bool) -> None:
        if self.protocol.closing and len(self.protocol.queue) == 1:
            self.keep_alive = False
        end = b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n"
        self.state.wire.write(head + end)
        self.head_written = True

    async def write_body(self, body: bytes, *, last: bool) -> None:
        wire = self.state.wire
        if self._chunked and body:
            wire.write(b"%x\r\n" % len(body))
        if wire.held + len(body) <= TURN:
            wire.write(body)
        else:
            await self._write_in_turns(memoryview(body))
        if self._chunked:
            wire.write((b"\r\n" if body else b"") + (b"0\r\n\r\n" if last else b""))

    def complete(self) -> None:
        self.close()
        if self.unread:
            self.consumed(sum(map(len, self.unread)))
        self.protocol.advance()

    def abort(self) -> None:
        self.close()
        self.state.end()

    def release(self) -> None:
        pass

    async def _write_in_turns(self, body: memoryview) -> None:
        wire = self.state.wire
        for start in range(0, len(body), TURN):
            if start or wire.held >= TURN:
                await wire.make_room()
            if self.closed:
                return
            part = body[start : start + TURN]
            # A view would keep the whole body alive after we return.
            wire.write(part if start + TURN < len(body) else bytes(part))


def _check_head(
    version: str, headers: Headers, fields: dict[bytes, bytes], *, upgrade: bool
) -> None:
    """Make the checks of RFC 9112 (3.2 and 6.1) that llhttp does not. Raises BadRequest."""
    if version not in ("1.1", "1.0"):
        raise BadRequest(505)
    if version == "1.1" and b"host" not in fields:
        raise BadRequest
    if len(fields) < len(headers) and sum(name == b"host" for name, _ in headers) > 1:
        raise BadRequest
    coding = fields.get(b"transfer-encoding")
    if coding is not None and (coding.lower() != b"chunked" or version != "1.1"):
        raise BadRequest(501)
    if upgrade and (coding or int(fields.get(b"content-length", 0))):
        raise BadRequest  # llhttp would treat the body as data of the new protocol.


def _size(target: bytes, headers: Headers) -> int:
    return len(target) + sum(len(name) + len(value) + 4 for name, value in headers)


@functools.cache
def _status_line(status: int) -> bytes:
    return f"HTTP/1.1 {status:d} {responses.get(status, '')}\r\n".encode()


@functools.lru_cache(maxsize=256)
def _field_line(name: bytes, value: bytes) -> bytes:
    return b"%b: %b\r\n" % (name, value) if asgi.check_response_field(name, value) else b""
