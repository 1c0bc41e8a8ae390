"""Builds the arguments of a read-back: the second call, which fetches what a call changed.

They may have the placeholders `{{result:PATH}}` and `{{argument:PATH}}`, which refer to the first
call. PATH is a dotted list of keys and indexes, such as `items.0.id`.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import msgspec

from mtlsgw.policy.arguments import map_strings, referenced
from mtlsgw.protocol.messages import Json, decoded, encode
from mtlsgw.settings.rules import ReadBack
from mtlsgw.settings.templates import PLACEHOLDER, expand

SOURCES = ("result", "argument")


class MissingValue(Exception):
    """A placeholder names a value that the call's result or arguments do not have."""


def check_placeholders(rule: ReadBack) -> Iterator[str]:
    """An error message for each placeholder that a read-back cannot use."""
    for source, path in sorted(referenced(rule.arguments)):
        if source not in SOURCES or not path:
            usable = "{{result:PATH}} and {{argument:PATH}}"
            yield f"it cannot use {{{{{source}}}}}, only {usable}"


def read_arguments(rule: ReadBack, arguments: Json, result: Json) -> Json:
    """Fill in the rule's arguments from a call's arguments and result. Raises MissingValue.

    A placeholder that is a whole string keeps its value's type. Inside a longer one it is text.
    """
    data: Callable[[], Any] = cache(lambda: _data_of(result))

    def value_of(source: str, path: str) -> Any:
        try:
            return _at(data() if source == "result" else arguments, path)
        except LookupError:
            raise MissingValue(f"The call's {source} has no {path}.") from None

    def fill(text: str) -> Any:
        if alone := PLACEHOLDER.fullmatch(text):
            return value_of(alone[1], alone[2])
        return expand(text, lambda source, path: _as_text(value_of(source, path)))

    filled: Json = map_strings(rule.arguments, fill)
    return filled


def _data_of(result: Json) -> Any:
    """A result's structured content, or else its first text block if that is JSON, or None."""
    if (structured := decoded(result.get("structuredContent"))) is not None:
        return structured
    blocks = decoded(result.get("content"))
    for block in blocks if isinstance(blocks, list) else ():
        if isinstance(block, dict) and isinstance(block.get("text"), str):
            try:
                return decoded(msgspec.Raw(block["text"]))
            except ValueError:
                break
    return None


def _at(value: Any, path: str) -> Any:
    for step in path.split("."):
        if isinstance(value, list) and step.isdecimal():
            value = value[int(step)]
        elif isinstance(value, dict):
            value = value[step]
        else:
            raise LookupError
    return value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode(value).decode()
