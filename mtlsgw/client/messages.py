"""JSON-RPC messages as the client handles them.

Each keeps its original bytes, and is parsed only as far as relaying needs. So a message passes
through `connect` unchanged.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from mtlsgw.client.failures import Failure
from mtlsgw.protocol.messages import VERSION_KEY, RequestId, member
from mtlsgw.protocol.refusals import Reason, Refused


def as_id(value: Any) -> RequestId | None:
    """The value if it is a valid request id, or else None."""
    return value if type(value) in (str, int) else None


def encode(**fields: Any) -> bytes:
    """Encode a JSON-RPC message with these members."""
    return json.dumps({"jsonrpc": "2.0", **fields}, separators=(",", ":")).encode()


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A message for the gateway: its bytes, and the same parsed."""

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
        """The id of a request. None for a notification or a response, which get no answer."""
        return None if self.is_response else as_id(self.fields.get("id"))

    @property
    def is_response(self) -> bool:
        return "method" not in self.fields and ("result" in self.fields or "error" in self.fields)

    @property
    def modern_version(self) -> str | None:
        """The protocol version that a modern message names in `_meta`. None for a legacy one."""
        version = self.param("_meta", VERSION_KEY)
        return version if isinstance(version, str) else None

    def param(self, *path: str) -> Any:
        return member(self.fields, "params", *path)


def parse_line(line: bytes) -> Outgoing | list[Outgoing]:
    """Parse a line from the MCP client into a message or a batch.

    Raises Refused only for a line that is too malformed to be answered by id. The gateway judges
    everything else.
    """
    try:
        if line.startswith(b"[") and (members := msgspec.json.decode(line, type=list[msgspec.Raw])):
            return [_parse_one(bytes(each)) for each in members]
        return _parse_one(line)
    except (ValueError, RecursionError) as error:
        raise Refused(Reason.BAD_JSON, f"This line is not valid JSON: {error}.") from None


def _parse_one(raw: bytes) -> Outgoing:
    # This is more lenient than the gateway, so that its refusal can be given the request's id.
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
    """A message from the gateway. Raises ValueError if it is not a JSON-RPC message."""

    def __init__(self, raw: bytes) -> None:
        outline = _read_outline(raw)
        self.raw = raw
        self.id = outline.id
        self.method = outline.method
        self.error: Any = json.loads(bytes(outline.error)) if outline.error else None
        if not (self.method or outline.result or isinstance(self.error, dict)):
            raise ValueError("neither a request nor a response")

    def part(self, *path: str) -> Any:
        """The value at `path`, or None. Each call parses the whole message."""
        return member(json.loads(self.raw), *path)

    def result(self) -> dict[str, Any]:
        """The result of a response. Raises Failure if it is an error."""
        if self.error:
            raise Failure.from_error(self.error)
        result = self.part("result")
        return result if isinstance(result, dict) else {}
