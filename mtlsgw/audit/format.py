"""The audit log's format on disk: hash chain, signed checkpoints and files.

The log is a chain of records, each one line of JSON:

    {"seq":7,"time":"2027-01-31T14:02:11.408Z","type":"decision",...,"hash":"<64 hex digits>"}

- `seq` rises by one from record to record, also from one file to the next.
- `time` never falls within a file, so a file can be searched by bisection.
- `hash` is the SHA-256 over the previous record's hash and then this line up to its `hash` field.
  It covers the bytes as they were written, so no reader has to encode a record again.

The hashes show a record that was changed, removed or moved. But anyone can compute them, so some
records are checkpoints, which also carry an Ed25519 signature. A checkpoint holds the previous
hash, so its signature covers every record before it. Each file begins with a checkpoint, and at
most MAX_UNSIGNED other records come in a row.

The chain alone cannot show that its end was cut off, or that records after the last checkpoint were
rewritten. That takes a `Head`, kept somewhere else. Whoever has the signing key can also forge a
whole chain, and again only a head shows it.

docs/reference/audit-format.md specifies the format for those who write another verifier.
"""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from pki.errors import UserError
from pki.files import write_new_key

CURRENT = "audit.jsonl"  # The file that is being written.
CONFIGS = "configs"  # The folder of archived configurations.

FORMAT = 1
MAX_UNSIGNED = 1000  # Records in a row without a checkpoint.
END = 2**63  # Greater than every sequence number.
GENESIS = b"0" * 64  # The "previous hash" of a chain's first record.
HASH_FIELD = b',"hash":"'
SUFFIX_BYTES = len(HASH_FIELD) + len(GENESIS) + len(b'"}')
# Always matched at the start of a line, because a logged value further on can look like anything.
LINE_START = re.compile(rb'\{"seq":(\d{1,19}),"time":"([-\d:.TZ]{24})","type":"([a-z]+)"')

SIGNATURE_FIELD = b',"signature":"'
CONTEXT = b"mtlsgw audit checkpoint\n"  # Signed in front of each checkpoint.

# Bytes per read. Each read releases the GIL, so with small ones a reader in a thread does not delay
# calls.
BLOCK = 64 * 1024


# Records and the hash chain.


class Position(NamedTuple):
    """The three fields that every record begins with."""

    seq: int
    time: str
    type: str


class Head(NamedTuple):
    """A reference to one record of one chain, written CHAIN:SEQ:HASH.

    Kept outside the log, it shows whether the log still holds that record and all before it.
    """

    chain: str
    seq: int
    hash: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a head, given alone or within the log message that holds it."""
        match = re.search(r"\b([0-9a-f]{16}):(\d{1,19}):([0-9a-f]{64})\b", text)
        if not match:
            raise UserError(f"{text!r} is not a head; copy CHAIN:SEQ:HASH from the gateway's log")
        return cls(match[1], int(match[2]), match[3])

    def __str__(self) -> str:
        return f"{self.chain}:{self.seq}:{self.hash}"


class Totals(msgspec.Struct):
    """The numbers of allowed and refused requests, usually since the chain began."""

    allowed: int = 0
    refused: int = 0

    def add(self, lines: Iterable[bytes]) -> None:
        """Count the decisions in these lines. Other records and damaged lines are skipped."""
        for line in lines:
            try:
                record = _decode_counted(line)
            except (ValueError, RecursionError):
                continue  # The verifier reports damage.
            if record.type == "decision" and record.decision == "allowed":
                self.allowed += 1
            elif record.type == "decision":
                self.refused += record.count


class _Counted(msgspec.Struct):
    type: str
    decision: str = ""
    count: int = 1


_decode_counted = msgspec.json.Decoder(_Counted).decode


def chain_hash(previous: bytes, content: bytes) -> bytes:
    """Compute a record's hash from the previous hash and its line up to the hash field."""
    return sha256(previous + content).hexdigest().encode()


def hash_of(line: bytes) -> bytes:
    """Return the hash that a line states, without checking it."""
    return line[len(HASH_FIELD) - SUFFIX_BYTES : -2]


def follows(previous: bytes, line: bytes) -> bool:
    """Whether this line's hash is right, given the previous record's hash."""
    expected = chain_hash(previous, line[:-SUFFIX_BYTES])
    return line[-SUFFIX_BYTES:] == b'%b%b"}' % (HASH_FIELD, expected)


def position_of(line: bytes) -> Position | None:
    """Read the start of a line, without decoding the rest. None if it is not a record's."""
    match = LINE_START.match(line)
    return Position(int(match[1]), match[2].decode(), match[3].decode()) if match else None


def is_checkpoint(line: bytes) -> bool:
    """Whether a line says that it is a checkpoint. Nothing is verified."""
    return (position := position_of(line)) is not None and position.type == "checkpoint"


def stamp(time: float) -> str:
    """Format a Unix time as records do. The width is fixed, so text order is time order."""
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def parse_stamp(stamped: str) -> float:
    """The inverse of `stamp`."""
    return datetime.fromisoformat(stamped).timestamp()


# Checkpoints and their signing key.


class Checkpoint(msgspec.Struct, tag="checkpoint", omit_defaults=True):
    """The fields of a signed record, apart from its position, signature and hash."""

    format: int
    chain: str
    prev: str  # The previous record's hash, so that checking can begin here.
    kept_from: int  # The gateway itself pruned the records before this one.
    totals: Totals
    closed: bool = False  # The gateway stopped cleanly here.
    checkpoint_next: bool = False  # No unsigned record may follow. 0.1.0 did not promise that.


class _Versioned(msgspec.Struct):
    format: int


def read_checkpoint(line: bytes) -> Checkpoint | None:
    """Decode a checkpoint whose hash is right; else return None. The signature is not checked.

    Raises UserError if its format is newer than this version knows.
    """
    position = position_of(line)
    if position is None or position.type != "checkpoint":
        return None
    try:
        version = msgspec.json.decode(line, type=_Versioned).format
        if version > FORMAT:
            raise UserError(f"audit record {position.seq} has format {version}; upgrade mtlsgw")
        checkpoint = msgspec.json.decode(line, type=Checkpoint)
    except (ValueError, RecursionError):
        return None
    return checkpoint if follows(checkpoint.prev.encode(), line) else None


def sign(key: Ed25519PrivateKey, content: bytes) -> bytes:
    """Append the signature field to the start of a checkpoint's line."""
    return b'%b%b%b"' % (content, SIGNATURE_FIELD, key.sign(CONTEXT + content).hex().encode())


def is_signed(key: Ed25519PublicKey, line: bytes) -> bool:
    """Whether this checkpoint's whole line carries a valid signature by `key`."""
    content, _, signature = line[:-SUFFIX_BYTES].rpartition(SIGNATURE_FIELD)
    try:
        key.verify(bytes.fromhex(signature.removesuffix(b'"').decode()), CONTEXT + content)
    except (InvalidSignature, ValueError):
        return False
    return True


def key_path(state_dir: Path) -> Path:
    return state_dir / "keys" / "audit.key"


def create_key(path: Path) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    key = Ed25519PrivateKey.generate()
    write_new_key(
        path, key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    )


def read_private_key(path: Path) -> Ed25519PrivateKey:
    try:
        key = pem.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UserError(f"{path} is not the audit log's Ed25519 key; restore it from a backup")
    return key


def read_public_key(path: Path) -> Ed25519PublicKey:
    try:
        key = pem.load_pem_public_key(path.read_text("utf-8-sig").encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise UserError(
            f"{path} is not an Ed25519 public key in PEM, saved as UTF-8; "
            "`mtlsgw audit key` prints the right one"
        )
    return key


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo).decode()


# Files.


def audit_folder(state_dir: Path) -> Path:
    return state_dir / "audit"


def rotated_path(folder: Path, first_seq: int) -> Path:
    # These sort before CURRENT, so `cat audit*.jsonl` gives the log in order.
    return folder / f"audit-{first_seq:015}.jsonl"


def rotated_files(folder: Path) -> dict[int, Path]:
    """The files other than CURRENT, by their first sequence number, oldest first."""
    names = (re.fullmatch(r"audit-(\d{15})\.jsonl", path.name) for path in folder.iterdir())
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


class Segment:
    """One file of the log, read in blocks from either end and searched by bisection.

    It covers the file as it was when opened: `size` bytes, of which the first `end` are whole
    lines. So a last line that is still being written is left out.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb")
        self.size = os.fstat(self._file.fileno()).st_size
        self.end = self._line_start(self.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return self._file.read(stop - start)

    def forward(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield blocks of whole lines between two offsets, each without its last newline."""
        while start < stop:
            block = self.read(start, min(start + BLOCK, stop))
            if not block.endswith(b"\n"):
                block += self._file.readline()
            if not block:
                return  # The file was truncated while we read it.
            start += len(block)
            yield block.removesuffix(b"\n")

    def backward(self, start: int, stop: int) -> Iterator[bytes]:
        """Like `forward`, but the last block comes first."""
        while start < stop:
            cut = max(start, self._line_start(stop - BLOCK))
            yield self.read(cut, stop - 1)
            stop = cut

    def lines_before(self, stop: int) -> Iterator[bytes]:
        """Yield the lines before that offset, newest first."""
        for block in self.backward(0, stop):
            yield from reversed(block.split(b"\n"))

    def first(self) -> Position | None:
        return self.record_from(0)[1]

    def last(self) -> Position | None:
        return next(filter(None, map(position_of, self.lines_before(self.end))), None)

    def find(self, reached: Callable[[Position], bool]) -> int:
        """Return the offset of the first record for which `reached` is true, or else `end`.

        This bisects, so `reached` must also be true for every later record.
        """

        def reached_at(offset: int) -> bool:
            position = self.record_from(offset)[1]
            return position is None or reached(position)

        if reached_at(0):
            return 0
        return self.record_from(bisect_left(range(self.end), True, key=reached_at))[0]

    def record_from(self, offset: int) -> tuple[int, Position | None]:
        """Return the offset and position of the first record that begins at or after `offset`."""
        self._file.seek(max(offset - 1, 0))
        if offset:
            offset += len(self._file.readline()) - 1
        while offset < self.end and (line := self._file.readline()):
            if position := position_of(line):
                return offset, position
            offset += len(line)
        return self.end, None

    def _line_start(self, offset: int) -> int:
        """Return the offset just after the last newline before `offset`, or 0."""
        while offset > 0:
            start = max(offset - 4096, 0)
            if (newline := self.read(start, offset).rfind(b"\n")) >= 0:
                return start + newline + 1
            offset = start
        return 0
