"""Reading an audit folder while the gateway writes it. Blocking, and safe from any thread."""

import sys
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from itertools import islice, pairwise
from pathlib import Path

import msgspec

from mtlsgw.audit.format import (
    CURRENT,
    END,
    Checkpoint,
    Head,
    Position,
    Segment,
    Totals,
    audit_folder,
    hash_of,
    place_of,
    read_checkpoint,
    rotated_files,
    stamp,
)
from mtlsgw.audit.query import WINDOW, Filter, Joiner, Page, Row, page_of
from pki.durations import parse_duration
from pki.errors import UserError

# Reading an audit folder while the gateway writes it. Blocking, and safe from any thread.


class Summary(msgspec.Struct):
    """What the log's two ends say of it. Nothing here is verified."""

    chain: str
    first: Position
    last: Position
    signed: Head  # The last checkpoint.
    closed: bool
    totals: Totals
    files: int
    size: int


class Reader:
    """Keeps nothing between calls: each sees the log as it then is."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def lines(self, start: int = 0, stop: int = END, needle: bytes = b"") -> Iterator[bytes]:
        """Records `start` to `stop - 1`, without newlines. Some without `needle` are left out."""
        for block in self.blocks(start, stop):
            if needle in block:
                yield from block.split(b"\n")

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        """The same records, many at a time. No block reaches from one file into the next."""
        for segment in self._segments(start, stop):
            yield from segment.forward(*_offsets(segment, start, stop))

    def every_line(self) -> Iterator[bytes]:
        """All that the files hold, for the verifier: damaged and unfinished lines too."""
        for segment in self._segments():
            for block in segment.forward(0, segment.end):
                yield from block.split(b"\n")
            if segment.end < segment.size:
                yield segment.read(segment.end, segment.size)

    def page(self, wanted: Filter, limit: int = 100, before: int | None = None) -> Page:
        start, stop = self.span(wanted)
        stop = min(stop, before or END)
        lines = self._newest_first(start, stop + WINDOW, wanted.needle)
        return page_of(lines, wanted, limit, None if stop == END else stop)

    def span(self, wanted: Filter) -> tuple[int, int]:
        """Numbers of records, as a range, outside which none is of the wanted time."""
        start = 0 if wanted.since is None else self._first_since(stamp(wanted.since))
        return start, END if wanted.until is None else self._first_beyond(stamp(wanted.until))

    def counts(self, edges: Sequence[float]) -> list[Totals]:
        """Decisions between each pair of these ascending times, from the running totals."""
        begun = [first for segment in self._segments() if (first := segment.first())]
        return between([self._totals_at(stamp(edge), begun) for edge in edges])

    def summary(self) -> Summary:
        files = size = 0
        first = None
        for segment in self._segments():
            files, size, first = files + 1, size + segment.size, first or segment.first()
        for segment in self._segments(newest_first=True):
            if first and (found := _last_checkpoint(segment, segment.end)):
                checkpoint, line = found
                place, last = place_of(line), segment.last()
                assert place and last
                signed = Head(checkpoint.chain, place.seq, hash_of(line).decode())
                closed = checkpoint.closed and place == last
                return Summary(
                    checkpoint.chain, first, last, signed, closed, checkpoint.totals, files, size
                )
        raise UserError(f"the audit log in {self.folder} has no checkpoint; it is damaged")

    def size(self) -> int:
        return sum(segment.size for segment in self._segments())

    def _newest_first(self, start: int, stop: int, needle: bytes) -> Iterator[bytes]:
        for segment in self._segments(start, stop, newest_first=True):
            for block in segment.backward(*_offsets(segment, start, stop)):
                if needle in block:
                    yield from reversed(block.split(b"\n"))
                else:  # One line shows the page how far it has come.
                    yield block.partition(b"\n")[0]

    # Time runs forward within a file, but may have stepped back between two.

    def _first_since(self, time: str) -> int:
        for segment in self._segments():
            if (last := segment.last()) and last.time >= time:
                return _first_at(segment, time)
        return END

    def _first_beyond(self, time: str) -> int:
        for segment in self._segments(newest_first=True):
            if (first := segment.first()) and first.time < time:
                return _first_at(segment, time)
        return 1

    def _totals_at(self, time: str, begun: list[Position]) -> Totals:
        # Before the log begins, its opening checkpoint stands for all that was pruned.
        oldest = begun[0].seq if begun else 0
        seq = next((first.seq for first in reversed(begun) if first.time < time), oldest)
        for segment in self._segments(seq):
            offset = segment.find(lambda place: place.seq > seq and place.time >= time)
            if found := _last_checkpoint(segment, offset):
                return found[0].totals
        return Totals()

    def _segments(
        self, start: int = 0, stop: int = END, *, newest_first: bool = False
    ) -> Iterator[Segment]:
        """The files that hold records in that range, each open for as long as its turn lasts."""
        with self._files() as files:
            firsts = list(files)
            chosen = [s for s in firsts[max(bisect_right(firsts, start) - 1, 0) :] if s < stop]
            for file in (files[seq] for seq in (chosen[::-1] if newest_first else chosen)):
                if isinstance(file, Segment):
                    yield file
                    continue
                with suppress(FileNotFoundError), Segment(file) as segment:  # Else just pruned.
                    yield segment

    @contextmanager
    def _files(self) -> Iterator[dict[int, Path | Segment]]:
        with ExitStack() as held:
            # The current file is opened before the others are listed, so that a rotation
            # in between can show it twice, but cannot hide it.
            try:
                current = held.enter_context(Segment(self.folder / CURRENT))
            except FileNotFoundError:
                current = None
            files: dict[int, Path | Segment] = {}
            if self.folder.is_dir():
                files.update(rotated_files(self.folder))
            if current:
                first = current.first()
                files[first.seq if first else END - 1] = current
            if not files:
                raise UserError(f"there is no audit log in {self.folder}; has the gateway run?")
            yield dict(sorted(files.items()))


def between(running: Sequence[Totals]) -> list[Totals]:
    return [
        Totals(max(b.allowed - a.allowed, 0), max(b.refused - a.refused, 0))
        for a, b in pairwise(running)
    ]


def _offsets(segment: Segment, start: int, stop: int) -> tuple[int, int]:
    begin = segment.find(lambda place: place.seq >= start)
    return begin, segment.end if stop >= END else segment.find(lambda place: place.seq >= stop)


def _first_at(segment: Segment, time: str) -> int:
    """The number of the first record at or after `time`, be it the next one to be written."""
    offset = segment.find(lambda place: place.time >= time)
    place, last = segment.record_from(offset)[1], segment.last()
    return place.seq if place else last.seq + 1 if last else END


def _last_checkpoint(segment: Segment, offset: int) -> tuple[Checkpoint, bytes] | None:
    """The last one before `offset`, with its totals brought up to there, and its line."""
    later: list[bytes] = []
    for line in segment.lines_before(offset):
        if b'"type":"checkpoint"' in line and (checkpoint := read_checkpoint(line)):
            checkpoint.totals.add(later)
            return checkpoint, line
        if b'"type":"decision"' in line:
            later.append(line)
    return None


# Rows from an audit folder, oldest first: those there now, or also those to come.

POLL = 0.25  # Seconds. Also how long a call is given to show its result in the same row.


def start_of_last(reader: Reader, wanted: Filter, count: int) -> int:
    """The record with which the last `count` wanted rows begin."""
    before = reader.summary().last.seq + 1
    while count > 0:
        page = reader.page(wanted, min(count, WINDOW), before)
        if page.cursor is None:
            return 0
        before, count = page.cursor, count - len(page.rows)
    return before


def present_lines(reader: Reader, wanted: Filter, start: int = 0) -> Iterator[bytes]:
    """Enough of the log to make every wanted row from record `start` on."""
    since, until = reader.span(wanted)
    return reader.lines(max(start, since), min(until + WINDOW, END), wanted.needle)


def followed_rows(reader: Reader, joiner: Joiner, start: int = 0) -> Iterator[Row | None]:
    """Never ends. Gives None before each wait, which is the time to flush."""
    followed = reader.summary()
    seen = min(max(start, reader.span(joiner.wanted)[0], 1) - 1, followed.last.seq)
    while True:
        now = reader.summary()
        if now.chain != followed.chain:
            raise UserError(f"a new chain has begun in {reader.folder}; run the command again")
        yield from joiner.feed(reader.lines(seen + 1, now.last.seq + 1, joiner.wanted.needle))
        yield from joiner.release(seen)
        seen = now.last.seq
        yield None
        time.sleep(POLL)


# What `mtlsgw audit` is pointed at: a folder, loose files or standard input.

STDIN = Path("-")
LINES_PER_STEP = 2000


def reader_of(paths: Sequence[Path]) -> Reader | None:
    """For an audit folder, or the state folder above it. None for files."""
    if not any(path.is_dir() for path in paths):
        return None
    if len(paths) > 1:
        raise UserError("name one folder, or the files of one log in their order")
    return Reader(audit_folder(paths[0]) if audit_folder(paths[0]).is_dir() else paths[0])


def lines_of(paths: Sequence[Path]) -> Iterator[bytes]:
    for path in paths:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            yield from file


def size_of(paths: Sequence[Path]) -> int | None:
    return sum(path.stat().st_size for path in paths) if all(map(Path.is_file, paths)) else None


def with_progress(lines: Iterator[bytes], size: int | None, doing: str) -> Iterator[bytes]:
    """Draws a bar while the lines are read, if standard error is a terminal."""
    return _drawing(lines, size, doing) if sys.stderr.isatty() else lines


def _drawing(lines: Iterator[bytes], size: int | None, doing: str) -> Iterator[bytes]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(doing, total=size)
        while some := list(islice(lines, LINES_PER_STEP)):
            yield from some
            progress.advance(task, sum(map(len, some)))


def parse_time(text: str) -> float:
    """A time in ISO 8601, in UTC unless it says otherwise, or a duration before now."""
    try:
        return max(time.time() - parse_duration(text.strip().removesuffix("ago")), 0)
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(text.strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        raise UserError(
            f"{text!r} is not a time; write 2h or 7d for so long ago, "
            "or 2027-01-31 or 2027-01-31T14:00 for a time in UTC"
        ) from None
