"""Parses and builds JSON-RPC messages, and defines the gateway's internal `Request` and `Reply`."""

import gc
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Raw, UnsetType

from mtlsgw import __version__
from mtlsgw.protocol.counting import ValueCount, counts, has_more_values
from mtlsgw.protocol.refusals import NOT_NOW, Reason, Refused

T = TypeVar("T")
Json = dict[str, Any]
RequestId = int | str

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26")  # Newest first.
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

# The keys of `_meta` that MCP defines.
MCP_PREFIX = "io.modelcontextprotocol/"
VERSION_KEY = MCP_PREFIX + "protocolVersion"
CAPABILITIES_KEY = MCP_PREFIX + "clientCapabilities"
CLIENT_INFO_KEY = MCP_PREFIX + "clientInfo"
LOG_LEVEL_KEY = MCP_PREFIX + "logLevel"
SERVER_INFO_KEY = MCP_PREFIX + "serverInfo"
SUBSCRIPTION_KEY = MCP_PREFIX + "subscriptionId"

# The gateway's own keys of `_meta`.
OWN_PREFIX = "mtlsgw/"
CALLER_KEY = OWN_PREFIX + "caller"  # In a request to a backend.
# In a client's request.
IDEMPOTENCY_KEY = OWN_PREFIX + "idempotencyKey"
KEY_HEADER = b"idempotency-key"  # The same as an HTTP header, for a client that cannot set `_meta`.
SIGNATURE_KEY = OWN_PREFIX + "signature"
# In a result.
REPLAYED_KEY = OWN_PREFIX + "replayed"
READ_BACK_KEY = OWN_PREFIX + "readBack"
# In the definition of a tool that needs a signature, and in the refusal of an unsigned call to it.
SIGNED_KEY = OWN_PREFIX + "signed"  # Its value is `{"gateway": NAME}`.

GATEWAY_INFO = {"name": "mtlsgw", "version": __version__}

SMALL_BODY = 4096  # Bytes. Parsing one up to this size costs little, whatever is in it.
# For any part of a backend's message that the gateway must parse.
MAX_VALUES, LONGEST_DECODED = 100_000, 2**23
RAW_TRUE = Raw(b"true")

encode = msgspec.json.Encoder().encode


class Message(msgspec.Struct):
    """What a client posts: a request, a notification, or a response to a server request."""

    jsonrpc: Literal["2.0"]
    id: RequestId | UnsetType = UNSET
    method: str | None = None
    params: Json | None = None
    result: Json | None = None
    error: Json | None = None


class Request(msgspec.Struct):
    """A client's request in the internal form, which is the same for every protocol version."""

    id: RequestId
    method: str
    params: Json  # Without `_meta`.
    meta: Json  # As the client sent it.
    capabilities: Json
    log_level: str | None
    headers: dict[bytes, bytes] | None = None  # Set only for a modern request.

    @property
    def subject(self) -> str | None:
        """The tool, prompt or resource that the request names."""
        return subject_of(self.method, self.params)

    def text(self, name: str) -> str:
        """A required string parameter. Raises Refused if it is missing or not a string."""
        value = self.params.get(name)
        if not isinstance(value, str):
            raise Refused(Reason.BAD_PARAMS, f"{self.method} needs a string in params.{name}.")
        return value

    def mapping(self, name: str) -> Json:
        """An optional object parameter, empty if it is missing. Raises Refused for other types."""
        value = self.params.get(name)
        if value is not None and not isinstance(value, dict):
            raise Refused(Reason.BAD_PARAMS, f"params.{name} of {self.method} must be an object.")
        return value or {}


class Reply(msgspec.Struct):
    """A result or an error, in the internal form.

    The members of a backend's result stay `Raw`, so they reach the client without being parsed.
    """

    result: Json | None = None
    error: Json | None = None
    refusal: Reason | None = None  # Set when the reply is the gateway's own refusal.
    size: int = 0  # The length in bytes of the backend's message.

    @property
    def needs_input(self) -> bool:
        return self.result is not None and self.result.get("resultType") == "input_required"

    @property
    def outcome(self) -> str:
        """How the call ended, as the audit log names it."""
        if self.result is None:
            return "error"
        if self.needs_input:
            return "input_required"
        return "tool_error" if self.result.get("isError") in (RAW_TRUE, True) else "ok"


class _NamingParams(msgspec.Struct, rename="camel"):
    name: str | None = None
    uri: str | None = None
    request_state: str | None = None


class Outline(msgspec.Struct):
    """What a message is, without its arguments. Reading this much takes next to no memory."""

    id: RequestId | UnsetType = UNSET
    method: str | None = None
    params: _NamingParams | None = None

    @property
    def message(self) -> Message:
        return Message("2.0", self.id, self.method, msgspec.to_builtins(self.params))


_decode_body = msgspec.json.Decoder(Message | list[Raw]).decode
_decode_member = msgspec.json.Decoder(Message).decode
_decode_outline = msgspec.json.Decoder(Outline).decode


def outline(body: bytes) -> Message | None:
    """Enough of a message to refuse and record it. None for a batch, or if it is malformed."""
    try:
        return _decode_outline(body).message
    except (ValueError, RecursionError):
        return None


def count_values(body: bytes, most: int) -> Iterator[ValueCount]:
    """The `counts` of a request body. Raises Refused as soon as they pass `most`."""
    for count in counts(body):
        if count.values > most:
            raise too_many_values(most)
        yield count


def too_many_values(most: int) -> Refused:
    message = f"The request has more than {most} JSON values. Send fewer, or send a string."
    return Refused(Reason.TOO_LARGE, message)


def parse_body(body: bytes, nesting: int) -> Message | list[Raw]:
    """Parse a request body into one message, or a batch whose members go to `parse_member`.

    Raises Refused if it is malformed, or nested more than `nesting` levels deep.
    """
    return _parse(_decode_body, body, nesting)


def parse_member(raw: Raw, nesting: int) -> Message:
    """Parse one member of a batch, with the same checks as `parse_body`."""
    return _parse(_decode_member, bytes(raw), nesting)


def _parse(decode: Callable[[bytes], T], body: bytes, nesting: int) -> T:
    try:
        parsed = decode(body) if len(body) <= SMALL_BODY else _without_gc(decode, body)
    except msgspec.ValidationError as error:
        raise Refused(Reason.BAD_REQUEST, f"This is not a JSON-RPC message: {error}.") from None
    except ValueError as error:
        raise Refused(Reason.BAD_JSON, f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep(nesting) from None
    if isinstance(parsed, Message):
        if parsed.method is None and parsed.result is None and parsed.error is None:
            raise Refused(Reason.BAD_REQUEST, "A JSON-RPC request needs a method.")
        # A small body with few brackets cannot be too deep, so the usual message is not walked.
        if len(body) > SMALL_BODY or body.count(b"{") + body.count(b"[") > nesting:
            _check_depth([parsed.params, parsed.result, parsed.error], nesting)
    return parsed


def _without_gc(decode: Callable[[bytes], T], body: bytes) -> T:
    """JSON has no cycles, yet its many new objects would start one collection after another."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        return decode(body)
    finally:
        if enabled:
            gc.enable()


def _check_depth(level: list[Any], nesting: int) -> None:
    for _ in range(nesting - 1):
        # The items of all lists and dicts, at a tenth of the cost of a loop. No scalar has any.
        if not (level := gc.get_referents(*level)):
            return
    if not {dict, list}.isdisjoint(map(type, level)):
        raise too_deep(nesting)


def too_deep(nesting: int) -> Refused:
    return Refused(Reason.TOO_DEEP, f"The message is nested more than {nesting} levels deep.")


def subject_of(method: str, params: Json) -> str | None:
    """The tool, prompt or resource that a request names."""
    subject = params.get("uri" if method.startswith("resources/") else "name")
    return subject if isinstance(subject, str) else None


def decoded(value: Any) -> Any:
    """A backend's value as plain Python objects, with every `Raw` part parsed.

    Raises ValueError if it is malformed, or so large that parsing it would hold up other calls.
    """
    text = value if isinstance(value, Raw) else encode(value)
    if len(text) > LONGEST_DECODED:
        raise ValueError(f"a part of it is longer than {LONGEST_DECODED} bytes")
    return msgspec.json.decode(bounded(text))


def bounded(text: Raw | bytes) -> Raw | bytes:
    """A part of a backend's message. Raises ValueError if it has too many values to parse."""
    if len(text) > SMALL_BODY and has_more_values(memoryview(text), MAX_VALUES):
        raise ValueError(f"a part of it has more than {MAX_VALUES} JSON values")
    return text


def is_json(text: str | bytes) -> bool:
    try:
        msgspec.json.decode(text, type=Raw)
    except (ValueError, RecursionError):
        return False
    return True


def member(value: Any, *path: str) -> Any:
    """The value at `path` in nested objects, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def normalize_numbers(value: Any) -> Any:
    """A copy of a JSON value in which whole floats, such as 1.0, are integers.

    Signatures on calls are made over this form, so it must not change.
    """
    if isinstance(value, dict):
        return {key: normalize_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [normalize_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def refusal_reply(method: str | None, refusal: Refused) -> Reply:
    """A refusal as a JSON-RPC error, or as a tool result if a model can act on it."""
    if method == "tools/call" and refusal.reason.code == NOT_NOW:
        return Reply(result=refusal.as_tool_result(), refusal=refusal.reason)
    return Reply(error=refusal.as_error(), refusal=refusal.reason)


def response(request_id: Any, reply: Reply) -> Json:
    if reply.result is not None:
        return {"jsonrpc": "2.0", "id": request_id, "result": reply.result}
    return {"jsonrpc": "2.0", "id": request_id, "error": reply.error}


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def wants_log(wanted: str | None, level: object) -> bool:
    """Whether a client that set the log level `wanted` gets a log message of `level`."""
    return wanted is not None and level in LOG_LEVELS[LOG_LEVELS.index(wanted) :]
