"""A bridge file, as types. The format is that of Heddle's agent files, with a few additions.

A placeholder is accepted only where its value stays data. It cannot choose the host, a key of the
query or the body, or a header that decides where a request goes or how it is read.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import SplitResult, urlsplit

from mtlsgw.bridge.quoting import Quoting
from mtlsgw.policy.values import keys, strings
from mtlsgw.settings.documents import read_scalar
from mtlsgw.settings.rules import AccessName
from mtlsgw.settings.templates import PLACEHOLDER, references
from mtlsgw.settings.units import MIB, Duration, Section, Size

TypeName = Literal[
    "string", "integer", "number", "boolean", "array", "object", "str", "int", "float", "bool"
]
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_SCALARS = {"string": str, "integer": int, "number": float, "boolean": bool}
_COLLECTIONS = {"array": list, "object": dict}

Method = Literal["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"]
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
JSON, FORM = "application/json", "application/x-www-form-urlencoded"

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HOST = re.compile(r"([a-z0-9_-]{1,63}(\.|$))+|[0-9a-f.]*:[0-9a-f:.]+")
_FRAMING = {"connection", "content-length", "te", "transfer-encoding", "upgrade"}
_METHOD_OVERRIDES = {"x-http-method", "x-http-method-override", "x-method-override"}
# These take no placeholder: its value could choose the host, the path, or how the body is read.
_FIXED_HEADERS = {"content-type", "forwarded", "host", "x-forwarded-host", "x-forwarded-prefix"}
_FIXED_HEADERS |= {"x-original-url", "x-rewrite-url"}


class Parameter(Section, frozen=True):
    """One parameter of a bridged tool."""

    type: TypeName = "string"
    description: str = ""
    required: bool = True
    # Single values stay text until the type is known, so a string's `1.10` keeps its zero.
    default: str | list[Any] | dict[str, Any] | None = None
    enum: tuple[str, ...] | None = None
    items: TypeName | None = None
    slashes: Literal["refuse", "keep", "escape"] = "refuse"  # For a / in a URL's path.
    quoting: Quoting = "auto"  # For a value within a query or other text.

    def __post_init__(self) -> None:
        schema = self.schema()
        if self.enum == ():
            raise ValueError("enum is empty, so no value would do; list some, or remove it")
        if self.enum and "default" in schema and schema["default"] not in schema["enum"]:
            raise ValueError(f"the default {self.default!r} is not in enum")
        if self.items and self.kind != "array":
            raise ValueError("items is for a parameter of type array")
        if "{{" in str(self.default):
            raise ValueError("a default is a plain value, and cannot hold {{")

    @property
    def kind(self) -> str:
        """Its type, as JSON Schema spells it."""
        return _ALIASES.get(self.type, self.type)

    @property
    def needed(self) -> bool:
        """Whether a caller must give it: it is required, and has no default."""
        return self.required and self.default is None

    def typed(self, written: Any) -> Any:
        """Convert a value from the file to this parameter's type. Raises ValueError."""
        if self.kind in _SCALARS and isinstance(written, str):
            return read_scalar(written, _SCALARS[self.kind], Path())
        if isinstance(written, _COLLECTIONS.get(self.kind, ())):
            return written
        raise ValueError(f"{written!r} is not of type {self.kind}")

    def schema(self) -> dict[str, Any]:
        schema: dict[str, Any] = {"type": self.kind}
        if self.description:
            schema["description"] = self.description.strip()
        if self.default is not None:
            schema["default"] = self.typed(self.default)
        if self.enum:
            schema["enum"] = [self.typed(choice) for choice in self.enum]
        if self.kind == "array":  # Some models' APIs refuse an array that has no `items`.
            schema["items"] = {"type": _ALIASES.get(self.items, self.items)} if self.items else {}
        return schema


class Endpoint(Section, frozen=True):
    """One entry under `http_bridge`: the HTTP request that a tool makes."""

    tool_name: str
    url: str
    method: Method = "GET"
    headers: dict[str, str] = {}  # noqa: RUF012
    query_params: dict[str, str] = {}  # noqa: RUF012  # From a parameter to its key in the query.
    body_template: dict[str, Any] | list[Any] | str | None = None
    response_path: str | None = None

    def __post_init__(self) -> None:
        self._check_url()
        for name, value in self.headers.items():
            _check_header(name, value)
        if self.body_template is not None:
            self._check_body()

    @property
    def parts(self) -> SplitResult:
        return urlsplit(self.url.strip())

    @property
    def port(self) -> int:
        return self.parts.port or {"http": 80, "https": 443}[self.parts.scheme]

    @property
    def media_type(self) -> str:
        types = (value for name, value in self.headers.items() if name.lower() == "content-type")
        return next(types, JSON).partition(";")[0].strip().lower()

    def references(self) -> set[tuple[str, str]]:
        """Each placeholder's source and name. A parameter appears as (parameter, "")."""
        texts = [self.url, *self.headers.values(), *strings(self.body_template)]
        found = {pair for text in texts for pair in references(text)}
        return found | {(name, "") for name in self.query_params}

    def _check_url(self) -> None:
        parts = self.parts
        _check_origin(parts)
        if re.search(r"[\s#\\\x00-\x1f\x7f]", PLACEHOLDER.sub("", self.url.strip())):
            raise ValueError("url holds a space, # or \\; write them as %20, %23 and %5C")
        if re.search(r"%(?![0-9A-Fa-f]{2})", self.url):  # A value after it would be decoded.
            raise ValueError("url holds a lone %; write it as %25")
        if {".", ".."} & set(parts.path.split("/")):
            raise ValueError("url has a segment of dots; write the path that it leads to")
        _check_braces("url", self.url)
        if any(references(pair.partition("=")[0]) for pair in parts.query.split("&")):
            raise ValueError("url has a placeholder as a key of its query; write key={{name}}")

    def _check_body(self) -> None:
        body = self.body_template
        if self.media_type == FORM and not isinstance(body, dict):
            raise ValueError("the body_template of a form is keys with values")
        if self.media_type != FORM and not self.media_type.endswith(("/json", "+json")):
            raise ValueError(f"a body is sent as {JSON} or {FORM}, not as {self.media_type}")
        if isinstance(body, str) and not PLACEHOLDER.fullmatch(body):
            raise ValueError("write body_template as YAML keys with values, not as one text")
        if any(map(references, keys(body))):
            raise ValueError("body_template has a placeholder as a key; only values take them")
        for text in strings(body):
            _check_braces("body_template", text)


class ExposedTool(Section, frozen=True):
    """One entry under `exposes`: a tool as clients see it."""

    name: str
    description: str = ""
    access: AccessName | None = None
    parameters: dict[str, Parameter] = {}  # noqa: RUF012
    returns: Any | None = None  # Not used.

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):
            raise ValueError(
                f"a tool's name is 1 to 64 of A-Z, a-z, 0-9, _ and -, not {self.name!r}"
            )

    def defaults(self) -> dict[str, Any]:
        given = {name: each for name, each in self.parameters.items() if each.default is not None}
        return {name: each.typed(each.default) for name, each in given.items()}

    def input_schema(self) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": {name: each.schema() for name, each in self.parameters.items()},
            "required": [name for name, each in self.parameters.items() if each.needed],
            "additionalProperties": False,
        }


class EscalationRule(Section, frozen=True):
    """One entry under `escalation_rules`: calls to hold for approval."""

    name: str
    reason: str = ""
    tool: str | None = None
    access: AccessName | None = None
    param_gt: dict[str, float] = {}  # noqa: RUF012
    param_eq: dict[str, str] = {}  # noqa: RUF012
    param_contains: dict[str, str] = {}  # noqa: RUF012

    @property
    def tested(self) -> list[str]:
        """The parameters that it tests. With none, it holds every call to its tools."""
        return [*self.param_gt, *self.param_eq, *self.param_contains]


class RuntimeSection(Section, frozen=True):
    """`runtime`: the limits of a call, and the trust tier, which limits the HTTP methods."""

    trust_tier: Literal[1, 2, 3, 4] = 2
    max_execution_time: Duration = Duration(30)
    max_reply_size: Size = Size(8 * MIB)
    sandbox: Literal["none", "docker", "gvisor"] | None = None
    env: Any | None = None  # Not used.

    def __post_init__(self) -> None:
        if self.sandbox not in (None, "none"):
            raise ValueError(
                f"`sandbox: {self.sandbox}` cannot be honoured; remove it, and the gateway"
                " confines the bridge with Landlock"
            )
        if not self.max_execution_time or not self.max_reply_size:
            raise ValueError("max_execution_time and max_reply_size must be above zero")


class ToolRoute(NamedTuple):
    """A tool that is served, and the request that it makes."""

    tool: ExposedTool
    endpoint: Endpoint

    @property
    def access(self) -> tuple[AccessName, ...]:
        """The access classes: as the file gives them, or else as the HTTP method implies."""
        if self.tool.access:
            return (self.tool.access,)
        if self.endpoint.method == "DELETE":
            return ("write", "destructive")
        return ("read",) if self.endpoint.method in SAFE_METHODS else ("write",)


class Agent(Section, frozen=True):
    """`agent`: all that a bridge file describes."""

    name: str
    version: str = "1.0.0"
    description: str = ""
    exposes: tuple[ExposedTool, ...] = ()
    http_bridge: tuple[Endpoint, ...] = ()
    runtime: RuntimeSection = RuntimeSection()
    escalation_rules: tuple[EscalationRule, ...] = ()
    # Not used.
    model: Any | None = None
    consumes: Any | None = None
    triggers: Any | None = None

    def routes(self) -> Iterator[ToolRoute]:
        """The tools that are served: those under `exposes` that have an endpoint."""
        endpoints = {endpoint.tool_name: endpoint for endpoint in self.http_bridge}
        return (
            ToolRoute(tool, endpoints[tool.name]) for tool in self.exposes if tool.name in endpoints
        )

    def ports(self) -> tuple[int, ...]:
        return tuple(sorted({endpoint.port for endpoint in self.http_bridge}))

    def external_values(self) -> list[tuple[str, str]]:
        """The placeholders that are not parameters, such as ("secret", "token")."""
        return sorted({pair for each in self.http_bridge for pair in each.references() if pair[1]})


class BridgeFile(Section, frozen=True):
    """The top level of a bridge file."""

    agent: Agent


def _check_origin(parts: SplitResult) -> None:
    if "@" in parts.netloc:
        raise ValueError("url holds a user name; send it as a secret in the Authorization header")
    if "{" in parts.netloc or parts.geturl().startswith("{"):
        raise ValueError("url has a placeholder in its host or port; write them out")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("url must start with http:// or https:// and a host")
    if not _HOST.fullmatch(parts.hostname):
        raise ValueError(f"the host {parts.hostname!r} is neither a name in ASCII nor an address")


def _check_header(name: str, value: str) -> None:
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a header")
    if name.lower() in _FRAMING:
        raise ValueError(f"the header {name} is set by the bridge; remove it")
    if name.lower() in _METHOD_OVERRIDES:
        raise ValueError(f"the header {name} would get around the trust tier; use `method`")
    if name.lower() in _FIXED_HEADERS and references(value):
        raise ValueError(f"the header {name} cannot take a placeholder; write its value out")
    if not value.strip().isprintable():
        raise ValueError(f"the header {name} holds a line break or a control character")
    _check_braces(f"the header {name}", value)


def _check_braces(where: str, text: str) -> None:
    if "{{" in PLACEHOLDER.sub("", text):
        raise ValueError(f"{where} has a broken placeholder; write {{{{name}}}}")
