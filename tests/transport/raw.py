"""An HTTP/2 client that sends whatever frames a test asks for, and notes all that come back."""

from collections import defaultdict

import hpack
import trio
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

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
WIDE = 2**30


def fields(path, *more):
    return [(":method", "POST"), (":scheme", "https"), (":authority", "gw"), (":path", path), *more]


def data(stream_id, payload, end=False):
    return DataFrame(stream_id, payload, flags=["END_STREAM"] if end else [])


def raw_frame(kind, stream_id, payload=b"", flags=0):
    """A frame that hyperframe might refuse to build."""
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream_id.to_bytes(4) + payload


class RawClient:
    def __init__(self, stream):
        self.stream = stream
        self.encoder, self.decoder = hpack.Encoder(), hpack.Decoder()
        self.frames, self.goaways, self.ended, self.resets = [], [], set(), {}
        self.status, self.bodies = {}, defaultdict(bytearray)
        self.fields, self.interim = {}, []
        self.closed = False
        self._buffer = bytearray()

    @classmethod
    async def connect(cls, rig, window=WIDE):
        client = cls(await rig.tls("h2"))
        settings = SettingsFrame(settings={SettingsFrame.INITIAL_WINDOW_SIZE: window})
        await client.send(PREFACE, settings, WindowUpdateFrame(0, WIDE))
        return client

    def headers(self, stream_id, headers, end=True):
        flags = ["END_HEADERS", "END_STREAM"] if end else ["END_HEADERS"]
        return HeadersFrame(stream_id, self.encoder.encode(headers), flags=flags)

    def request(self, stream_id, path, end=True):
        return self.headers(stream_id, fields(path), end)

    async def send(self, *frames):
        parts = [frame if isinstance(frame, bytes) else frame.serialize() for frame in frames]
        await self.stream.send_all(b"".join(parts))

    async def call(self, stream_id, body=b"hello"):
        await self.send(self.request(stream_id, "/echo", end=False), data(stream_id, body, True))
        await self.until(lambda: stream_id in self.ended)
        assert self.bodies[stream_id] == body

    async def round_trip(self):
        """The server has now dealt with all that was sent before."""
        pings = len(self.of(PingFrame))
        await self.send(PingFrame())
        await self.until(lambda: len(self.of(PingFrame)) > pings)

    def of(self, kind):
        return [frame for frame in self.frames if isinstance(frame, kind)]

    async def until(self, condition):
        while not condition():
            assert not self.closed, self.frames[-3:]
            try:
                received = await self.stream.receive_some(2**20)
            except trio.BrokenResourceError:
                received = b""
            self.closed = not received
            self._buffer += received
            self._parse()

    async def until_closed(self):
        await self.until(lambda: self.closed)
        await self.stream.aclose()

    def _parse(self):
        while len(self._buffer) >= 9:
            frame, length = Frame.parse_frame_header(memoryview(self._buffer[:9]))
            if len(self._buffer) < 9 + length:
                return
            frame.parse_body(memoryview(self._buffer[9 : 9 + length]))
            del self._buffer[: 9 + length]
            self._note(frame)

    def _note(self, frame):
        self.frames.append(frame)
        if isinstance(frame, HeadersFrame):
            self.fields[frame.stream_id] = self.decoder.decode(frame.data)
            status = self.status[frame.stream_id] = int(self.fields[frame.stream_id][0][1])
            if status < 200:
                self.interim.append((frame.stream_id, status))
        elif isinstance(frame, DataFrame):
            self.bodies[frame.stream_id] += frame.data
        elif isinstance(frame, RstStreamFrame):
            self.resets[frame.stream_id] = frame.error_code
        elif isinstance(frame, GoAwayFrame):
            self.goaways.append(frame)
        if "END_STREAM" in frame.flags:
            self.ended.add(frame.stream_id)
