"""The end of the log: each record goes into the file whole, in one write, or not at all."""

import errno
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from mtlsgw.audit.format import (
    CURRENT,
    FORMAT,
    GENESIS,
    HASH_FIELD,
    MOST_UNSIGNED,
    Checkpoint,
    Head,
    Segment,
    Totals,
    follows,
    hash_of,
    is_signed,
    link,
    place_of,
    read_checkpoint,
    rotated_files,
    rotated_path,
    seconds_of,
    sign,
    stamp,
)
from pki.errors import UserError
from pki.files import replace_file, sync_folder

# Finding where the chain stands after a stop, a kill or a power cut.


@dataclass(slots=True)
class Tip:
    """The chain's newest record, and what the next checkpoint must carry on."""

    chain: str = field(default_factory=lambda: os.urandom(8).hex())
    seq: int = 0
    hash: bytes = GENESIS
    time: float = 0
    kept_from: int = 1
    totals: Totals = field(default_factory=Totals)
    unsigned: int = 0  # Records since the last checkpoint.


def log_files(folder: Path) -> list[Path]:
    paths = [*rotated_files(folder).values(), folder / CURRENT]
    return [path for path in paths if path.exists() and path.stat().st_size]


def recover(folder: Path, key: Ed25519PublicKey) -> tuple[Tip, dict[str, Any] | None]:
    """The tip to go on from, and what to put on record if the log was not closed properly."""
    paths = log_files(folder)
    if not paths:
        return Tip(), None
    with Segment(paths[-1]) as segment:
        checkpoint, lines, offset = _from_last_checkpoint(segment, key)
        sound = _sound_lines(checkpoint, lines)
        end = offset + sum(len(line) + 1 for line in sound)
        damaged = segment.read(end, segment.size)
    last = place_of(sound[-1])
    assert last
    checkpoint.totals.add(sound)
    tip = Tip(
        checkpoint.chain,
        last.seq,
        hash_of(sound[-1]),
        seconds_of(last.time),
        checkpoint.kept_from,
        checkpoint.totals,
        unsigned=len(sound) - 1,
    )
    report: dict[str, Any] = {"unsigned": tip.unsigned}
    if damaged:
        report |= _set_aside(paths[-1], end, damaged)
    was_closed = checkpoint.closed and report == {"unsigned": 0} and paths[-1].name == CURRENT
    return tip, None if was_closed else report


def _from_last_checkpoint(
    segment: Segment, key: Ed25519PublicKey
) -> tuple[Checkpoint, list[bytes], int]:
    """The last checkpoint that is ours, the lines from it on, and its offset."""
    lines, offset = [], segment.end
    for line in segment.lines_before(segment.end):
        lines.append(line)
        offset -= len(line) + 1
        if checkpoint := read_checkpoint(line):
            if is_signed(key, line):
                return checkpoint, lines[::-1], offset
            break
    raise UserError(
        f"{segment.path} cannot be continued: its last checkpoint is missing or was not signed "
        "with keys/audit.key. Restore both from one backup, or move the audit folder away to "
        "begin a new chain"
    )


def _sound_lines(checkpoint: Checkpoint, lines: list[bytes]) -> list[bytes]:
    hashes = [checkpoint.prev.encode(), *map(hash_of, lines)]
    pairs = zip(hashes, lines, strict=False)
    return [line for _, line in takewhile(lambda p: follows(*p) and place_of(p[1]), pairs)]


def _set_aside(path: Path, end: int, damaged: bytes) -> dict[str, Any]:
    """Move the bytes that do not continue the chain to a file of their own."""
    digest = sha256(damaged).hexdigest()
    aside = path.with_name(f"damaged-{digest[:16]}.bin")
    replace_file(aside, damaged, 0o600)
    os.truncate(path, end)
    return {"set_aside": aside.name, "bytes": len(damaged), "sha256": digest}


# Which files `audit.keep` lets go.


def first_to_keep(folder: Path, current_first: int, cutoff: str, shipped: int) -> int | None:
    """The record that the log begins with once the files older than `cutoff` are gone.

    None if there are none. Only files at the old end count, so that no gap opens; and only
    those whose records have all been `shipped`.
    """
    files = rotated_files(folder)
    staying = (seq for seq, path in files.items() if not _is_spent(path, cutoff, shipped))
    kept = next(staying, current_first)
    return kept if files and kept > min(files) else None


def remove_before(folder: Path, seq: int) -> None:
    for first, path in rotated_files(folder).items():
        if first < seq:
            path.unlink()


def _is_spent(path: Path, cutoff: str, shipped: int) -> bool:
    with Segment(path) as segment:
        last = segment.last()
    return last is not None and last.time < cutoff and last.seq <= shipped


# The end of the log: each record goes into the file whole, in one write, or not at all.

FLAGS = os.O_WRONLY | os.O_APPEND
SOME_ROOM = 32 * 1024


class Appender:
    """Every method raises OSError if the disk fails it, and can then be tried again."""

    def __init__(self, folder: Path, key: Ed25519PrivateKey, tip: Tip) -> None:
        self.tip = tip
        self._key = key
        self._path = folder / CURRENT
        self._torn = self._renamed = False
        self._second, self._second_text = -1, b""
        if self._path.exists() and self._path.stat().st_size:
            self._open()
        else:
            self._begin_file()

    @property
    def head(self) -> Head:
        return Head(self.tip.chain, self.tip.seq, self.tip.hash.decode())

    def append(self, fields: bytes) -> None:
        """`fields` is a JSON object that begins with `type`."""
        if self.tip.unsigned >= MOST_UNSIGNED:
            self.checkpoint()
        self._write(self._content(fields))
        self.tip.unsigned += 1

    def checkpoint(self, *, closed: bool = False) -> None:
        self._write(self._checkpoint(closed))
        self.tip.unsigned = 0

    def sync(self) -> None:
        os.fsync(self._descriptor)
        if self._renamed:
            sync_folder(self._path.parent)
            self._renamed = False

    def prove_room(self) -> None:
        """On a full disk a short record may still fit in the file's last block. That is no cure."""
        with tempfile.TemporaryFile(dir=self._path.parent, buffering=0) as probe:
            if os.write(probe.fileno(), bytes(SOME_ROOM)) < SOME_ROOM:
                raise _no_room()

    def close(self) -> None:
        os.close(self._descriptor)

    def is_in_place(self) -> bool:
        """False once something else has moved, removed, emptied or added to the file."""
        try:
            found = self._path.stat()
        except FileNotFoundError:
            return False
        ours = os.fstat(self._descriptor)
        return os.path.samestat(found, ours) and (self._torn or found.st_size == self.size)

    def rotate(self) -> None:
        if not os.fstat(self._descriptor).st_nlink:
            os.ftruncate(self._descriptor, 0)  # It was removed, but only we can free its room.
        self._mend()
        self.sync()  # The next file must never reach the disk before the end of this one.
        old = self._descriptor
        self._begin_file()
        os.close(old)

    def _begin_file(self) -> None:
        # Within a file time never goes back, for bisection. A new file takes the clock as it is.
        latest, self.tip.time = self.tip.time, 0
        draft = self._path.with_name(".next")
        try:
            line, digest = self._line(self._checkpoint(closed=False))
            replace_file(draft, line, 0o600)  # First, since this is the step that needs room.
            descriptor = os.open(draft, FLAGS)
        except OSError:
            self.tip.time = latest
            raise
        try:
            self._publish(draft)
        except OSError:
            os.close(descriptor)
            raise
        self.tip.seq, self.tip.hash, self.tip.unsigned = self.tip.seq + 1, digest, 0
        self._descriptor, self.size = descriptor, len(line)
        self.first_seq, self.begun = self.tip.seq, stamp(self.tip.time)

    def _publish(self, draft: Path) -> None:
        with suppress(FileNotFoundError):
            if self._path.stat().st_size:
                self._path.rename(rotated_path(self._path.parent, self.first_seq))
        draft.rename(self._path)
        self._renamed = True

    def _open(self) -> None:
        with Segment(self._path) as segment:
            first = segment.first()
            assert first  # Recovery has found a checkpoint in it.
            self.size, self.first_seq, self.begun = segment.size, first.seq, first.time
        self._descriptor = os.open(self._path, FLAGS)

    def _checkpoint(self, closed: bool) -> bytes:
        tip = self.tip
        fields = Checkpoint(FORMAT, tip.chain, tip.hash.decode(), tip.kept_from, tip.totals, closed)
        return sign(self._key, self._content(msgspec.json.encode(fields)))

    def _content(self, fields: bytes) -> bytes:
        tip, now = self.tip, time.time()
        if now > tip.time:
            tip.time = now
        second, millisecond = divmod(int(tip.time * 1000 + 0.5), 1000)
        if second != self._second:
            self._second, self._second_text = second, stamp(second)[:-4].encode()
        parts = tip.seq + 1, self._second_text, millisecond, fields[1:-1]
        return b'{"seq":%d,"time":"%b%03dZ",%b' % parts

    def _line(self, content: bytes) -> tuple[bytes, bytes]:
        digest = link(self.tip.hash, content)
        return b'%b%b%b"}\n' % (content, HASH_FIELD, digest), digest

    def _write(self, content: bytes) -> None:
        if self._torn:
            self._mend()
        line, digest = self._line(content)
        if os.write(self._descriptor, line) < len(line):
            self._torn = True
            self._mend()
            raise _no_room()
        self.size += len(line)
        self.tip.seq += 1
        self.tip.hash = digest

    def _mend(self) -> None:
        if self._torn:
            # Never lengthen: the file may have been emptied behind our back.
            os.ftruncate(self._descriptor, min(self.size, os.fstat(self._descriptor).st_size))
            self._torn = False


def _no_room() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
