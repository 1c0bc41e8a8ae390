"""Counts the values in JSON text without parsing it, so that a costly message is refused cheaply.

Parsing, checking and encoding cost far more for each value than for each byte of a string.
"""

from collections.abc import Iterator
from typing import NamedTuple

STEP = 2**16  # Bytes that are read at a time. That takes a millisecond or two at most.

# What parsed values count as, in bytes. An array or object counts as more than it takes, which
# also bounds how many of them the garbage collector must visit while the event loop waits.
VALUE_BYTES, CONTAINER_BYTES = 48, 1024
VALUE_SECONDS, BYTE_SECONDS = 2e-7, 3e-9  # To parse a message, or to digest and encode it.

# Some numbers take fifty times as long to parse or to encode: 1e300, or one with many digits.
# These are their shapes once every digit is a zero, and points and plus signs are removed.
SLOW_NUMBERS, SLOW_NUMBER_WEIGHT = (b"0e0", b"0" * 20 + b"e", b"0" * 24), 50
SHAPES = bytes.maketrans(b"123456789E{}", b"000000000e[]"), b" \t\r\n.+"


class ValueCount(NamedTuple):
    """The values in a text, where a key is none and a slow number counts as many."""

    values: int
    containers: int  # The arrays and objects among them.

    @property
    def memory(self) -> int:
        """The bytes that they count as once parsed, beyond the text of strings."""
        return VALUE_BYTES * self.values + CONTAINER_BYTES * self.containers

    def seconds(self, size: int) -> float:
        """About how long one pass over them takes, if their text has `size` bytes."""
        return VALUE_SECONDS * self.values + BYTE_SECONDS * size


def counts(text: bytes | memoryview) -> Iterator[ValueCount]:
    """The count so far, after each `STEP`. For text that is not JSON, that of its valid start."""
    values, containers, in_string, escaped, last = 1, 0, False, False, b""
    for start in range(0, len(text) or 1, STEP):
        piece = bytes(text[start + escaped : start + STEP])
        if escaped := b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            escaped = piece.endswith(b"\\")
        parts = piece.split(b'"') if b'"' in piece else [piece]
        # Each string is left as one quote, so that ["a"] does not look empty.
        outside = b'"'.join(parts[in_string::2]).translate(*SHAPES)
        in_string ^= len(parts) % 2 == 0
        opened, empty = outside.count(b"["), (last + outside).count(b"[]")
        slow = sum(map(outside.count, SLOW_NUMBERS))
        values += outside.count(b",") + opened - empty + SLOW_NUMBER_WEIGHT * slow
        containers += opened
        last = b'"' if in_string else outside[-1:] or last
        yield ValueCount(values - (last == b"["), containers)  # That one may yet be empty.


def has_more_values(text: bytes | memoryview, most: int) -> bool:
    """Whether the text has more than `most` values. It stops reading once that is known."""
    return any(count.values > most for count in counts(text))
