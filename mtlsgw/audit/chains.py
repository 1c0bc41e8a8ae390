"""Verifying a chain where it is kept, a part or a few records at a time. Everything here blocks.

- `check_chain` verifies all of it. It reads again only the parts that have changed.
- `check_lines` verifies single records, such as those on a page.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import format
from mtlsgw.audit.format import END, Head, follows, hash_of, position_of
from mtlsgw.audit.reader import Reader, lines_in
from mtlsgw.audit.verify import FOREIGN_KEY, Finding, VerifyReport, cut_off, missing

Place = Literal["disk", "store"]
# `unsigned`: it continues the chain, but no checkpoint follows it yet.
Verdict = Literal["verified", "unsigned", "failed"]


class Part(NamedTuple):
    """A stretch of a chain. Its lines run on to the next part's first checkpoint."""

    start: int
    state: Hashable  # Differs whenever its lines do, and costs far less to get.
    lines: Iterator[bytes]


class ChainCopy(Protocol):
    """One chain, in one of the places where it is kept."""

    place: Place
    node: str | None  # Who writes it, in a fleet.
    key: Ed25519PublicKey | None  # None: no key is trusted for it.
    head: Head  # Where it is said to end.
    head_is_trusted: bool
    kept_from: int  # Records before this are known to be pruned. Checkpoints can say more.
    last_time: str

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
        following: tuple[bytes, ...] = ()
        for segment in self._reader.segments(newest_first=True):
            first, state = segment.first(), file_state(segment.path)
            lines = chain(lines_in(segment), following)
            yield Part(first.seq if first else END, (state, segment.size, following), lines)
            following = (next(lines_in(segment), b""),)


def file_state(path: Path) -> Hashable:
    """Differs after any write. A program can set a file's `mtime` back, but not its `ctime`."""
    try:
        found = path.stat()
    except FileNotFoundError:  # It was pruned or rotated a moment ago.
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


# A whole chain.


@dataclass(frozen=True)
class ChainReport:
    """What is wrong with a chain, and the newest checkpoint that was verified."""

    problems: list[Finding]
    signed: Head | None = None


def check_chain(
    copy: ChainCopy, heads: Iterable[Head], verify: Callable[[Part, Ed25519PublicKey], VerifyReport]
) -> ChainReport:
    """Verify each part with `verify`, then that the parts join, and that neither end is missing.

    The chain must hold its own `head` and each of `heads`, unless those were pruned.
    """
    if copy.key is None:
        return ChainReport([Finding(1, FOREIGN_KEY)])
    # A part with no checkpoint proves nothing. It is within the part before it, or leaves a gap.
    reports = [report for part in copy.parts() if (report := verify(part, copy.key)).chain][::-1]
    if not reports:
        return ChainReport([Finding(copy.kept_from, missing(copy.kept_from, copy.head.seq + 1))])
    problems = [problem for report in reports for problem in report.problems]
    for report in reports:
        if report.chain != copy.head.chain:
            problems.append(Finding(report.first, f"is of another chain, {report.chain}"))
    for earlier, later in pairwise(reports):
        if earlier.ok and earlier.last < later.first:
            problems.append(Finding(earlier.last + 1, missing(earlier.last + 1, later.first)))
    kept_from = max(copy.kept_from, *(report.kept_from for report in reports))
    problems += _check_beginning(copy, kept_from)
    for head in (copy.head, *heads):
        problems += _check_head(copy, head, reports) if head.seq >= kept_from else ()
    signed = reports[-1].head
    return ChainReport(problems, Head.parse(signed) if signed else None)


def _check_beginning(copy: ChainCopy, kept_from: int) -> Iterator[Finding]:
    """A part is verified from its first checkpoint on, so nothing may come before the oldest."""
    found = position_of(line := next(copy.lines(0, END), b""))
    if found and found.seq > kept_from:
        yield Finding(kept_from, missing(kept_from, found.seq))
    elif not format.read_checkpoint(line):
        yield Finding(found.seq if found else kept_from, "should be a checkpoint, and is not")


def _check_head(copy: ChainCopy, head: Head, reports: list[VerifyReport]) -> Iterator[Finding]:
    if head.seq > (last := reports[-1].last):
        yield from [Finding(last + 1, cut_off(head))] if reports[-1].ok else ()
        return
    stated = (hash_of(line) for line in copy.lines(head.seq, head.seq + 1))
    if head.seq >= reports[0].first and head.hash.encode() not in stated:
        yield Finding(head.seq, "is not the record that was there before")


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
