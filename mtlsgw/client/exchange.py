"""Posts one MCP message to the gateway, and reads the response.

The response is one JSON document, or a stream of server-sent events in which notifications and
server requests come before the answer.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import trio

from mtlsgw.client.failures import Failure, Interrupted, unexpected_answer
from mtlsgw.client.http2 import ClientStream, HttpRequest
from mtlsgw.client.messages import Incoming, Outgoing, encode
from mtlsgw.client.pool import ConnectionPool
from mtlsgw.client.target import MCP_PATH
from mtlsgw.protocol.refusals import Reason

MAX_MESSAGE_BYTES = 256 << 20  # Well above what a gateway takes from a backend by default.
POST_HEADERS = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
LAST_FRAME_SECONDS = 1  # How long to wait for a stream's end, once the answer has come.

# Receives the notifications and server requests that come before the answer.
Deliver = Callable[[Incoming], Awaitable[None]]


async def ignore(message: Incoming) -> None:
    """A `Deliver` that discards the message."""


@dataclass(frozen=True, slots=True)
class GatewayReply:
    """An HTTP response. `answer` is the JSON-RPC response in it, if there was one."""

    status: int
    headers: dict[str, str]
    answer: Incoming | None


async def post(
    pool: ConnectionPool, message: Outgoing, headers: dict[str, str], deliver: Deliver
) -> GatewayReply:
    """Post a message, and pass whatever precedes its answer to `deliver`. Raises Failure."""
    endless = message.method == "subscriptions/listen"
    request = HttpRequest("POST", MCP_PATH, POST_HEADERS | headers, message.raw, endless)
    async with pool.send(request) as stream:
        answer = await read_answer(stream, deliver)
        if answer is None and message.request_id is not None and not 300 <= stream.status < 500:
            raise Interrupted(f"its response (HTTP {stream.status}) ended without one")
    if answer and answer.error and answer.id != message.request_id:
        # A refusal made before the body was read has no id. Add it, or the MCP client would wait.
        answer = Incoming(encode(id=message.request_id, error=answer.error))
    return GatewayReply(stream.status, stream.headers, answer)


async def read_answer(stream: ClientStream, deliver: Deliver) -> Incoming | None:
    """Read up to the first JSON-RPC response. None if the body ends without one."""
    has_events = stream.headers.get("content-type", "").startswith("text/event-stream")
    parser = EventParser()
    while data := await (stream.receive() if has_events else read_body(stream)):
        for document in parser.feed(data) if has_events else [data]:
            try:
                message = Incoming(document)
            except (ValueError, RecursionError):
                continue
            if message.method is None:
                await _await_end(stream)
                return message
            await deliver(message)
    return None


def require_answer(pool: ConnectionPool, reply: GatewayReply) -> Incoming:
    """The reply's JSON-RPC response. Raises Failure if it has none."""
    if reply.answer is None:
        raise unexpected_answer(pool.address, reply.status)
    return reply.answer


async def _await_end(stream: ClientStream) -> None:
    """Wait briefly for the stream's end. Closing it earlier would tell the gateway to cancel."""
    if not stream.complete:
        with trio.move_on_after(LAST_FRAME_SECONDS), suppress(Interrupted, Failure):
            await read_body(stream)


# Reading a response's body


class EventParser:
    """Parses server-sent events from chunks that may be cut anywhere. Takes linear time."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that this chunk completes."""
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for piece in chunk.splitlines(keepends=True):
            self._line += piece.rstrip(b"\r\n")
            _check_size(self._size + len(self._line))
            if piece.endswith((b"\r", b"\n")) and (event := self._end_line()):
                events.append(event)
        return events

    def _end_line(self) -> bytes | None:
        line, self._line = self._line, bytearray()
        if line.startswith(b"data:"):
            self._data.append(bytes(line[5:]).removeprefix(b" "))
            self._size += len(line)
        elif not line:
            data, self._data, self._size = self._data, [], 0
            return b"\n".join(data)
        return None


async def read_body(stream: ClientStream) -> bytes:
    """The rest of a response's body. Raises Failure if it is too large."""
    chunks, size = [], 0
    while chunk := await stream.receive():
        chunks.append(chunk)
        _check_size(size := size + len(chunk))
    return b"".join(chunks)


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        message = f"the answer is over {MAX_MESSAGE_BYTES >> 20} MiB; ask for less at a time"
        raise Failure(Reason.REPLY_TOO_LARGE, message)
