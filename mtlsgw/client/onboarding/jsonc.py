"""Reads and edits JSON that has comments and trailing commas.

An edit changes one member and keeps the rest of the text. Offsets are found in a strict copy, in
which comments and trailing commas are blanks, and are then applied to the original.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

STRING = r'"(?:[^"\\\n]|\\.)*+"'
COMMENT = re.compile(rf"({STRING})|//[^\r\n]*|/\*.*?\*/", re.DOTALL)
TRAILING_COMMA = re.compile(rf"({STRING})|,(?=\s*[]}}])")
SEPARATOR = re.compile(r"[\s:,]*")
INDENT = re.compile(r'^[ \t]+(?=")', re.MULTILINE)

_read_value = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class _Member:
    name: str
    start: int  # `start` and `end` are the offsets of its value.
    end: int


def loads(text: str) -> Any:
    """Parse, or raise ValueError. A text with nothing but comments is an empty object."""
    return json.loads(as_strict(text).rstrip() or "{}")


def set_member(text: str, path: Sequence[str], value: Any) -> str:
    """Set the value at `path`, adding objects as needed. `text` must be a valid object."""
    if not as_strict(text).strip():
        text += "{}\n" if text.endswith("\n") or not text else "\n{}\n"
    plain = as_strict(text)
    style = _Style(text, plain)
    start = plain.index("{")
    for depth, name in enumerate(path, 1):
        members, closing = _members(plain, start)
        # If a name is repeated, parsers use the last.
        found = next((each for each in reversed(members) if each.name == name), None)
        if found and depth < len(path) and plain[found.start] == "{":
            start = found.start
            continue
        for inner in reversed(path[depth:]):
            value = {inner: value}
        if found:
            return text[: found.start] + style.render(value, depth) + text[found.end :]
        addition = f"{style.line(depth)}{json.dumps(name)}: {style.render(value, depth)}"
        return _append(text, members, closing, addition, style.line(depth - 1))
    return text


def as_strict(text: str) -> str:
    """Replace comments and trailing commas with blanks, so offsets and lines stay the same."""
    return _blank(TRAILING_COMMA, _blank(COMMENT, text))


class _Style:
    """The line ends and indentation that a text uses."""

    def __init__(self, text: str, plain: str) -> None:
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._indent = match[0] if (match := INDENT.search(plain)) else "  "

    def line(self, depth: int) -> str:
        return self._newline + self._indent * depth

    def render(self, value: Any, depth: int) -> str:
        text = json.dumps(value, indent=self._indent, ensure_ascii=False)
        return text.replace("\n", self.line(depth))


def _append(text: str, members: list[_Member], closing: int, addition: str, last_line: str) -> str:
    """Add a member at the end of an object, after any comments on the last member."""
    before = text[:closing].rstrip()
    gap = text[len(before) : closing]
    if members and "," not in _blank(COMMENT, text[members[-1].end : closing]):
        before = f"{before[: members[-1].end]},{before[members[-1].end :]}"
    return before + addition + (gap if "\n" in gap else last_line) + text[closing:]


def _members(plain: str, opening: int) -> tuple[list[_Member], int]:
    """The members of the object that starts at `opening`, and the offset of its `}`."""
    members, offset = [], _skip(plain, opening + 1)
    while plain[offset] != "}":
        name, offset = _read_value(plain, offset)
        start = _skip(plain, offset)
        _, end = _read_value(plain, start)
        members.append(_Member(name, start, end))
        offset = _skip(plain, end)
    return members, offset


def _skip(plain: str, offset: int) -> int:
    match = SEPARATOR.match(plain, offset)
    return match.end() if match else offset


def _blank(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
