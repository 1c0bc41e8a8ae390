"""What each kind of record says. Whatever a caller chose is capped here."""

import hmac
import random
from itertools import islice
from typing import Any

import msgspec

from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Access

# What the gateway knows of one request, filled in as it goes.


class AuditEntry(msgspec.Struct):
    caller: Caller | None
    address: str
    method: str
    tool: str | None = None  # Or a prompt's name, or a resource's URI.
    backend: str | None = None
    access: Access | None = None
    arguments: dict[str, Any] | None = None  # Logged as names and a keyed digest.
    values: dict[str, Any] | None = None  # Already chosen and redacted. Logged.
    approval: str | None = None
    extra: dict[str, Any] | None = None  # Further fields, uncapped, for the next record alone.
    id: str = ""  # Set by the log. Random, so it says nothing of other callers' traffic.
    seq: int | None = None  # Set by the log: the record that allowed the call.


# What each kind of record says. Whatever a caller chose is capped here.

# In characters.
TEXT_CAP = 256
NAME_CAP = 64
VALUES_CAP = 16_384
REFUSED_VALUES_CAP = 1024
MOST_NAMES = 32
REFUSAL_BYTES = 2560  # JSON can take six bytes for a character, and the caps add up.

CLASSES = {
    Access(bits): ",".join(str(each.name).lower() for each in Access(bits))
    for bits in range(2 ** len(Access))
}
# What makes a record mean what it does. No extra field may stand in for these.
FRAME = frozenset({"seq", "time", "type", "hash", "event", "decision", "count", "of", "happened"})

_new_id = random.Random().getrandbits  # Ids must differ, but are no secret.


class DecisionRecord(msgspec.Struct, tag="decision", omit_defaults=True):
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
    arguments: list[str] | None = None
    digest: str | None = None
    values: dict[str, Any] | None = None
    config: str | None = None
    count: int | None = None
    reasons: dict[str, int] | None = None


class ResultRecord(msgspec.Struct, tag="result", omit_defaults=True):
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


def allowance(entry: AuditEntry, config: str, digest_key: bytes) -> bytes:
    record = _decision(entry, "allowed", config, VALUES_CAP)
    if entry.arguments is not None:
        record.digest = digest(digest_key, entry.arguments)
    return _with_extra(record, entry)


def refusal(entry: AuditEntry, config: str, digest_key: bytes, refused: Refused) -> bytes:
    record = _decision(entry, "refused", config, REFUSED_VALUES_CAP)
    record.reason = refused.reason
    # A message about arguments may quote them, and values are logged only where asked for.
    if refused.reason not in (Reason.INVALID_ARGUMENTS, Reason.ARGUMENT_NOT_ALLOWED):
        record.message = cap(refused.message)
    record.detail = refused.detail and cap(refused.detail, 2 * TEXT_CAP)
    try:
        record.digest = None if entry.arguments is None else digest(digest_key, entry.arguments)
    except UNWRITABLE:
        record.values = None  # The refusal matters more than what it carried.
    if len(encode(record)) > REFUSAL_BYTES:
        record.arguments = record.values = record.message = None
        record.tool = entry.tool and cap(entry.tool, NAME_CAP)
        record.detail = "too long to record in full"
    return _with_extra(record, entry)


def counted_refusals(identity: str | None, reasons: dict[str, int], config: str) -> bytes:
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
        record.delegate, record.person = (
            caller.delegate.name if caller.delegate else None,
            caller.token.person,
        )
    return _with_extra(record, entry)


def event(name: str, fields: dict[str, Any]) -> bytes:
    return encode({"type": "event", "event": name, **_apart_from(FRAME, fields)})


def delayed(record: bytes, happened: str) -> bytes:
    return b'%b,"happened":"%b"}' % (record[:-1], happened.encode())


def digest(key: bytes, arguments: dict[str, Any]) -> str:
    """Keyed, so that a reader of the log cannot test guesses at a short argument."""
    # Not canonical CBOR, which for many small values costs over ten times as much.
    return hmac.digest(key, _encode_sorted(arguments), "sha256")[:16].hex()


def cap(text: str, most: int = TEXT_CAP) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text)} characters)"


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
        arguments=None if entry.arguments is None else _names(entry.arguments),
        values=_values(entry.values, values_cap) if entry.values else None,
        config=config or None,
    )
    if caller and (token := caller.token):
        record.delegate, record.person = (
            caller.delegate.name if caller.delegate else None,
            token.person,
        )
        record.client = token.client and cap(token.client)
    return record


def _request_id(entry: AuditEntry) -> str:
    if not entry.id:
        entry.id = _new_id(64).to_bytes(8).hex()
    return entry.id


def _names(arguments: dict[str, Any]) -> list[str]:
    names = [cap(name, NAME_CAP) for name in islice(arguments, MOST_NAMES)]
    if len(arguments) > MOST_NAMES:
        names.append(f"… ({len(arguments)} names)")
    return names


def _values(values: dict[str, Any], most: int) -> dict[str, Any]:
    kept = list(islice(values.items(), MOST_NAMES))
    return {cap(name, NAME_CAP): _value(value, most // len(kept)) for name, value in kept}


def _value(value: Any, most: int) -> Any:
    if isinstance(value, str):
        return cap(value, most)
    text = encode(value).decode()
    return value if len(text) <= most else cap(text, most)


def _with_extra(record: DecisionRecord | ResultRecord, entry: AuditEntry) -> bytes:
    if not entry.extra:
        return encode(record)
    fields, extra, entry.extra = msgspec.to_builtins(record), entry.extra, None
    return encode(fields | _apart_from(FRAME | fields.keys(), extra))


def _apart_from(taken: frozenset[str], fields: dict[str, Any]) -> dict[str, Any]:
    return {f"extra_{name}" if name in taken else name: value for name, value in fields.items()}


def encode(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # Half a surrogate pair, as in a file name that is not UTF-8.
        return _encode(_well_formed(msgspec.to_builtins(value, enc_hook=str)))


def _well_formed(value: Any) -> Any:
    if isinstance(value, dict):
        return {_well_formed(name): _well_formed(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed(each) for each in value]
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


_encode = msgspec.json.Encoder(enc_hook=str).encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
UNWRITABLE = (ValueError, TypeError, OverflowError, RecursionError)
