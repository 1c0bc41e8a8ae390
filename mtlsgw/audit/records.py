"""The content of audit records: decisions, results and events.

Text that a caller chose is capped here, so that no request makes a large record. Arguments are
recorded as their names and a keyed digest. Their values appear only if the entry lists them.
"""

import random
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.hmac import HMAC

from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Access

# The caps are in characters.
TEXT_CAP = 256
NAME_CAP = 64
VALUES_CAP = 16_384
REFUSED_VALUES_CAP = 1024
MAX_NAMES = 32
# A limit on the whole: the caps add up, and JSON can take six bytes for a character.
REFUSAL_BYTES = 2560

OUTCOMES = ("ok", "tool_error", "error", "input_required", "cancelled", "failed", "replayed")

# The text for each combination of access classes.
CLASSES = {
    Access(bits): ",".join(str(each.name).lower() for each in Access(bits))
    for bits in range(2 ** len(Access))
}
# The fields that give a record its meaning. No extra field may replace one.
RESERVED = {"seq", "time", "type", "hash", "event", "decision", "count", "of", "happened"}

ENCODING_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)  # From `encode`.

_new_id = random.Random().getrandbits  # Ids must be unique, but are not secret.

_encode = msgspec.json.Encoder(enc_hook=str).encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class AuditEntry(msgspec.Struct):
    """The facts about one request that its decision record and its result record are made from.

    It is built once, from the decision. The log then sets `id` and `seq`, which tie the result to
    the decision.
    """

    caller: Caller | None
    address: str
    method: str
    tool: str | None = None  # Or a prompt's name, or a resource's URI.
    backend: str | None = None
    access: Access | None = None
    arguments: dict[str, Any] | None = None  # Logged as names and a keyed digest.
    values: dict[str, Any] | None = None  # Already chosen and redacted. Logged.
    approval: str | None = None
    approver: str | None = None  # Who approved it, if that is why it may run.
    extra: dict[str, Any] | None = None  # More fields, not capped, for the next record only.
    id: str = ""  # Random, so that it says nothing about other callers' traffic.
    seq: int | None = None  # The record that allowed the call.


class DecisionRecord(msgspec.Struct, tag="decision", omit_defaults=True):
    """An allowed or refused request, or a count. See docs/reference/audit-format.md."""

    request: str | None = None
    identity: str | None = None
    serial: str | None = None
    agent: str | None = None
    delegate: str | None = None
    person: str | None = None
    client: str | None = None
    address: str | None = None
    method: str | None = None
    tool: str | None = None
    backend: str | None = None
    access: str | None = msgspec.field(default=None, name="class")
    decision: str | None = None
    reason: Reason | None = None
    message: str | None = None
    detail: str | None = None
    approval: str | None = None
    approver: str | None = None
    arguments: list[str] | None = None
    digest: str | None = None
    values: dict[str, Any] | None = None
    config: str | None = None
    count: int | None = None
    reasons: dict[str, int] | None = None


class ResultRecord(msgspec.Struct, tag="result", omit_defaults=True):
    """How an allowed request ended. `of` is the sequence number of its decision."""

    request: str
    of: int | None = None
    identity: str | None = None
    agent: str | None = None
    delegate: str | None = None
    person: str | None = None
    tool: str | None = None
    backend: str | None = None
    outcome: str | None = None
    duration_ms: float | None = None
    reason: Reason | None = None


# Each of these returns a record as JSON, without its position and hash.


def allowed_decision(entry: AuditEntry, config: str, digest_key: bytes) -> bytes:
    record = _decision(entry, "allowed", config, VALUES_CAP)
    if entry.arguments is not None:
        record.digest = digest(digest_key, entry.arguments)
    return _with_extra(record, entry)


def refused_decision(entry: AuditEntry, config: str, digest_key: bytes, refused: Refused) -> bytes:
    """A refusal that would be too long loses its argument names, values and messages."""
    record = _decision(entry, "refused", config, REFUSED_VALUES_CAP)
    record.reason = refused.reason
    # A message about arguments may quote them, and values are logged only where asked for.
    if refused.reason not in (Reason.INVALID_ARGUMENTS, Reason.ARGUMENT_NOT_ALLOWED):
        record.message = cap(refused.message)
    record.detail = refused.detail and cap(refused.detail, 2 * TEXT_CAP)
    try:
        record.digest = None if entry.arguments is None else digest(digest_key, entry.arguments)
    except ENCODING_ERRORS:
        record.values = None  # Record the refusal even if its arguments cannot be encoded.
    if len(encode(record)) > REFUSAL_BYTES:
        record.arguments = record.values = record.message = None
        record.tool = entry.tool and cap(entry.tool, NAME_CAP)
        record.detail = "too long to record in full"
    return _with_extra(record, entry)


def counted_refusals(identity: str | None, reasons: dict[str, int], config: str) -> bytes:
    """One record for many refusals. Its `reason` is the most frequent one."""
    return encode(
        DecisionRecord(
            identity=identity,
            decision="refused",
            reason=Reason(max(reasons, key=reasons.__getitem__)),
            config=config or None,
            count=sum(reasons.values()),
            reasons=reasons,
        )
    )


def result(entry: AuditEntry, outcome: str, seconds: float, reason: Reason | None) -> bytes:
    caller = entry.caller
    record = ResultRecord(
        request=_request_id(entry),
        of=entry.seq,
        identity=caller.name if caller else None,
        agent=caller.attributes.get("agent") if caller else None,
        tool=entry.tool and cap(entry.tool),
        backend=entry.backend,
        outcome=outcome,
        duration_ms=int(seconds * 1e6) / 1000,
        reason=reason,
    )
    if caller and caller.token:
        record.delegate = caller.delegate.name if caller.delegate else None
        record.person = caller.token.person
    return _with_extra(record, entry)


def event(name: str, fields: dict[str, Any]) -> bytes:
    return encode({"type": "event", "event": name, **_without_clashes(RESERVED, fields)})


def delayed(record: bytes, happened: str) -> bytes:
    """Add the time when it really happened to a record that will be written late."""
    return b'%b,"happened":"%b"}' % (record[:-1], happened.encode())


# Fields and their encoding.


def digest(key: bytes, arguments: dict[str, Any]) -> str:
    """Digest a call's arguments. It is keyed, so that a reader of the log cannot test guesses."""
    # Sorted JSON, because canonical CBOR costs over ten times as much for many small values.
    mac = _keyed(key).copy()
    mac.update(_encode_sorted(arguments))
    return mac.finalize()[:16].hex()


@lru_cache(maxsize=8)
def _keyed(key: bytes) -> HMAC:
    """Copying a keyed HMAC costs a third of making a new one."""
    return HMAC(key, SHA256())


def cap(text: str, limit: int = TEXT_CAP) -> str:
    """Shorten a long text, and say how long it was."""
    return text if len(text) <= limit else f"{text[:limit]}… ({len(text)} characters)"


def encode(value: Any) -> bytes:
    """Encode as JSON, escaping text that is not valid Unicode."""
    try:
        return _encode(value)
    except UnicodeEncodeError:  # Half a surrogate pair, as in a file name that is not UTF-8.
        return _encode(_well_formed(msgspec.to_builtins(value, enc_hook=str)))


def _decision(entry: AuditEntry, decision: str, config: str, values_cap: int) -> DecisionRecord:
    caller = entry.caller
    record = DecisionRecord(
        request=_request_id(entry),
        identity=caller.name if caller else None,
        serial=caller.serial if caller else None,
        agent=caller.attributes.get("agent") if caller else None,
        address=entry.address,
        method=cap(entry.method, NAME_CAP),
        tool=entry.tool and cap(entry.tool),
        backend=entry.backend,
        access=None if entry.access is None else CLASSES[entry.access],
        decision=decision,
        approval=entry.approval and cap(entry.approval, NAME_CAP),
        approver=entry.approver,
        arguments=None if entry.arguments is None else _names(entry.arguments),
        values=_values(entry.values, values_cap) if entry.values else None,
        config=config or None,
    )
    if caller and (token := caller.token):
        record.delegate = caller.delegate.name if caller.delegate else None
        record.person = token.person
        record.client = token.client and cap(token.client)
    return record


def _request_id(entry: AuditEntry) -> str:
    if not entry.id:
        entry.id = _new_id(64).to_bytes(8).hex()
    return entry.id


def _names(arguments: dict[str, Any]) -> list[str]:
    names = [cap(name, NAME_CAP) for name in islice(arguments, MAX_NAMES)]
    if len(arguments) > MAX_NAMES:
        names.append(f"… ({len(arguments)} names)")
    return names


def _values(values: dict[str, Any], limit: int) -> dict[str, Any]:
    kept = list(islice(values.items(), MAX_NAMES))
    return {cap(name, NAME_CAP): _value(value, limit // len(kept)) for name, value in kept}


def _value(value: Any, limit: int) -> Any:
    if isinstance(value, str):
        return cap(value, limit)
    text = encode(value).decode()
    return value if len(text) <= limit else cap(text, limit)


def _with_extra(record: DecisionRecord | ResultRecord, entry: AuditEntry) -> bytes:
    """Encode the record with the entry's extra fields, and clear those."""
    if not entry.extra:
        return encode(record)
    fields, extra, entry.extra = msgspec.to_builtins(record), entry.extra, None
    return encode(fields | _without_clashes(RESERVED | fields.keys(), extra))


def _without_clashes(taken: set[str], fields: dict[str, Any]) -> dict[str, Any]:
    """Put `extra_` before each name that is taken."""
    return {f"extra_{name}" if name in taken else name: value for name, value in fields.items()}


def _well_formed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_well_formed(name): _well_formed(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed(each) for each in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
