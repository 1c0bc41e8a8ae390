"""Reads and writes long JSON a piece at a time.

A Python string with one emoji takes four bytes for every character, and a list of `Raw` some sixty
for every item. So a long string stays UTF-8, and a long list is opened in parts.
"""

import re
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from mtlsgw.policy.formats.columns import Bytes
from mtlsgw.protocol.counting import has_more_values
from mtlsgw.protocol.messages import encode

STEP = 2**16  # Bytes.
MANY_VALUES = 200_000  # With fewer, a list is opened at once, which is quicker.

# The inside of a string, up to an escape or a surrogate pair that is cut off.
WHOLE_ESCAPES = re.compile(
    rb"(?:[^\\]++|\\[^u]|\\u(?:[dD][89abAB]..\\u....|(?![dD][89abAB])....))*+"
)
_PLAIN = rb'[^"\[\]{},]++|"(?:[^"\\]++|\\.)*+"'
# Up to the next bracket outside strings, or to a comma after some thousand values.
NEXT_MARK = re.compile(rb"(?:%b|,){0,4000}+(?:%b)*+(.)" % (_PLAIN, _PLAIN))
COMMA = re.compile(rb"\s*+,")


def kind_of(json: Raw) -> str:
    """Its first character, such as `[`."""
    return chr(memoryview(json)[0])


def _between_characters(data: Bytes | memoryview, offset: int) -> int:
    while offset < len(data) and data[offset] & 0xC0 == 0x80:
        offset -= 1
    return offset


def read_string(json: Raw) -> bytearray:
    """A string's text, as UTF-8. Raises DecodeError."""
    inside, text, start = memoryview(json)[1:-1], bytearray(), 0
    while start < len(inside):
        piece = WHOLE_ESCAPES.match(inside, start, start + STEP)
        if not piece or (end := _between_characters(inside, piece.end())) <= start:
            raise msgspec.DecodeError("a string is not valid Unicode")
        text += msgspec.json.decode(b'"%b"' % bytes(inside[start:end])).encode()
        start = end
    return text


def write_string(text: Bytes, out: bytearray) -> None:
    """Append UTF-8 text as a JSON string."""
    start = 0
    out += b'"'
    while start < len(text):
        end = max(_between_characters(text, start + STEP), start + 1)
        out += encode(text[start:end].decode(errors="replace"))[1:-1]
        start = end
    out += b'"'


def read_items(json: Raw) -> Iterator[Raw]:
    """A list's items."""
    view, start, depth = memoryview(json), 1, 0
    if not has_more_values(view, MANY_VALUES):
        yield from msgspec.json.decode(json, type=list[Raw])
        return
    for mark in NEXT_MARK.finditer(view, start):
        depth += (mark[1] in b"[{") - (mark[1] in b"]}")
        if depth == 0 and mark.end() - start > STEP:
            comma = COMMA.match(view, mark.start(1) if mark[1] == b"," else mark.end())
            if comma:
                yield from msgspec.json.decode(
                    b"".join((b"[", view[start : comma.start()], b"]")), type=list[Raw]
                )
                start = comma.end()
    yield from msgspec.json.decode(b"[" + view[start:], type=list[Raw])
