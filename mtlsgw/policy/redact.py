"""Replaces configured fields and patterns in a tool's output with `[redacted]`.

A field is found by its name, in any letter case: as a key at any depth, also inside text that is
JSON, and as `name: value` or `name=value` in other text. A pattern is searched for in strings, keys
and numbers.

Redaction fails closed: what is too deep, too long or too slow to search is replaced whole.
"""

import re
import time
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import msgspec

from mtlsgw.policy.values import quoted
from mtlsgw.protocol.messages import Json
from mtlsgw.settings.rules import Redact, ToolRule

BLANK = "[redacted]"
# Keys that are never redacted: the protocol's own fields, and base64, which would be corrupted.
RESULT_KEYS_KEPT = {"resultType", "isError", "requestState", "code"}
RESULT_KEYS_KEPT |= {"progressToken", "progress", "total", "level"}
BLOCK_KEYS_KEPT = {"type", "mimeType", "data", "blob", "annotations", "size"}
# After `field:` or `field=` in text that is not JSON: a quoted value, or the rest of the line.
# After an opening bracket it is the rest of the text, since no pattern can find the closing one.
TEXT_VALUE = r"""(?:[\[{](?s:.*)|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\r\n]+)"""
KEY_INDENT = re.compile(rb"[ \t]*(?:- +)*")  # What comes before a key on its line.
MAX_AUDITED_BYTES = 2**15  # Searching more would delay other calls, and the log keeps less anyway.
# The CPU time that one pattern may spend on one text is the sum of these parts.
BASE_SECONDS, SECONDS_PER_BYTE, SECONDS_PER_MATCH = 0.1, 1e-7, 5e-5


def redactions(rule: ToolRule) -> Redact:
    """An entry's `redact` setting in its full form. A plain list names fields."""
    return rule.redact if isinstance(rule.redact, Redact) else Redact(fields=rule.redact)


@cache
def compile_pattern(pattern: str) -> Any:
    """Compile with RE2, which matches in linear time. Raises ValueError for a bad pattern."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        raise ValueError(
            f"{quoted(pattern)} is not a pattern ({error.args[0].decode(errors='replace')});"
            " look-around and back-references are not supported"
        ) from None


class Redactor:
    """Applies the `redact` settings of all entries that match one tool. It returns copies."""

    def __init__(self, wanted: Sequence[Redact]) -> None:
        # `customer.email` may be one key or a path, so both it and `email` are redacted.
        fields = {n for each in wanted for f in each.fields for n in (f, f.split(".")[-1]) if n}
        self._fields = {field.casefold() for field in fields}
        self._patterns = [compile_pattern(p) for each in wanted for p in each.patterns]
        names = "|".join(rf"\Q{field}\E" for field in sorted(fields))
        label = rf"""(?i)(?:^|[^\pL\pN_])({names})[\\"'*`]*[ \t]*[:=]\s*({TEXT_VALUE})"""
        self._labelled = compile_pattern(label) if names else None

    def __call__(self, reply: Json) -> Json:
        """Redact a result, an error, or a notification's parameters."""
        return {key: self._part(key, value) for key, value in reply.items()}

    def _part(self, key: str, value: Any) -> Any:
        if key == "content" and isinstance(value, list):
            return [self._block(block) for block in value]
        return value if key in RESULT_KEYS_KEPT else self.value(value)

    def _block(self, block: Any) -> Any:
        if not isinstance(block, dict):
            return self.value(block)
        return {
            key: value if key in BLOCK_KEYS_KEPT else self._inner(key, value)
            for key, value in block.items()
        }

    def _inner(self, key: str, value: Any) -> Any:
        return self._block(value) if key == "resource" else self.value(value)

    def audited(self, values: Json) -> Json:
        """Redact argument values for the audit log."""
        return {name: self._audited(name, value) for name, value in values.items()}

    def _audited(self, name: str, value: Any) -> Any:
        if name.casefold() in self._fields or len(msgspec.json.encode(value)) > MAX_AUDITED_BYTES:
            return BLANK
        return self.value(value)

    def value(self, value: Any) -> Any:
        """Redact any JSON value."""
        try:
            return self._value(value)
        except RecursionError:
            return BLANK

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                self._blank(key): BLANK if key.casefold() in self._fields else self._value(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._value(item) for item in value]
        if isinstance(value, str):
            return self._text(value)
        is_number = type(value) in (int, float)
        return BLANK if is_number and self._blank(str(value)) != str(value) else value

    def _text(self, text: str) -> str:
        """Redact a string. If it is JSON, decode it first, because escapes could hide a match."""
        try:
            inner = msgspec.json.decode(text) if text.lstrip().startswith(("{", "[")) else None
        except msgspec.DecodeError:
            inner = None
        if inner is None:
            return self._blank(text, labelled=True)
        cleaned = self._value(inner)
        return self._blank(text if cleaned == inner else msgspec.json.encode(cleaned).decode())

    def _blank(self, text: str, labelled: bool = False) -> str:
        """Replace the patterns' matches and, if `labelled`, the value after each `field:`.

        All matches are found in the original text, so one replacement cannot hide another match.
        """
        if not self._patterns and not (labelled and (":" in text or "=" in text)):
            return text
        data = text.encode()
        spans = [span for pattern in self._patterns for span in _spans(pattern, data)]
        if labelled and self._labelled:
            spans += _labelled_spans(self._labelled, data)
        return _blank_spans(data, spans) if spans else text


def _labelled_spans(pattern: Any, data: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each field's value in plain text.

    A value that reaches the end of its line includes the indented lines below it, as in YAML.
    """
    line = searched = covered = 0
    for match in pattern.finditer(data):
        key, (start, end) = match.start(1), match.span(2)
        line, searched = data.rfind(b"\n", searched, key) + 1 or line, key
        if end > covered and data[end : end + 1] in b"\r\n":
            lead = KEY_INDENT.match(data, line)
            assert lead
            end = covered = _end_of_block(data, end, lead.end() - line)
        yield start, end


def _end_of_block(data: bytes, start: int, indent: int) -> int:
    """The offset after the lines that are indented further than a key, or are its list items."""
    block = re.compile(rb"(?:[\r\n]++[ \t]{%d}(?:[ \t]|- )[^\r\n]*+)*+" % indent).match(data, start)
    assert block
    return block.end()


def _spans(pattern: Any, data: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each match, within a budget of CPU time.

    One search is linear, but a pattern such as `a*b|a` reads to the end of the text for every
    match. When the budget is spent, all the remaining text counts as one match.
    """
    deadline = 0.0
    for count, match in enumerate(pattern.finditer(data), 1):
        yield match.span()
        if count % 16 == 0:
            deadline = deadline or time.thread_time() + BASE_SECONDS + SECONDS_PER_BYTE * len(data)
            if time.thread_time() > deadline + SECONDS_PER_MATCH * count:
                yield match.end(), len(data)
                return


def _blank_spans(data: bytes, spans: list[tuple[int, int]]) -> str:
    """Replace the spans. Those that overlap become one."""
    kept, position = [], 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start >= position:
            kept.append(data[position:start])
        position = max(position, end)
    return BLANK.encode().join([*kept, data[position:]]).decode(errors="replace")
