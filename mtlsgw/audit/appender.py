"""Writing the audit log's files: appending, rotation, crash recovery and retention.

A record goes into the file whole, in one write, or not at all. After a short write the file is
truncated again, and the chain does not advance.

A new file is prepared under another name, with its first checkpoint, and then renamed. So every
file begins with a checkpoint, wherever a crash happens. `recover` relies on that: it finds the last
checkpoint and follows the hashes from there.

The current file has a reserve on the disk (see `mtlsgw.reserve`), so the log goes on for a while
after the disk has filled.
"""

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

from mtlsgw import reserve
from mtlsgw.audit import format
from mtlsgw.audit.format import CURRENT, Checkpoint, Head, Segment, Totals, follows, hash_of
from pki.errors import UserError
from pki.files import replace_file, sync_folder

FLAGS = os.O_WRONLY | os.O_APPEND
PROBE_BYTES = 32 * 1024  # The free space that shows a full disk to be usable again.


@dataclass(slots=True)
class Tip:
    """The chain's newest record, and the state that the next checkpoint will carry."""

    chain: str = field(default_factory=lambda: os.urandom(8).hex())
    seq: int = 0
    hash: bytes = format.GENESIS
    time: float = 0
    kept_from: int = 1
    totals: Totals = field(default_factory=Totals)
    unsigned: int = 0  # Records since the last checkpoint.
    checkpoint_next: bool = False  # As the newest record, a closing checkpoint, has promised.


class Appender:
    """Appends records to the current file, adding their position and hash.

    A method raises OSError if the disk fails, and can then be tried again.
    """

    def __init__(self, folder: Path, key: Ed25519PrivateKey, tip: Tip) -> None:
        self.tip = tip
        self._key = key
        self._path = folder / CURRENT
        # Torn: the file ends in part of a record. Renamed: the folder has yet to be synced.
        self._torn = self._renamed = False
        self._second, self._second_text = -1, b""  # Caches the formatted time.
        if self._path.exists() and self._path.stat().st_size:
            self._open()
        else:
            self._begin_file()
        # The size at which a record that is not urgent must first refill the reserve.
        self._refill_at = 0

    @property
    def head(self) -> Head:
        return Head(self.tip.chain, self.tip.seq, self.tip.hash.decode())

    def append(self, fields: bytes, urgent: bool = False) -> None:
        """Write one record. `fields` is a JSON object that begins with `type`.

        Only an `urgent` one may use the last part of the reserve.
        """
        if self.size + len(fields) > self._refill_at and not urgent:
            self._refill_at = self.size + reserve.refill(self._descriptor)
            if self.size + len(fields) > self._refill_at:
                raise _disk_full()
        if self.tip.unsigned >= format.MAX_UNSIGNED or self.tip.checkpoint_next:
            self.checkpoint()
        self._write(self._content(fields))
        self.tip.unsigned += 1

    def checkpoint(self, *, closed: bool = False) -> None:
        """Write a signed checkpoint, which covers all records so far."""
        self._write(self._checkpoint(closed))
        self.tip.unsigned, self.tip.checkpoint_next = 0, closed

    def sync(self) -> None:
        os.fsync(self._descriptor)
        if self._renamed:
            sync_folder(self._path.parent)
            self._renamed = False
        reserve.refill(self._descriptor)

    def require_free_space(self) -> None:
        """Raise OSError unless the disk has some free space.

        A successful append does not show that: on a full disk, a short record may still fit in the
        file's last block.
        """
        with tempfile.TemporaryFile(dir=self._path.parent, buffering=0) as probe:
            if os.write(probe.fileno(), bytes(PROBE_BYTES)) < PROBE_BYTES:
                raise _disk_full()

    def close(self) -> None:
        os.close(self._descriptor)

    def is_in_place(self) -> bool:
        """False if another program has moved, removed, emptied or added to the file."""
        try:
            found = self._path.stat()
        except FileNotFoundError:
            return False
        ours = os.fstat(self._descriptor)
        return os.path.samestat(found, ours) and (self._torn or found.st_size == self.size)

    def rotate(self) -> None:
        """Sync the current file, give it its final name, and begin a new one."""
        if not os.fstat(self._descriptor).st_nlink:
            # It was removed, but takes space while we hold it open.
            os.ftruncate(self._descriptor, 0)
        self._truncate_if_torn()
        self.sync()  # The next file must never reach the disk before the end of this one.
        old = self._descriptor
        self._begin_file(needs_reserve=self.is_in_place())
        self._refill_at = 0
        with suppress(OSError):
            reserve.release(old)
        os.close(old)

    def _begin_file(self, needs_reserve: bool = False) -> None:
        # Time never goes back within a file. A new file starts from the clock, even if that is
        # behind.
        latest, self.tip.time = self.tip.time, 0
        draft = self._path.with_name(".next")
        try:
            line, digest = self._line(self._checkpoint(closed=False))
            replace_file(draft, line, 0o600)  # First, because only these steps need disk space.
            descriptor = os.open(draft, FLAGS)
            if not reserve.refill(descriptor) and needs_reserve:
                os.close(descriptor)
                draft.unlink()
                raise _disk_full()
        except OSError:
            self.tip.time = latest
            raise
        try:
            self._publish(draft)
        except OSError:
            os.close(descriptor)
            raise
        self.tip.seq, self.tip.hash, self.tip.unsigned = self.tip.seq + 1, digest, 0
        self._descriptor, self.size, self.tip.checkpoint_next = descriptor, len(line), False
        self.first_seq, self.begun = self.tip.seq, format.stamp(self.tip.time)

    def _publish(self, draft: Path) -> None:
        with suppress(FileNotFoundError):
            if self._path.stat().st_size:
                self._path.rename(format.rotated_path(self._path.parent, self.first_seq))
        draft.rename(self._path)
        self._renamed = True

    def _open(self) -> None:
        with Segment(self._path) as segment:
            first = segment.first()
            assert first  # Recovery has found a checkpoint in it.
            self.size, self.first_seq, self.begun = segment.size, first.seq, first.time
        self._descriptor = os.open(self._path, FLAGS)

    def _checkpoint(self, closed: bool) -> bytes:
        tip, previous = self.tip, self.tip.hash.decode()
        fields = Checkpoint(format.FORMAT, tip.chain, previous, tip.kept_from, tip.totals)
        fields.closed = fields.checkpoint_next = closed
        return format.sign(self._key, self._content(msgspec.json.encode(fields)))

    def _content(self, fields: bytes) -> bytes:
        """Build the next record's line, up to its hash field."""
        tip, now = self.tip, time.time()
        if now > tip.time:
            tip.time = now
        second, millisecond = divmod(int(tip.time * 1000 + 0.5), 1000)
        if second != self._second:
            self._second, self._second_text = second, format.stamp(second)[:-4].encode()
        parts = tip.seq + 1, self._second_text, millisecond, fields[1:-1]
        return b'{"seq":%d,"time":"%b%03dZ",%b' % parts

    def _line(self, content: bytes) -> tuple[bytes, bytes]:
        digest = format.chain_hash(self.tip.hash, content)
        return b'%b%b%b"}\n' % (content, format.HASH_FIELD, digest), digest

    def _write(self, content: bytes) -> None:
        if self._torn:
            self._truncate_if_torn()
        line, digest = self._line(content)
        if os.write(self._descriptor, line) < len(line):
            self._torn = True
            self._truncate_if_torn()
            raise _disk_full()
        self.size += len(line)
        self.tip.seq += 1
        self.tip.hash = digest

    def _truncate_if_torn(self) -> None:
        if self._torn:
            # Never make the file longer: another program may have emptied it.
            os.ftruncate(self._descriptor, min(self.size, os.fstat(self._descriptor).st_size))
            self._torn = False


def _disk_full() -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


# Recovery after a stop, a kill or a power cut.


def log_files(folder: Path) -> list[Path]:
    """The log's files that are not empty, oldest first."""
    paths = [*format.rotated_files(folder).values(), folder / CURRENT]
    return [path for path in paths if path.exists() and path.stat().st_size]


def recover(folder: Path, key: Ed25519PublicKey) -> tuple[Tip, dict[str, Any] | None]:
    """Find where the chain continues, and move aside whatever damage follows that point.

    Returns the tip and, unless the log is new or was closed cleanly, the fields of an
    `audit_recovered` event. Raises UserError if the last checkpoint was not signed by `key`.
    """
    paths = log_files(folder)
    if not paths:
        return Tip(), None
    with Segment(paths[-1]) as segment:
        checkpoint, lines, offset = _from_last_checkpoint(segment, key)
        # The gateway wrote nothing after such a checkpoint, so it must not sign what is there.
        valid = _valid_lines(checkpoint, lines[:1] if checkpoint.checkpoint_next else lines)
        end = offset + sum(len(line) + 1 for line in valid)
        damaged = segment.read(end, segment.size)
    last = format.position_of(valid[-1])
    assert last
    checkpoint.totals.add(valid)
    tip = Tip(
        checkpoint.chain,
        last.seq,
        hash_of(valid[-1]),
        format.parse_stamp(last.time),
        checkpoint.kept_from,
        checkpoint.totals,
        unsigned=len(valid) - 1,
        checkpoint_next=checkpoint.checkpoint_next,
    )
    report: dict[str, Any] = {"unsigned": tip.unsigned}
    if damaged:
        report |= _set_aside(paths[-1], end, damaged)
    was_closed = checkpoint.closed and report == {"unsigned": 0} and paths[-1].name == CURRENT
    return tip, None if was_closed else report


def _from_last_checkpoint(
    segment: Segment, key: Ed25519PublicKey
) -> tuple[Checkpoint, list[bytes], int]:
    """Return the last checkpoint, the lines from it on, and its offset. Checks its signature."""
    lines, offset = [], segment.end
    for line in segment.lines_before(segment.end):
        lines.append(line)
        offset -= len(line) + 1
        if checkpoint := format.read_checkpoint(line):
            if format.is_signed(key, line):
                return checkpoint, lines[::-1], offset
            break
    raise UserError(
        f"{segment.path} cannot be continued: its last checkpoint is missing or was not signed "
        "with keys/audit.key. Restore both from one backup, or move the audit folder away to "
        "begin a new chain"
    )


def _valid_lines(checkpoint: Checkpoint, lines: list[bytes]) -> list[bytes]:
    """Return the lines up to the first that does not continue the chain."""
    hashes = [checkpoint.prev.encode(), *map(hash_of, lines)]
    pairs = zip(hashes, lines, strict=False)
    valid = takewhile(lambda pair: follows(*pair) and format.position_of(pair[1]), pairs)
    return [line for _, line in valid]


def _set_aside(path: Path, end: int, damaged: bytes) -> dict[str, Any]:
    """Move the bytes that do not continue the chain to a file of their own."""
    digest = sha256(damaged).hexdigest()
    aside = path.with_name(f"damaged-{digest[:16]}.bin")
    replace_file(aside, damaged, 0o600)
    os.truncate(path, end)
    return {"set_aside": aside.name, "bytes": len(damaged), "sha256": digest}


# Retention: removing files older than `audit.keep`.


def first_to_keep(folder: Path, current_first: int, cutoff: str, shipped: int) -> int | None:
    """Return the sequence number that the log begins with after pruning; None if no file can go.

    A file can go if all its records are older than `cutoff` and none is numbered above `shipped`.
    Only files at the old end count, so that no gap opens.
    """
    files = format.rotated_files(folder)
    staying = (seq for seq, path in files.items() if not _can_prune(path, cutoff, shipped))
    kept = next(staying, current_first)
    return kept if files and kept > min(files) else None


def remove_before(folder: Path, seq: int) -> None:
    """Remove the rotated files that begin before record `seq`."""
    for first, path in format.rotated_files(folder).items():
        if first < seq:
            path.unlink()


def _can_prune(path: Path, cutoff: str, shipped: int) -> bool:
    with Segment(path) as segment:
        last = segment.last()
    return last is not None and last.time < cutoff and last.seq <= shipped
