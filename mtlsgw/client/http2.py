"""One HTTP/2 connection that knows, of each failed request, whether it can have run."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings
from hyperframe.frame import Frame, GoAwayFrame

from mtlsgw.client.failures import Failure, Interrupted, NeverRan
from mtlsgw.protocol.refusals import Reason

STREAM_WINDOW = 8 << 20  # Also the most that is held for a stream that nobody reads.
CONNECTION_WINDOW = 1 << 30  # So large that one slow stream holds up no other.
PING_SECONDS = 15  # A gateway that has not answered one ping by the next is given up.
LAST_STREAM_ID = 2**31 - 1
FIELD_OVERHEAD = 32  # RFC 9113, 6.5.2.


@dataclass(frozen=True, slots=True)
class HttpRequest:
    method: str
    path: str
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    endless: bool = False  # A stream of notifications, which must not hold an old connection open.


class _Protocol(H2Connection):
    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        # h2 would refuse all later frames, but accepted streams may finish (RFC 9113, 6.8).
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class ClientStream:
    """One request and its response. Closing it early resets it."""

    def __init__(
        self, connection: "ClientConnection", stream_id: int, request: HttpRequest
    ) -> None:
        self.id = stream_id
        self.endless = request.endless
        self.unsent = memoryview(request.body)
        self.status = 0
        self.headers: dict[str, str] = {}
        self.chunks: deque[tuple[bytes, int]] = deque()  # Each with what it took of the window.
        self.complete = False
        self._error: Exception | None = None
        self._connection = connection
        self._readers = trio.lowlevel.ParkingLot()

    async def wait_for_headers(self) -> None:
        while not self.status:
            await self._wait()

    async def receive(self) -> bytes:
        """What has arrived of the body; empty at its end."""
        while not self.chunks and not self.complete:
            await self._wait()
        data = b"".join(chunk for chunk, _ in self.chunks)
        self._connection.release(self)
        return data

    def close(self) -> None:
        self._connection.forget(self)

    def wake(self) -> None:
        self._readers.unpark_all()

    def fail(self, why: str, *, never_ran: bool = False) -> None:
        kind = NeverRan if never_ran and not self.status else Interrupted
        self._error = self._error or kind(why)
        self.wake()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        await self._readers.park()


class ClientConnection:
    def __init__(self, wire: trio.abc.Stream, authority: str) -> None:
        self._wire = wire
        self._authority = authority
        self._streams: dict[int, ClientStream] = {}
        self._uploads: dict[int, ClientStream] = {}
        self._output = trio.Event()
        self._running = trio.CancelScope()
        self._heard = time.time()  # Unlike trio's clock, this one runs while a laptop sleeps.
        self._greeted = False
        self.retired = False
        self._h2 = _Protocol(H2Configuration(header_encoding="latin-1"))
        self._h2.local_settings = Settings(
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            }
        )

    async def greet(self) -> None:
        """Wait for the gateway's settings: under TLS 1.3, the first sign that it let us in."""
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(CONNECTION_WINDOW)
        await self._wire.send_all(self._h2.data_to_send())
        while not self._greeted:
            await self._read()

    async def run(self) -> None:
        why = "the connection was closed"
        try:
            with self._running:
                async with trio.open_nursery() as tasks:
                    tasks.start_soon(self._keep_writing)
                    tasks.start_soon(self._keep_alive)
                    why = await self._keep_reading()
                    tasks.cancel_scope.cancel()
        finally:
            self.retired = True
            for stream in self._streams.values():
                stream.fail(why)
            await trio.aclose_forcefully(self._wire)

    def has_room(self) -> bool:
        asleep = time.time() - self._heard > 2 * PING_SECONDS
        if asleep or self._h2.highest_outbound_stream_id >= LAST_STREAM_ID:
            self.retire()
        limit = self._h2.remote_settings.max_concurrent_streams
        return not self.retired and len(self._streams) < limit

    def open(self, request: HttpRequest) -> ClientStream:
        stream = ClientStream(self, self._h2.get_next_available_stream_id(), request)
        headers = [
            (":method", request.method),
            (":scheme", "https"),
            (":authority", self._authority),
            (":path", request.path),
            *request.headers.items(),
        ]
        if request.body:
            headers.append(("content-length", str(len(request.body))))
        self._check_size(headers)
        self._h2.send_headers(stream.id, headers, end_stream=not request.body)
        self._streams[stream.id] = stream
        if request.body:
            self._uploads[stream.id] = stream
        self._output.set()
        return stream

    def _check_size(self, headers: list[tuple[str, str]]) -> None:
        """For headers over its limit a server ends the connection, and every call on it."""
        limit = self._h2.remote_settings.max_header_list_size
        if (
            limit
            and sum(len(name) + len(value) + FIELD_OVERHEAD for name, value in headers) > limit
        ):
            message = f"the name and arguments that MCP repeats in headers are over {limit} bytes"
            raise Failure(Reason.TOO_LARGE, f"{message}; shorten them", Reason.TOO_LARGE.code)

    def retire(self) -> None:
        """Take no more requests, and close once those in flight have been answered."""
        self.retired = True
        for stream in self._streams.values():
            if stream.endless:
                stream.fail("its connection is being replaced", never_ran=True)
        self._output.set()

    def release(self, stream: ClientStream) -> None:
        """Let the gateway send as much again as this stream had waiting."""
        if stream.chunks:
            self._h2.acknowledge_received_data(sum(size for _, size in stream.chunks), stream.id)
            stream.chunks.clear()
            self._output.set()

    def forget(self, stream: ClientStream) -> None:
        del self._streams[stream.id]
        self.release(stream)
        if self._uploads.pop(stream.id, None) or not stream.complete:
            with suppress(ProtocolError):  # The gateway reset it first.
                self._h2.reset_stream(stream.id, ErrorCodes.CANCEL)
        self._output.set()

    async def _keep_writing(self) -> None:
        with suppress(trio.BrokenResourceError):  # The reader finds out why.
            while True:
                for stream in list(self._uploads.values()):
                    self._upload_a_frame(stream)
                if data := self._h2.data_to_send():
                    await self._wire.send_all(data)
                elif self.retired and not self._streams:
                    self._running.cancel()
                    return
                else:
                    self._output = trio.Event()
                    await self._output.wait()

    def _upload_a_frame(self, stream: ClientStream) -> None:
        try:
            window = self._h2.local_flow_control_window(stream.id)
            if (size := min(window, self._h2.max_outbound_frame_size)) > 0:
                frame, stream.unsent = stream.unsent[:size], stream.unsent[size:]
                self._h2.send_data(stream.id, bytes(frame), end_stream=not stream.unsent)
        except ProtocolError:  # The gateway reset it.
            stream.unsent = stream.unsent[:0]
        if not stream.unsent:
            del self._uploads[stream.id]

    async def _keep_alive(self) -> None:
        heard_before_ping = None
        await trio.sleep(PING_SECONDS)
        while self._heard != heard_before_ping:
            heard_before_ping = self._heard
            with suppress(ProtocolError):
                self._h2.ping(bytes(8))
            self._output.set()
            await trio.sleep(PING_SECONDS)
        for stream in self._streams.values():
            stream.fail("the gateway fell silent")
        self._running.cancel()

    async def _keep_reading(self) -> str:
        try:
            while True:
                await self._read()
        except trio.BrokenResourceError as error:
            return str(error.__cause__ or error)

    async def _read(self) -> None:
        data = await self._wire.receive_some()
        if not data:
            raise trio.BrokenResourceError("the connection was closed")
        self._heard = time.time()
        try:
            for event in self._h2.receive_data(bytes(data)):
                self._handle(event)
        except (ProtocolError, ValueError) as error:
            raise trio.BrokenResourceError(f"its HTTP/2 is broken: {error}") from None
        self._output.set()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.RemoteSettingsChanged):
            self._greeted = True
        elif isinstance(event, events.ConnectionTerminated):
            for later in self._streams.values():
                if later.id > (event.last_stream_id or 0):
                    later.fail("it is shutting down", never_ran=True)
            self.retire()
        elif stream := self._streams.get(getattr(event, "stream_id", 0)):
            self._update(stream, event)
            stream.wake()

    def _update(self, stream: ClientStream, event: events.Event) -> None:
        match event:
            case events.ResponseReceived():
                stream.headers = {str(name): str(value) for name, value in event.headers}
                stream.status = int(stream.headers[":status"])
            case events.DataReceived() if event.data:
                stream.chunks.append((event.data, event.flow_controlled_length))
            case events.StreamEnded():
                stream.complete = True
            case events.StreamReset():
                refused = event.error_code == ErrorCodes.REFUSED_STREAM
                stream.fail("the gateway reset the stream", never_ran=refused)
                if refused:
                    self.retire()
