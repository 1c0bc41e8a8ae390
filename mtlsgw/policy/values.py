"""Comparing, copying and quoting JSON values."""

from typing import Any

import msgspec

from pki.names import printable


def same(one: Any, other: Any) -> bool:
    """Whether two values are the same JSON. Python's `==` would find `true` equal to `1`."""
    return msgspec.json.encode(one, order="sorted") == msgspec.json.encode(other, order="sorted")


def copied(value: Any) -> Any:
    """A deep copy, made through JSON."""
    return msgspec.json.decode(msgspec.json.encode(value))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def quoted(value: Any, limit: int = 200) -> str:
    """An untrusted value as JSON, shortened and made safe for one line of a message."""
    text = msgspec.json.encode(value).decode()
    return printable(text[:limit]) + ("..." if len(text) > limit else "")
