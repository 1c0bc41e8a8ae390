"""HTTP/2 (RFC 9113): Hypercorn's `H2Protocol`, with our own streams.

Hypercorn's `handle` still feeds h2 and acts on the events of the connection. Frames of a stream
come to the `_on_` methods here. There is no priority tree and no sending task: each app's task
writes its own frames, and a large response yields to the others after every `TURN` bytes.

A stream's state (RFC 9113, 5.1) is kept as follows:

    idle                    its id is above `_highest`
    open                    it is in `streams`
    half-closed (remote)    it is in `streams`, and `received`
    half-closed (local)     it is in `streams`, and `answered`
    closed                  any other id; `_resets` has those that a reset closed recently

`_refuse` ends one stream. Raising ProtocolError makes h2 send GOAWAY, and ends the connection.

Flow control (RFC 9113, 6.9): the client gets credit for a request's body only as the app takes it.
A response waits for the client's credit, so it is never buffered without limit.
"""

from typing import Any

from h2.errors import ErrorCodes
from h2.exceptions import FlowControlError, ProtocolError, StreamClosedError
from hypercorn.protocol.h2 import H2Protocol
from hyperframe.frame import (
    DataFrame,
    Frame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from mtlsgw.transport import http2_frames as frames
from mtlsgw.transport.asgi import GRACE, AsgiCycle, ConnectionState, Headers
from mtlsgw.transport.http2_frames import STREAM_WINDOW, FrameLayer, MalformedRequest
from mtlsgw.transport.wire import TURN

FEWEST_STREAMS = 128
TINY_DATA = 64  # A DATA frame with fewer bytes than this is mostly overhead.
REMEMBERED_RESETS = 64
DRAIN_PING = b"draining"
SAFE_FRAME = 16 * 1024  # Every client takes frames of this size.


class Http2Protocol(H2Protocol):
    """The HTTP/2 side of one connection."""

    connection: FrameLayer
    streams: dict[int, Any]
    full = False  # Flow control holds the client back, so reading never has to stop.

    def __init__(self, state: ConnectionState) -> None:
        super().__init__(*state.protocol_arguments())
        del self.priority
        self.state = state
        self.most_streams = max(FEWEST_STREAMS, state.limits().in_flight)
        self.connection = FrameLayer(
            {
                HeadersFrame: self._on_headers,
                DataFrame: self._on_data,
                RstStreamFrame: self._on_reset,
                WindowUpdateFrame: self._on_window_update,
                SettingsFrame: self._on_settings,
                PingFrame: self._on_ping,
                GoAwayFrame: self._on_goaway,
            },
            self.most_streams,
        )
        self.running: set[int] = set()  # Streams whose app still runs, even after a reset.
        self.initial_window = frames.DEFAULT_WINDOW
        self.table_update = frames.NO_DYNAMIC_TABLE  # Goes before the first response's headers.
        self._window = frames.CONNECTION_WINDOW
        self._owed = 0  # Credit that is not yet sent in a WINDOW_UPDATE.
        self._highest = -1  # So that stream 1, like each later one, is 2 above it.
        self._skipped = 0  # The highest id that the client passed over without using it.
        self._resets: dict[int, bool] = {}  # For each stream, whether we sent the reset.
        self._forgotten = 0  # The highest id that has been dropped from `_resets`.
        self._last_stream = frames.LAST_STREAM  # Later streams are refused. A drain lowers it.
        self._drain_acknowledged = False

    @property
    def idle(self) -> bool:
        return not self.streams

    async def initiate(self, headers: object = None, settings: object = None) -> None:
        self.connection.initiate_connection()
        self.connection.increment_flow_control_window(self._window - frames.DEFAULT_WINDOW)
        await self._flush()

    async def drain(self) -> None:
        """Close without losing a request (RFC 9113, 6.8).

        Send a first GOAWAY as a warning, and a PING. Once that is acknowledged, every request sent
        before the warning has arrived, so a second GOAWAY can name the last stream.
        """
        state, until = self.state, self.state.changed.until
        # Clients built on h2 drop their open calls at any GOAWAY. So wait until no stream is
        # open, unless the client keeps starting new ones.
        await until(lambda: state.requests or self.closed, GRACE)
        requests = state.requests
        await until(lambda: self.idle or state.requests > requests)
        await until(lambda: self.idle, GRACE)
        # Written directly, since h2 refuses all frames after it has sent a GOAWAY.
        warning = GoAwayFrame(last_stream_id=frames.LAST_STREAM)
        self.write(warning, PingFrame(opaque_data=DRAIN_PING))
        await until(lambda: self._drain_acknowledged or self.closed, GRACE)
        self._last_stream = max(self._highest, 0)
        self.write(GoAwayFrame(last_stream_id=self._last_stream))
        await until(lambda: self.idle)
        state.end()

    def write(self, *outgoing: Frame) -> None:
        if not self.closed:
            for frame in outgoing:
                self.state.wire.write(frame.serialize())
            self.state.wire.flush_soon()

    def credit(self, size: int) -> None:
        """Give `size` bytes back to the connection's window. Updates are sent in batches."""
        self._owed += size
        if self._owed >= STREAM_WINDOW:
            self.write(WindowUpdateFrame(0, self._owed))
            self._window, self._owed = self._window + self._owed, 0

    def remove(self, stream: "Http2Cycle") -> None:
        """Close a stream, and return the credit for any of its body that was not read."""
        del self.streams[stream.id]
        if stream.unread:
            self.credit(sum(map(len, stream.unread)))
            stream.unread.clear()
        stream.close()
        self.state.changed.notify()

    def reset(self, stream_id: int, code: ErrorCodes) -> None:
        self.write(RstStreamFrame(stream_id, code))
        self._remember_reset(stream_id, ours=True)
        if stream_id in self.streams:
            self.remove(self.streams[stream_id])

    def _remember_reset(self, stream_id: int, *, ours: bool) -> None:
        self._resets[stream_id] = ours
        if len(self._resets) > REMEMBERED_RESETS:
            oldest = next(iter(self._resets))
            del self._resets[oldest]
            self._forgotten = max(self._forgotten, oldest)

    async def _close_stream(self, stream_id: int) -> None:
        self.remove(self.streams[stream_id])

    async def _priority_updated(self, event: object) -> None:
        """Ignore priorities, which RFC 9113 (5.3.2) deprecates."""

    async def _window_updated(self, stream_id: int | None) -> None:
        for stream in self.streams.values():
            stream.changed.notify()

    def _on_headers(self, frame: HeadersFrame) -> None:
        stream_id, ended = frame.stream_id, "END_STREAM" in frame.flags
        decoded = self.connection.decode(frame.data)  # Even if refused: it changes HPACK's table.
        if stream_id % 2 == 0:
            raise ProtocolError("a client's streams have odd numbers")
        if frame.depends_on == stream_id:
            raise ProtocolError("a stream cannot depend on itself")  # RFC 7540, 5.3.1.
        if stream_id <= self._highest:
            self._on_trailers(frame, decoded, ended)
            return
        if stream_id > self._highest + 2:
            self._skipped = stream_id - 2
        self._highest = stream_id
        if stream_id > self._last_stream:
            self._refuse(stream_id, ErrorCodes.REFUSED_STREAM)
            return
        self.connection.highest_inbound_stream_id = stream_id
        if len(self.streams) >= self.most_streams or len(self.running) >= 2 * self.most_streams:
            self._refuse(stream_id, ErrorCodes.REFUSED_STREAM)
            return
        try:
            method, target, headers, length, expects_continue = frames.read_request(decoded)
            stream = Http2Cycle(self, stream_id, method, target, headers, length)
            self._open(stream, ended, expects_continue)
        except MalformedRequest:
            self._refuse(stream_id, ErrorCodes.PROTOCOL_ERROR)

    def _open(self, stream: "Http2Cycle", ended: bool, expects_continue: bool) -> None:
        if ended:
            stream.take(b"", ended=True)
        elif expects_continue:
            stream.write_head(frames.encode_response(100, ()), last=False)
            self.state.wire.flush_soon()
        self.streams[stream.id] = stream
        self.running.add(stream.id)
        self.state.requests += 1
        self.state.changed.notify()
        self.state.start_app(stream.scope, stream.receive, stream.send)

    def _on_trailers(self, frame: HeadersFrame, decoded: list[Any], ended: bool) -> None:
        """Handle HEADERS that open no stream. Only trailers that end an open request are valid."""
        stream = self.streams.get(frame.stream_id)
        if stream is None:
            self.connection.budget.spend()
            self._on_closed_stream(frame)
        elif stream.received:
            self._refuse(stream.id, ErrorCodes.STREAM_CLOSED)
        elif ended and frames.are_valid_trailers(decoded):
            self._deliver(stream, b"", 0, ended=True)
        else:
            self._refuse(stream.id, ErrorCodes.PROTOCOL_ERROR)

    def _on_closed_stream(self, frame: HeadersFrame | DataFrame) -> None:
        """Answer HEADERS or DATA on a closed stream (RFC 9113, 5.1, 5.1.1 and 6.1).

        If we reset the stream, the client may have sent the frame before it knew, so the frame is
        dropped. The same is assumed of any stream so old that we no longer know how it closed.
        """
        stream_id = frame.stream_id
        if self._resets.get(stream_id, stream_id <= self._forgotten):
            return
        if isinstance(frame, DataFrame) or stream_id in self._resets:
            self._refuse(stream_id, ErrorCodes.STREAM_CLOSED)
        elif stream_id <= self._skipped:
            raise ProtocolError("a new stream's id must be above all earlier ones")
        else:
            raise StreamClosedError(stream_id)

    def _on_data(self, frame: DataFrame) -> None:
        data, size, ended = frame.data, frame.body_len, "END_STREAM" in frame.flags
        self._window -= size
        if self._window < 0:
            raise FlowControlError("more data than the connection's window")
        stream = self.streams.get(frame.stream_id)
        if len(data) < TINY_DATA and (stream is None or not ended):
            self.connection.budget.spend(0.1 if data else 1)
        if stream is None:
            self._require_known(frame)
            self.credit(size)
            self._on_closed_stream(frame)
        else:
            self._deliver(stream, data, size, ended=ended)

    def _deliver(self, stream: "Http2Cycle", data: bytes, size: int, *, ended: bool) -> None:
        """Add `data` to a request's body. `size` also counts the frame's padding."""
        stream.inbound_window -= size
        if stream.received:
            code = ErrorCodes.STREAM_CLOSED
        elif stream.inbound_window < 0:
            code = ErrorCodes.FLOW_CONTROL_ERROR
        else:
            try:
                stream.take(data, ended=ended)
            except MalformedRequest:
                code = ErrorCodes.PROTOCOL_ERROR
            else:
                if size > len(data):
                    stream.consumed(size - len(data))  # Padding.
                return
        self.credit(size)
        self._refuse(stream.id, code)

    def _on_reset(self, frame: RstStreamFrame) -> None:
        self._require_known(frame)
        self.connection.budget.spend()
        if stream := self.streams.get(frame.stream_id):
            self._remember_reset(stream.id, ours=False)
            self.remove(stream)

    def _on_window_update(self, frame: WindowUpdateFrame) -> bool:
        if frame.stream_id == 0:
            return True
        self._require_known(frame)
        self.connection.budget.spend()
        if stream := self.streams.get(frame.stream_id):
            stream.outbound_credit += frame.window_increment
            stream.changed.notify()
            if self.initial_window + stream.outbound_credit > frames.LARGEST_WINDOW:
                self.reset(stream.id, ErrorCodes.FLOW_CONTROL_ERROR)
        return False

    def _on_settings(self, frame: SettingsFrame) -> bool:
        """A new initial window also moves the window of each open stream (RFC 9113, 6.9.2)."""
        if (size := frame.settings.get(SettingsFrame.INITIAL_WINDOW_SIZE)) is not None:
            self.initial_window = size
            if any(size + s.outbound_credit > frames.LARGEST_WINDOW for s in self.streams.values()):
                raise FlowControlError("a stream's window would be too large")
        return True

    def _on_ping(self, frame: PingFrame) -> bool:
        if "ACK" in frame.flags and frame.opaque_data == DRAIN_PING:
            self._drain_acknowledged = True
            self.state.changed.notify()
        return True

    def _on_goaway(self, frame: GoAwayFrame) -> bool:
        """After a GOAWAY with no error, go on answering open requests. h2 would stop."""
        self.connection.budget.spend()
        return frame.error_code != ErrorCodes.NO_ERROR

    def _refuse(self, stream_id: int, code: ErrorCodes) -> None:
        """Reset a stream because of what the client sent, and charge the client for it."""
        self.connection.budget.spend()
        self.reset(stream_id, code)

    def _require_known(self, frame: Frame) -> None:
        """A frame for an idle stream is a connection error (RFC 9113, 5.1)."""
        if frame.stream_id > self._highest or frame.stream_id % 2 == 0:
            raise ProtocolError("a frame for a stream that was never opened")


class Http2Cycle(AsgiCycle):
    """One HTTP/2 stream: its two flow-control windows, and the frames of its response."""

    def __init__(
        self,
        protocol: Http2Protocol,
        stream_id: int,
        method: str,
        target: bytes,
        headers: Headers,
        length: int | None,
    ) -> None:
        super().__init__(protocol.state, "2", method, target, headers)
        self.protocol = protocol
        self.id = stream_id
        self.inbound_window = STREAM_WINDOW
        self.outbound_credit = 0  # Added to `initial_window`, which the client may change.
        self._expected = length
        self._owed = 0

    def take(self, data: bytes, *, ended: bool) -> None:
        """Add to the request's body. Raises MalformedRequest if it breaks Content-Length."""
        if self._expected is not None:
            self._expected -= len(data)
            # A client that already has its answer may stop short.
            if self._expected < 0 or (ended and self._expected and not self.answered):
                raise MalformedRequest
        if data:
            self.unread.append(data)
        if ended:
            self.end_request()
        else:
            self.changed.notify()

    def consumed(self, size: int) -> None:
        self.protocol.credit(size)
        self._owed += size
        if self._owed >= STREAM_WINDOW // 2 and not self.received:
            self.protocol.write(WindowUpdateFrame(self.id, self._owed))
            self.inbound_window, self._owed = self.inbound_window + self._owed, 0

    def encode_head(self, status: int, headers: Headers, *, sized: bool) -> bytes:
        return frames.encode_response(status, headers)

    def write_head(self, head: bytes, *, last: bool) -> None:
        block = self.protocol.table_update + head
        self.protocol.table_update = b""
        kind, flags = frames.HEADERS, frames.END_STREAM if last else 0
        while len(block) > SAFE_FRAME:
            self._write_frame(kind, flags, block[:SAFE_FRAME])
            kind, flags, block = frames.CONTINUATION, 0, block[SAFE_FRAME:]
        self._write_frame(kind, flags | frames.END_HEADERS, block)

    async def write_body(self, body: bytes, *, last: bool) -> None:
        size = len(body)
        if not size or (size <= SAFE_FRAME and size <= self._room() and self._wire_has_room()):
            self._write_data(body, last)
        else:
            await self._write_in_turns(memoryview(body), last)

    def complete(self) -> None:
        self.protocol.remove(self)
        if self.protocol.streams:
            self.state.wire.flush_soon()
        else:
            self.state.wire.flush()

    def abort(self) -> None:
        self.protocol.reset(self.id, ErrorCodes.NO_ERROR if self.answered else ErrorCodes.CANCEL)

    def release(self) -> None:
        self.protocol.running.discard(self.id)

    def _room(self) -> int:
        """The bytes that flow control allows us to send now. It can be negative."""
        protocol = self.protocol
        window = protocol.initial_window + self.outbound_credit
        return min(window, protocol.connection.outbound_flow_control_window)

    def _wire_has_room(self) -> bool:
        return self.state.wire.held < TURN

    async def _write_in_turns(self, body: memoryview, last: bool) -> None:
        wire = self.state.wire
        while not self.closed:
            if not self._wire_has_room():
                await wire.make_room()
            elif (room := min(self._room(), TURN)) <= 0:
                wire.flush()
                await self.wait_for_client(lambda: self._room() > 0)
            else:
                part, body = body[:room], body[room:]
                if not body:  # A view would keep the whole body alive after we return.
                    self._write_frames(memoryview(bytes(part)), last)
                    return
                self._write_frames(part, last=False)

    def _write_frames(self, data: memoryview, last: bool) -> None:
        step = self.protocol.connection.max_outbound_frame_size
        for start in range(0, len(data), step):
            self._write_data(data[start : start + step], last and start + step >= len(data))

    def _write_data(self, data: bytes | memoryview, last: bool) -> None:
        connection = self.protocol.connection
        connection.outbound_flow_control_window -= len(data)
        connection.budget.earned += 2  # The client may send an update for each window.
        self.outbound_credit -= len(data)
        self._write_frame(frames.DATA, frames.END_STREAM if last else 0, data)

    def _write_frame(self, kind: int, flags: int, payload: bytes | memoryview) -> None:
        wire = self.state.wire
        wire.write(frames.FRAME_HEAD.pack(len(payload) << 8 | kind, flags, self.id))
        wire.write(payload)
