"""Reading one gateway's audit log, also while the gateway writes it.

Everything here blocks, and is safe from any thread. There is no index: records are found by
bisection on their number or time, and counts come from the totals in checkpoints. Nothing here
verifies the log.
"""

import re
import sys
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from itertools import islice, pairwise
from pathlib import Path

import msgspec

from mtlsgw.audit import format
from mtlsgw.audit.format import END, Checkpoint, Head, Position, Segment, Totals, stamp
from mtlsgw.audit.query import WINDOW, Filter, Joiner, Page, Row, page_of
from pki.durations import DAY, parse_duration
from pki.errors import UserError

# Seconds between looks at a followed log. A call waits as long for its result to join its row.
POLL = 0.25

STDIN = Path("-")
LINES_PER_STEP = 2000

DAYS_AGO = {"today": 0, "yesterday": 1}
# A unit of time in full or shortened. The group that matches is the letter for it.
UNIT_WORD = re.compile(r"(?:(s)ec(?:ond)?|(m)in(?:ute)?|(h)(?:ou)?r|(d)ay|(w)eek)s?\b")


class Summary(msgspec.Struct):
    """An overview of a log, taken from its two ends and not verified."""

    chain: str
    first: Position
    last: Position
    signed: Head  # The last checkpoint.
    closed: bool
    totals: Totals
    files: int
    size: int


class Reader:
    """Reads an audit folder. It keeps no state, so each call sees the log as it is then.

    Its methods raise UserError if the folder holds no log.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def lines(self, start: int = 0, stop: int = END, prefilter: bytes = b"") -> Iterator[bytes]:
        """Yield records `start` to `stop - 1`, without newlines.

        Blocks that do not contain `prefilter` are skipped. Other lines without it still come.
        """
        for block in self.blocks(start, stop):
            if prefilter in block:
                yield from block.split(b"\n")

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield the same records in blocks of whole lines. No block spans two files."""
        for segment in self.segments(start, stop):
            yield from segment.forward(*_offsets(segment, start, stop))

    def every_line(self) -> Iterator[bytes]:
        """Yield every line, for the verifier: damaged and unfinished ones too."""
        for segment in self.segments():
            yield from lines_in(segment)

    def page(self, wanted: Filter, limit: int = 100, before: int | None = None) -> Page:
        """Return up to `limit` wanted rows before record `before`, newest first."""
        start, stop = self.span(wanted)
        stop = min(stop, before or END)
        lines = self._newest_first(start, stop + WINDOW, wanted.prefilter)
        return page_of(lines, wanted, limit, None if stop == END else stop)

    def span(self, wanted: Filter) -> tuple[int, int]:
        """Return the range of sequence numbers that holds all records of the wanted period."""
        start = 0 if wanted.since is None else self._first_since(stamp(wanted.since))
        return start, END if wanted.until is None else self._first_beyond(stamp(wanted.until))

    def counts(self, edges: Sequence[float]) -> list[Totals]:
        """Count the decisions between each pair of these ascending times."""
        begun = [first for segment in self.segments() if (first := segment.first())]
        return differences([self._totals_at(stamp(edge), begun) for edge in edges])

    def summary(self) -> Summary:
        files = size = 0
        first = None
        for segment in self.segments():
            files, size, first = files + 1, size + segment.size, first or segment.first()
        for segment in self.segments(newest_first=True):
            if first and (found := _last_checkpoint(segment, segment.end)):
                checkpoint, line = found
                position, last = format.position_of(line), segment.last()
                assert position and last
                signed = Head(checkpoint.chain, position.seq, format.hash_of(line).decode())
                closed = checkpoint.closed and position == last
                return Summary(
                    checkpoint.chain, first, last, signed, closed, checkpoint.totals, files, size
                )
        raise UserError(f"the audit log in {self.folder} has no checkpoint; it is damaged")

    def size(self) -> int:
        return sum(segment.size for segment in self.segments())

    def _newest_first(self, start: int, stop: int, prefilter: bytes) -> Iterator[bytes]:
        for segment in self.segments(start, stop, newest_first=True):
            for block in segment.backward(*_offsets(segment, start, stop)):
                if prefilter in block:
                    yield from reversed(block.split(b"\n"))
                else:  # One line is enough to tell `page_of` how far the search has come.
                    yield block.partition(b"\n")[0]

    # Time runs forward within a file, but may have stepped back between two.

    def _first_since(self, time: str) -> int:
        for segment in self.segments():
            if (last := segment.last()) and last.time >= time:
                return _first_at(segment, time)
        return END

    def _first_beyond(self, time: str) -> int:
        for segment in self.segments(newest_first=True):
            if (first := segment.first()) and first.time < time:
                return _first_at(segment, time)
        return 1

    def _totals_at(self, time: str, begun: list[Position]) -> Totals:
        # For a time before the log begins, use its first checkpoint, which counts all that was
        # pruned.
        oldest = begun[0].seq if begun else 0
        seq = next((first.seq for first in reversed(begun) if first.time < time), oldest)
        for segment in self.segments(seq):
            offset = segment.find(lambda position: position.seq > seq and position.time >= time)
            if found := _last_checkpoint(segment, offset):
                return found[0].totals
        return Totals()

    def segments(
        self, start: int = 0, stop: int = END, *, newest_first: bool = False
    ) -> Iterator[Segment]:
        """Yield the files that hold records in that range. Use each before taking the next."""
        with self._files() as files:
            firsts = list(files)
            chosen = [s for s in firsts[max(bisect_right(firsts, start) - 1, 0) :] if s < stop]
            for file in (files[seq] for seq in (chosen[::-1] if newest_first else chosen)):
                if isinstance(file, Segment):
                    yield file
                    continue
                with suppress(FileNotFoundError), Segment(file) as segment:  # It may be pruned.
                    yield segment

    @contextmanager
    def _files(self) -> Iterator[dict[int, Path | Segment]]:
        with ExitStack() as held:
            # The current file is opened before the others are listed, so that a rotation
            # in between can show it twice, but cannot hide it.
            try:
                current = held.enter_context(Segment(self.folder / format.CURRENT))
            except FileNotFoundError:
                current = None
            files: dict[int, Path | Segment] = {}
            if self.folder.is_dir():
                files.update(format.rotated_files(self.folder))
            if current:
                first = current.first()
                files[first.seq if first else END - 1] = current
            if not files:
                raise UserError(f"there is no audit log in {self.folder}; has the gateway run?")
            yield dict(sorted(files.items()))


def lines_in(segment: Segment) -> Iterator[bytes]:
    """Yield every line of one file: damaged and unfinished ones too."""
    for block in segment.forward(0, segment.end):
        yield from block.split(b"\n")
    if segment.end < segment.size:
        yield segment.read(segment.end, segment.size)


def differences(running: Sequence[Totals]) -> list[Totals]:
    """Turn running totals into the counts between each pair of them."""
    return [
        Totals(max(b.allowed - a.allowed, 0), max(b.refused - a.refused, 0))
        for a, b in pairwise(running)
    ]


def _offsets(segment: Segment, start: int, stop: int) -> tuple[int, int]:
    begin = segment.find(lambda at: at.seq >= start)
    return begin, segment.end if stop >= END else segment.find(lambda at: at.seq >= stop)


def _first_at(segment: Segment, time: str) -> int:
    """The number of the first record at or after `time`. It may be the next to be written."""
    offset = segment.find(lambda position: position.time >= time)
    position, last = segment.record_from(offset)[1], segment.last()
    return position.seq if position else last.seq + 1 if last else END


def _last_checkpoint(segment: Segment, offset: int) -> tuple[Checkpoint, bytes] | None:
    """Return the last checkpoint before `offset` and its line. Its totals count up to `offset`."""
    later: list[bytes] = []
    for line in segment.lines_before(offset):
        if b'"type":"checkpoint"' in line and (checkpoint := format.read_checkpoint(line)):
            checkpoint.totals.add(later)
            return checkpoint, line
        if b'"type":"decision"' in line:
            later.append(line)
    return None


# Reading oldest first, for `mtlsgw audit show`.


def start_of_last(reader: Reader, wanted: Filter, count: int) -> int:
    """Return the sequence number at which the last `count` wanted rows begin."""
    before = reader.summary().last.seq + 1
    while count > 0:
        page = reader.page(wanted, min(count, WINDOW), before)
        if page.cursor is None:
            return 0
        before, count = page.cursor, count - len(page.rows)
    return before


def present_lines(reader: Reader, wanted: Filter, start: int = 0) -> Iterator[bytes]:
    """Yield enough of the log, as it is now, to make every wanted row from record `start` on."""
    since, until = reader.span(wanted)
    return reader.lines(max(start, since), min(until + WINDOW, END), wanted.prefilter)


def followed_rows(reader: Reader, joiner: Joiner, start: int = 0) -> Iterator[Row | None]:
    """Yield rows as they are written, for ever. None comes before each wait: flush output then."""
    followed = reader.summary()
    seen = min(max(start, reader.span(joiner.wanted)[0], 1) - 1, followed.last.seq)
    while True:
        now = reader.summary()
        if now.chain != followed.chain:
            raise UserError(f"a new chain has begun in {reader.folder}; run the command again")
        yield from joiner.feed(reader.lines(seen + 1, now.last.seq + 1, joiner.wanted.prefilter))
        yield from joiner.release(seen)
        seen = now.last.seq
        yield None
        time.sleep(POLL)


# The input of `mtlsgw audit`: a folder, single files or standard input, and times.


def reader_of(paths: Sequence[Path]) -> Reader | None:
    """Return a Reader for an audit folder, or for the state folder above it. None for files."""
    if not any(path.is_dir() for path in paths):
        return None
    if len(paths) > 1:
        raise UserError("name one folder, or the files of one log in their order")
    inner = format.audit_folder(paths[0])
    return Reader(inner if inner.is_dir() else paths[0])


def lines_of(paths: Sequence[Path]) -> Iterator[bytes]:
    for path in paths:
        with nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb") as file:
            yield from file


def size_of(paths: Sequence[Path]) -> int | None:
    """The total size in bytes. None unless all are regular files."""
    return sum(path.stat().st_size for path in paths) if all(map(Path.is_file, paths)) else None


def with_progress(lines: Iterator[bytes], size: int | None, label: str) -> Iterator[bytes]:
    """Draw a progress bar while the lines are read, if standard error is a terminal."""
    return _with_bar(lines, size, label) if sys.stderr.isatty() else lines


def _with_bar(lines: Iterator[bytes], size: int | None, label: str) -> Iterator[bytes]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(label, total=size)
        while some := list(islice(lines, LINES_PER_STEP)):
            yield from some
            progress.advance(task, sum(map(len, some)))


def parse_time(text: str) -> float:
    """Parse an ISO 8601 time, in UTC unless it has an offset, or a duration before now.

    `today` and `yesterday` are the beginnings of those days in UTC.
    """
    now, words = time.time(), text.strip().lower()
    if words == "now":
        return now
    if words in DAYS_AGO:
        return (now // DAY - DAYS_AGO[words]) * DAY
    words = re.sub(r"^(an?|last) ", "1 ", words.removesuffix("ago"))
    with suppress(ValueError):
        return max(now - parse_duration(UNIT_WORD.sub(r"\1\2\3\4\5", words)), 0)
    try:
        moment = datetime.fromisoformat(text.strip().removesuffix("UTC").strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        raise UserError(
            f"{text!r} is not a time; write 2h or 7d for so long ago, "
            "or 2027-01-31 or 2027-01-31T14:00 for a time in UTC"
        ) from None
