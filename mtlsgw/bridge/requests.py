"""Building the HTTP request for a call from its arguments.

Each value is escaped for its place (path, query, header or body) or else refused, so that it cannot
change anything around it. Within other text it first passes `quoting`, since the API may parse that
text as a query. Values are filled in once, and never read as templates.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

import httpx2
import msgspec

from mtlsgw.bridge.backend import variable
from mtlsgw.bridge.model import FORM, JSON, ToolRoute
from mtlsgw.bridge.quoting import Quoting, as_text, embedded
from mtlsgw.settings.templates import PLACEHOLDER, SECRET_SOURCES, references

MAX_URL_LENGTH = 16_384
MAX_HEADER_LENGTH = 65_536
SEGMENT_END = "\0"  # Neither a URL in a bridge file nor an escaped value can hold it.
DEFAULT_HEADERS = {
    "Accept": f"{JSON}, */*;q=0.8",
    "Accept-Encoding": "gzip",
    "User-Agent": "mtlsgw-bridge",
}

Escape = Callable[[str, str, str], str]  # Of a value, with its placeholder's source and name.


class CallFailed(Exception):
    """A call failed. The caller sees the message, so it holds no URL, header value or secret."""


class RequestBuilder:
    """Builds one request. `request` raises CallFailed for a value that is unsafe or missing.

    `arguments` must fit the tool's schema and include its defaults. An absent one counts as None.
    """

    def __init__(
        self, route: ToolRoute, arguments: Mapping[str, Any], environment: Mapping[str, str]
    ) -> None:
        self._endpoint, self._parameters = route.endpoint, route.tool.parameters
        self._arguments, self._environment = arguments, environment

    def request(self) -> httpx2.Request:
        endpoint, headers = self._endpoint, httpx2.Headers(DEFAULT_HEADERS, encoding="utf-8")
        body = None if endpoint.body_template is None else self._body()
        if body is not None:
            headers["Content-Type"] = JSON
        for name, value in self._headers():
            headers[name] = value
        return httpx2.Request(endpoint.method, self._url(), headers=headers, content=body)

    def _value(self, source: str, name: str) -> Any:
        """A placeholder's value: the argument `source`, or else a value from the environment."""
        if not name:
            value = self._arguments.get(source)
            if isinstance(value, float) and self._parameters[source].kind == "integer":
                return int(value)  # JSON Schema takes 1.0 for an integer; an API may not.
            return value
        if not (found := self._environment.get(variable(source, name))):
            raise CallFailed(f"Nothing was sent, since the bridge lacks its {source} {name}.")
        return found

    def _fill(self, text: str, escape: Escape, read: Callable[[str], str] = str) -> str:
        """Fill in a text. `read` decodes the template's own parts, as the API will."""

        def filled(place: re.Match[str]) -> str:
            source, name = place[1], place[2] or ""
            before, after = read(text[: place.start()]), read(text[place.end() :])
            try:
                value = embedded(self._value(source, name), before, after, self._quoting(place))
            except ValueError as error:
                raise CallFailed(f"{name or source} {error}") from None
            return escape(value, source, name)

        return PLACEHOLDER.sub(filled, text)

    def _quoting(self, place: re.Match[str]) -> Quoting:
        if not place[2]:
            parameter = self._parameters[place[1]]
            # The operator wrote each of an enum's values, perhaps as a part of the query.
            is_own = parameter.enum and parameter.quoting == "auto"
            return "keep" if is_own else parameter.quoting
        return "keep" if place[1] == "secret" else "auto"

    def _typed(self, text: str) -> Any:
        """Fill in a text. If it is exactly one placeholder, the value keeps its JSON type."""
        if alone := PLACEHOLDER.fullmatch(text):
            return self._value(alone[1], alone[2] or "")
        return self._fill(text, lambda value, *_: value)

    def _url(self) -> httpx2.URL:
        parts = self._endpoint.parts
        path = "/".join(self._segments(parts.path))
        query = "&".join(self._query())
        if len(path) + len(query) > MAX_URL_LENGTH:
            raise CallFailed(f"The arguments make a URL of more than {MAX_URL_LENGTH} characters.")
        try:
            return httpx2.URL(parts._replace(path=path, query=query).geturl())
        except (httpx2.InvalidURL, UnicodeError):
            raise CallFailed("Nothing was sent: the URL in the bridge file is not valid.") from None

    def _segments(self, path: str) -> Iterator[str]:
        """A quoted string can span segments, so the path is filled in whole, and then split."""
        filled = self._fill(path.replace("/", SEGMENT_END), self._in_path, _read_path)
        for text, segment in zip(path.split("/"), filled.split(SEGMENT_END), strict=True):
            if names := [name or source for source, name in references(text)]:
                check_segments(segment, " or ".join(names))
            yield segment

    def _in_path(self, value: str, source: str, name: str) -> str:
        outside = "escape" if source in SECRET_SOURCES else "refuse"
        slashes = outside if name else self._parameters[source].slashes
        return for_path(value, name or source, slashes)

    def _query(self) -> Iterator[str]:
        for pair in filter(None, self._endpoint.parts.query.split("&")):
            key, equals, text = pair.partition("=")
            if PLACEHOLDER.fullmatch(text):
                yield from _pairs(key, self._typed(text))
            else:
                yield key + equals + self._fill(text, lambda v, *_: for_query(v), unquote_plus)
        for name, key in self._endpoint.query_params.items():
            yield from _pairs(for_query(key), self._value(name, ""))

    def _headers(self) -> Iterator[tuple[str, str]]:
        for name, text in self._endpoint.headers.items():
            alone = PLACEHOLDER.fullmatch(text.strip())
            if alone and self._typed(alone[0]) is None:
                continue
            value = self._header(text, bool(alone)).strip()
            if len(value) > MAX_HEADER_LENGTH:
                raise CallFailed(f"The header {name} would be over {MAX_HEADER_LENGTH} characters.")
            yield name, value

    def _header(self, text: str, alone: bool) -> str:
        def escaped(value: str, source: str, name: str) -> str:
            # The operator's own secret may be a list, such as of cookies.
            whole = alone or (source == "secret" and bool(name))
            return for_header(value, name or source, whole)

        return self._fill(text.strip(), escaped)

    def _body(self) -> bytes | None:
        body = self._json(self._endpoint.body_template)
        if self._endpoint.media_type == FORM:
            pairs = (pair for key, value in body.items() for pair in _pairs(for_query(key), value))
            return "&".join(pairs).encode()
        return None if body is None else msgspec.json.encode(body)

    def _json(self, template: Any) -> Any:
        if isinstance(template, dict):
            return {key: self._json(item) for key, item in template.items() if self._has(item)}
        if isinstance(template, list):
            return [self._json(item) for item in template if self._has(item)]
        return self._typed(template) if isinstance(template, str) else template

    def _has(self, template: Any) -> bool:
        """False if the template is just an absent argument, whose key or item is left out."""
        alone = isinstance(template, str) and PLACEHOLDER.fullmatch(template)
        return not alone or self._typed(template) is not None


def _read_path(part: str) -> str:
    return unquote(part.replace(SEGMENT_END, "/"))


def _pairs(key: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [f"{key}={for_query(item)}" for item in items]


# Escaping a value for its place


def for_query(value: Any) -> str:
    return quote(as_text(value), safe="")


def for_path(value: Any, name: str, slashes: str) -> str:
    # Many servers decode a path before they route it, and behind a proxy it is decoded twice.
    decoded = unquote(unquote(as_text(value)))
    if re.search(r"[\\\x00-\x1f\x7f]", decoded):
        raise CallFailed(f"{name} is part of a path, and cannot hold \\ or a control character.")
    if "/" in decoded and slashes == "refuse":
        raise CallFailed(f"{name} is one segment of a path, and cannot hold a /.")
    return quote(as_text(value), safe="/" if slashes == "keep" else "")


def check_segments(filled: str, names: str) -> None:
    """Refuse a filled-in path segment that is empty, or only dots and spaces.

    Servers drop or resolve such segments, so the request would reach another path. Some also ignore
    what follows a `;`, so that part does not count.
    """
    for segment in unquote(unquote(unquote(filled))).split("/"):
        if not segment.partition(";")[0].strip(". "):
            raise CallFailed(f"{names} is part of a path, where nothing may be empty, . or ..")


def for_header(value: Any, name: str, alone: bool) -> str:
    """A value for a header. Unless it is `alone` there, it cannot hold a header's separators."""
    text = as_text(value)
    if not text.isprintable() or text != text.strip():
        raise CallFailed(f"{name} goes in a header, so it is one line with no space at its ends.")
    if not alone and re.search(r'[",;\\]', text):
        raise CallFailed(f'{name} is part of a header, and cannot hold ", \\, a comma or a ;.')
    return text
