"""Translation at the backend's end: what a child of either era is sent, and what it says."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from mtlsgw.protocol.messages import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    GATEWAY_INFO,
    LEGACY,
    LOG_LEVEL_KEY,
    MCP_PREFIX,
    MODERN,
    OWN_PREFIX,
    SERVER_INFO_KEY,
    VERSION_KEY,
    Json,
    Reply,
    decoded,
)
from mtlsgw.protocol.refusals import INTERNAL_ERROR, Reason, Refused

# What a backend may ask of a client in mid-call: elicitation, sampling and roots.

CAPABILITY_FOR = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
FEATURES = {"elicitation": ("form", "url"), "sampling": ("context", "tools"), "roots": ()}
ASKING_METHODS = {"tools/call", "prompts/get", "resources/read"}
NO_ANSWER = {"code": INTERNAL_ERROR, "message": "The client did not answer."}


class Declined(msgspec.Struct):
    """An older client's error in place of an answer. No JSON decodes to this."""

    error: Json


def essentials(capabilities: object) -> Json:
    """The capabilities that the gateway relays, and nothing of a size that a client chooses."""
    if not isinstance(capabilities, dict):
        return {}
    return {
        name: {feature: {} for feature in features if feature in capabilities[name]}
        for name, features in FEATURES.items()
        if isinstance(capabilities.get(name), dict)
    }


def relayed(capabilities: Json, allowed: Json) -> Json:
    """The part of a client's capabilities that a child is offered."""
    return {name: value for name, value in essentials(capabilities).items() if name in allowed}


def can_answer(capabilities: Json, ask: Json) -> bool:
    name = CAPABILITY_FOR.get(str(ask.get("method")))
    features = capabilities.get(name) if name else None
    if not isinstance(features, dict):
        return False
    params = ask["params"] if isinstance(ask.get("params"), dict) else {}
    if name == "elicitation":  # An empty capability stands for forms.
        return str(params.get("mode", "form")) in (features or {"form": {}})
    return "tools" in features or not params.get("tools")


def require_answerable(capabilities: Json, asks: dict[str, Json]) -> None:
    unmet = {str(ask.get("method")) for ask in asks.values() if not can_answer(capabilities, ask)}
    if unmet:
        raise unanswerable(unmet)


def unanswerable(methods: set[str]) -> Refused:
    needed: Json = {CAPABILITY_FOR[m]: {} for m in methods if m in CAPABILITY_FOR}
    message = (
        f"The backend needs {', '.join(sorted(methods))}, which this client did not declare"
        " or this gateway does not relay to that backend."
    )
    return Refused(Reason.CAPABILITY_MISSING, message, data={"requiredCapabilities": needed})


def admissible(answers: Json, offered: Json) -> Json:
    """A client may send answers unasked, so drop those of a kind that is not on offer."""
    return {
        key: answer
        for key, answer in answers.items()
        if offered and ("roots" in offered or not (isinstance(answer, dict) and "roots" in answer))
    }


# Translation at the backend's end: what a child of either era is sent, and what it says.

CHILD_VERSIONS = (*LEGACY, "2024-11-05")
RESERVED = (MCP_PREFIX, OWN_PREFIX, "progressToken")
MOST_VALUES = 10**6
LIST_CHANGES = {
    "notifications/tools/list_changed": "tools",
    "notifications/prompts/list_changed": "prompts",
    "notifications/resources/list_changed": "resources",
}


class Line(msgspec.Struct):
    """One line of a child's output."""

    id: int | str | None = None
    method: str | None = None
    params: Json | None = None
    result: dict[str, Raw] | None = None
    error: Json | None = None


class ParsedParts(msgspec.Struct):
    params: Raw = Raw()
    error: Raw = Raw()


class InputRequired(msgspec.Struct, rename="camel"):
    input_requests: dict[str, Json] | None = None
    request_state: str | None = None


_decode_line = msgspec.json.Decoder(Line).decode
_decode_parsed_parts = msgspec.json.Decoder(ParsedParts).decode
_decode_meta = msgspec.json.Decoder(dict[str, Raw] | None).decode
ID_FIRST = re.compile(rb'\{\s*(?:"jsonrpc":\s*"2.0",\s*)?"id":\s*(\d{1,18}),(?!\s*"method")')
ID_LAST = re.compile(rb'"id":\s*(\d{1,18})(?:,\s*"jsonrpc":\s*"2.0")?\s*\}\s*$')
REPLY_START = re.compile(rb'\{\s*"(?:jsonrpc|id|result|error)"')
# An escaped backslash, a surrogate pair or, captured, half of one.
HALF_PAIR = re.compile(rb"\\(?:\\|u(?i:d[89ab]\w\w\\ud[c-f]\w\w|(d[89a-f][0-9a-f]{2})))")


def parse_line(data: bytes) -> Line | None:
    """None for what is no JSON-RPC message. A reply is still found behind stray bytes."""
    try:
        line = _decode_mended(data)
    except (ValueError, RecursionError):
        start = REPLY_START.search(data, 0, 4096)
        if not start or start.start() == 0 or b'"jsonrpc"' not in data:
            return None
        behind = parse_line(data[start.start() :])
        return behind if behind and behind.method is None else None
    return line if line.method is not None or line.id is not None else None


def _decode_mended(data: bytes) -> Line:
    """A broken character, as left by cutting text short, becomes U+FFFD and costs no reply."""
    if not data.isascii():  # msgspec does not look inside what it keeps `Raw`.
        data = data.decode(errors="replace").encode()
    try:
        return _decode_bounded(data)
    except ValueError:
        return _decode_bounded(
            HALF_PAIR.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)
        )


def _decode_bounded(data: bytes) -> Line:
    """Unlike a result, `params` and `error` are parsed, which can take forty times their length."""
    if len(data) > 2 * MOST_VALUES:
        parts = _decode_parsed_parts(data)
        text = bytes(parts.params) + bytes(parts.error)
        if sum(map(text.count, (b",", b"[", b"{"))) > MOST_VALUES:
            raise ValueError("too many values")
    return _decode_line(data)


def answered_id(data: bytes) -> int | None:
    """Which request an unreadable or oversized reply was for, if either end of it tells."""
    if not REPLY_START.match(data):
        return None
    match = ID_FIRST.match(data) or ID_LAST.search(data[-80:])
    return int(match[1]) if match else None


def as_reply(line: Line, size: int) -> Reply:
    """A child's response in the inner form. Raises ValueError if it is none."""
    if line.result is None:
        error = line.error or {}
        if not (type(error.get("code")) is int and isinstance(error.get("message"), str)):
            raise ValueError("it holds neither a result nor a well-formed error")
        return Reply(error=error, size=size)
    result: Json = line.result
    if "_meta" in result and (meta := _own_words(result.pop("_meta"))):
        result["_meta"] = meta
    if "resultType" in result and (kind := decoded(result.pop("resultType"))) != "complete":
        if kind != "input_required":
            raise ValueError("its resultType is of a kind that the gateway did not offer")
        needs = msgspec.convert(decoded(result), InputRequired)
        result |= input_required(needs.input_requests or {}, needs.request_state)
    return Reply(result=result, size=size)


def _own_words(meta: Raw) -> Json:
    """A backend cannot speak as the gateway."""
    members: Json = _decode_meta(meta) or {}
    return {k: v for k, v in members.items() if not k.startswith((OWN_PREFIX, SERVER_INFO_KEY))}


def input_required(asks: dict[str, Json], state: Any) -> Json:
    return {"resultType": "input_required", "inputRequests": asks, "requestState": state}


def passed_on(meta: Json) -> Json:
    """Trace context and whatever else in a client's `_meta` is not the gateway's to set."""
    return {key: value for key, value in meta.items() if not key.startswith(RESERVED)}


def envelope(capabilities: Json, log_level: str | None = None, client: object = None) -> Json:
    meta = {
        VERSION_KEY: MODERN,
        CAPABILITIES_KEY: capabilities,
        CLIENT_INFO_KEY: client if _is_implementation(client) else GATEWAY_INFO,
    }
    return {**meta, LOG_LEVEL_KEY: log_level} if log_level else meta


def _is_implementation(info: object) -> bool:
    return (
        isinstance(info, dict)
        and isinstance(info.get("name"), str)
        and isinstance(info.get("version"), str)
    )


def offered_capabilities(*, shared: bool, allow_roots: bool) -> Json:
    """One handshake serves all of an identity's clients, so it offers what any of them might do."""
    if shared:
        return {}
    roots = {"roots": {"listChanged": True}} if allow_roots else {}
    return {"sampling": {}, "elicitation": {"form": {}, "url": {}}, **roots}


def initialize_params(capabilities: Json) -> Json:
    return {"protocolVersion": LEGACY[0], "capabilities": capabilities, "clientInfo": GATEWAY_INFO}


def list_change_filter(capabilities: Json) -> Json:
    """The `subscriptions/listen` filter for each list that a child says may change."""
    return {
        f"{name}ListChanged": True
        for name in LIST_CHANGES.values()
        if has_feature(capabilities, name, "listChanged")
    }


def has_feature(capabilities: Json, name: str, feature: str) -> bool:
    return isinstance(capabilities.get(name), dict) and capabilities[name].get(feature) is True
