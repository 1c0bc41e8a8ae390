"""JSON-RPC messages, and the one form in which the rest of the gateway sees them."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw, UnsetType

from mtlsgw import __version__
from mtlsgw.protocol.refusals import NOT_NOW, Reason, Refused

# JSON-RPC messages, and the one form in which the rest of the gateway sees them.

Json = dict[str, Any]
RequestId = int | str
Reserve = Callable[[int], None]  # Counts bytes of memory against the sender, or refuses.

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26")
LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")

MCP_PREFIX = "io.modelcontextprotocol/"
VERSION_KEY = MCP_PREFIX + "protocolVersion"
CAPABILITIES_KEY = MCP_PREFIX + "clientCapabilities"
CLIENT_INFO_KEY = MCP_PREFIX + "clientInfo"
LOG_LEVEL_KEY = MCP_PREFIX + "logLevel"
SERVER_INFO_KEY = MCP_PREFIX + "serverInfo"
SUBSCRIPTION_KEY = MCP_PREFIX + "subscriptionId"
OWN_PREFIX = "mtlsgw/"
CALLER_KEY = OWN_PREFIX + "caller"

GATEWAY_INFO = {"name": "mtlsgw", "version": __version__}

encode = msgspec.json.Encoder().encode


class Message(msgspec.Struct):
    """What a client posts: a request, a notification, or its answer to a request of ours."""

    jsonrpc: Literal["2.0"]
    id: RequestId | UnsetType = UNSET
    method: str | None = None
    params: Json | None = None
    result: Json | None = None
    error: Json | None = None


class Request(msgspec.Struct):
    """A client's request, whichever era it came in."""

    id: RequestId
    method: str
    params: Json  # Without `_meta`.
    meta: Json  # As the client sent it.
    capabilities: Json
    log_level: str | None
    headers: dict[bytes, bytes] | None = None  # Only where headers mirror the body.

    @property
    def subject(self) -> str | None:
        return subject_of(self.method, self.params)

    def text(self, name: str) -> str:
        value = self.params.get(name)
        if not isinstance(value, str):
            raise Refused(Reason.BAD_PARAMS, f"{self.method} needs a string in params.{name}.")
        return value

    def mapping(self, name: str) -> Json:
        value = self.params.get(name)
        if value is not None and not isinstance(value, dict):
            raise Refused(Reason.BAD_PARAMS, f"params.{name} of {self.method} must be an object.")
        return value or {}


class Reply(msgspec.Struct):
    """A result or an error. A backend's members stay `Raw`, so they pass through unparsed."""

    result: Json | None = None
    error: Json | None = None
    refusal: Reason | None = None  # Set when the reply is the gateway's own refusal.
    size: int = 0  # Of the backend's line.

    @property
    def needs_input(self) -> bool:
        return self.result is not None and self.result.get("resultType") == "input_required"

    @property
    def outcome(self) -> str:
        if self.result is None:
            return "error"
        if self.needs_input:
            return "input_required"
        return "tool_error" if self.result.get("isError") in (RAW_TRUE, True) else "ok"


# Parsed, JSON can take forty times its length. These are about what its parts take, in bytes.
VALUE_BYTES, CONTAINER_BYTES = 48, 160
SMALL_BODY = 4096
RAW_TRUE = Raw(b"true")
_decode_body = msgspec.json.Decoder(Message | list[Raw]).decode
_decode_member = msgspec.json.Decoder(Message).decode


def parse_body(body: bytes, nesting: int, reserve: Reserve | None = None) -> Message | list[Raw]:
    """One message, or a batch whose members are still to be parsed, each on its own."""
    parsed: Message | list[Raw] = _checked(_decode_body, body, nesting, reserve)
    return parsed


def parse_member(member: Raw, nesting: int, reserve: Reserve | None = None) -> Message:
    parsed: Message = _checked(_decode_member, bytes(member), nesting, reserve)
    return parsed


def _checked(decode: Any, body: bytes, nesting: int, reserve: Reserve | None) -> Any:
    try:
        parsed = decode(body)
    except msgspec.ValidationError as error:
        raise Refused(Reason.BAD_REQUEST, f"This is not a JSON-RPC message: {error}.") from None
    except ValueError as error:
        raise Refused(Reason.BAD_JSON, f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise _too_deep(nesting) from None
    if isinstance(parsed, Message):
        if parsed.method is None and parsed.result is None and parsed.error is None:
            raise Refused(Reason.BAD_REQUEST, "A JSON-RPC request needs a method.")
        # Counting brackets spares the usual message a walk.
        if len(body) > SMALL_BODY or body.count(b"{") + body.count(b"[") > nesting:
            _walk([parsed.params, parsed.result, parsed.error], nesting, reserve)
    return parsed


def _walk(level: list[Any], nesting: int, reserve: Reserve | None) -> None:
    for _ in range(nesting):
        containers = [value for value in level if type(value) in (dict, list)]
        if not containers:
            return
        if reserve:
            reserve(CONTAINER_BYTES * len(containers) + VALUE_BYTES * sum(map(len, containers)))
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    raise _too_deep(nesting)


def _too_deep(nesting: int) -> Refused:
    return Refused(Reason.TOO_DEEP, f"The message is nested more than {nesting} levels deep.")


def subject_of(method: str, params: Json) -> str | None:
    """The tool, prompt or resource that a request names."""
    subject = params.get("uri" if method.startswith("resources/") else "name")
    return subject if isinstance(subject, str) else None


def decoded(value: Any) -> Any:
    """Plain Python values, for the few places that must look inside `Raw` ones."""
    return msgspec.json.decode(value if isinstance(value, Raw) else encode(value))


def refusal_reply(method: str | None, refusal: Refused) -> Reply:
    if method == "tools/call" and refusal.reason.code == NOT_NOW:
        return Reply(result=refusal.as_tool_result(), refusal=refusal.reason)
    return Reply(error=refusal.as_error(), refusal=refusal.reason)


def response(request_id: Any, reply: Reply) -> Json:
    if reply.result is not None:
        return {"jsonrpc": "2.0", "id": request_id, "result": reply.result}
    return {"jsonrpc": "2.0", "id": request_id, "error": reply.error}


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


def hears(wanted: str | None, level: object) -> bool:
    """Whether someone who asked for logs at `wanted` gets a message at `level`."""
    return wanted is not None and level in LOG_LEVELS[LOG_LEVELS.index(wanted) :]


# The gateway's own members of `_meta`, for calls with consequences.

# In a request.
IDEMPOTENCY_KEY = OWN_PREFIX + "idempotencyKey"
KEY_HEADER = b"idempotency-key"  # The same, for a client that cannot set `_meta`.
SIGNATURE_KEY = OWN_PREFIX + "signature"
# In a result.
REPLAYED_KEY = OWN_PREFIX + "replayed"
READ_BACK_KEY = OWN_PREFIX + "readBack"
# In a tool's definition, and in a refusal for want of a signature: `{"gateway": NAME}`.
SIGNED_KEY = OWN_PREFIX + "signed"
