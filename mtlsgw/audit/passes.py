"""One pass of the background verification. It blocks, in a thread that gives way to calls."""

import threading
import time
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.audit import chains
from mtlsgw.audit.chains import ChainCopy, ChainProblem, PartReport, Place
from mtlsgw.audit.damage import Damage, KnownHead
from mtlsgw.audit.format import Head, stamp
from mtlsgw.audit.verify import FOREIGN_KEY

UNSIGNED_SECONDS = 60  # A running gateway signs each record far sooner.
REREAD_SECONDS = 7 * 86400  # A failing disk changes a file without a trace, so read it again.
# The thread holds the GIL for under a millisecond, and then rests: longer if the gateway is busy.
LINES_AT_ONCE = 256
REST_SECONDS, BUSY_REST_SECONDS = 0.002, 0.05


class VerificationPass:
    """Checks chains, and holds the findings. `place` is that of the log that is shown."""

    def __init__(self, place: Place, now: float, earlier: dict[Hashable, PartReport]) -> None:
        self.damage: dict[str, Damage] = {}
        self.heads: dict[str, KnownHead] = {}  # To remember.
        self.unsigned: list[str] = []
        self.reports: dict[Hashable, PartReport] = {}  # By part and its state.
        # Seconds that the next pass will not spend again: on rests, and on finished parts.
        self.spent_once = 0.0
        self._place, self._now, self._earlier = place, now, earlier

    def check_all(
        self, copies: dict[str, ChainCopy], heads: Iterable[KnownHead], keep: float | None
    ) -> None:
        heads = list(heads)
        for name, copy in copies.items():
            if signed := self.check_copy(copy, [h for h in heads if h.head.chain == name]):
                self._remember(KnownHead(signed, copy.node, copy.last_time))
                self._check_unsigned(copy, signed)
        cutoff = "" if keep is None else stamp(max(self._now - keep, 0))
        for known in heads:  # A whole chain is pruned once its last record is that old.
            if known.head.chain not in copies and known.last_time >= cutoff:
                self._add_loss(self._place, known.node, known.head)
                self._remember(known)

    def check_copy(self, copy: ChainCopy, heads: list[KnownHead]) -> Head | None:
        """Add one copy's damage, and return its newest verified checkpoint."""
        if copy.key is None:
            reports = [PartReport([ChainProblem(1, FOREIGN_KEY)], range(0), None, 0)]
        else:
            reports = list(self._check_parts(copy, copy.key))
        kept_from = max([copy.kept_from, *(report.kept_from for report in reports)])
        problems = chains.check_beginning(copy, kept_from)
        problems += [each for report in reversed(reports) for each in report.problems]
        for problem in dict.fromkeys(problems):  # Two parts can share a block.
            self._add(Damage(copy.place, copy.head.chain, copy.node, *problem))
        signed = next((report.signed for report in reports if report.signed), None)
        wanted = {copy.head, *(known.head for known in heads)}
        lost = {head for head in wanted if head.seq >= kept_from and not chains.holds(copy, head)}
        for head in sorted(lost):
            self._add_loss(copy.place, copy.node, head)
        for known in heads:  # Only a later verified checkpoint takes a head's place.
            is_passed = known.head.seq < (signed.seq if signed else kept_from)
            if known.head in lost or not is_passed:
                self._remember(known)
        return signed

    def _check_parts(self, copy: ChainCopy, key: Ed25519PublicKey) -> Iterator[PartReport]:
        for number, part in enumerate(copy.parts()):
            trio.from_thread.check_cancelled()
            state = copy.place, copy.head.chain, part.state, time.time() // REREAD_SECONDS
            if (report := self._earlier.get(state)) is None:
                started, spent = time.monotonic(), self.spent_once
                report = chains.check_part(part, key, copy.head.chain, self._paced)
                if number:  # Only the newest part grows.
                    self.spent_once = spent + time.monotonic() - started
            self.reports[state] = report
            yield report

    def _check_unsigned(self, copy: ChainCopy, signed: Head) -> None:
        recent = stamp(self._now - UNSIGNED_SECONDS), stamp(self._now + UNSIGNED_SECONDS)
        if (first := chains.record_after(copy, signed)) and not recent[0] < first.time < recent[1]:
            self.unsigned.append(
                f"the records{f' of {copy.node}' if copy.node else ''} from {first.seq} on, dated"
                f" {first.time}, are still unsigned, so a change to them may not show"
            )

    def _remember(self, known: KnownHead) -> None:
        self.heads[f"{self._place}/{known.head}"] = known

    def _add_loss(self, place: Place, node: str | None, head: Head) -> None:
        text = f"is missing or was replaced: chain {head.chain} once held it"
        self._add(Damage(place, head.chain, node, head.seq, text, head.hash, place == "store"))

    def _add(self, damage: Damage) -> None:
        if same := self.damage.get(damage.id):
            damage.digest = chains.digest_of([same.digest, damage.digest])
        self.damage[damage.id] = damage

    def _paced(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        """Yield the lines with rests in between."""
        rest = threading.Event().wait  # Under libfaketime, `time.sleep` fails with EINVAL.
        while some := list(islice(lines, LINES_AT_ONCE)):
            yield from some
            trio.from_thread.check_cancelled()
            started, used = time.monotonic(), time.process_time()
            rest(REST_SECONDS)
            if time.process_time() - used > REST_SECONDS / 2:  # Other threads worked meanwhile.
                rest(BUSY_REST_SECONDS)
            self.spent_once += time.monotonic() - started
