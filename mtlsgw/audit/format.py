"""One file of the log, read in blocks from either end and searched by bisection."""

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

# The names in the audit folder.

CURRENT = "audit.jsonl"
CONFIGS = "configs"


def audit_folder(state_dir: Path) -> Path:
    return state_dir / "audit"


def rotated_path(folder: Path, first_seq: int) -> Path:
    # These sort before CURRENT, so `cat audit*.jsonl` gives the log in order.
    return folder / f"audit-{first_seq:015}.jsonl"


def rotated_files(folder: Path) -> dict[int, Path]:
    """By the sequence number of their first record, oldest first."""
    names = (re.fullmatch(r"audit-(\d{15})\.jsonl", path.name) for path in folder.iterdir())
    return dict(sorted((int(name[1]), folder / name[0]) for name in names if name))


# The form of a line, and how each line is tied to the one before. See docs/audit.md.

FORMAT = 1
MOST_UNSIGNED = 1000  # Records in a row without a checkpoint.
END = 2**63  # Beyond every sequence number.
GENESIS = b"0" * 64
HASH_FIELD = b',"hash":"'
ENDING = len(HASH_FIELD) + len(GENESIS) + len(b'"}')
# Anchored, since a logged value further along the line can look like anything.
OPENING = re.compile(rb'\{"seq":(\d{1,19}),"time":"([-\d:.TZ]{24})","type":"([a-z]+)"')


class Position(NamedTuple):
    seq: int
    time: str
    type: str


class Head(NamedTuple):
    """One record of one chain. Whoever holds it can tell whether a log still reaches that far."""

    chain: str
    seq: int
    hash: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Takes the head alone, or the whole log message that holds it."""
        match = re.search(r"\b([0-9a-f]{16}):(\d{1,19}):([0-9a-f]{64})\b", text)
        if not match:
            raise UserError(f"{text!r} is not a head; copy CHAIN:SEQ:HASH from the gateway's log")
        return cls(match[1], int(match[2]), match[3])

    def __str__(self) -> str:
        return f"{self.chain}:{self.seq}:{self.hash}"


class Totals(msgspec.Struct):
    """Counts since the chain began."""

    allowed: int = 0
    refused: int = 0

    def add(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            try:
                record = _decode_counted(line)
            except ValueError:
                continue  # Naming damage is the verifier's job.
            if record.type == "decision" and record.decision == "allowed":
                self.allowed += 1
            elif record.type == "decision":
                self.refused += record.count


class _Counted(msgspec.Struct):
    type: str
    decision: str = ""
    count: int = 1


_decode_counted = msgspec.json.Decoder(_Counted).decode


def link(previous: bytes, content: bytes) -> bytes:
    """The hash of a record, from the previous one's and all of its line before the hash."""
    return sha256(previous + content).hexdigest().encode()


def hash_of(line: bytes) -> bytes:
    return line[len(HASH_FIELD) - ENDING : -2]


def follows(previous: bytes, line: bytes) -> bool:
    return line[-ENDING:] == b'%b%b"}' % (HASH_FIELD, link(previous, line[:-ENDING]))


def place_of(line: bytes) -> Position | None:
    """None if the line does not begin like a record."""
    match = OPENING.match(line)
    return Position(int(match[1]), match[2].decode(), match[3].decode()) if match else None


def stamp(time: float) -> str:
    """Of one width, so that text order is time order."""
    return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def seconds_of(stamped: str) -> float:
    return datetime.fromisoformat(stamped).timestamp()


# Signed records that vouch for all before them, and the key that signs them.

SIGNATURE_FIELD = b',"signature":"'
CONTEXT = b"mtlsgw audit checkpoint\n"


class Checkpoint(msgspec.Struct, tag="checkpoint", omit_defaults=True):
    format: int
    chain: str
    prev: str  # The previous record's hash, so that checking can begin here.
    kept_from: int  # Earlier records were pruned by the gateway itself.
    totals: Totals
    closed: bool = False


class _Versioned(msgspec.Struct):
    format: int


def read_checkpoint(line: bytes) -> Checkpoint | None:
    """The checkpoint in this line, if it is a whole one. Its signature is not checked."""
    place = place_of(line)
    if place is None or place.type != "checkpoint":
        return None
    try:
        version = msgspec.json.decode(line, type=_Versioned).format
        if version > FORMAT:
            raise UserError(f"audit record {place.seq} has format {version}; upgrade mtlsgw")
        checkpoint = msgspec.json.decode(line, type=Checkpoint)
    except ValueError:
        return None
    return checkpoint if follows(checkpoint.prev.encode(), line) else None


def sign(key: Ed25519PrivateKey, content: bytes) -> bytes:
    return b'%b%b%b"' % (content, SIGNATURE_FIELD, key.sign(CONTEXT + content).hex().encode())


def is_signed(key: Ed25519PublicKey, line: bytes) -> bool:
    content, _, signature = line[:-ENDING].rpartition(SIGNATURE_FIELD)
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


# One file of the log, read in blocks from either end and searched by bisection.

# Small, because each read lets go of the interpreter: a reader in a thread never holds up calls.
BLOCK = 64 * 1024


class Segment:
    """The file as it was when opened. A last line that is still being written is left out."""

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
        """Blocks of whole lines, each without its last newline."""
        while start < stop:
            block = self.read(start, min(start + BLOCK, stop))
            if not block.endswith(b"\n"):
                block += self._file.readline()
            if not block:
                return  # The file was cut short under us.
            start += len(block)
            yield block.removesuffix(b"\n")

    def backward(self, start: int, stop: int) -> Iterator[bytes]:
        while start < stop:
            cut = max(start, self._line_start(stop - BLOCK))
            yield self.read(cut, stop - 1)
            stop = cut

    def lines_before(self, stop: int) -> Iterator[bytes]:
        """Newest first."""
        for block in self.backward(0, stop):
            yield from reversed(block.split(b"\n"))

    def first(self) -> Position | None:
        return self.record_from(0)[1]

    def last(self) -> Position | None:
        return next(filter(None, map(place_of, self.lines_before(self.end))), None)

    def find(self, reached: Callable[[Position], bool]) -> int:
        """The offset of the first record that has `reached` something which all later ones have."""

        def reached_at(offset: int) -> bool:
            place = self.record_from(offset)[1]
            return place is None or reached(place)

        if reached_at(0):
            return 0
        return self.record_from(bisect_left(range(self.end), True, key=reached_at))[0]

    def record_from(self, offset: int) -> tuple[int, Position | None]:
        """The first record that begins at or after `offset`."""
        self._file.seek(max(offset - 1, 0))
        if offset:
            offset += len(self._file.readline()) - 1
        while offset < self.end and (line := self._file.readline()):
            if place := place_of(line):
                return offset, place
            offset += len(line)
        return self.end, None

    def _line_start(self, offset: int) -> int:
        """Where the line that reaches `offset` begins."""
        while offset > 0:
            start = max(offset - 4096, 0)
            if (newline := self.read(start, offset).rfind(b"\n")) >= 0:
                return start + newline + 1
            offset = start
        return 0
