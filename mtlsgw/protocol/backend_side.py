"""Translates between the internal `Request` and `Reply` and backends, legacy or modern.

It builds what a backend is sent, parses what it answers, and limits the input that it may request
from a client during a call (elicitation, sampling and roots).

The gateway's own `_meta` keys are removed from a client's request (`forwarded_meta`) and from a
backend's result (`as_reply`), so that neither can forge them.
"""

import codecs
import re
from collections import deque
from typing import Any

import msgspec
from msgspec import Raw

from mtlsgw.protocol import messages
from mtlsgw.protocol.client_side import LISTS
from mtlsgw.protocol.counting import STEP
from mtlsgw.protocol.messages import (
    GATEWAY_INFO,
    LEGACY,
    MODERN,
    OWN_PREFIX,
    SMALL_BODY,
    Json,
    Reply,
    bounded,
    encode,
)
from mtlsgw.protocol.refusals import INTERNAL_ERROR, Reason, Refused

BACKEND_VERSIONS = (*LEGACY, "2024-11-05")
# The requests that the gateway makes for itself. None of them runs a tool or reads a resource.
OWN_METHODS = LISTS | {"server/discover", "initialize", "ping", "logging/setLevel"}
OWN_METHODS |= {"subscriptions/listen", "resources/subscribe", "resources/unsubscribe"}
# In `_meta`, only the gateway sets these.
RESERVED = (messages.MCP_PREFIX, OWN_PREFIX, "progressToken")
MAX_VALUES = messages.MAX_VALUES
LIST_CHANGES = {
    "notifications/tools/list_changed": "tools",
    "notifications/prompts/list_changed": "prompts",
    "notifications/resources/list_changed": "resources",
}

# The requests that a server may make of a client, and the capability that each one needs.
CAPABILITY_FOR = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
FEATURES = {"elicitation": ("form", "url"), "sampling": ("context", "tools"), "roots": ()}
# The client requests during which a server may ask for input.
INPUT_METHODS = {"tools/call", "prompts/get", "resources/read"}
NO_ANSWER = {"code": INTERNAL_ERROR, "message": "The client did not answer."}


# What a backend is sent


def forwarded_meta(meta: Json) -> Json:
    """The part of a client's `_meta` that a backend gets, such as trace context."""
    return {key: value for key, value in meta.items() if not key.startswith(RESERVED)}


def envelope(capabilities: Json, log_level: str | None = None, client: object = None) -> Json:
    """The `_meta` members that every request to a modern backend must have."""
    meta = {
        messages.VERSION_KEY: MODERN,
        messages.CAPABILITIES_KEY: capabilities,
        messages.CLIENT_INFO_KEY: client if _is_implementation(client) else GATEWAY_INFO,
    }
    return {**meta, messages.LOG_LEVEL_KEY: log_level} if log_level else meta


def _is_implementation(info: object) -> bool:
    return (
        isinstance(info, dict)
        and isinstance(info.get("name"), str)
        and isinstance(info.get("version"), str)
    )


def offered_capabilities(*, shared: bool, allow_roots: bool) -> Json:
    """The client capabilities that the gateway offers to a backend.

    One handshake serves all of an identity's clients, so it offers whatever any of them might
    support. A backend that several identities share is offered none.
    """
    if shared:
        return {}
    roots = {"roots": {"listChanged": True}} if allow_roots else {}
    return {"sampling": {}, "elicitation": {"form": {}, "url": {}}, **roots}


def initialize_params(capabilities: Json, version: str) -> Json:
    return {"protocolVersion": version, "capabilities": capabilities, "clientInfo": GATEWAY_INFO}


def list_change_filter(capabilities: Json) -> Json:
    """The `subscriptions/listen` filter for every list that a backend says may change."""
    return {
        f"{name}ListChanged": True
        for name in LIST_CHANGES.values()
        if has_feature(capabilities, name, "listChanged")
    }


def has_feature(capabilities: Json, name: str, feature: str) -> bool:
    """Whether a capability has a feature, such as `listChanged` of `tools`."""
    return isinstance(capabilities.get(name), dict) and capabilities[name].get(feature) is True


# What a backend answers


class Line(msgspec.Struct):
    """One JSON-RPC message from a backend. The members of a result are not parsed.

    The types allow for what hand-written servers send. `_tidied` brings that to the standard's.
    """

    id: int | float | str | None = None
    method: str | None = None
    params: Any = None
    result: dict[str, Raw] | None = None
    error: Any = None
    jsonrpc: float | str | None = None


class _UnparsedLine(msgspec.Struct):
    """A `Line` with all its parts left raw, so that their values can be counted first."""

    id: int | float | str | None = None
    method: str | None = None
    params: Raw = Raw(b"null")
    result: dict[str, Raw] | None = None
    error: Raw = Raw(b"null")
    jsonrpc: float | str | None = None


class InputRequired(msgspec.Struct, rename="camel"):
    """The members of an `input_required` result."""

    input_requests: dict[str, Json] | None = None
    request_state: str | None = None


_decode_line = msgspec.json.Decoder(Line).decode
_decode_unparsed = msgspec.json.Decoder(_UnparsedLine).decode
_decode_text = msgspec.json.Decoder(str).decode
_decode_meta = msgspec.json.Decoder(dict[str, Raw] | None).decode
# The id of a response, at the start or at the end of its text.
_ID, _VERSION = rb'"id":\s*"?(\d{1,18})(?:"|\.0)?', rb'"jsonrpc":\s*"2.0"'
ID_FIRST = re.compile(
    rb'\{\s*(?:%b,\s*%b,(?!\s*"method")|%b,\s*"(?:jsonrpc|result|error)"(?!:\s*"2.0",\s*"method"))'
    % (_VERSION, _ID, _ID)
)
ID_LAST = re.compile(rb"%b(?:,\s*%b)?\s*\}\]?\s*$" % (_ID, _VERSION))
BARE_ID = re.compile(rb"\s*\{\s*%b\s*\}\s*" % _ID)
REPLY_START = re.compile(rb'\{\s*"(?:jsonrpc|id|result|error)"')
# An escaped backslash, a surrogate pair, or a lone surrogate. Only the last is captured.
LONE_SURROGATE = re.compile(rb"\\(?:\\|u(?i:d[89ab]\w\w\\ud[c-f]\w\w|(d[89a-f][0-9a-f]{2})))")


def parse_intact_line(data: bytes) -> Line | None:
    """`parse_line`, without the repairs, which can be slow. None if it might need them."""
    try:
        line = _decode_bounded(data if data.isascii() else _as_utf8(data))
    except (ValueError, RecursionError):
        return None
    return _tidied(line, data)


def parse_line(data: bytes) -> Line | None:
    """Parse one line of a backend's output. None if it is not a JSON-RPC message.

    A response is also found after stray bytes, such as a print without a line end, and after
    another message that lacks one.
    """
    try:
        line = _decode_repaired(data)
    except (ValueError, RecursionError):
        start = REPLY_START.search(data, 0, 4096)
        at = start and (start.start() or data.rfind(b'}{"', 0, 4096) + 1)
        if not at or b'"jsonrpc"' not in data:
            return None
        behind = parse_line(data[at:])
        return behind if behind and behind.method is None else None
    return _tidied(line, data)


def _tidied(line: Line, data: bytes) -> Line | None:
    """The message as the standard would have it. None for other JSON, such as a log record."""
    if (
        line.result is not None
        and line.error is None
        and line.method is None
        and type(line.id) is int
    ):
        return line
    error = line.error
    if not error or (isinstance(error, dict) and not any(error.values())):
        line.error = None  # As Go and PHP write an error that is not there.
    answers = line.result is not None or line.error is not None
    if line.method is not None and not (answers and line.id is not None):
        line.params = line.params if isinstance(line.params, dict) else None
        return line
    line.method = None  # Some servers repeat it in the response.
    if line.id is None:
        return line if line.jsonrpc and line.error else None
    line.id = own_id(line.id)
    return line if answers or line.jsonrpc or BARE_ID.fullmatch(data) else None


def own_id(value: object) -> int:
    """One of the gateway's ids, also if it came back as "7" or 7.0. Otherwise 0, which is none."""
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"[1-9][0-9]{0,17}", value) else 0
    if isinstance(value, float):
        return int(value) if value.is_integer() else 0
    return value if type(value) is int else 0


def _decode_repaired(data: bytes) -> Line:
    """Decode, with U+FFFD in place of invalid UTF-8 and lone surrogates.

    A backend that truncates text can leave those, and the reply should not be lost for that.
    """
    data = data if data.isascii() else _as_utf8(data)
    try:
        return _decode_bounded(data)
    except ValueError:
        return _decode_bounded(
            LONE_SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], data)
        )


def _as_utf8(data: bytes) -> bytes:
    """msgspec does not validate the UTF-8 inside `Raw` values."""
    # A piece at a time, since one emoji makes a string take four bytes for each character.
    pieces = (data[start : start + STEP] for start in range(0, len(data), STEP))
    return b"".join(text.encode() for text in codecs.iterdecode(pieces, "utf-8", "replace"))


def _decode_bounded(data: bytes) -> Line:
    """Decode, or raise ValueError if a part that gets parsed has too many values."""
    if len(data) <= SMALL_BODY:
        return _decode_line(data)
    raw = _decode_unparsed(data)
    if len(raw.result or ()) > MAX_VALUES:
        raise ValueError("its result has too many members")
    params, error = (msgspec.json.decode(bounded(part)) for part in (raw.params, raw.error))
    return Line(raw.id, raw.method, params, raw.result, error, raw.jsonrpc)


def answered_id(data: bytes) -> int | None:
    """The id of an unreadable or oversized response, if it stands at the start or the end."""
    start = int(data.startswith(b"["))  # A batch of one.
    if not REPLY_START.match(data, start):
        return None
    match = ID_FIRST.match(data, start) or ID_LAST.search(data[-80:])
    return int(match[match.lastindex or 0]) if match else None


def as_reply(line: Line, size: int) -> Reply:
    """Turn a backend's response into a Reply. Raises ValueError if it is malformed.

    An error counts even beside a result, so that a failure is never reported as a success.
    """
    if line.result is None or line.error is not None:
        error = line.error if isinstance(line.error, dict) else {}
        if not (type(error.get("code")) is int and isinstance(error.get("message"), str)):
            raise ValueError("it holds neither a result nor a well-formed error")
        return Reply(error=error, size=size)
    result: Json = line.result
    if "_meta" in result and (meta := _without_gateway_keys(result.pop("_meta"))):
        result["_meta"] = meta
    if "resultType" in result and (kind := _decode_text(result.pop("resultType"))) != "complete":
        if kind != "input_required":
            raise ValueError("its resultType is of a kind that the gateway did not offer")
        needs = msgspec.json.decode(bounded(encode(result)), type=InputRequired)
        result |= input_required(needs.input_requests or {}, needs.request_state)
    return Reply(result=result, size=size)


def as_own_reply(line: Line, size: int) -> Reply:
    """`as_reply` for the gateway's own requests, which need to know only whether they failed."""
    try:
        return as_reply(line, size)
    except (ValueError, RecursionError) as error:
        if line.result is None and line.error is None:
            return Reply(result={})
        return Reply(error={"code": INTERNAL_ERROR, "message": str(line.error or error)[:200]})


class NamelessErrors:
    """Works out which requests were answered by errors with no id, as JSON-RPC allows.

    A request is given up only once every other cause is ruled out. Each message sent has a number.
    Such an error may be for any request with no answer so far, even a cancelled one, since answers
    come in any order. Some servers answer notifications and responses too. One of those is ruled
    out when a later request has been answered, and `grace` seconds have passed.
    """

    MOST, MOST_UNANSWERED = 16, 4096

    def __init__(self) -> None:
        self.grace = 0.0
        self.answers_notifications = False  # An error has come that was for no request.
        self._requests: set[int] = set()
        self._others: deque[tuple[int, float]] = deque()  # Each with the end of its grace.
        self._causes: list[set[int]] = []  # The possible ones, for each error.
        self._last_answered = 0
        self._lost_track = False

    def sent(self, number: int, now: float | None = None) -> None:
        """Note a request or, with the time, a message that should get no answer."""
        if now is None:
            self._requests.add(number)
        else:
            self._rule_out(now)
            self._others.append((number, now + self.grace))
        if len(self._requests) + len(self._others) > self.MOST_UNANSWERED:
            self._requests, self._others, self._lost_track = set(), deque(), True

    def settle(self, answered: int | None, now: float) -> set[int]:
        """Note an answer, or with None such an error. Returns what is now known to have failed."""
        if answered in self._requests:
            self._requests.remove(answered)
            self._last_answered = max(self._last_answered, answered)
        elif answered is None and not self._lost_track:
            self._rule_out(now)
            possible = self._requests.union(number for number, _ in self._others)
            self._causes = [*self._causes[1 - self.MOST :], possible]
        if not self._causes:
            return set()
        causes = [rest for each in self._causes if (rest := each - {answered})]
        # As many errors as a set has members, and each from within it: so all of them failed.
        certain = (each for each in causes if sum(other <= each for other in causes) >= len(each))
        failed = set[int]().union(*certain)
        self.answers_notifications |= (
            len(causes) < len(self._causes) or not failed <= self._requests
        )
        self._causes = [rest for each in causes if (rest := each - failed)]
        if failed:
            self._last_answered = max({self._last_answered, *(failed & self._requests)})
            self._requests -= failed
            self._others = deque(each for each in self._others if each[0] not in failed)
        return failed

    def _rule_out(self, now: float) -> None:
        others = self._others
        while others and others[0][0] < self._last_answered and others[0][1] <= now:
            others.popleft()


def _without_gateway_keys(meta: Raw) -> Json:
    """A result's `_meta`, without the keys with which a backend could pose as the gateway."""
    members: Json = _decode_meta(bounded(meta)) or {}
    reserved = OWN_PREFIX, messages.SERVER_INFO_KEY
    return {key: value for key, value in members.items() if not key.startswith(reserved)}


def input_required(inputs: dict[str, Json], state: Any) -> Json:
    """A result that asks the client for input. The client returns `state` with its answers."""
    return {"resultType": "input_required", "inputRequests": inputs, "requestState": state}


# Input that a backend requests from a client


class Declined(msgspec.Struct):
    """A legacy client's error in response to a server request.

    It is a class of its own so that no JSON from a client can be taken for one.
    """

    error: Json


def relayable_capabilities(capabilities: object) -> Json:
    """Reduce a client's capabilities to those that the gateway relays. The result is small."""
    if not isinstance(capabilities, dict):
        return {}
    return {
        name: {feature: {} for feature in features if feature in capabilities[name]}
        for name, features in FEATURES.items()
        if isinstance(capabilities.get(name), dict)
    }


def relayed(capabilities: Json, allowed: Json) -> Json:
    """The client's capabilities that are also in `allowed`, which is what the backend may use."""
    relayable = relayable_capabilities(capabilities)
    return {name: value for name, value in relayable.items() if name in allowed}


def can_answer(capabilities: Json, request: Json) -> bool:
    """Whether a client with these capabilities can answer an input request."""
    name = CAPABILITY_FOR.get(str(request.get("method")))
    features = capabilities.get(name) if name else None
    if not isinstance(features, dict):
        return False
    params = request["params"] if isinstance(request.get("params"), dict) else {}
    if name == "elicitation":  # An empty capability means forms only.
        return str(params.get("mode", "form")) in (features or {"form": {}})
    return "tools" in features or not params.get("tools")


def require_answerable(capabilities: Json, inputs: dict[str, Json]) -> None:
    """Raise Refused unless the client can answer every one of the input requests."""
    unmet = {
        str(request.get("method"))
        for request in inputs.values()
        if not can_answer(capabilities, request)
    }
    if unmet:
        raise unanswerable(unmet)


def unanswerable(methods: set[str]) -> Refused:
    """The refusal for input requests with these methods, naming the capabilities they need."""
    needed: Json = {CAPABILITY_FOR[m]: {} for m in methods if m in CAPABILITY_FOR}
    message = (
        f"The backend needs {', '.join(sorted(methods))}, which this client did not declare"
        " or this gateway does not relay to that backend."
    )
    return Refused(Reason.CAPABILITY_MISSING, message, data={"requiredCapabilities": needed})


def allowed_answers(answers: Json, offered: Json) -> Json:
    """Filter a client's answers to input requests. A client can send some that nobody asked for.

    A backend that was offered no capability gets none. Roots pass only if roots were offered.
    """
    return {
        key: answer
        for key, answer in answers.items()
        if offered and ("roots" in offered or not (isinstance(answer, dict) and "roots" in answer))
    }
