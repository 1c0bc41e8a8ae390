"""Turning audit records into rows: selecting, joining and rendering them. No I/O.

A call has two records, its decision and later its result. A row shows both as one, at the
decision's position. An event is a row by itself, and checkpoints are left out. `Joiner` makes rows
from oldest to newest, and `page_of` makes the same rows from newest to oldest.
"""

import json
import re
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec

from mtlsgw.audit.format import END, position_of, stamp
from pki.names import printable

Row = dict[str, Any]


class SourcedRow(dict[str, Any]):
    """A row with the lines that it was made from, so that exactly those can be verified."""

    __slots__ = ("lines",)
    lines: tuple[bytes, ...]


# The fields that both a decision and its result have.
IN_BOTH = ("identity", "agent", "person", "tool", "backend", "request")
FIELDS = (*IN_BOTH, "decision", "reason", "outcome", "approval", "approver")
# The other fields are always in lower case.
NAMES = ("identity", "agent", "person", "approver", "tool", "backend")

# A result more than this many records after its decision is a row of its own. That limits what is
# held in memory going forward, and what is read twice going back.
WINDOW = 10_000
# Limits on the work for one page: records decoded, and records scanned.
MAX_DECODED = 40_000
MAX_SCANNED = 1_000_000


# Selecting rows.


@dataclass(frozen=True, kw_only=True)
class Filter:
    """The conditions that a row must all meet. Text matches exactly, or as a prefix with `*`."""

    identity: str | None = None
    agent: str | None = None
    person: str | None = None
    tool: str | None = None
    backend: str | None = None
    request: str | None = None
    decision: str | None = None
    reason: str | None = None
    outcome: str | None = None
    approval: str | None = None  # Also finds the request's event, and the approver's act.
    approver: str | None = None
    any_case: bool = False  # Slow: every line must be decoded.
    only: Literal["calls", "events"] | None = None
    since: float | None = None
    until: float | None = None  # Not included.

    @cached_property
    def prefilter(self) -> bytes:
        """Bytes that every line of a wanted row contains, so that others need no decoding."""
        if self.only == "events":
            return b'"type":"event"'
        for name, text in () if self.any_case else self._wanted:
            if name in IN_BOTH or text == "refused":
                return _as_logged(name, text)
        return b""

    @property
    def skips(self) -> bool:
        """Whether parts of the log can go unread."""
        return bool(self.prefilter) or (self.since, self.until) != (None, None)

    def passes(self, row: Row) -> bool:
        if self.only and (row["type"] == "event") != (self.only == "events"):
            return False
        since, until = self.times
        return since <= row["time"] < until and all(self._has(row, *each) for each in self._wanted)

    def _has(self, row: Row, name: str, text: str) -> bool:
        value, counted = row.get(name), row.get("reasons")
        if name == "reason" and isinstance(counted, dict):
            return any(_matches(each, text) for each in counted)
        if name == "approval":
            value = approval_of(row)
        if not isinstance(value, str):
            return False
        return _matches(value.lower(), text.lower()) if self.any_case else _matches(value, text)

    @cached_property
    def _wanted(self) -> list[tuple[str, str]]:
        given = ((name, text) for name in FIELDS if (text := getattr(self, name)))
        return [(name, text if name in NAMES else text.lower()) for name, text in given]

    @cached_property
    def times(self) -> tuple[str, str]:
        """`since` and `until` as records write times. The defaults sort before and after all."""
        since, until = self.since, self.until
        return "" if since is None else stamp(since), "~" if until is None else stamp(until)


def approval_of(row: Row) -> Any:
    """The id of the request for approval that a row is about, or None."""
    is_act, values = row.get("method") in ("admin/approve", "admin/deny"), row.get("values")
    return values.get("approval") if is_act and isinstance(values, dict) else row.get("approval")


def _matches(value: str, text: str) -> bool:
    return value.startswith(text[:-1]) if text.endswith("*") else value == text


def _as_logged(name: str, text: str) -> bytes:
    """The field as it appears in a line. For a prefix, without the closing quote."""
    field = msgspec.json.encode({name: text.removesuffix("*").encode(errors="replace").decode()})
    return field[1:-2] if text.endswith("*") else field[1:-1]


# Joining each decision with its result.


class Page(msgspec.Struct):
    """One page of a search, with the number of lines that could not be decoded."""

    rows: list[SourcedRow]  # Newest first. It may be short or empty even though there are more.
    cursor: int | None  # The next page's `before`; None at the log's beginning.
    unreadable: int = 0


class Joiner:
    """Makes the wanted rows from lines that come oldest first.

    To keep the order, it holds back an allowed call, and all rows after it, until the call's result
    comes, WINDOW records have passed, or `release` is called.
    """

    def __init__(self, wanted: Filter) -> None:
        self.unreadable = 0
        self.wanted = wanted
        self._rows: deque[SourcedRow] = deque()
        self._open: dict[int, SourcedRow] = {}
        self._released = 0

    @property
    def is_waiting(self) -> bool:
        return bool(self._open)

    def rows(self, lines: Iterable[bytes]) -> Iterator[Row]:
        """Yield all rows, when no more lines will follow these."""
        yield from self.feed(lines)
        yield from self.release()

    def feed(self, lines: Iterable[bytes]) -> Iterator[SourcedRow]:
        """Take more lines, and yield the rows that are complete."""
        prefilter = self.wanted.prefilter
        for line in lines:
            if prefilter not in line:
                continue
            if (record := _decode(line.removeprefix(BOM_UTF8))) is None:
                self.unreadable += bool(line.strip())
                continue
            self._take(record)
            yield from self._ready(record["seq"] - WINDOW)

    def release(self, through: int = END) -> Iterator[SourcedRow]:
        """Stop waiting for the calls up to this record. Their results become rows of their own."""
        self._released = max(self._released, through)
        yield from self._ready(through)

    def _take(self, record: SourcedRow) -> None:
        if record["type"] == "checkpoint":
            return
        if record["type"] != "result":
            self._rows.append(record)
            if record.get("decision") == "allowed":
                self._open[record["seq"]] = record
        elif _is_late(record):
            self._rows.append(_unjoined(record))
        elif call := self._open.pop(record["of"], None):
            _join(call, record)
        elif record["of"] <= self._released:
            self._rows.append(_unjoined(record))

    def _ready(self, overdue: int) -> Iterator[SourcedRow]:
        rows = self._rows
        while rows and (rows[0]["seq"] not in self._open or rows[0]["seq"] <= overdue):
            row = rows.popleft()
            self._open.pop(row["seq"], None)
            if self.wanted.passes(row):
                yield row


def page_of(
    newest_first: Iterable[bytes], wanted: Filter, limit: int = 100, before: int | None = None
) -> Page:
    """Make a page of the rows before record `before`.

    The lines must begin at least WINDOW records after it, so that they include the rows' results.
    """
    page, results, decoded = Page([], None), dict[int, SourcedRow](), 0
    for line in newest_first:
        if not (position := position_of(line)):
            page.unreadable += 1
            continue
        seq = position.seq
        before = before or seq + 1
        if wanted.prefilter in line:
            decoded += 1
            record = _decode(line)
            page.unreadable += record is None
            row = record and _going_back(record, results)
            if row and seq < before and wanted.passes(row):
                page.rows.append(row)
        exhausted = decoded >= MAX_DECODED or before - seq >= MAX_SCANNED
        if seq < before and (exhausted or len(page.rows) >= limit):
            page.cursor = seq
            break
    return page


def _going_back(record: SourcedRow, results: dict[int, SourcedRow]) -> SourcedRow | None:
    """Return the row that this record completes. A result waits in `results` for its decision."""
    if record["type"] == "checkpoint":
        return None
    if record["type"] != "result":
        if result := results.pop(record["seq"], None):
            _join(record, result)
        return record
    if _is_late(record):
        return _unjoined(record)
    results[record["of"]] = record
    return None


def _decode(line: bytes) -> SourcedRow | None:
    try:
        record = SourcedRow(_decode_object(line))
    except (ValueError, RecursionError):
        return None
    record.lines = (line,)
    record.pop("hash", None)
    get = record.get
    whole = type(get("seq")) is type(get("of", 0)) is int
    return record if whole and type(get("time")) is type(get("type")) is str else None


_decode_object = msgspec.json.Decoder(Row).decode


def _is_late(result: Row) -> bool:
    return "of" not in result or bool(result["seq"] - result["of"] > WINDOW)


def _join(call: SourcedRow, result: SourcedRow) -> None:
    seq, time = call["seq"], call["time"]
    call.update(result, seq=seq, time=time, type="decision")
    call.lines += result.lines
    del call["of"]


def _unjoined(result: SourcedRow) -> SourcedRow:
    """Make a row of a result that is not joined to its decision."""
    result["decision"] = "allowed"
    return result


# Rendering. No text from a caller may act on a terminal or a spreadsheet.

COLUMNS = (
    *("time", "seq", "request", "identity", "serial", "agent", "address", "method", "tool"),
    *("backend", "class", "decision", "reason", "count", "approval", "outcome", "duration_ms"),
    *("arguments", "digest", "values", "config", "event"),
)
CSV_HEADER = ",".join((*COLUMNS, "other"))

_IN_COLUMNS = frozenset((*COLUMNS, "type"))

IN_TEXT = (
    *("agent", "person", "class", "approval", "approver", "replay_of", "count", "values"),
    *("detail", "node"),
)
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
    details = [_word(row[name]) for name in ("outcome", "reason") if name in row]
    if "duration_ms" in row:
        details.append(f"{_word(row['duration_ms'])}ms")
    # Or it would look like a tool call.
    if get("tool") and get("method", "tools/call") != "tools/call":
        details.append(f"method={_word(row['method'])}")
    details += [f"{name}={_word(row[name])}" for name in IN_TEXT if name in row]
    line = f"{time}  {_word(get('decision')):7}  {_word(who):12}  {_word(what):20}  "
    return (line + " ".join(details)).rstrip()


def as_json(row: Row) -> str:
    text = _json(row)
    return text if text.isprintable() else json.dumps(row, separators=(",", ":"))


def as_csv(row: Row) -> str:
    other = {name: value for name, value in row.items() if name not in _IN_COLUMNS}
    return ",".join([*(_cell(row.get(name)) for name in COLUMNS), _cell(other or None)])


def _word(value: Any) -> str:
    """Render a value as one word, or else quoted, so that it cannot imitate further columns."""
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
