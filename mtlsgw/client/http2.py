"""An HTTP/2 client connection that tells, for each failed request, whether it may have run.

A request fails with NeverRan only if the gateway said that it did not process it: by
REFUSED_STREAM, or by a GOAWAY with a lower last stream id (RFC 9113, 8.7). A notification stream
may also fail so, since reopening one is harmless. Every other failure is Interrupted.

`ClientConnection.run` has three tasks: one reads, one writes, and one sends pings. Other methods
only change h2's state and wake the writer.
"""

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

STREAM_WINDOW = 8 << 20  # Also the most that is buffered for a stream that nobody reads.
CONNECTION_WINDOW = 1 << 30  # So large that one slow stream cannot block the others.
PING_SECONDS = 15  # The connection is closed if nothing arrives between two pings.
LAST_STREAM_ID = 2**31 - 1
FIELD_OVERHEAD = 32  # RFC 9113, 6.5.2.


@dataclass(frozen=True, slots=True)
class HttpRequest:
    """A request to send. An `endless` one is a notification stream, which never ends by itself."""

    method: str
    path: str
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""
    endless: bool = False


class _Protocol(H2Connection):
    """h2's connection, changed so that it keeps working after a GOAWAY."""

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[events.Event]]:
        # h2 would refuse all later frames, but accepted streams may finish (RFC 9113, 6.8).
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class ClientStream:
    """One request and its response. Closing it before its end resets the stream."""

    def __init__(
        self, connection: "ClientConnection", stream_id: int, request: HttpRequest
    ) -> None:
        self.id = stream_id
        self.endless = request.endless
        self.unsent = memoryview(request.body)
        self.status = 0
        self.headers: dict[str, str] = {}
        self.chunks: deque[tuple[bytes, int]] = deque()  # Data, and its flow-controlled length.
        self.complete = False
        self._error: Exception | None = None
        self._connection = connection
        self._readers = trio.lowlevel.ParkingLot()

    async def wait_for_headers(self) -> None:
        while not self.status:
            await self._wait()

    async def receive(self) -> bytes:
        """Wait for more of the body, and return all that has arrived. Empty at its end."""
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
        """Make readers raise. Once a response has begun, `never_ran` is ignored."""
        kind = NeverRan if never_ran and not self.status else Interrupted
        self._error = self._error or kind(why)
        self.wake()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        await self._readers.park()


class ClientConnection:
    """One connection to the gateway. Call `handshake`, then keep `run` running in a task."""

    def __init__(self, wire: trio.abc.Stream, authority: str) -> None:
        self._wire = wire
        self._authority = authority
        self._streams: dict[int, ClientStream] = {}
        self._uploads: dict[int, ClientStream] = {}
        self._output = trio.Event()
        self._running = trio.CancelScope()
        self._last_read = time.time()  # Unlike trio's clock, this runs while a laptop sleeps.
        self._has_settings = False
        self.retired = False
        self._h2 = _Protocol(H2Configuration(header_encoding="latin-1"))
        self._h2.local_settings = Settings(
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
            }
        )

    async def handshake(self) -> None:
        """Send the preface, and wait for the gateway's SETTINGS.

        Under TLS 1.3, they are the first sign that the gateway accepted the client's certificate.
        """
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(CONNECTION_WINDOW)
        await self._wire.send_all(self._h2.data_to_send())
        while not self._has_settings:
            await self._read()

    async def run(self) -> None:
        """Serve the connection until it ends, then fail the streams that are still open."""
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
        """Whether it can take another request. Retires it if it is stale or out of stream ids."""
        stale = time.time() - self._last_read > 2 * PING_SECONDS
        if stale or self._h2.highest_outbound_stream_id >= LAST_STREAM_ID:
            self.retire()
        limit = self._h2.remote_settings.max_concurrent_streams
        return not self.retired and len(self._streams) < limit

    def open(self, request: HttpRequest) -> ClientStream:
        """Start a request. Check `has_room` first."""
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
        """Fail a request with oversized headers. The server would end the whole connection."""
        limit = self._h2.remote_settings.max_header_list_size
        size = sum(len(name) + len(value) + FIELD_OVERHEAD for name, value in headers)
        if limit and size > limit:
            message = f"the name and arguments that MCP repeats in headers are over {limit} bytes"
            raise Failure(Reason.TOO_LARGE, f"{message}; shorten them", Reason.TOO_LARGE.code)

    def retire(self) -> None:
        """Take no more requests, and close once those in flight have been answered.

        Endless streams fail at once, so that they are reopened on another connection.
        """
        self.retired = True
        for stream in self._streams.values():
            if stream.endless:
                stream.fail("its connection is being replaced", never_ran=True)
        self._output.set()

    def release(self, stream: ClientStream) -> None:
        """Drop a stream's buffered data, and return its flow-control credit to the gateway."""
        if stream.chunks:
            self._h2.acknowledge_received_data(sum(size for _, size in stream.chunks), stream.id)
            stream.chunks.clear()
            self._output.set()

    def forget(self, stream: ClientStream) -> None:
        """Remove a stream, and reset it if it had not finished."""
        del self._streams[stream.id]
        self.release(stream)
        if self._uploads.pop(stream.id, None) or not stream.complete:
            with suppress(ProtocolError):  # The gateway reset it first.
                self._h2.reset_stream(stream.id, ErrorCodes.CANCEL)
        self._output.set()

    async def _keep_writing(self) -> None:
        with suppress(trio.BrokenResourceError):  # The reading task reports the cause.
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
        read_before_ping = None
        await trio.sleep(PING_SECONDS)
        while self._last_read != read_before_ping:
            read_before_ping = self._last_read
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
        self._last_read = time.time()
        try:
            for event in self._h2.receive_data(bytes(data)):
                self._handle(event)
        except (ProtocolError, ValueError) as error:
            raise trio.BrokenResourceError(f"its HTTP/2 is broken: {error}") from None
        self._output.set()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.RemoteSettingsChanged):
            self._has_settings = True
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
