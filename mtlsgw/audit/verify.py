"""Verifying an audit log: its chain, and the signatures of callers who signed their calls.

`verify` needs only the lines and the public key, and takes one pass in constant memory. It checks
each record's number and hash, and the checkpoints' signatures; `format` describes these. After a
bad record it skips to the next checkpoint, and goes on to look for more.

`SignedCalls` adds a check that does not trust the gateway: that the callers' own keys signed the
calls that are recorded as signed.
"""

import hashlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

import msgspec
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import format
from mtlsgw.audit.format import Checkpoint, Head, follows, hash_of, is_signed, position_of
from mtlsgw.audit.records import cap
from mtlsgw.protocol.sealing import Proof, signature_matches
from pki.chains import Authorities
from pki.errors import UserError
from pki.names import common_name, printable
from pki.verify import check_key_strength, parsing

# Checkpoints whose signatures are checked together. A valid signature covers every record before
# it, so only the last of a batch is checked. If that is bad, the others show where the damage
# begins.
BATCH = 256
MAX_FINDINGS = 20
FOREIGN_KEY = "is signed by a key that no node of this fleet gave"


class Finding(msgspec.Struct):
    """A statement about a record. `text` continues the phrase "record SEQ ..."."""

    seq: int
    text: str


class VerifyReport(msgspec.Struct):
    """The result of verifying one chain. It is intact if there are no `problems`."""

    problems: list[Finding] = []  # The first names the first bad record.
    notes: list[Finding] = []  # Not errors, but worth knowing.
    chain: str | None = None
    first: int = 0
    last: int = 0
    signed_through: int = 0
    head: str | None = None  # The head at record `signed_through`.
    kept_from: int = 0  # That record says that the ones before this were pruned.
    closed: bool = False
    signed_calls: int = 0  # Calls with a valid signature by their caller.
    issuers_checked: bool = False  # Whether those callers' certificates were traced to a CA.

    @property
    def ok(self) -> bool:
        return not self.problems


# Verifies one chain, given its lines, its key, the heads that it must hold, and its size in bytes.
Verify = Callable[[Iterator[bytes], Ed25519PublicKey, list[Head], int | None], VerifyReport]


def verify(
    lines: Iterable[bytes],
    key: Ed25519PublicKey,
    heads: Iterable[Head] = (),
    *,
    partial: bool = False,
    examine: Callable[[bytes], str | None] | None = None,
) -> VerifyReport:
    """Check one chain's lines, oldest first, with or without their line ends.

    The log must still hold each of `heads`. With `partial` it may begin anywhere, and checking
    starts at its first checkpoint. `examine` is given each line that continues the chain, and
    returns what is wrong with it, if anything.
    """
    verifier = _ChainVerifier(key, list(heads), partial, examine)
    with suppress(_StopVerifying):
        for line in lines:
            verifier.step(line.rstrip(b"\r\n"))
        verifier.finish()
    verifier.report.problems.sort(key=lambda problem: problem.seq)
    return verifier.report


# The chain.


class _PendingCheckpoint(NamedTuple):
    """A checkpoint whose hash is right, and whose signature has yet to be checked."""

    seq: int
    line: bytes
    checkpoint: Checkpoint


class _Event(msgspec.Struct):
    event: str
    set_aside: str | None = None
    records: int = 0
    unsigned: int = 0


class _StopVerifying(Exception):
    """Ends the verification, when reading further would show nothing more."""


class _ChainVerifier:
    """The state of one verification. Call `step` with each line, then `finish`."""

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
        # The previous record's hash. None while we look for a checkpoint to start from.
        self._previous: bytes | None = None
        self._pending: list[_PendingCheckpoint] = []
        self._first_unsigned = 0  # The first record that no valid signature covers.
        self._last_checkpoint = 0
        self._forged = False  # Within a run of bad checkpoints, which is reported once.
        self._checkpoint_next = False  # As the last valid checkpoint says.
        self._unfinished = False  # A line was cut short, which is allowed only for the last.

    def step(self, line: bytes) -> None:
        report, start = self.report, format.LINE_START.match(line)
        if not (
            start
            and self._previous
            and int(start[1]) == report.last + 1
            and follows(self._previous, line)
        ):
            self._unlinked(line)
            return
        report.last += 1
        self._previous = hash_of(line)
        if report.last in self._hashes:
            self._hashes[report.last] = self._previous.decode()
        if start[3] == b"checkpoint":
            self._checkpoint(line)
        elif report.last - self._last_checkpoint == format.MAX_UNSIGNED + 1:
            self._problem(self._last_checkpoint + 1, "and those after it lack their checkpoint")
        elif start[3] == b"event":
            self._event(line)
        if self._examine and (problem := self._examine(line)):
            self._problem(report.last, problem)

    def finish(self) -> None:
        report = self.report
        self._check_signatures()
        if report.chain is None:
            self._problem(1, "is missing: no line is a checkpoint. Was the log reformatted?")
            return
        report.closed = report.closed and report.signed_through == report.last
        if self._checkpoint_next and report.last > report.signed_through:
            self._problem(report.signed_through + 1, "was added after the gateway closed the log")
        if self._unfinished:
            self._note(report.last + 1, "is unfinished, as a crash leaves it")
        if 0 < report.kept_from < report.first and not self._partial:
            self._problem(report.kept_from, missing(report.kept_from, report.first))
        for head in self._heads:
            self._check_head(head)

    def _unlinked(self, line: bytes) -> None:
        """Handle a line that does not continue the chain."""
        if line.startswith(BOM_UTF8):
            self.step(line.removeprefix(BOM_UTF8))
        elif line.strip():
            if self._unfinished:
                self._unfinished = False
                self._problem(self.report.last + 1, "is cut short, or is not a record")
            if self._previous:
                self._report_break(line)
            self._start_at(line)

    def _report_break(self, line: bytes) -> None:
        """Report how this line breaks the chain."""
        self._previous = None
        self._check_signatures()
        expected, found = self.report.last + 1, position_of(line)
        if not line[-format.SUFFIX_BYTES :].startswith(format.HASH_FIELD):
            self._unfinished = True
        elif found is None:
            self._problem(expected, "is not a record")
        elif found.seq > expected:
            self._problem(expected, missing(expected, found.seq))
        elif found.seq < expected:
            self._problem(expected, f"has record {found.seq} in its place: repeated or reordered")
        else:
            self._problem(expected, "does not match its hash: it or the one before was changed")

    def _start_at(self, line: bytes) -> None:
        """Start or resume checking at this line, if it is a checkpoint after the last record."""
        report, found, checkpoint = self.report, position_of(line), self._read(line)
        if not (found and checkpoint) or found.seq <= report.last:
            if report.chain is None and not (report.problems or self._partial):
                self._problem(found.seq if found else 1, "should be a checkpoint, and is not")
            return
        if report.chain is None:
            report.chain, report.first = checkpoint.chain, found.seq
            if not is_signed(self._key, line):
                self._problem(found.seq, "is not signed by this key: a forgery, or the wrong key")
                raise _StopVerifying
        self._previous, self._first_unsigned = checkpoint.prev.encode(), found.seq
        report.last = found.seq - 1
        self.step(line)

    def _checkpoint(self, line: bytes) -> None:
        self._last_checkpoint, checkpoint = self.report.last, self._read(line)
        if checkpoint is None or checkpoint.chain != self.report.chain:
            self._check_signatures()
            self._forgery(self.report.last)
            return
        self._pending.append(_PendingCheckpoint(self.report.last, line, checkpoint))
        if len(self._pending) >= BATCH:
            self._check_signatures()

    def _read(self, line: bytes) -> Checkpoint | None:
        try:
            return format.read_checkpoint(line)
        except UserError:
            self._check_signatures()
            found = position_of(line)
            self._problem(found.seq if found else 1, "is of a newer format; upgrade mtlsgw")
            raise _StopVerifying from None

    def _check_signatures(self) -> None:
        """Check the signatures of the pending checkpoints."""
        batch, self._pending = self._pending, []
        if batch and not self._forged and is_signed(self._key, batch[-1].line):
            self._accept(batch[-1])
            return
        for pending in batch:
            if is_signed(self._key, pending.line):
                self._accept(pending)
            else:
                self._forgery(pending.seq)

    def _accept(self, pending: _PendingCheckpoint) -> None:
        report, checkpoint = self.report, pending.checkpoint
        report.signed_through, report.closed = pending.seq, checkpoint.closed
        report.head = str(Head(checkpoint.chain, pending.seq, hash_of(pending.line).decode()))
        self._first_unsigned, report.kept_from = pending.seq + 1, checkpoint.kept_from
        self._forged, self._checkpoint_next = False, checkpoint.checkpoint_next

    def _forgery(self, seq: int) -> None:
        if not self._forged:
            self._forged = True
            text = f"or one after it was rewritten: checkpoint {seq} does not vouch for them"
            self._problem(self._first_unsigned, text)

    def _event(self, line: bytes) -> None:
        with suppress(ValueError, RecursionError):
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
            self._problem(report.last + 1, _cut_off(head))
        elif head.seq < report.first:
            self._note(head.seq, "is a head from before this log begins, so it was not checked")
        elif self._hashes[head.seq] != head.hash:
            self._problem(head.seq, "is not the record that the head names")

    def _problem(self, seq: int, text: str) -> None:
        self.report.problems.append(Finding(seq, text))
        if len(self.report.problems) >= MAX_FINDINGS:
            raise _StopVerifying

    def _note(self, seq: int, text: str) -> None:
        notes = self.report.notes
        notes.append(Finding(seq, text))
        del notes[:-MAX_FINDINGS]


def missing(first: int, found: int) -> str:
    return "is missing" + (f", as are all up to {found - 1}" if found - first > 1 else "")


def _cut_off(head: Head) -> str:
    return f"is missing: the log reached record {head.seq}, so its end was cut off"


# Callers' signatures.


class _MaybeSigned(msgspec.Struct):
    signature: object = None  # A checkpoint's is a string.


class _SignedRecord(msgspec.Struct):
    time: datetime
    signature: Proof
    identity: str = ""
    tool: str = ""


class SignedCalls:
    """Checks and counts callers' signatures. Pass its `examine` to `verify`.

    A signature must match the certificate, identity and tool in its record, and appear only once.
    The certificate's issuer is checked only if `authorities` are given.
    """

    def __init__(self, authorities: Sequence[x509.Certificate] = ()) -> None:
        self.count = 0
        self._trusting = lru_cache(64)(self._trust)
        self._roots = list(authorities)
        self._seen: set[bytes] = set()

    def examine(self, line: bytes) -> str | None:
        """Return what is wrong with the caller's signature in this record, if anything."""
        # Most records need no parsing. But a forger could spell the field's name with escapes.
        if b"signature" not in line and b"\\u00" not in line:
            return None
        try:
            if isinstance(msgspec.json.decode(line, type=_MaybeSigned).signature, dict):
                self._check(msgspec.json.decode(line, type=_SignedRecord))
                self.count += 1
        except (UserError, ValueError, UnsupportedAlgorithm) as error:
            return f"has a caller's signature that proves nothing: {printable(str(error))}"
        return None

    def _check(self, record: _SignedRecord) -> None:
        proof = record.signature
        with parsing("its certificate"):
            leaf, *issuers = map(x509.load_der_x509_certificate, proof.certificates)
            signer, key = common_name(leaf.subject), leaf.public_key()
        check_key_strength(key)
        if not signature_matches(key, proof.statement, proof.value):
            raise UserError(f"{signer}'s key did not sign this")
        # A delegate signs for the people behind it, whose identities begin with its name.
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
        """The CAs to verify against. A record may supply intermediates, but never a root."""
        return Authorities([*self._roots, *(c for c in issuers if c.issuer != c.subject)])
