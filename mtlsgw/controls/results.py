"""The stored results of executions, and how much of the store one identity's may take."""

import msgspec
from msgspec import Raw

from mtlsgw.protocol.messages import Json, Reply, decoded, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Idempotency
from mtlsgw.store.records import Transaction

USAGE = "run-usage"  # The kind of record, by identity.
USAGE_SLICES = 24
DECODED_MEMBERS = ("_meta", "resultType", "requestState", "inputRequests")

Usage = dict[int, tuple[int, int]]  # How many calls and bytes are kept, by when they expire.


class _EncodedReply(msgspec.Struct):
    result: dict[str, Raw] | None
    error: Json | None


class StoredResult(msgspec.Struct, frozen=True):
    """What a duplicate is told: a reply as JSON, or a refusal."""

    reply: bytes = b""
    reason: Reason | None = None
    message: str = ""

    @classmethod
    def of(cls, end: Reply | Refused) -> "StoredResult":
        if isinstance(end, Refused):
            return cls(reason=end.reason, message=end.message)
        return cls(encode(_EncodedReply(end.result, end.error)))

    def replay(self) -> Reply:
        kept = msgspec.json.decode(self.reply, type=_EncodedReply)
        result = kept.result and {
            name: decoded(value) if name in DECODED_MEMBERS else value
            for name, value in kept.result.items()
        }
        return Reply(result, kept.error, size=len(self.reply))


UNKNOWN = StoredResult(
    reason=Reason.OUTCOME_UNKNOWN,
    message="This call was started, but how it ended is not known. It was not run again: check"
    " whether it took effect before you ask for it anew.",
)
NOT_KEPT = StoredResult(
    reason=Reason.REPLY_TOO_LARGE,
    message="This call has run already, and was not run again. Its result was too large to keep.",
)


def reserve(
    records: Transaction, limits: Idempotency, key: str, keep: float, calls: int, size: int
) -> bool:
    """Count calls and bytes as kept for `keep` seconds, unless that would pass a limit."""
    before: Usage = records.get(USAGE, key) or {}
    usage = {expires: counts for expires, counts in before.items() if expires > records.now}
    width = 1 + int(keep / USAGE_SLICES)
    expires = (int(records.now + keep) // width + 1) * width
    so_far = usage.get(expires, (0, 0))
    usage[expires] = max(0, so_far[0] + calls), so_far[1] + size
    all_calls, all_bytes = map(sum, zip(*usage.values(), strict=True))
    if (calls > 0 and all_calls > limits.calls) or (size and all_bytes > limits.stored):
        return False
    records.put(USAGE, key, usage, max(usage))
    return True
