"""From lines, wherever they are kept, to rows: a call's decision and its result as one."""

import json
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from mtlsgw.audit.format import END, place_of, stamp
from pki.names import printable

# Which rows are wanted.

Row = dict[str, Any]

# Of a decision and its result.
IN_BOTH = ("identity", "agent", "person", "tool", "backend", "request")
FIELDS = (*IN_BOTH, "decision", "reason", "outcome")


@dataclass(frozen=True, kw_only=True)
class Filter:
    """A row must pass all that is given. Text is matched whole, or up to a closing `*`."""

    identity: str | None = None
    agent: str | None = None
    person: str | None = None
    tool: str | None = None
    backend: str | None = None
    request: str | None = None
    decision: str | None = None
    reason: str | None = None
    outcome: str | None = None
    only: Literal["calls", "events"] | None = None
    since: float | None = None
    until: float | None = None  # Not included.

    @cached_property
    def needle(self) -> bytes:
        """Bytes that every line of a wanted row holds, so that others need no decoding."""
        if self.only == "events":
            return b'"type":"event"'
        for name, text in self._wanted:
            if name in IN_BOTH or text == "refused":
                return _as_logged(name, text)
        return b""

    @property
    def skips(self) -> bool:
        """Whether parts of the log can go unread."""
        return bool(self.needle) or (self.since, self.until) != (None, None)

    def passes(self, row: Row) -> bool:
        if self.only and (row["type"] == "event") != (self.only == "events"):
            return False
        since, until = self.times
        return since <= row["time"] < until and all(_has(row, *each) for each in self._wanted)

    @cached_property
    def _wanted(self) -> list[tuple[str, str]]:
        return [(name, text) for name in FIELDS if (text := getattr(self, name))]

    @cached_property
    def times(self) -> tuple[str, str]:
        since, until = self.since, self.until
        return "" if since is None else stamp(since), "~" if until is None else stamp(until)


def _has(row: Row, name: str, text: str) -> bool:
    value, counted = row.get(name), row.get("reasons")
    if name == "reason" and isinstance(counted, dict):
        return any(_matches(each, text) for each in counted)
    return isinstance(value, str) and _matches(value, text)


def _matches(value: str, text: str) -> bool:
    return value.startswith(text[:-1]) if text.endswith("*") else value == text


def _as_logged(name: str, text: str) -> bytes:
    field = msgspec.json.encode({name: text.removesuffix("*").encode(errors="replace").decode()})
    return field[1:-2] if text.endswith("*") else field[1:-1]


# From lines, wherever they are kept, to rows: a call's decision and its result as one.

# A result more than this many records after its decision is a row of its own.
# That bounds what is held going forward, and what is read twice going back.
WINDOW = 10_000
# The work of one page.
MOST_DECODED = 40_000
MOST_PASSED = 1_000_000


class Page(msgspec.Struct):
    rows: list[Row]  # Newest first. May be short, or empty, while there is more.
    cursor: int | None  # The next page's `before`; None at the log's beginning.
    unreadable: int = 0


class Joiner:
    """Oldest first. Holds each allowed call back, with all after it, until its result comes."""

    def __init__(self, wanted: Filter) -> None:
        self.unreadable = 0
        self.wanted = wanted
        self._rows: deque[Row] = deque()
        self._open: dict[int, Row] = {}
        self._released = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._open)

    def rows(self, lines: Iterable[bytes]) -> Iterator[Row]:
        """For lines that are all there is."""
        yield from self.feed(lines)
        yield from self.release()

    def feed(self, lines: Iterable[bytes]) -> Iterator[Row]:
        needle = self.wanted.needle
        for line in lines:
            if needle not in line:
                continue
            if (record := _decode(line.removeprefix(BOM_UTF8))) is None:
                self.unreadable += bool(line.strip())
                continue
            self._take(record)
            yield from self._ready(record["seq"] - WINDOW)

    def release(self, through: int = END) -> Iterator[Row]:
        """Stop waiting for calls up to this record. Their results become rows of their own."""
        self._released = max(self._released, through)
        yield from self._ready(through)

    def _take(self, record: Row) -> None:
        if record["type"] == "checkpoint":
            return
        if record["type"] != "result":
            self._rows.append(record)
            if record.get("decision") == "allowed":
                self._open[record["seq"]] = record
        elif _is_late(record):
            self._rows.append(_alone(record))
        elif call := self._open.pop(record["of"], None):
            _join(call, record)
        elif record["of"] <= self._released:
            self._rows.append(_alone(record))

    def _ready(self, overdue: int) -> Iterator[Row]:
        rows = self._rows
        while rows and (rows[0]["seq"] not in self._open or rows[0]["seq"] <= overdue):
            row = rows.popleft()
            self._open.pop(row["seq"], None)
            if self.wanted.passes(row):
                yield row


def page_of(
    newest_first: Iterable[bytes], wanted: Filter, limit: int = 100, before: int | None = None
) -> Page:
    """Rows before record `before`. The lines must begin WINDOW records after it, or later."""
    page, results, decoded = Page([], None), dict[int, Row](), 0
    for line in newest_first:
        if not (place := place_of(line)):
            page.unreadable += 1
            continue
        seq = place.seq
        before = before or seq + 1
        if wanted.needle in line:
            decoded += 1
            record = _decode(line)
            page.unreadable += record is None
            row = record and _going_back(record, results)
            if row and seq < before and wanted.passes(row):
                page.rows.append(row)
        spent = decoded >= MOST_DECODED or before - seq >= MOST_PASSED
        if seq < before and (spent or len(page.rows) >= limit):
            page.cursor = seq
            break
    return page


def _going_back(record: Row, results: dict[int, Row]) -> Row | None:
    if record["type"] == "checkpoint":
        return None
    if record["type"] != "result":
        if result := results.pop(record["seq"], None):
            _join(record, result)
        return record
    if _is_late(record):
        return _alone(record)
    results[record["of"]] = record
    return None


def _decode(line: bytes) -> Row | None:
    try:
        record = _decode_object(line)
    except (ValueError, RecursionError):
        return None
    record.pop("hash", None)
    get = record.get
    whole = type(get("seq")) is type(get("of", 0)) is int
    return record if whole and type(get("time")) is type(get("type")) is str else None


_decode_object = msgspec.json.Decoder(Row).decode


def _is_late(result: Row) -> bool:
    return "of" not in result or bool(result["seq"] - result["of"] > WINDOW)


def _join(call: Row, result: Row) -> None:
    seq, time = call["seq"], call["time"]
    call.update(result, seq=seq, time=time, type="decision")
    del call["of"]


def _alone(result: Row) -> Row:
    return result | {"decision": "allowed"}


# Rows as text, JSON and CSV. What a caller wrote stays inert in each.

COLUMNS = (
    *("time", "seq", "request", "identity", "serial", "agent", "address", "method", "tool"),
    *("backend", "class", "decision", "reason", "count", "approval", "outcome", "duration_ms"),
    *("arguments", "digest", "values", "config", "event"),
)
CSV_HEADER = ",".join((*COLUMNS, "other"))
IN_TEXT = ("agent", "person", "class", "approval", "replay_of", "count", "values", "detail", "node")
NOT_IN_EVENT_TEXT = ("seq", "time", "type", "event", "chain")

BARE = re.compile(r'[^ "]+')
# Where a spreadsheet would begin a formula. Some split cells at semicolons, quoted or not.
FORMULA = re.compile(r'(^|;)(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def as_text(row: Row) -> str:
    time = _word(row["time"])
    if row["type"] == "event":
        facts = [f"{_word(k)}={_word(v)}" for k, v in row.items() if k not in NOT_IN_EVENT_TEXT]
        return " ".join([f"{time}  {'event':7}  {_word(row.get('event'))}", *facts])
    get = row.get
    who, what = get("identity") or get("address"), get("tool") or get("method")
    fate = [_word(row[name]) for name in ("outcome", "reason") if name in row]
    if "duration_ms" in row:
        fate.append(f"{_word(row['duration_ms'])}ms")
    if get("tool") and get("method", "tools/call") != "tools/call":  # Else it reads as a call.
        fate.append(f"method={_word(row['method'])}")
    fate += [f"{name}={_word(row[name])}" for name in IN_TEXT if name in row]
    line = f"{time}  {_word(get('decision')):7}  {_word(who):12}  {_word(what):20}  "
    return (line + " ".join(fate)).rstrip()


def as_json(row: Row) -> str:
    text = _json(row)
    return text if text.isprintable() else json.dumps(row, separators=(",", ":"))


def as_csv(row: Row) -> str:
    other = {name: value for name, value in row.items() if name not in _IN_COLUMNS}
    return ",".join([*(_cell(row.get(name)) for name in COLUMNS), _cell(other or None)])


_IN_COLUMNS = frozenset((*COLUMNS, "type"))


def _word(value: Any) -> str:
    """One word, or else quoted, so that no value can pose as the columns after it."""
    if value is None:
        return "-"
    return _visible(value if isinstance(value, str) and BARE.fullmatch(value) else _json(value))


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if type(value) in (int, float):
        return str(value)
    text = _visible(value if isinstance(value, str) else _json(value))
    if FORMULA.search(text):
        text = FORMULA.sub(r"\1'", text)
    return '"' + text.replace('"', '""') + '"'


def _visible(text: str) -> str:
    return text if text.isprintable() else printable(text)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
