"""JSON-RPC messages, parsed only as far as relaying needs. Their bytes pass on unchanged."""

import base64
import json
import re
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from mtlsgw.client.failures import Failure
from mtlsgw.protocol.client_side import NAME_PARAMETER, Mirrors, mirrored_arguments
from mtlsgw.protocol.messages import VERSION_KEY, RequestId
from mtlsgw.protocol.refusals import Reason, Refused

# JSON-RPC messages, parsed only as far as relaying needs. Their bytes pass on unchanged.


def member(value: Any, *path: str) -> Any:
    """What lies at `path` in nested objects, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def as_id(value: Any) -> RequestId | None:
    return value if type(value) in (str, int) else None


def encode(**fields: Any) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **fields}, separators=(",", ":")).encode()


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A message for the gateway."""

    raw: bytes
    fields: dict[str, Any]

    @classmethod
    def of(cls, **fields: Any) -> Self:
        return cls(encode(**fields), fields)

    @property
    def method(self) -> str | None:
        method = self.fields.get("method")
        return method if isinstance(method, str) else None

    @property
    def request_id(self) -> RequestId | None:
        """None for a notification or a response, which get no answer."""
        return None if self.is_response else as_id(self.fields.get("id"))

    @property
    def is_response(self) -> bool:
        return "method" not in self.fields and ("result" in self.fields or "error" in self.fields)

    @property
    def modern_version(self) -> str | None:
        """From 2026-07-28 on, each request names its version and there is no session."""
        version = self.param("_meta", VERSION_KEY)
        return version if isinstance(version, str) else None

    def param(self, *path: str) -> Any:
        return member(self.fields, "params", *path)


def parse_line(line: bytes) -> Outgoing | list[Outgoing]:
    """A message or a batch. Raises Refused only if no request in it can be answered by its id."""
    try:
        if line.startswith(b"[") and (members := msgspec.json.decode(line, type=list[msgspec.Raw])):
            return [_parse_one(bytes(each)) for each in members]
        return _parse_one(line)
    except (ValueError, RecursionError) as error:
        raise Refused(Reason.BAD_JSON, f"This line is not valid JSON: {error}.") from None


def _parse_one(raw: bytes) -> Outgoing:
    # More lenient than the gateway, whose refusal can then be given the right id.
    fields = json.loads(raw.decode(errors="replace"))
    if isinstance(fields, dict):
        message = Outgoing(raw, fields)
        is_notification = message.method is not None and "id" not in fields
        if is_notification or message.is_response or message.request_id is not None:
            return message
    text = "A JSON-RPC request is an object with a method, and a string or an integer as its id."
    raise Refused(Reason.BAD_REQUEST, text)


class _Outline(msgspec.Struct):
    id: RequestId | None = None
    method: str | None = None
    result: msgspec.Raw = msgspec.Raw()  # Skipped over, however large.
    error: msgspec.Raw = msgspec.Raw()


_read_outline = msgspec.json.Decoder(_Outline).decode


class Incoming:
    """A message from the gateway. Raises ValueError if it is no JSON-RPC message."""

    def __init__(self, raw: bytes) -> None:
        outline = _read_outline(raw)
        self.raw = raw
        self.id = outline.id
        self.method = outline.method
        self.error: Any = json.loads(bytes(outline.error)) if outline.error else None
        if not (self.method or outline.result or isinstance(self.error, dict)):
            raise ValueError("neither a request nor a response")

    def part(self, *path: str) -> Any:
        return member(json.loads(self.raw), *path)

    def result(self) -> dict[str, Any]:
        if self.error:
            raise Failure.from_error(self.error)
        result = self.part("result")
        return result if isinstance(result, dict) else {}


# The headers in which a 2026-07-28 request repeats parts of its body.

VERSION_HEADER = "mcp-protocol-version"
TOKEN = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
PLAIN = re.compile(r"(?!=\?base64\?.*\?=$)(?:[!-~](?:[ -~]*[!-~])?)?")


class Routing:
    """Knows from the tool lists that it has seen which arguments go in `Mcp-Param-*` headers."""

    def __init__(self) -> None:
        self._mirrors: dict[str, Mirrors] = {}

    def learn(self, tools: Any) -> None:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(name := member(tool, "name"), str):
                mirrors = mirrored_arguments(tool.get("inputSchema"))
                self._mirrors[name] = [each for each in mirrors if TOKEN.fullmatch(each[0])]

    def headers(self, message: Outgoing) -> dict[str, str]:
        values = {VERSION_HEADER: message.modern_version, "mcp-method": message.method}
        if message.method in NAME_PARAMETER:
            name = values["mcp-name"] = message.param(NAME_PARAMETER[message.method])
            if message.method == "tools/call" and isinstance(name, str):
                for header, path in self._mirrors.get(name, ()):
                    values[header.decode()] = message.param("arguments", *path)
        return {
            header: header_text(value)
            for header, value in values.items()
            if isinstance(value, str | int | float)
        }


def header_text(value: str | float) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if PLAIN.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="
