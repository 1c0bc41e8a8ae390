"""Translation at the client's end: either era in, one form inside, the same era out."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from msgspec import Raw

from mtlsgw.protocol.messages import (
    CAPABILITIES_KEY,
    GATEWAY_INFO,
    LEGACY,
    LOG_LEVEL_KEY,
    LOG_LEVELS,
    MODERN,
    SERVER_INFO_KEY,
    VERSION_KEY,
    Json,
    Message,
    Reply,
    Request,
    RequestId,
    encode,
)
from mtlsgw.protocol.refusals import (
    CAPABILITY_MISSING,
    INVALID_PARAMS,
    MESSAGE_REFUSED,
    METHOD_NOT_FOUND,
    Reason,
    Refused,
)

# Headers that mirror a 2026-07-28 request's body must agree with it.

NAME_PARAMETER = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
# Every header that the gateway reads as one value must be in one of these two.
# A name with one of these prefixes may have only one line.
NEVER_REPEATED = (b"mcp-", b"origin", b"authorization", b"idempotency-key")
# These may have several lines, if all are equal.
SINGLE_VALUED = {b"host", b"content-type", b"content-length", b"sec-fetch-site", b"sec-fetch-dest"}
Mirrors = list[tuple[bytes, tuple[str, ...]]]  # A header's name, and the path of its argument.


def fold(pairs: list[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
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
    if not isinstance(version, str) or headers.get(b"mcp-protocol-version") != version.encode():
        raise _mismatch(b"MCP-Protocol-Version")
    if headers.get(b"mcp-method") != method.encode():
        raise _mismatch(b"Mcp-Method")
    name = params.get(NAME_PARAMETER[method]) if method in NAME_PARAMETER else None
    if isinstance(name, str) and _text(headers.get(b"mcp-name")) != name:
        raise _mismatch(b"Mcp-Name")


def mirrored_arguments(input_schema: object) -> Mirrors:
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
    for name, path in mirrors:
        value: Any = arguments
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        if not _agrees(headers.get(name), value):
            raise _mismatch(name)


def _agrees(header: bytes | None, value: object) -> bool:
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
    """None for a header that is absent or malformed, so that it matches nothing."""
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


# Translation at the client's end: either era in, one form inside, the same era out.

LISTS = {"tools/list", "prompts/list", "resources/list", "resources/templates/list"}
SHARED_METHODS = LISTS | {"tools/call", "prompts/get", "resources/read", "completion/complete"}
MODERN_METHODS = SHARED_METHODS | {"server/discover", "subscriptions/listen"}
LEGACY_METHODS = SHARED_METHODS | {"resources/subscribe", "resources/unsubscribe"}
CACHEABLE = LISTS | {"server/discover", "resources/read"}

# The same for everyone: what a caller may not use is an empty list, and may fill later.
CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
    "logging": {},
}

LEGACY_HEADERS = {version.encode() for version in LEGACY}
BATCHING_VERSION = b"2025-03-26"  # Also what a request with no version header speaks.
LEGACY_NOT_FOUND = -32002
LEGACY_URL_ELICITATION = -32042
CODES_FOR_MODERN = {LEGACY_NOT_FOUND: INVALID_PARAMS, LEGACY_URL_ELICITATION: MESSAGE_REFUSED}
STATUS_OF_CODE = {CAPABILITY_MISSING: 400, METHOD_NOT_FOUND: 404}
STAMP = Raw(encode({SERVER_INFO_KEY: GATEWAY_INFO}))


def is_legacy(headers: dict[bytes, bytes], message: Message) -> bool:
    meta = message.params.get("_meta") if message.params else None
    if isinstance(meta, dict) and VERSION_KEY in meta:
        return False  # Under an older version header, the routing check then refuses it.
    return has_legacy_header(headers)


def has_legacy_header(headers: dict[bytes, bytes]) -> bool:
    return headers.get(b"mcp-protocol-version", BATCHING_VERSION) in LEGACY_HEADERS


def from_modern(id: RequestId, method: str, params: Json, headers: dict[bytes, bytes]) -> Request:
    meta = _take_meta(params)
    capabilities = meta.get(CAPABILITIES_KEY)
    if VERSION_KEY not in meta or not isinstance(capabilities, dict):
        message = f"params._meta needs {VERSION_KEY} and the object {CAPABILITIES_KEY}."
        raise Refused(Reason.BAD_PARAMS, message)
    check_routing(headers, meta[VERSION_KEY], method, params)
    if meta[VERSION_KEY] != MODERN:
        raise unsupported(meta[VERSION_KEY])
    if method not in MODERN_METHODS:
        raise _unknown(method)
    if (level := meta.get(LOG_LEVEL_KEY)) is not None:
        level = log_level(level)
    return Request(id, method, params, meta, capabilities, level, headers)


def from_legacy(
    id: RequestId, method: str, params: Json, capabilities: Json, level: str | None
) -> Request:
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
    if level not in LOG_LEVELS:
        raise Refused(Reason.BAD_PARAMS, f"A log level is one of {', '.join(LOG_LEVELS)}.")
    return str(level)


def unsupported(version: str) -> Refused:
    data = {"supported": [MODERN], "requested": version[:64]}
    message = f"This gateway speaks MCP {MODERN}, and through initialize {', '.join(LEGACY)}."
    return Refused(Reason.VERSION_UNSUPPORTED, message, data=data)


def _unknown(method: str) -> Refused:
    return Refused(Reason.UNKNOWN_METHOD, f"This gateway has no method {method[:100]!r}.")


def for_modern(method: str, reply: Reply) -> int:
    """Shape a reply in place, and return the HTTP status that carries it."""
    if (result := reply.result) is not None:
        meta = result.get("_meta")
        result["_meta"] = {**meta, SERVER_INFO_KEY: GATEWAY_INFO} if meta else STAMP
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
    """Shape a reply in place, and return the HTTP status that carries it."""
    if (result := reply.result) is not None:
        result.pop("ttlMs", None)
        result.pop("cacheScope", None)
        if "structuredContent" in result and not _is_object(result["structuredContent"]):
            del result["structuredContent"]  # Only an object is legal; `content` has the same.
        return 200
    if reply.refusal is Reason.RESOURCE_NOT_ALLOWED and reply.error:
        reply.error["code"] = LEGACY_NOT_FOUND
    # To these clients 404 means a lost session, and 400 a broken transport.
    if reply.refusal in (None, Reason.UNKNOWN_METHOD, Reason.BAD_PARAMS, Reason.CAPABILITY_MISSING):
        return 200
    return reply.refusal.status if reply.refusal else 200


def legacy_question(id: str, ask: Json) -> Json:
    """An input request as a server's request. Older clients require an id of a page to visit."""
    question: Json = {key: ask[key] for key in ("method", "params") if key in ask}
    match ask:
        case {"method": "elicitation/create", "params": {"mode": "url"} as params}:
            question["params"] = {"elicitationId": id, **params}
    return {"jsonrpc": "2.0", "id": id, **question}


def _is_object(value: Any) -> bool:
    return memoryview(value)[0] == ord("{") if isinstance(value, Raw) else isinstance(value, dict)


def legacy_tools(tools: list[Json]) -> list[Json]:
    """Older clients reject a whole list in which an output schema is not an object's."""
    return [tool if _has_legacy_output(tool) else _without_output(tool) for tool in tools]


def _has_legacy_output(tool: Json) -> bool:
    schema = tool.get("outputSchema")
    return not isinstance(schema, dict) or schema.get("type") == "object"


def _without_output(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != "outputSchema"}


def initialize_result(params: Json, instructions: str | None) -> Json:
    wanted = params.get("protocolVersion")
    version = wanted if wanted in LEGACY else LEGACY[0]
    return {"protocolVersion": version, "serverInfo": GATEWAY_INFO, **_about(instructions)}


def discover_result(instructions: str | None) -> Json:
    return {"supportedVersions": [MODERN], **_about(instructions)}


def _about(instructions: str | None) -> Json:
    return {"capabilities": CAPABILITIES} | ({"instructions": instructions} if instructions else {})
