"""Checking a chain from its lines and the public key alone, in one pass and flat memory."""

import hashlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import msgspec
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit.format import (
    ENDING,
    HASH_FIELD,
    MOST_UNSIGNED,
    OPENING,
    Checkpoint,
    Head,
    follows,
    hash_of,
    is_signed,
    place_of,
    read_checkpoint,
)
from mtlsgw.audit.records import cap
from mtlsgw.protocol.sealing import Proof, signature_matches
from pki.chains import Authorities
from pki.errors import UserError
from pki.names import common_name, printable
from pki.verify import check_key_strength, parsing

# Checking a chain from its lines and the public key alone, in one pass and flat memory.

# One good signature vouches for every record before it, earlier checkpoints included. So of a
# batch only the last is checked, and the others only to find where a bad one's trouble began.
BATCH = 256
MOST_FINDINGS = 20


class Finding(msgspec.Struct):
    seq: int
    text: str


class VerifyReport(msgspec.Struct):
    problems: list[Finding] = []  # The first names the first bad record.
    notes: list[Finding] = []  # No fault in the chain, but worth knowing.
    chain: str | None = None
    first: int = 0
    last: int = 0
    signed_through: int = 0
    head: str | None = None  # That of record `signed_through`.
    closed: bool = False
    signed_calls: int = 0  # That callers signed, and whose signatures hold.
    issuers_checked: bool = False  # Whether those callers' certificates were traced to a CA.

    @property
    def ok(self) -> bool:
        return not self.problems


class _Seal(NamedTuple):
    seq: int
    line: bytes
    checkpoint: Checkpoint


class _Event(msgspec.Struct):
    event: str
    set_aside: str | None = None
    records: int = 0
    unsigned: int = 0


class _Enough(Exception):
    """Reading on would tell nothing more."""


def verify(
    lines: Iterable[bytes],
    key: Ed25519PublicKey,
    heads: Iterable[Head] = (),
    *,
    partial: bool = False,
    examine: Callable[[bytes], str | None] | None = None,
) -> VerifyReport:
    """Check one chain's lines, oldest first, with or without their line ends.

    The log must still hold each of `heads`. `partial` lets it begin anywhere; checking then
    starts at its first checkpoint. `examine` sees each linked line and returns its fault, if any.
    """
    walk = _Walk(key, list(heads), partial, examine)
    with suppress(_Enough):
        for line in lines:
            walk.step(line.rstrip(b"\r\n"))
        walk.finish()
    walk.report.problems.sort(key=lambda problem: problem.seq)
    return walk.report


class _Walk:
    def __init__(
        self,
        key: Ed25519PublicKey,
        heads: list[Head],
        partial: bool,
        examine: Callable[[bytes], str | None] | None,
    ) -> None:
        self.report = VerifyReport()
        self._key, self._heads, self._partial, self._examine = key, heads, partial, examine
        self._hashes: dict[int, str | None] = dict.fromkeys(head.seq for head in heads)
        self._previous: bytes | None = None  # None: waiting for a checkpoint to go on from.
        self._seals: list[_Seal] = []
        self._unvouched = 0  # The first record that no good signature covers.
        self._last_checkpoint = 0
        self._forged = False
        self._kept_from: int | None = None
        self._unfinished = False  # A line broke off, which only the last may do.

    def step(self, line: bytes) -> None:
        report, opening = self.report, OPENING.match(line)
        if not (
            opening
            and self._previous
            and int(opening[1]) == report.last + 1
            and follows(self._previous, line)
        ):
            self._stray(line)
            return
        report.last += 1
        self._previous = hash_of(line)
        if report.last in self._hashes:
            self._hashes[report.last] = self._previous.decode()
        if opening[3] == b"checkpoint":
            self._checkpoint(line)
        elif report.last - self._last_checkpoint == MOST_UNSIGNED + 1:
            self._problem(self._last_checkpoint + 1, "and those after it lack their checkpoint")
        elif opening[3] == b"event":
            self._event(line)
        if self._examine and (fault := self._examine(line)):
            self._problem(report.last, fault)

    def finish(self) -> None:
        report = self.report
        self._settle()
        if report.chain is None:
            self._problem(1, "is missing: no line is a checkpoint. Was the log reformatted?")
            return
        report.closed = report.closed and report.signed_through == report.last
        if self._unfinished:
            self._note(report.last + 1, "is unfinished, as a crash leaves it")
        if self._kept_from and self._kept_from < report.first and not self._partial:
            self._problem(self._kept_from, _missing(self._kept_from, report.first))
        for head in self._heads:
            self._check_head(head)

    def _stray(self, line: bytes) -> None:
        """A line that does not simply continue the chain."""
        if line.startswith(BOM_UTF8):
            self.step(line.removeprefix(BOM_UTF8))
        elif line.strip():
            if self._unfinished:
                self._unfinished = False
                self._problem(self.report.last + 1, "is cut short, or is not a record")
            if self._previous:
                self._break(line)
            self._anchor(line)

    def _break(self, line: bytes) -> None:
        self._previous = None
        self._settle()
        expected, place = self.report.last + 1, place_of(line)
        if not line[-ENDING:].startswith(HASH_FIELD):
            self._unfinished = True
        elif place is None:
            self._problem(expected, "is not a record")
        elif place.seq > expected:
            self._problem(expected, _missing(expected, place.seq))
        elif place.seq < expected:
            self._problem(expected, f"has record {place.seq} in its place: repeated or reordered")
        else:
            self._problem(expected, "does not match its hash: it or the one before was changed")

    def _anchor(self, line: bytes) -> None:
        report, place, checkpoint = self.report, place_of(line), self._read(line)
        if not (place and checkpoint) or place.seq <= report.last:
            if report.chain is None and not (report.problems or self._partial):
                self._problem(place.seq if place else 1, "should be a checkpoint, and is not")
            return
        if report.chain is None:
            report.chain, report.first = checkpoint.chain, place.seq
            if not is_signed(self._key, line):
                self._problem(place.seq, "is not signed by this key: a forgery, or the wrong key")
                raise _Enough
        self._previous, self._unvouched = checkpoint.prev.encode(), place.seq
        report.last = place.seq - 1
        self.step(line)

    def _checkpoint(self, line: bytes) -> None:
        self._last_checkpoint, checkpoint = self.report.last, self._read(line)
        if checkpoint is None or checkpoint.chain != self.report.chain:
            self._settle()
            self._forgery(self.report.last)
            return
        self._seals.append(_Seal(self.report.last, line, checkpoint))
        if len(self._seals) >= BATCH:
            self._settle()

    def _read(self, line: bytes) -> Checkpoint | None:
        try:
            return read_checkpoint(line)
        except UserError:
            self._settle()
            place = place_of(line)
            self._problem(place.seq if place else 1, "is of a newer format; upgrade mtlsgw")
            raise _Enough from None

    def _settle(self) -> None:
        seals, self._seals = self._seals, []
        if seals and not self._forged and is_signed(self._key, seals[-1].line):
            self._vouch(seals[-1])
            return
        for seal in seals:
            if is_signed(self._key, seal.line):
                self._vouch(seal)
            else:
                self._forgery(seal.seq)

    def _vouch(self, seal: _Seal) -> None:
        report, checkpoint = self.report, seal.checkpoint
        report.signed_through, report.closed = seal.seq, checkpoint.closed
        report.head = str(Head(checkpoint.chain, seal.seq, hash_of(seal.line).decode()))
        self._unvouched, self._kept_from, self._forged = seal.seq + 1, checkpoint.kept_from, False

    def _forgery(self, seq: int) -> None:
        if not self._forged:
            self._forged = True
            text = f"or one after it was rewritten: checkpoint {seq} does not vouch for them"
            self._problem(self._unvouched, text)

    def _event(self, line: bytes) -> None:
        with suppress(ValueError):
            event = msgspec.json.decode(line, type=_Event)
            if event.event == "audit_recovered":
                text = f"follows a crash, which left {event.unsigned} records to be signed later"
                aside = f"; damaged bytes are in {event.set_aside}" if event.set_aside else ""
                self._note(self.report.last, text + aside)
            elif event.event == "records_lost":
                self._note(self.report.last, f"counts {event.records} records never written")

    def _check_head(self, head: Head) -> None:
        report = self.report
        if head.chain != report.chain:
            self._problem(report.first, f"is of chain {report.chain}, not {head.chain}")
        elif head.seq > report.last:
            text = f"is missing: the log reached record {head.seq}, so its end was cut off"
            self._problem(report.last + 1, text)
        elif head.seq < report.first:
            self._note(head.seq, "is a head from before this log begins, so it was not checked")
        elif self._hashes[head.seq] != head.hash:
            self._problem(head.seq, "is not the record that the head names")

    def _problem(self, seq: int, text: str) -> None:
        self.report.problems.append(Finding(seq, text))
        if len(self.report.problems) >= MOST_FINDINGS:
            raise _Enough

    def _note(self, seq: int, text: str) -> None:
        notes = self.report.notes
        notes.append(Finding(seq, text))
        del notes[:-MOST_FINDINGS]


def _missing(first: int, found: int) -> str:
    return "is missing" + (f", as are all up to {found - 1}" if found - first > 1 else "")


# Checking the callers' own signatures in a log. Nothing here rests on the gateway's word.


class _Any(msgspec.Struct):
    signature: object = None  # A checkpoint's is a string.


class _Record(msgspec.Struct):
    time: datetime
    signature: Proof
    identity: str = ""
    tool: str = ""


class SignedCalls:
    """With no `authorities`, a signature is shown to be its certificate's, whoever issued that."""

    def __init__(self, authorities: Sequence[x509.Certificate] = ()) -> None:
        self.count = 0
        self._trusting = lru_cache(64)(self._trust)
        self._roots = list(authorities)
        self._seen: set[bytes] = set()

    def examine(self, line: bytes) -> str | None:
        """The record's fault, if it has one."""
        # This spares most records a parse. A forger may spell the word with escapes.
        if b"signature" not in line and b"\\u00" not in line:
            return None
        try:
            if isinstance(msgspec.json.decode(line, type=_Any).signature, dict):
                self._check(msgspec.json.decode(line, type=_Record))
                self.count += 1
        except (UserError, ValueError, UnsupportedAlgorithm) as error:
            return f"has a caller's signature that proves nothing: {printable(str(error))}"
        return None

    def _check(self, record: _Record) -> None:
        proof = record.signature
        with parsing("its certificate"):
            leaf, *issuers = map(x509.load_der_x509_certificate, proof.certificates)
            signer, key = common_name(leaf.subject), leaf.public_key()
        check_key_strength(key)
        if not signature_matches(key, proof.statement, proof.value):
            raise UserError(f"{signer}'s key did not sign this")
        # A delegate signs for its people, whose names begin with its own.
        if signer != printable(record.identity.partition("/token/")[0]):
            raise UserError(f"it is {signer}'s, but the record names {record.identity}")
        if record.tool != cap(proof.tool):
            raise UserError(f"it is for {proof.tool}, but the record names {record.tool}")
        if self._roots:
            self._trusting(tuple(issuers)).chain_for(leaf, record.time.timestamp())
        if (mark := hashlib.sha256(signer.encode() + proof.statement).digest()[:16]) in self._seen:
            raise UserError("an earlier record has it too")
        self._seen.add(mark)

    def _trust(self, issuers: tuple[x509.Certificate, ...]) -> Authorities:
        """The record may supply intermediates, but never a root."""
        return Authorities([*self._roots, *(c for c in issuers if c.issuer != c.subject)])
