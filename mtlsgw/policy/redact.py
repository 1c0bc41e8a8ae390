"""Blanking fields and patterns in what a tool returns."""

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
# The protocol's own fields, and base64, which a blank would only corrupt.
RESULT_FRAME = {"resultType", "isError", "requestState", "code"}
RESULT_FRAME |= {"progressToken", "progress", "total", "level"}
BLOCK_FRAME = {"type", "mimeType", "data", "blob", "annotations", "size"}
# After `field:` or `field=` in text that is not JSON: a quoted value, or the rest of the line.
# No pattern can tell where a bracket closes, so after one it is the rest of the text.
TEXT_VALUE = r"""(?:[\[{](?s:.*)|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\r\n]+)"""
LEAD = re.compile(rb"[ \t]*(?:- +)*")  # What comes before a key on its line.
LONGEST_AUDITED = 2**15  # Bytes. Searching more would hold up other calls, and the log keeps less.
SPARE_SECONDS, SECONDS_A_BYTE, SECONDS_A_MATCH = 0.1, 1e-7, 5e-5


def redactions(rule: ToolRule) -> Redact:
    return rule.redact if isinstance(rule.redact, Redact) else Redact(fields=rule.redact)


@cache
def compile_pattern(pattern: str) -> Any:
    """RE2 matches in linear time. Raises ValueError for what it cannot read."""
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
    def __init__(self, wanted: Sequence[Redact]) -> None:
        # `customer.email` may be a key, or be meant as a path.
        fields = {n for each in wanted for f in each.fields for n in (f, f.split(".")[-1]) if n}
        self._fields = {field.casefold() for field in fields}
        self._patterns = [compile_pattern(p) for each in wanted for p in each.patterns]
        names = "|".join(rf"\Q{field}\E" for field in sorted(fields))
        label = rf"""(?i)(?:^|[^\pL\pN_])({names})[\\"'*`]*[ \t]*[:=]\s*({TEXT_VALUE})"""
        self._labelled = compile_pattern(label) if names else None

    def __call__(self, reply: Json) -> Json:
        """A result, an error or a notification's parameters, redacted."""
        return {key: self._part(key, value) for key, value in reply.items()}

    def _part(self, key: str, value: Any) -> Any:
        if key == "content" and isinstance(value, list):
            return [self._block(block) for block in value]
        return value if key in RESULT_FRAME else self.value(value)

    def _block(self, block: Any) -> Any:
        if not isinstance(block, dict):
            return self.value(block)
        return {
            key: value if key in BLOCK_FRAME else self._inner(key, value)
            for key, value in block.items()
        }

    def _inner(self, key: str, value: Any) -> Any:
        return self._block(value) if key == "resource" else self.value(value)

    def audited(self, values: Json) -> Json:
        return {
            name: BLANK
            if name.casefold() in self._fields or len(msgspec.json.encode(value)) > LONGEST_AUDITED
            else self.value(value)
            for name, value in values.items()
        }

    def value(self, value: Any) -> Any:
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
        """Text is often JSON, whose escapes would hide a match."""
        try:
            inner = msgspec.json.decode(text) if text.lstrip().startswith(("{", "[")) else None
        except msgspec.DecodeError:
            inner = None
        if inner is None:
            return self._blank(text, labelled=True)
        cleaned = self._value(inner)
        return self._blank(text if cleaned == inner else msgspec.json.encode(cleaned).decode())

    def _blank(self, text: str, labelled: bool = False) -> str:
        """All matches are found in the original, so that one blank cannot hide another match."""
        if not self._patterns and not (labelled and (":" in text or "=" in text)):
            return text
        data = text.encode()
        spans = [span for pattern in self._patterns for span in _spans(pattern, data)]
        if labelled and self._labelled:
            spans += _labelled_spans(self._labelled, data)
        return _blank_spans(data, spans) if spans else text


def _labelled_spans(pattern: Any, data: bytes) -> Iterator[tuple[int, int]]:
    """Each field's value. One that fills its line goes on over those below it, as in YAML."""
    line = searched = covered = 0
    for match in pattern.finditer(data):
        key, (start, end) = match.start(1), match.span(2)
        line, searched = data.rfind(b"\n", searched, key) + 1 or line, key
        if end > covered and data[end : end + 1] in b"\r\n":
            lead = LEAD.match(data, line)
            assert lead
            end = covered = _end_of_block(data, end, lead.end() - line)
        yield start, end


def _end_of_block(data: bytes, start: int, indent: int) -> int:
    """Past the lines that are indented further than a key, or are items of its list."""
    block = re.compile(rb"(?:[\r\n]++[ \t]{%d}(?:[ \t]|- )[^\r\n]*+)*+" % indent).match(data, start)
    assert block
    return block.end()


def _spans(pattern: Any, data: bytes) -> Iterator[tuple[int, int]]:
    """One search is linear, but a pattern such as `a*b|a` reads to the end for every match.

    So the searches get an allowance of CPU time, and what is left unsearched is blanked.
    """
    deadline = 0.0
    for count, match in enumerate(pattern.finditer(data), 1):
        yield match.span()
        if count % 16 == 0:
            deadline = deadline or time.thread_time() + SPARE_SECONDS + SECONDS_A_BYTE * len(data)
            if time.thread_time() > deadline + SECONDS_A_MATCH * count:
                yield match.end(), len(data)
                return


def _blank_spans(data: bytes, spans: list[tuple[int, int]]) -> str:
    kept, position = [], 0
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if start >= position:
            kept.append(data[position:start])
        position = max(position, end)
    return BLANK.encode().join([*kept, data[position:]]).decode(errors="replace")
