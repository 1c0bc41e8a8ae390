"""Replaces configured fields and patterns in a tool's output with `[redacted]`.

A field is found by its name, in any letter case: as a key at any depth, also inside text that is
JSON, and as `name: value` or `name=value` in other text. `formats` finds it in tables and markup.
A pattern is searched for in strings, keys and numbers.

Redaction fails closed: what is too deep, too long or too slow to search is replaced whole, and
a result that names a field whose values cannot be located is refused.

Long JSON is decoded a piece at a time, since all of it at once can take forty times its size.
"""

import base64
import codecs
import heapq
import re
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import tee
from typing import Any

import msgspec
from msgspec import Raw

from mtlsgw.policy.cost import PER_STATE, QUICK_SECONDS, NotQuick, states
from mtlsgw.policy.formats.columns import BLANK, Bytes, FieldNames, Span
from mtlsgw.policy.formats.delimited import TextTables
from mtlsgw.policy.formats.markup import Markup
from mtlsgw.policy.formats.patterns import compile_pattern
from mtlsgw.policy.formats.pieces import kind_of, read_items, read_string, write_string
from mtlsgw.policy.formats.structured import JsonTables
from mtlsgw.protocol.counting import has_more_values
from mtlsgw.protocol.messages import Json, encode
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.rules import Redact, ToolRule

# Keys that are never redacted: the protocol's own fields, and base64, which would be corrupted.
RESULT_KEYS_KEPT = {"resultType", "isError", "requestState", "code"}
RESULT_KEYS_KEPT |= {"progressToken", "progress", "total", "level", "ttlMs", "cacheScope"}
BLOCK_KEYS_KEPT = {"type", "mimeType", "data", "blob", "annotations", "size", "role"}
BLOCK_KEYS = {"text", "resource", "content", "uri", "uriTemplate", "name", "title", "description"}
TEXT_TYPE = re.compile(r"(?i)^text/|[/+-](?:json|jsonl|ndjson|xml|yaml|csv|toml)\s*(?:;|$)")
MEDIA_TYPE = re.compile(r"(?i)(?:image|audio|video)/")
BLOCK_LISTS = {"content", "contents", "messages"}  # Of a tool, a resource and a prompt.
# After `field:` or `field=` in text that is not JSON: a quoted value, or the rest of the line.
# After an opening bracket it is the rest of the text, since no pattern can find the closing one.
TEXT_VALUE = r"""(?:[\[{](?s:.*)|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\r\n]+)"""
KEY_INDENT = re.compile(rb"[ \t]*(?:- +)*")  # What comes before a key on its line.
JSON_START = re.compile(rb"\s*+[\[{]")
MAX_AUDITED_BYTES = 2**15  # Searching more would delay other calls, and the log keeps less anyway.
# The CPU time that one pattern may spend on one text is the sum of these parts.
BASE_SECONDS, SECONDS_PER_BYTE, SECONDS_PER_MATCH = 0.1, 1e-7, 5e-5
AUDITED_SECONDS = 0.05  # For each value.
LABEL_STATES = 5  # A search for fields is as quick as one for a pattern of this size.
MENTION_SECONDS = 3e-8  # For each character, to find whether a text has a field's name at all.
FREE_STEPS = 200
PIECE = 2**16  # Bytes of JSON that are decoded at once.
QUICK_VALUES = 2000  # Decoding more could take longer than `QUICK_SECONDS`.


class _Budget:
    """The time that a quick redactor has left."""

    def __init__(self, seconds: float) -> None:
        self._deadline, self._for_searches, self._steps = time.thread_time() + seconds, seconds, 0

    def step(self, worst_seconds: float = 0) -> None:
        """A search cannot be interrupted, so its worst case is counted before it starts.

        The clock is not read at first, so a garbage collection cannot fail a small value.
        """
        self._for_searches -= worst_seconds
        self._steps += 1
        late = self._steps > FREE_STEPS and time.thread_time() > self._deadline
        if late or self._for_searches < 0:
            raise NotQuick


def redactions(rule: ToolRule) -> Redact:
    """An entry's `redact` setting in its full form. A plain list names fields."""
    return rule.redact if isinstance(rule.redact, Redact) else Redact(fields=rule.redact)


class Redactor:
    """Applies the `redact` settings of all entries that match one tool. It returns copies."""

    def __init__(self, wanted: Sequence[Redact]) -> None:
        # `customer.email` may be one key or a path, so both it and `email` are redacted.
        fields = {n for each in wanted for f in each.fields for n in (f, f.split(".")[-1]) if n}
        self._names = names = FieldNames(fields)
        self._fields = names.folded
        self._patterns = [compile_pattern(p) for each in wanted for p in each.patterns]
        if fields:
            self._text_tables, self._markup = TextTables(names), Markup(names)
            self._json_tables = JsonTables(self._text_tables, lambda: None)
        label = rf"""(?i)(?:^|[^\pL\pN_])({names.for_re2})[\\"'*`]*[ \t]*[:=]\s*({TEXT_VALUE})"""
        self._labelled = compile_pattern(label) if fields else None
        self._wanted = wanted
        self._budget: _Budget | None = None
        slowest = max([LABEL_STATES, *(states(p) for each in wanted for p in each.patterns)])
        self._seconds_per_byte = PER_STATE * slowest  # Of one search, at worst.

    def __reduce__(self) -> tuple[Any, ...]:
        return Redactor, (self._wanted,)

    def quick(self, seconds: float = QUICK_SECONDS) -> "Redactor":
        """A copy that raises NotQuick rather than work for much longer than this."""
        limited = object.__new__(Redactor)
        vars(limited).update(vars(self), _budget=(budget := _Budget(seconds)))
        if self._fields:
            limited._json_tables = JsonTables(self._text_tables, budget.step)
        return limited

    def _step(self, worst_seconds: float = 0) -> None:
        if self._budget:
            self._budget.step(worst_seconds)

    def _decode(self, text: Raw | str) -> Any:
        if self._budget and len(text) > QUICK_VALUES:
            data = text.encode() if isinstance(text, str) else memoryview(text)
            if len(data) > PIECE or has_more_values(data, QUICK_VALUES):
                raise NotQuick
        return msgspec.json.decode(text)

    def __call__(self, reply: Json) -> Json:
        """Redact a result, an error, or a notification's parameters. Members may be `Raw`."""
        return self._emptying(dict(reply))

    def _emptying(self, reply: Json) -> Json:
        return {key: self._part(key, self._opened(key, reply.pop(key))) for key in list(reply)}

    def consume(self, reply: Json) -> Json:
        """For a long reply. It is emptied to save memory, and its content comes back as `Raw`."""
        done = self._emptying(reply)
        for key in done.keys() & {*BLOCK_LISTS, "structuredContent"}:
            done[key] = done[key] if isinstance(done[key], Raw) else Raw(encode(done[key]))
        return done

    def _opened(self, key: str, value: Any) -> Any:
        """A member in the form that `_part` takes: parsed, unless it is long."""
        if key == "_meta":  # The gateway has parsed its first level, and adds to it later.
            return self._decode(Raw(encode(value)))
        if isinstance(value, Raw) and self._is_piece(value):
            return self._decode(value)
        if isinstance(value, Raw) and key in BLOCK_LISTS and kind_of(value) == "[":
            return list(read_items(value))
        return value

    def _part(self, key: str, value: Any) -> Any:
        if key in BLOCK_LISTS and isinstance(value, list):
            blocks = [self._block(block) for block in value]
            texts = (block.get("text") for block in blocks if isinstance(block, dict))
            for _ in self._items(texts):  # Refuses a header whose rows are in the next block.
                pass
            return blocks
        return value if key in RESULT_KEYS_KEPT else self.value(value)

    def _is_piece(self, json: Raw | str) -> bool:
        """Whether to decode it at once. A quick redactor does, or gives up."""
        return len(json) <= PIECE or self._budget is not None

    def _block(self, block: Any) -> Any:
        if isinstance(block, Raw) and kind_of(block) == "{":
            block = msgspec.json.decode(block, type=dict if len(block) <= PIECE else dict[str, Raw])
        if not isinstance(block, dict):
            return self.value(block)
        done = {
            key: value if key in BLOCK_KEYS_KEPT else self._inner(key, value)
            for key, value in block.items()
        }
        if "blob" in done:
            kind = str(_parsed(done.get("mimeType")))
            if (is_text := bool(TEXT_TYPE.search(kind))) or not MEDIA_TYPE.match(kind):
                done["blob"] = self._blob(done["blob"], is_text)
        return done

    def _blob(self, blob: Any, is_text: bool) -> Any:
        """Redact a resource in base64 that is text, by its type or because it decodes as text."""
        self._step(self._seconds_per_byte * (len(blob) if isinstance(blob, str | Raw) else 0))
        data = base64.b64decode(str(_parsed(blob)))
        has_mark = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if has_mark else "utf-8"
        try:
            text = data.decode(encoding, "replace" if is_text else "strict")
        except UnicodeDecodeError:
            return blob
        cleaned = self.value(text)
        return blob if cleaned == text else base64.b64encode(cleaned.encode(encoding)).decode()

    def _inner(self, key: str, value: Any) -> Any:
        if key not in BLOCK_KEYS and key.casefold() in self._fields:
            return BLANK
        return self._block(value) if key in ("resource", "content") else self.value(value)

    def audited(self, values: Json) -> Json:
        """Redact argument values for the audit log. A costly one does not blank the others."""
        return {k: self.quick(AUDITED_SECONDS)._audited(k, value) for k, value in values.items()}

    def _audited(self, name: str, value: Any) -> Any:
        if name.casefold() in self._fields or len(encode(value)) > MAX_AUDITED_BYTES:
            return BLANK
        try:
            return self.value(value)
        except (NotQuick, Refused):
            return BLANK

    def value(self, value: Any) -> Any:
        """Redact any JSON value."""
        try:
            return self._value(value)
        except RecursionError:
            return BLANK

    def _value(self, value: Any) -> Any:
        self._step()
        if isinstance(value, dict):
            return {
                self._blank(key): BLANK if key.casefold() in self._fields else self._value(item)
                for key, item in self._members(value).items()
            }
        if isinstance(value, list):
            return [self._value(item) for item in self._items(value)]
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Raw):
            return Raw(self._rewritten(value)[0])
        is_number = type(value) in (int, float)
        return BLANK if is_number and self._blank(str(value)) != str(value) else value

    def _members(self, members: Json) -> Json:
        return self._json_tables.members(members) if self._fields else members

    def _items(self, items: Iterable[Any]) -> Iterable[Any]:
        return self._json_tables.items(items) if self._fields else items

    def _rewritten(self, json: Raw) -> tuple[bytearray, bool]:
        """Long JSON with `_value` applied, and whether that changed anything."""
        out = bytearray()
        return out, self._write(json, out)

    def _write(self, json: Raw, out: bytearray) -> bool:
        kind = kind_of(json)
        if len(json) <= PIECE or kind not in '[{"':
            cleaned = self._value(value := msgspec.json.decode(json))
            out += encode(cleaned)
            return bool(cleaned != value)
        if kind == '"':
            text = self._long_text(read_string(json))
            write_string(read_string(json) if text is None else text, out)
            return text is not None
        out += kind.encode()
        changed, start = False, len(out)
        if kind == "[":
            before, items = tee(read_items(json))
            for original, item in zip(before, self._items(items), strict=True):
                out += b"," * (len(out) > start)
                changed |= self._write(item, out) or item is not original
        else:
            originals = msgspec.json.decode(json, type=dict[str, Raw])
            changed = (members := self._members(originals)) is not originals
            for key, item in members.items():
                shown, is_field = self._blank(key), key.casefold() in self._fields
                out += b"," * (len(out) > start) + encode(shown) + b":"
                out += encode(BLANK) if is_field else b""
                changed |= (is_field or self._write(item, out)) or shown != key
        out += b"]" if kind == "[" else b"}"
        return changed

    def _text(self, text: str) -> str:
        """Redact a string. If it is JSON, decode it first, because escapes could hide a match."""
        if not self._is_piece(text):
            blanked = self._long_text(text.encode())
            return text if blanked is None else blanked.decode(errors="replace")
        if not text.lstrip().startswith(("{", "[")):
            return self._blank(text, labelled=True)
        try:
            cleaned = self._value(inner := self._decode(text))
        except msgspec.DecodeError:
            return self._blank(text, labelled=True)
        if cleaned == inner:
            return self._blank(text)
        return self._blank(encode(cleaned).decode())

    def _long_text(self, data: Bytes) -> bytearray | None:
        """`_text`, for UTF-8. None if nothing changes."""
        if JSON_START.match(data):
            with suppress(msgspec.DecodeError):
                cleaned, changed = self._rewritten(msgspec.json.decode(data, type=Raw))
                if changed:
                    del data
                    return self._blanked(cleaned, labelled=False) or cleaned
                del cleaned
                return self._blanked(data, labelled=False)
        return self._blanked(data, labelled=bool(self._fields and self._names.in_bytes(data)))

    def _blank(self, text: str, labelled: bool = False) -> str:
        """Replace the patterns' matches and, if `labelled`, the values of the fields."""
        if labelled := labelled and bool(self._fields):
            self._step(MENTION_SECONDS * len(self._fields) * len(text))
            labelled = self._names.mentioned(text) is not None
        if not self._patterns and not labelled:
            return text
        blanked = self._blanked(text.encode(), labelled)
        return blanked.decode(errors="replace") if blanked else text

    def _blanked(self, data: Bytes, labelled: bool) -> bytearray | None:
        """None if nothing changes.

        All matches are found in the original text, so one replacement cannot hide another match.
        """
        found = [self._collect(_spans(pattern, data), len(data)) for pattern in self._patterns]
        if labelled and self._labelled:
            found.append(self._collect(_labelled_spans(self._labelled, data), len(data)))
            found.append(self._collect(self._markup.spans(data, self._step), len(data)))
            found += (self._collect(s, 0) for s in self._text_tables.searches(data, self._step))
        if not any(found):
            return None
        pairs = (zip(each, each, strict=True) for each in map(iter, found))
        blanked = _blank_spans(data, heapq.merge(*pairs))
        return None if blanked == data else blanked

    def _collect(self, spans: Iterator[Span], size: int) -> "array[int]":
        """Starts and ends in turn, in an eighth of the memory that a list of pairs would take."""
        found = array("Q")
        self._step(self._seconds_per_byte * size)
        for span in spans:
            found.extend(span)
            self._step()
        return found


def _parsed(value: Any) -> Any:
    return msgspec.json.decode(value) if isinstance(value, Raw) else value


def _labelled_spans(pattern: Any, data: Bytes) -> Iterator[Span]:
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
        is_quoted = end - start > 1 and data[start] == data[end - 1] and data[start] in b"\"'"
        yield start + is_quoted, end - is_quoted


def _end_of_block(data: Bytes, start: int, indent: int) -> int:
    """The offset after the lines that are indented further than a key, or are its list items."""
    block = re.compile(rb"(?:[\r\n]++[ \t]{%d}(?:[ \t]|- )[^\r\n]*+)*+" % indent).match(data, start)
    assert block
    return block.end()


def _spans(pattern: Any, data: Bytes) -> Iterator[Span]:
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


def _blank_spans(data: Bytes, spans: Iterable[Span]) -> bytearray:
    """Replace the spans, which are in order. Those that overlap become one."""
    out, view, position = bytearray(), memoryview(data), 0
    for start, end in spans:
        if start < end:
            if start >= position:
                out += view[position:start]
                out += BLANK.encode()
            position = max(position, end)
    out += view[position:]
    return out
