"""Comparing, copying, searching and quoting JSON values."""

from collections.abc import Iterator
from typing import Any

import msgspec

from pki.names import printable


def same(one: Any, other: Any) -> bool:
    """Whether two values are the same JSON. Python's `==` would find `true` equal to `1`."""
    if one is other or one != other:
        return one is other
    if isinstance(one, list):  # Item by item, since long lists often share most of theirs.
        return all(map(same, one, other))
    if isinstance(one, msgspec.Struct):
        return all(map(same, msgspec.structs.astuple(one), msgspec.structs.astuple(other)))
    return msgspec.json.encode(one, order="sorted") == msgspec.json.encode(other, order="sorted")


def copied(value: Any) -> Any:
    """A deep copy, made through JSON."""
    return msgspec.json.decode(msgspec.json.encode(value))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def nested(value: Any) -> Iterator[Any]:
    """The value, and every value nested in it."""
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from nested(item)


def strings(value: Any) -> list[str]:
    """Every string in a value, except the keys."""
    return [part for part in nested(value) if isinstance(part, str)]


def keys(value: Any) -> list[str]:
    """Every key in a value, at any depth."""
    return [key for part in nested(value) if isinstance(part, dict) for key in part]


def quoted(value: Any, limit: int = 200) -> str:
    """An untrusted value as JSON, shortened and made safe for one line of a message."""
    text = msgspec.json.encode(value).decode()
    return printable(text[:limit]) + ("..." if len(text) > limit else "")
