"""Translates between clients, legacy or modern, and the internal `Request` and `Reply`.

`from_modern` and `from_legacy` read a request. `for_modern` and `for_legacy` adapt the reply.

A modern request repeats its version, method, name and some arguments in HTTP headers, so that
proxies can route it. These mirrored headers must agree with the body. Otherwise a proxy and the
gateway would act on different requests.
"""

import base64
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from mtlsgw.protocol import messages, refusals
from mtlsgw.protocol.messages import MODERN, VERSION_KEY, Json, Message, Reply, Request, RequestId
from mtlsgw.protocol.refusals import Reason, Refused

Mirrors = list[tuple[bytes, tuple[str, ...]]]  # A header's name, and the path of its argument.

# For each method, the parameter that the Mcp-Name header mirrors.
NAME_PARAMETER = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}

# Every header that the gateway reads as one value must be in one of these two.
# A name with one of these prefixes may have only one line.
NEVER_REPEATED = (b"mcp-", b"origin", b"authorization", b"idempotency-key")
# These may have several lines, if all are equal.
SINGLE_VALUED = {b"host", b"content-type", b"content-length", b"sec-fetch-site", b"sec-fetch-dest"}

LISTS = {"tools/list", "prompts/list", "resources/list", "resources/templates/list"}
SHARED_METHODS = LISTS | {"tools/call", "prompts/get", "resources/read", "completion/complete"}
MODERN_METHODS = SHARED_METHODS | {"server/discover", "subscriptions/listen"}
LEGACY_METHODS = SHARED_METHODS | {"resources/subscribe", "resources/unsubscribe"}
CACHEABLE = LISTS | {"server/discover", "resources/read"}

# Every caller is told the same. One with no grant for prompts, say, gets an empty list of them,
# which may fill later.
CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}

LEGACY_HEADERS = {version.encode() for version in messages.LEGACY}
BATCHING_VERSION = b"2025-03-26"  # Also the version of a request without a version header.
LEGACY_NOT_FOUND = -32002
LEGACY_URL_ELICITATION = -32042
CODES_FOR_MODERN = {
    LEGACY_NOT_FOUND: refusals.INVALID_PARAMS,
    LEGACY_URL_ELICITATION: refusals.MESSAGE_REFUSED,
}
STATUS_OF_CODE = {refusals.CAPABILITY_MISSING: 400, refusals.METHOD_NOT_FOUND: 404}
SERVER_INFO = {messages.SERVER_INFO_KEY: messages.GATEWAY_INFO}
SERVER_META = Raw(messages.encode(SERVER_INFO))  # Encoded once, for speed.


# Headers


def combine_headers(pairs: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Turn a request's header lines into one value for each name. No line hides another.

    Repeated lines of a list-valued header, such as Accept, are joined (RFC 9110, 5.3). Raises
    Refused for a single-valued header with two values: a proxy in front of the gateway might
    act on one of them, and the gateway on the other.
    """
    headers = dict(pairs)
    if len(headers) == len(pairs):
        return headers
    lines: dict[bytes, list[bytes]] = {}
    for name, value in pairs:
        lines.setdefault(name, []).append(value)
    return {name: _combine(name, values) for name, values in lines.items()}


def _combine(name: bytes, values: list[bytes]) -> bytes:
    if len(values) == 1 or (name in SINGLE_VALUED and len(set(values)) == 1):
        return values[0]
    if name in SINGLE_VALUED or name.startswith(NEVER_REPEATED):
        raise Refused(Reason.HEADER_MISMATCH, "A header that must be single is repeated.")
    return (b"; " if name == b"cookie" else b", ").join(values)


def check_routing(headers: dict[bytes, bytes], version: object, method: str, params: Json) -> None:
    """Raise Refused unless the version, method and name headers agree with the body."""
    if not isinstance(version, str) or headers.get(b"mcp-protocol-version") != version.encode():
        raise _mismatch(b"MCP-Protocol-Version")
    if headers.get(b"mcp-method") != method.encode():
        raise _mismatch(b"Mcp-Method")
    name = params.get(NAME_PARAMETER[method]) if method in NAME_PARAMETER else None
    if isinstance(name, str) and _text(headers.get(b"mcp-name")) != name:
        raise _mismatch(b"Mcp-Name")


def mirrored_arguments(input_schema: object) -> Mirrors:
    """The arguments that a tool's schema marks with `x-mcp-header`."""
    return list(_annotated(input_schema, ()))


def _annotated(schema: object, path: tuple[str, ...]) -> Iterator[tuple[bytes, tuple[str, ...]]]:
    if not isinstance(schema, dict):
        return
    if path and isinstance(token := schema.get("x-mcp-header"), str):
        yield b"mcp-param-" + token.lower().encode(), path
    if isinstance(properties := schema.get("properties"), dict):
        for name, inner in properties.items():
            yield from _annotated(inner, (*path, name))


def check_mirrors(headers: dict[bytes, bytes], mirrors: Mirrors, arguments: Json) -> None:
    """Raise Refused unless each `Mcp-Param-*` header in `mirrors` agrees with its argument."""
    for name, path in mirrors:
        if not _agrees(headers.get(name), messages.member(arguments, *path)):
            raise _mismatch(name)


def _agrees(header: bytes | None, value: object) -> bool:
    """A string, number or boolean needs an equal header. Any other value must have no header."""
    if not isinstance(value, str | int | float):
        return header is None
    text = _text(header)
    if isinstance(value, str):
        return text == value
    if isinstance(value, bool):
        return text == str(value).lower()
    whole = re.fullmatch(r"(-?[0-9]{1,100})(\.0+)?", text or "")
    return int(whole[1]) == value if whole else text == str(value)


def _text(header: bytes | None) -> str | None:
    """Decode a header, which may be in base64. None if it is absent or malformed."""
    if header is None:
        return None
    try:
        if not (header.startswith(b"=?base64?") and header.endswith(b"?=")):
            return header.decode("ascii")
        raw = base64.b64decode(header[9:-2], validate=True)
        return raw.decode() if base64.b64encode(raw) == header[9:-2] else None
    except ValueError:
        return None


def _mismatch(name: bytes) -> Refused:
    message = f"The {name.decode()} header is missing, or does not match the request's body."
    return Refused(Reason.HEADER_MISMATCH, message)


# Requests


def is_legacy(headers: dict[bytes, bytes], message: Message) -> bool:
    """Whether a message is of a legacy version. One that names a version in `_meta` is not."""
    meta = message.params.get("_meta") if message.params else None
    if isinstance(meta, dict) and VERSION_KEY in meta:
        return False  # If its header names another version, `check_routing` refuses it.
    return has_legacy_header(headers)


def has_legacy_header(headers: dict[bytes, bytes]) -> bool:
    """Whether the version header is a legacy one, or is missing."""
    return headers.get(b"mcp-protocol-version", BATCHING_VERSION) in LEGACY_HEADERS


def from_modern(id: RequestId, method: str, params: Json, headers: dict[bytes, bytes]) -> Request:
    """Validate a modern request, or raise Refused. Removes `_meta` from `params`."""
    meta = _take_meta(params)
    capabilities = meta.get(messages.CAPABILITIES_KEY)
    if VERSION_KEY not in meta or not isinstance(capabilities, dict):
        message = f"params._meta needs {VERSION_KEY} and the object {messages.CAPABILITIES_KEY}."
        raise Refused(Reason.BAD_PARAMS, message)
    check_routing(headers, meta[VERSION_KEY], method, params)
    if meta[VERSION_KEY] != MODERN:
        raise unsupported(meta[VERSION_KEY])
    if method not in MODERN_METHODS:
        raise _unknown(method)
    if (level := meta.get(messages.LOG_LEVEL_KEY)) is not None:
        level = log_level(level)
    return Request(id, method, params, meta, capabilities, level, headers)


def from_legacy(
    id: RequestId, method: str, params: Json, capabilities: Json, level: str | None
) -> Request:
    """As `from_modern`, for a legacy request. `capabilities` and `level` are its session's."""
    if method not in LEGACY_METHODS:
        raise _unknown(method)
    return Request(id, method, params, _take_meta(params), capabilities, level)


def _take_meta(params: Json) -> Json:
    meta = params.pop("_meta", None)
    if meta is None:
        return {}
    if not isinstance(meta, dict) or not isinstance(meta.get("progressToken", 0), str | int):
        message = "params._meta must be an object, and its progressToken a string or an integer."
        raise Refused(Reason.BAD_PARAMS, message)
    return meta


def log_level(level: object) -> str:
    """Return a valid log level, or raise Refused."""
    if level not in messages.LOG_LEVELS:
        raise Refused(Reason.BAD_PARAMS, f"A log level is one of {', '.join(messages.LOG_LEVELS)}.")
    return str(level)


def unsupported(version: str) -> Refused:
    """The refusal for a protocol version that the gateway does not speak."""
    data = {"supported": [MODERN], "requested": version[:64]}
    legacy = ", ".join(messages.LEGACY)
    message = f"This gateway speaks MCP {MODERN}, and through initialize {legacy}."
    return Refused(Reason.VERSION_UNSUPPORTED, message, data=data)


def _unknown(method: str) -> Refused:
    return Refused(Reason.UNKNOWN_METHOD, f"This gateway has no method {method[:100]!r}.")


# Replies


def for_modern(method: str, reply: Reply) -> int:
    """Adapt a reply in place for a modern client, and return its HTTP status."""
    if (result := reply.result) is not None:
        meta = result.get("_meta")
        result["_meta"] = {**meta, **SERVER_INFO} if meta else SERVER_META
        if result.setdefault("resultType", "complete") == "complete" and method in CACHEABLE:
            # What a caller sees depends on its certificate, so no cache may share it.
            result["cacheScope"] = "private"
            result.setdefault("ttlMs", 0)
        return 200
    if reply.refusal:
        return reply.refusal.status
    assert reply.error is not None
    code: int = reply.error["code"]
    reply.error["code"] = CODES_FOR_MODERN.get(code, code)
    return STATUS_OF_CODE.get(code, 200)


def for_legacy(reply: Reply) -> int:
    """Adapt a reply in place for a legacy client, and return its HTTP status."""
    if (result := reply.result) is not None:
        result.pop("ttlMs", None)
        result.pop("cacheScope", None)
        if "structuredContent" in result and not _is_object(result["structuredContent"]):
            del result["structuredContent"]  # Only an object is legal; `content` has the same.
        return 200
    if reply.refusal is Reason.RESOURCE_NOT_ALLOWED and reply.error:
        reply.error["code"] = LEGACY_NOT_FOUND
    # These get 200, because a legacy client reads 404 as a lost session and 400 as a broken link.
    if reply.refusal in (None, Reason.UNKNOWN_METHOD, Reason.BAD_PARAMS, Reason.CAPABILITY_MISSING):
        return 200
    return reply.refusal.status if reply.refusal else 200


def legacy_server_request(id: str, input_request: Json) -> Json:
    """Turn an input request into a server request for a legacy client."""
    request: Json = {
        key: input_request[key] for key in ("method", "params") if key in input_request
    }
    match input_request:
        case {"method": "elicitation/create", "params": {"mode": "url"} as params}:
            # Legacy versions require an id in a URL elicitation.
            request["params"] = {"elicitationId": id, **params}
    return {"jsonrpc": "2.0", "id": id, **request}


def _is_object(value: Any) -> bool:
    return memoryview(value)[0] == ord("{") if isinstance(value, Raw) else isinstance(value, dict)


def legacy_tools(tools: list[Json]) -> list[Json]:
    """Remove output schemas whose type is not `object`. A legacy client would reject the list."""
    return [tool if _has_legacy_output(tool) else _without_output(tool) for tool in tools]


def _has_legacy_output(tool: Json) -> bool:
    schema = tool.get("outputSchema")
    return not isinstance(schema, dict) or schema.get("type") == "object"


def _without_output(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != "outputSchema"}


def initialize_result(params: Json, instructions: str | None) -> Json:
    """The result of `initialize`: the legacy version that was asked for, or else the newest."""
    wanted = params.get("protocolVersion")
    version = wanted if wanted in messages.LEGACY else messages.LEGACY[0]
    return {
        "protocolVersion": version,
        "serverInfo": messages.GATEWAY_INFO,
        **_server_description(instructions),
    }


def discover_result(instructions: str | None) -> Json:
    """The result of `server/discover`."""
    return {"supportedVersions": [MODERN], **_server_description(instructions)}


def _server_description(instructions: str | None) -> Json:
    return {"capabilities": CAPABILITIES} | ({"instructions": instructions} if instructions else {})
