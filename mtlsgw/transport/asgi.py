"""The ASGI side of the transport, which both versions of HTTP share.

An `AsgiCycle` is one request and its response. It replaces Hypercorn's `HTTPStream`. The protocol
puts the request's body into it, and the app calls its `receive` and `send`. Four flags hold its
state, and each only ever changes from False to True:

    received    the whole request has arrived
    delivered   the app has been given the whole request
    answered    the whole response has been written
    closed      the cycle is over: it completed, or one side ended it early

The app may answer before the request has arrived. If the client leaves, the app is not
cancelled: it is told through `scope["hangup"]`, and what it then sends is dropped.
"""

import abc
import functools
import logging
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from email.utils import formatdate
from typing import Any, cast
from urllib.parse import unquote

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.trio.task_group import _handle as run_app
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.utils import suppress_body

from mtlsgw.settings.model import Limits
from mtlsgw.transport.tasks import ChangeNotifier, TaskPool
from mtlsgw.transport.wire import TURN, Wire

AsgiApp = Callable[[Any, Any, Any], Awaitable[None]]
AsgiMessage = dict[str, Any]
Headers = Sequence[tuple[bytes, bytes]]

log = logging.getLogger(__name__)

GRACE = 1.0  # Seconds that a closing connection allows for a request that is already on its way.
LARGEST_HEAD = 64 * 1024  # Bytes in a request's line and headers.

# Many clients read no reply until they have sent their whole body, so after an early reply
# up to this many more bytes of it are read and discarded.
MOST_DISCARDED = 64 * 1024 * 1024

TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
)


class ServerState:
    """What all the connections of one server share: the app, the limits and the tasks."""

    def __init__(self, app: AsgiApp, limits: Callable[[], Limits], tasks: trio.Nursery) -> None:
        self.app = ASGIWrapper(app)
        self.limits = limits
        self.scratch = memoryview(bytearray(TURN // 2))  # Shared: each read is copied out at once.
        self.tasks = tasks
        self.pool = TaskPool(tasks)
        self.context = WorkerContext(max_requests=None)
        self.config = Config()
        self.config.errorlog = log


class ConnectionState:
    """What one connection shares with its protocol and its requests.

    `changed` is notified when a request starts or ends, and when the connection ends.
    """

    def __init__(
        self,
        shared: ServerState,
        wire: Wire,
        client: tuple[str, int],
        peer: object,
        end: Callable[[], None],
    ) -> None:
        self.shared, self.wire, self.peer = shared, wire, peer
        self.limits = shared.limits
        self.end = end  # Stops reading; what has been written is still sent.
        self.changed = ChangeNotifier()
        self.ended = False
        self.requests = 0
        self.last_active = trio.current_time()
        self.scope: dict[str, Any] = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "scheme": "https" if wire.tls else "http",
            "root_path": "",
            "client": client,
            "server": wire.socket.getsockname()[:2],
        }

    def protocol_arguments(self) -> tuple[Any, ...]:
        """The arguments of Hypercorn's `H2Protocol`. Apps run in our pool, so it gets no tasks."""
        shared, addresses = self.shared, (self.scope["client"], self.scope["server"])
        secure = self.wire.tls is not None
        return shared.app, shared.config, shared.context, None, {}, secure, *addresses, self._send

    def start_app(self, scope: Any, receive: Any, send: Any) -> None:
        """Run the app for one request. Hypercorn logs its exception, then calls `send(None)`."""
        shared, no_threads = self.shared, cast(Any, None)  # Only WSGI apps need the two.
        shared.pool.start(
            run_app, shared.app, shared.config, scope, receive, send, no_threads, no_threads
        )

    def run_callback(self, callback: Callable[[], object]) -> None:
        try:
            callback()
        except Exception:
            log.exception("a hang-up callback failed")

    async def _send(self, event: Event) -> None:
        if isinstance(event, RawData):
            self.wire.write(event.data)
            self.wire.flush()
        elif isinstance(event, Closed):
            self.end()


class Hangup:
    """`scope["hangup"]`: tells the app that the client left before the response was complete.

    `happened` becomes True, and `callback`, if the app has set one, is called once. Plain ASGI
    would need a second task per request, waiting in `receive`.
    """

    __slots__ = ("callback", "happened")

    def __init__(self) -> None:
        self.callback: Callable[[], object] | None = None
        self.happened = False


class AsgiCycle(abc.ABC):
    """One request and its response. A subclass supplies the framing of its version of HTTP.

    `receive` and `send` yield to other tasks only when they must wait.
    """

    def __init__(
        self, state: ConnectionState, version: str, method: str, target: bytes, headers: Headers
    ) -> None:
        path, _, query = target.partition(b"?")
        self.state = state
        self.hangup = Hangup()
        self.changed = ChangeNotifier()
        self.method = method
        self.scope: AsgiMessage = {
            **state.scope,
            "http_version": version,
            "method": method,
            "path": unquote(path.decode("ascii")),
            "raw_path": path,
            "query_string": query,
            "headers": headers,
            "state": {"peer": state.peer},
            "hangup": self.hangup,
        }
        self.unread: list[bytes] = []
        self.received = False
        self.delivered = False
        self.answered = False
        self.closed = False
        self._status = 0
        self._held_head: bytes | None = None

    @abc.abstractmethod
    def consumed(self, size: int) -> None:
        """Let the client send more, as the app has taken `size` bytes of the body."""

    @abc.abstractmethod
    def encode_head(self, status: int, headers: Headers, *, sized: bool) -> bytes:
        """Encode the status and headers. `sized` means that they include Content-Length."""

    @abc.abstractmethod
    def write_head(self, head: bytes, *, last: bool) -> None:
        """Buffer an encoded head. `last` means that no body follows."""

    @abc.abstractmethod
    async def write_body(self, body: bytes, *, last: bool) -> None:
        """Buffer a part of the body, waiting first if the client is not reading."""

    @abc.abstractmethod
    def complete(self) -> None:
        """Close the cycle, now that it is both received and answered."""

    @abc.abstractmethod
    def abort(self) -> None:
        """End the cycle early, so that the client cannot take a partial response for a whole."""

    @abc.abstractmethod
    def release(self) -> None:
        """Free whatever is held until the app returns."""

    def end_request(self) -> None:
        self.received = True
        self.changed.notify()
        if self.answered:
            self.complete()

    def close(self) -> None:
        self.closed = True
        self.state.last_active = trio.current_time()
        self.changed.notify()
        if not self.answered and not self.hangup.happened:
            self.hangup.happened = True
            if self.hangup.callback is not None:
                self.state.run_callback(self.hangup.callback)

    async def receive(self) -> AsgiMessage:
        if self.delivered:
            await self.changed.until(lambda: self.closed)
        elif not (self.unread or self.received):
            await self.wait_for_client(lambda: self.unread or self.received)
        if self.closed:
            return {"type": "http.disconnect"}
        body = b"".join(self.unread)
        self.unread.clear()
        self.delivered = self.received
        self.consumed(len(body))
        return {"type": "http.request", "body": body, "more_body": not self.received}

    async def send(self, message: AsgiMessage | None) -> None:
        """ASGI's `send`. None means that the app has returned."""
        if message is None:
            if not self.closed:
                await self._clean_up()
            self.release()
        elif self.closed and not self.answered:
            return
        elif message["type"] == "http.response.body" and self._status and not self.answered:
            await self._send_body(message.get("body", b""), not message.get("more_body"))
        elif message["type"] == "http.response.start" and not self._status:
            self._start(message["status"], list(message.get("headers", ())))
        else:
            raise RuntimeError(f"the app sent {message['type']} in the wrong order")

    async def wait_for_client(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()` is true, or abort after `limits.stalled_client`."""
        timeout = self.state.limits().stalled_client
        if not await self.changed.until(lambda: self.closed or condition(), timeout):
            self.abort()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        """Send a stream's head at once. Hold any other, so that it shares a write with its body."""
        names = dict(headers)
        sized = b"content-length" in names
        if b"date" not in names:
            headers.append(date_header(time.time() // 1))
        head = self.encode_head(status, headers, sized=sized)
        self._status = status
        if sized:
            self._held_head = head
        else:
            self.write_head(head, last=False)
            self.state.wire.flush_soon()

    async def _send_body(self, body: bytes, last: bool) -> None:
        if suppress_body(self.method, self._status):
            body = b""
        head, self._held_head = self._held_head, None
        if head is not None:
            self.write_head(head, last=last and not body)
        if body or (last and head is None):
            await self.write_body(body, last=last)
        if self.closed:
            return
        self.answered = last
        if last and self.received:
            self.complete()
        else:
            self.state.wire.flush_soon()

    async def _clean_up(self) -> None:
        """Finish after the app: answer 500 if it sent nothing, and discard the unread body."""
        if not self._status:
            self._start(500, [(b"content-length", b"0")])
            await self._send_body(b"", last=True)
        discarded = 0
        # One deadline for the whole body, or a refused client could stay by sending it slowly.
        with trio.move_on_after(self.state.limits().stalled_client):
            while self.answered and not self.closed and discarded <= MOST_DISCARDED:
                discarded += len((await self.receive()).get("body", b""))
        if not self.closed:
            self.abort()


@functools.lru_cache(maxsize=1)
def date_header(second: float) -> tuple[bytes, bytes]:
    """The Date header (RFC 9110, 6.6.1). Pass whole seconds, so that the cache is of use."""
    return b"date", formatdate(second, usegmt=True).encode()


def expects_continue(headers: Headers) -> bool:
    """Whether the client waits for a 100 response before it sends its body (RFC 9110, 10.1.1)."""
    listed = b",".join(value for name, value in headers if name == b"expect")
    return b"100-continue" in map(bytes.strip, listed.lower().split(b","))


def has_forbidden_byte(text: bytes) -> bool:
    """Whether a field value has NUL, LF or CR. On a long token, a regex is far slower."""
    return 0 in text or 10 in text or 13 in text


def check_response_field(name: bytes, value: bytes) -> bool:
    """Return whether to send the app's header. Raises ValueError if it is invalid.

    Hop-by-hop headers are dropped, as only the transport may set them (RFC 9110, 7.6.1).
    """
    if not TOKEN.fullmatch(name) or has_forbidden_byte(value):
        raise ValueError(f"the response header {name!r} has a character that HTTP forbids")
    return name.lower() not in HOP_BY_HOP
