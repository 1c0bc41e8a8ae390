"""HTTP/2's frames and header blocks (RFC 9113, and RFC 7541 for HPACK).

h2 parses every frame, and handles those of the connection as a whole: SETTINGS, PING, and
WINDOW_UPDATE on stream 0. Frames of a stream go to handlers in `http2.py` instead. h2's own streams
cost more than all the rest of a call, stay in memory after their requests, and turn one stream's
error into an error of the whole connection.

HPACK is done by jh2's compiled codec.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import trio
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.events import Event
from h2.exceptions import DenialOfServiceError, FrameTooLargeError, ProtocolError
from h2.frame_buffer import FrameBuffer
from h2.settings import SettingCodes, Settings
from h2.utilities import HeaderValidationFlags, validate_headers
from hyperframe.frame import ContinuationFrame, Frame, SettingsFrame
from jh2._hazmat import Decoder, Encoder  # type: ignore[import-untyped]

from mtlsgw.transport import asgi
from mtlsgw.transport.asgi import LARGEST_HEAD, TOKEN

Fields = list[tuple[bytes, bytes]]

FRAME_HEAD = struct.Struct(">IBI")  # length << 8 | type, flags, stream
DATA, HEADERS, CONTINUATION = 0, 1, 9
UNASSIGNED = 0xFF  # A frame type with no meaning.
END_STREAM, END_HEADERS = 1, 4

DEFAULT_WINDOW = 65_535
LARGEST_WINDOW = LAST_STREAM = 2**31 - 1
LARGEST_FRAME = 64 * 1024
STREAM_WINDOW = 512 * 1024
CONNECTION_WINDOW = 32 * STREAM_WINDOW  # So a few unread streams do not block the others.

FLOOD_BURST = 1000
FLOOD_RATE = 100  # Frames a second.
MOST_EARNED = 10_000
REMEMBERED_BLOCK = 256  # Bytes. A block of indexed fields is far shorter.
USUAL_HEAD = 16 * 1024  # A larger header block is charged to the budget.

TARGET = re.compile(rb"/[!-~]*|\*")
REQUEST = HeaderValidationFlags(
    is_client=False, is_trailer=False, is_response_header=False, is_push_promise=False
)
TRAILERS = REQUEST._replace(is_trailer=True)

# The grammar of a header block (RFC 7541, 5 and 6), for `has_late_size_update`. A field is either
# an index, or a literal: a name (an index or a string) and a value. A string begins with its size.
_INTEGER_REST = rb"[\x80-\xff]*[\x00-\x7f]"
_SHORT_STRING = b"(?:%b)" % b"|".join(
    rb"\x%02x.{%d}" % (huffman | size, size) for size in range(127) for huffman in (0x80, 0)
)
_NAME = rb"(?:[\x01-\x0e\x11-\x1e\x41-\x7e]|[\x0f\x1f\x7f]%b|[\x00\x10\x40]%b)"
_LITERAL = _NAME % (_INTEGER_REST, _SHORT_STRING) + _SHORT_STRING
SHORT_FIELDS = re.compile(rb"(?s)(?:[\x80-\xfe]+|\xff%b|%b)*" % (_INTEGER_REST, _LITERAL))
SIZE_UPDATES = re.compile(rb"(?:[\x20-\x3e]|\x3f%b)*" % _INTEGER_REST)

# Responses use no dynamic table, so one encoder, and one cache, serve every connection.
NO_DYNAMIC_TABLE = b"\x20"  # Sets the table's size to 0 (RFC 7541, 6.3).
_encoder = Encoder()


class CompressionError(ProtocolError):
    """A header block cannot be decoded. It ends the connection (RFC 9113, 4.3)."""

    error_code = ErrorCodes.COMPRESSION_ERROR


class FrameBudget:
    """A token bucket for frames that cost work but carry no request (RFC 9113, 10.5).

    Resets, pings, settings and tiny DATA frames spend from it. It refills with time. Each DATA
    frame that we send also adds to `earned`, since a client may answer it with window updates.
    """

    def __init__(self) -> None:
        self.earned: float = 0
        self._left: float = FLOOD_BURST
        self._counted_at = trio.current_time()

    def spend(self, cost: float = 1) -> None:
        """Raises DenialOfServiceError, which ends the connection, if the budget is used up."""
        if self.earned >= cost:
            self.earned = min(self.earned, MOST_EARNED) - cost
            return
        now = trio.current_time()
        self._left = min(FLOOD_BURST, self._left + (now - self._counted_at) * FLOOD_RATE) - cost
        self._counted_at = now
        if self._left < 0:
            raise DenialOfServiceError("too many frames that carry no request")


class CoreFrameBuffer(FrameBuffer):
    """h2's frame buffer, made to parse only the ten frame types of RFC 9113.

    Any other type must be ignored, whatever it holds (RFC 9113, 5.5). hyperframe knows some, such
    as PRIORITY_UPDATE: it would check their payloads, and h2 would then fail to dispatch them. So
    the type is overwritten before parsing, and each such frame comes out as an `ExtensionFrame`.
    """

    def __iter__(self) -> Iterator[Frame]:  # type: ignore[override]
        while len(self._data) >= FRAME_HEAD.size:
            if self._data[3] > CONTINUATION:
                self._data[3] = UNASSIGNED
            if (frame := next(self, None)) is None:
                return
            yield frame


class FrameLayer(H2Connection):
    """An h2 connection that keeps no streams.

    Each frame goes first to the handler for its type, if there is one. h2 then processes it only
    if the handler returns True. A handler ends the connection by raising ProtocolError.
    """

    def __init__(self, handlers: dict[type, Callable[[Any], bool | None]], streams: int) -> None:
        super().__init__(H2Configuration(client_side=False))
        self.budget = FrameBudget()
        self.incoming_buffer = CoreFrameBuffer(server=True)
        self._handlers = handlers
        self._preface_complete = False
        self._last_block = b""  # Already checked. A client often sends the same one again.
        self._hpack = Decoder(LARGEST_HEAD)
        self._hpack.max_allowed_table_size = self.local_settings.header_table_size
        self.max_inbound_frame_size = LARGEST_FRAME
        self.local_settings = _our_settings(streams)

    def receive_data(self, data: Any) -> list[Event]:
        events = super().receive_data(data)
        # h2 checks the size of a frame or a header block only after it has buffered all of it.
        waiting = self.incoming_buffer
        if len(waiting._data) > FRAME_HEAD.size + LARGEST_FRAME or (
            waiting._headers_buffer
            and sum(len(frame.data) for frame in waiting._headers_buffer) > LARGEST_HEAD
        ):
            self.close_connection(ErrorCodes.FRAME_SIZE_ERROR)
            raise FrameTooLargeError("frame or headers too large")
        return events

    def decode(self, block: bytes) -> list[Any]:
        """Decode a header block to (name, value, never indexed) tuples."""
        if len(block) > USUAL_HEAD:  # The decoder's time grows with the square of the size.
            self.budget.spend(len(block) / 256)
        try:
            decoded: list[Any] = self._hpack.decode(block, raw=True)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in the Rust decoder is not an Exception.
            raise CompressionError(str(error)) from None
        if block != self._last_block and has_late_size_update(block):
            raise CompressionError("a table size update after a field")
        self._last_block = block if len(block) <= REMEMBERED_BLOCK else b""
        return decoded

    def _receive_frame(self, frame: Frame) -> list[Event]:
        if not self._preface_complete:
            if not isinstance(frame, SettingsFrame) or "ACK" in frame.flags:
                raise ProtocolError("the first frame must be SETTINGS")  # RFC 9113, 3.4.
            self._preface_complete = True
        handler = self._handlers.get(type(frame))
        if handler is not None and not handler(frame):
            return []
        self.budget.spend()
        if isinstance(frame, ContinuationFrame):  # The buffer has merged every valid one.
            raise ProtocolError("CONTINUATION outside a header block")  # RFC 9113, 6.10.
        return super()._receive_frame(frame)


def has_late_size_update(block: bytes) -> bool:
    """Whether a table size update follows a field, which RFC 7541 (4.2) forbids and jh2 accepts.

    `block` must have been decoded without error. A pattern steps over most fields, as a loop in
    Python would add microseconds to each request. The loop is for strings of 127 bytes or more.
    """
    at = _skip(SIZE_UPDATES, block, 0) if block and block[0] >> 5 == 0b001 else 0
    while (at := _skip(SHORT_FIELDS, block, at)) < len(block):
        if block[at] >> 5 == 0b001:
            return True
        name_index, at = _read_integer(block, at, 0x3F if block[at] & 0x40 else 0x0F)
        for _ in range(1 if name_index else 2):  # The name if it is spelt out, and the value.
            size, at = _read_integer(block, at, 0x7F)
            at += size
    return False


def _skip(pattern: re.Pattern[bytes], block: bytes, at: int) -> int:
    return pattern.match(block, at).end()  # type: ignore[union-attr]  # Each matches b"".


def _read_integer(block: bytes, at: int, mask: int) -> tuple[int, int]:
    """The HPACK integer that begins in the `mask` bits at `at`, and its end (RFC 7541, 5.1)."""
    value, shift = block[at] & mask, 0
    more = value == mask
    while more:
        at += 1
        value += (block[at] & 0x7F) << shift
        more, shift = block[at] > 0x7F, shift + 7
    return value, at + 1


@functools.cache
def _our_settings(streams: int) -> Settings:
    """Our SETTINGS. They never change, so connections share them: each copy would take 6 KB."""
    values = {
        SettingCodes.MAX_CONCURRENT_STREAMS: streams,
        SettingCodes.MAX_HEADER_LIST_SIZE: LARGEST_HEAD,
        SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
        SettingCodes.MAX_FRAME_SIZE: LARGEST_FRAME,
    }
    return Settings(client=False, initial_values=values)


class MalformedRequest(Exception):
    """A request breaks HTTP's rules. It ends its stream, not the connection (RFC 9113, 8.1.1)."""


class HeaderLayout(NamedTuple):
    """The positions of the fields that need attention, in one sequence of header names."""

    method: int
    path: int
    hosts: list[int]
    lengths: list[int]
    te: list[int]
    cookies: list[int]
    others: list[int]
    has_expect: bool


def read_request(decoded: Sequence[Any]) -> tuple[str, bytes, Fields, int | None, bool]:
    """Check a request's header block (RFC 9113, 8.2 and 8.3). Raises MalformedRequest.

    Return the method, the target, the headers in ASGI's form, the Content-Length if any, and
    whether the client waits for a 100 response.
    """
    if not decoded:
        raise MalformedRequest
    names, values, _ = zip(*decoded, strict=True)
    method, path, hosts, lengths, te, cookies, others, has_expect = _layout(names)
    host = values[hosts[0]]
    if (
        _has_bad_value(values)
        or not TOKEN.fullmatch(values[method])
        or values[method] == b"CONNECT"  # It must have no :path (RFC 9113, 8.5).
        or not TARGET.fullmatch(values[path])
        or host != values[hosts[-1]]
        or (te and any(values[i].lower() != b"trailers" for i in te))
        or (lengths and not (values[lengths[0]].isdigit() and len(values[lengths[0]]) < 20))
    ):
        raise MalformedRequest
    headers = [(b"host", host)] + [(names[i], values[i]) for i in others]
    if cookies:
        headers.append((b"cookie", b"; ".join(values[i] for i in cookies)))
    length = int(values[lengths[0]]) if lengths else None
    waits = has_expect and asgi.expects_continue(headers)
    return values[method].decode(), values[path], headers, length, waits


def are_valid_trailers(decoded: Sequence[Any]) -> bool:
    """Whether a request may end with these fields (RFC 9113, 8.1). The app never sees them."""
    return (
        _are_valid_names([name for name, _, _ in decoded], TRAILERS)
        and not _has_bad_value(tuple(value for _, value, _ in decoded))
        and all(value.lower() == b"trailers" for name, value, _ in decoded if name == b"te")
    )


def _has_bad_value(values: tuple[bytes, ...]) -> bool:
    return asgi.has_forbidden_byte(b"".join(values)) or tuple(map(bytes.strip, values)) != values


def _are_valid_names(names: Sequence[bytes], flags: HeaderValidationFlags) -> bool:
    try:
        # h2 accepts this value under every name. The real values are checked by the caller.
        list(validate_headers([(name, b"trailers") for name in names], flags))
    except ProtocolError:
        return False
    return all(TOKEN.fullmatch(name.removeprefix(b":")) for name in names)


@functools.lru_cache(maxsize=64)
def _layout(names: tuple[bytes, ...]) -> HeaderLayout:
    """Check a sequence of header names, and find its special fields.

    h2's checks are slow, and a client sends the same names each time, so the result is cached.
    """

    def places(*wanted: bytes) -> list[int]:
        return [i for i, name in enumerate(names) if name in wanted]

    if not _are_valid_names(names, REQUEST):
        raise MalformedRequest
    if names.count(b"host") > 1 or names.count(b"content-length") > 1:
        raise MalformedRequest
    special = (b":", b"host", b"cookie")
    return HeaderLayout(
        method=names.index(b":method"),
        path=names.index(b":path"),
        hosts=places(b":authority", b"host"),
        lengths=places(b"content-length"),
        te=places(b"te"),
        cookies=places(b"cookie"),
        others=[i for i, n in enumerate(names) if n not in special and n[:1] not in special],
        has_expect=b"expect" in names,
    )


def encode_response(status: int, headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Encode a response's header block. Raises ValueError if a header is invalid."""
    return _encode_status(status) + b"".join([_encode(name, value) for name, value in headers])


@functools.cache
def _encode_status(status: int) -> bytes:
    return _literal(b":status", b"%d" % status)


@functools.lru_cache(maxsize=256)
def _encode(name: bytes, value: bytes) -> bytes:
    return _literal(name.lower(), value.strip()) if asgi.check_response_field(name, value) else b""


def _literal(name: bytes, value: bytes) -> bytes:
    never_indexed = True
    return bytes(_encoder.encode([(name, value, never_indexed)], huffman=False))
