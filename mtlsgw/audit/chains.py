"""Verifying a chain where it is kept, a part or a few records at a time. Everything here blocks.

- `check_part` verifies one part. Parts share their ends, so together they cover the chain.
- `check_beginning` and `holds` show what is missing at either end.
- `check_lines` verifies single records, such as those on a page.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from hashlib import sha256
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import format
from mtlsgw.audit.format import END, Head, Position, Segment, follows, hash_of, position_of
from mtlsgw.audit.reader import Reader, lines_in
from mtlsgw.audit.verify import MAX_FINDINGS, Finding, VerifyReport, missing, verify

Place = Literal["disk", "store"]
# `unsigned`: it continues the chain, but no checkpoint follows it yet.
Verdict = Literal["verified", "unsigned", "failed"]


class ChainProblem(NamedTuple):
    """A `Finding`, with a digest that differs whenever the damaged data does."""

    seq: int
    text: str
    digest: str = ""


class Part(NamedTuple):
    """Records from a checkpoint on, up to and including the next part's first record."""

    state: Hashable  # Differs whenever its lines do, and costs far less to get.
    # Yields its lines. Adds to the list whatever else is wrong with how they are stored.
    read: Callable[[list[ChainProblem]], Iterator[bytes]]


class ChainCopy(Protocol):
    """One chain, in one of the places where it is kept."""

    place: Place
    node: str | None  # Who writes it, in a fleet.
    key: Ed25519PublicKey | None  # None: no key is trusted for it.
    head: Head  # Where it is said to end.
    head_is_trusted: bool
    kept_from: int  # Records before this are known to be pruned. Checkpoints can say more.
    last_time: str  # The chain reached this time, or a later one.

    def lines(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield records `start` to `stop - 1`. Some before and after them may come too."""

    def parts(self) -> Iterator[Part]:
        """Yield the parts, newest first. Use each before taking the next."""


class DiskCopy:
    """This gateway's own files. Each is a part. `head` and `kept_from` come from their writer."""

    place: Place = "disk"
    head_is_trusted = True

    def __init__(self, folder: Path, key: Ed25519PublicKey, head: Head, kept_from: int) -> None:
        self.node: str | None = None
        self.key: Ed25519PublicKey | None = key
        self.head, self.kept_from, self.last_time = head, kept_from, format.stamp(time.time())
        self._reader = Reader(folder)

    def lines(self, start: int, stop: int) -> Iterator[bytes]:
        return self._reader.lines(start, stop)

    def parts(self) -> Iterator[Part]:
        def read(segment: Segment, following: tuple[bytes, ...], _: object) -> Iterator[bytes]:
            return chain(lines_in(segment), following)

        following: tuple[bytes, ...] = ()
        for segment in self._reader.segments(newest_first=True):
            state = file_state(segment.path), segment.size, following
            yield Part(state, partial(read, segment, following))
            if first := next(filter(position_of, lines_in(segment)), None):
                following = (first,)


def file_state(path: Path) -> Hashable:
    """Differs after any write. A program can set a file's `mtime` back, but not its `ctime`."""
    try:
        found = path.stat()
    except FileNotFoundError:  # It was pruned or rotated a moment ago.
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


# A whole chain.


class PartReport(NamedTuple):
    """What is wrong with a part, and what its valid checkpoints say."""

    problems: list[ChainProblem]
    records: range
    signed: Head | None  # The newest of them.
    kept_from: int


def check_part(
    part: Part, key: Ed25519PublicKey, name: str, pace: Callable[[Iterator[bytes]], Iterator[bytes]]
) -> PartReport:
    """Verify a part of chain `name`.

    A damaged part is read again, and each stretch between two valid checkpoints is verified alone.
    So every line is either verified, or within the digest of a problem.
    """
    problems: list[ChainProblem] = []
    newest = whole = _verify(pace(part.read(problems)), key, name)
    if not whole.ok:
        problems = []
        for stretch in _stretches(pace(part.read(problems)), key):
            digest = sha256()
            report = _verify(lines := _copied(stretch, digest.update), key, name)
            for _ in lines:  # The verifier may have stopped early.
                pass
            problems += [
                ChainProblem(p.seq, p.text, digest.hexdigest()) for p in report.problems[:1]
            ]
            newest = report if report.head and report.chain == name else newest
    if rest := problems[MAX_FINDINGS:]:
        text = f"and later ones have {len(rest)} more problems"
        problems[MAX_FINDINGS:] = [ChainProblem(rest[0].seq, text, digest_of(rest))]
    signed = Head.parse(newest.head) if newest.head and newest.chain == name else None
    records = range(whole.first, newest.last + 1)
    return PartReport(problems, records, signed, newest.kept_from if signed else 0)


def digest_of(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()


def _verify(lines: Iterator[bytes], key: Ed25519PublicKey, name: str) -> VerifyReport:
    """Like `verify`, for lines that must begin with a checkpoint of chain `name`."""
    if (first := next(lines, None)) is None:
        return VerifyReport()
    report = verify(chain([first], lines), key, partial=True)
    if (found := position_of(first)) is None:
        report.problems.insert(0, Finding(report.first, "follows a line that is not a record"))
    elif found.type != "checkpoint" or found.seq != report.first:
        report.problems.insert(0, Finding(found.seq, "should be a checkpoint, and is not"))
    elif report.chain != name:
        report.problems.append(Finding(found.seq, f"is of another chain, {report.chain}"))
    return report


def _stretches(lines: Iterator[bytes], key: Ed25519PublicKey) -> Iterator[Iterator[bytes]]:
    """Split at each signed checkpoint, which ends one stretch and also begins the next."""

    def numbered() -> Iterator[tuple[int, bytes]]:
        number = 0
        for line in lines:
            yield number, line
            if format.is_checkpoint(line) and format.is_signed(key, line):
                yield (number := number + 1), line

    return (map(itemgetter(1), group) for _, group in groupby(numbered(), itemgetter(0)))


def _copied(lines: Iterator[bytes], write: Callable[[bytes], None]) -> Iterator[bytes]:
    for line in lines:
        write(line + b"\n")
        yield line


def check_beginning(copy: ChainCopy, kept_from: int) -> list[ChainProblem]:
    """The chain must begin no later than `kept_from`."""
    found = next(filter(None, map(position_of, copy.lines(0, END))), None)
    first = found.seq if found else copy.head.seq + 1
    return [ChainProblem(kept_from, missing(kept_from, first))] if first > kept_from else []


def holds(copy: ChainCopy, head: Head) -> bool:
    """Whether the record that `head` names is there, and is not past the chain's stated end."""
    stated = map(hash_of, copy.lines(head.seq, head.seq + 1))
    return head.seq <= copy.head.seq and head.hash.encode() in stated


def record_after(copy: ChainCopy, head: Head) -> Position | None:
    found = filter(None, map(position_of, copy.lines(head.seq + 1, head.seq + 2)))
    return next((each for each in found if head.seq < each.seq <= copy.head.seq), None)


# Single records.


def check_lines(copy: ChainCopy, lines: Iterable[bytes]) -> dict[bytes, Verdict]:
    """Verify these very lines, as they were read earlier.

    A line is verified if hashes lead from it to a checkpoint with a valid signature, or to a
    trusted head. So a changed record also fails those before it, back to the last checkpoint.
    """
    wanted = {line: found.seq if (found := position_of(line)) else 0 for line in lines}
    verdicts: dict[bytes, Verdict] = {}
    for line in sorted(wanted, key=wanted.__getitem__):
        if line not in verdicts:
            linked, verdict = _follow(copy, wanted[line])
            verdicts |= {each: verdict for each in linked if each in wanted}
            verdicts.setdefault(line, "failed")
    return verdicts


def _follow(copy: ChainCopy, start: int) -> tuple[list[bytes], Verdict]:
    """Follow the hashes from a record on. Return the lines that they link, and their verdict."""
    linked: list[bytes] = []
    previous, trusted = b"", copy.head.hash.encode() if copy.head_is_trusted else None
    for line in copy.lines(start - 1, start + format.MAX_UNSIGNED + 1):
        found = position_of(line)
        if not linked and (found is None or found.seq < start):
            previous = hash_of(line)
            continue
        if not (found and copy.key and follows(previous, line)):
            return linked, "failed"
        linked.append(line)
        if (previous := hash_of(line)) == trusted:
            return linked, "verified"
        if found.type == "checkpoint":
            checkpoint = format.read_checkpoint(line)
            is_ours = checkpoint and checkpoint.chain == copy.head.chain
            return linked, "verified" if is_ours and format.is_signed(copy.key, line) else "failed"
    return linked, "failed" if trusted or len(linked) > format.MAX_UNSIGNED else "unsigned"
