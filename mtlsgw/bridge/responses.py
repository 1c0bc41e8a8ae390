"""Sending a request to the API, and turning its reply into a tool's result.

An exchange is limited in time and size. Redirects are followed only within the origin, and a write
is never sent twice. If a failed write may have taken effect, the error says so.
"""

import base64
import ssl
from collections.abc import Iterable
from contextlib import aclosing
from typing import NamedTuple

import httpx2
import msgspec
import trio
from mcp.types import CallToolResult, ImageContent, TextContent

from mtlsgw.bridge.model import SAFE_METHODS, RuntimeSection
from mtlsgw.bridge.requests import CallFailed
from mtlsgw.secrets.scrub import Scrubber
from mtlsgw.secrets.values import MIN_LENGTH

MAX_REDIRECTS = 5
MAX_CONNECTIONS = 64
# Below the 5 s after which many servers close theirs, so no request meets a closing connection.
IDLE_SECONDS = 2
OUTCOME_UNKNOWN = "The request may have taken effect; check before you repeat it."

MAX_ERROR_LENGTH = 4000
IMAGES = ("image/gif", "image/jpeg", "image/png", "image/webp")
SHOWN_HEADERS = ("allow", "content-length", "content-type", "etag", "last-modified", "retry-after")

# Raw parts keep every number exactly as the API wrote it.
_branch = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode


class ApiResponse(NamedTuple):
    """The API's last response, with its whole body."""

    response: httpx2.Response
    body: bytes
    outcome_unknown: bool  # If the status is an error, a write may still have taken effect.


def open_transport() -> httpx2.AsyncHTTPTransport:
    """A bare transport. A client would add proxies, and one cookie jar shared by all callers."""
    limits = httpx2.Limits(max_connections=MAX_CONNECTIONS, keepalive_expiry=IDLE_SECONDS)
    return httpx2.AsyncHTTPTransport(verify=ssl.create_default_context(), limits=limits)


async def exchange(
    transport: httpx2.AsyncHTTPTransport, request: httpx2.Request, runtime: RuntimeSection
) -> ApiResponse:
    """Send a request and read the reply, whatever its status. Raises CallFailed if none comes."""
    try:
        with trio.fail_after(runtime.max_execution_time):
            return await _follow(transport, request, runtime.max_reply_size)
    except trio.TooSlowError:
        cause = f"The API did not answer within {runtime.max_execution_time:g} s."
    except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError):
        cause = "The API's reply broke off, or is not valid HTTP."
    except _Unreachable as error:
        raise CallFailed(f"The API cannot be reached, so nothing was sent: {error}") from None
    except CallFailed as error:
        cause = str(error)
    raise CallFailed(cause if request.method in SAFE_METHODS else f"{cause} {OUTCOME_UNKNOWN}")


class _Unreachable(Exception):
    """The first connection failed, so nothing was sent."""


async def _follow(
    transport: httpx2.AsyncHTTPTransport, request: httpx2.Request, limit: int
) -> ApiResponse:
    writes = request.method not in SAFE_METHODS
    for redirects in range(MAX_REDIRECTS + 1):
        try:
            response = await transport.handle_async_request(request)
        except httpx2.ConnectError as error:
            if redirects:
                raise
            raise _Unreachable(_connect_failure(error)) from None
        async with aclosing(response):
            if not response.has_redirect_location:
                outcome_unknown = writes and (response.is_server_error or redirects > 0)
                return ApiResponse(response, await _read(response, limit), outcome_unknown)
            request = _redirected(request, response)
    raise CallFailed(f"The API redirected more than {MAX_REDIRECTS} times.")


def _connect_failure(error: BaseException | None) -> str:
    """Describe a failure to connect, without the API's address, which callers must not see."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})."
    return "no connection could be made."


def _redirected(request: httpx2.Request, response: httpx2.Response) -> httpx2.Request:
    """The request that follows a redirect. After a write, only a 303 is followed, as a GET."""
    old, url = request.url, request.url.join(response.headers["location"])
    if (url.scheme, url.host, url.port, url.userinfo) != (old.scheme, old.host, old.port, b""):
        raise CallFailed("The API redirected to another origin, which the bridge does not follow.")
    if request.method in SAFE_METHODS:
        return httpx2.Request(request.method, url, headers=request.headers, content=request.content)
    if response.status_code != httpx2.codes.SEE_OTHER:
        raise CallFailed(f"The API redirected a {request.method}, which is never sent twice.")
    headers = [pair for pair in request.headers.raw if not pair[0].lower().startswith(b"content-")]
    return httpx2.Request("GET", url, headers=headers)


async def _read(response: httpx2.Response, limit: int) -> bytes:
    body = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:  # Decompressed, a MiB at a time.
        async for chunk in chunks:
            body += chunk
            if len(body) > limit:
                raise CallFailed(f"The API's reply is larger than {limit} bytes; ask for less.")
    return bytes(body)


# From the reply to a tool's result


class ResultBuilder:
    """Turns replies and failures into tool results, with secrets removed from their text."""

    def __init__(self, secrets: Iterable[str]) -> None:
        # Of `Bearer abc`, `abc` alone is the secret too.
        parts = {part for secret in secrets for part in (secret, secret.rpartition(" ")[2])}
        self._scrub = Scrubber(part for part in parts if len(part) >= MIN_LENGTH)

    def result(self, reply: ApiResponse, path: str | None) -> CallToolResult:
        """The result for a reply. `path` is the endpoint's response_path."""
        response = reply.response
        kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not response.is_success:
            # Remove secrets before truncating, or the cut could leave half of one.
            text = self._hide(_text(reply))[:MAX_ERROR_LENGTH].strip()
            parts = (_status(reply), OUTCOME_UNKNOWN if reply.outcome_unknown else "", text)
            return self.failure("\n\n".join(filter(None, parts)))
        if kind in IMAGES and reply.body and not path:
            data = base64.b64encode(reply.body).decode()
            return CallToolResult(content=[ImageContent(data=data, mime_type=kind)])
        text = _select(_text(reply), path) if path and reply.body else _text(reply)
        return CallToolResult(content=[TextContent(text=self._hide(text or _status(reply)))])

    def failure(self, message: str) -> CallToolResult:
        return CallToolResult(content=[TextContent(text=self._hide(message))], is_error=True)

    def _hide(self, text: str) -> str:
        return self._scrub(text.encode(errors="replace")).decode()


def _status(reply: ApiResponse) -> str:
    response = reply.response
    shown = [name for name in SHOWN_HEADERS if name in response.headers]
    lines = [
        f"{name}: {response.headers[name]}"
        for name in shown
        if not reply.body or name == "retry-after"
    ]
    return "\n".join([f"HTTP {response.status_code} {response.reason_phrase}".strip(), *lines])


def _text(reply: ApiResponse) -> str:
    try:
        text = reply.body.decode(reply.response.encoding or "utf-8", "replace")
    except (LookupError, UnicodeError):  # Python has codecs that are not character sets.
        text = "\0"
    if "\0" in text:
        return f"[{len(reply.body)} bytes that are not text]"
    return text.removeprefix("\ufeff")


def _select(text: str, path: str) -> str:
    """The part of a JSON reply at a path such as `data.items.0`.

    If the path is missing, none of the reply is returned: the rest may be confidential.
    """
    node = text.encode(errors="replace")
    try:
        for key in path.split("."):
            branch = _branch(node)
            node = bytes(branch[key] if isinstance(branch, dict) else branch[int(key)])
        return msgspec.json.decode(node, type=str) if node.startswith(b'"') else node.decode()
    except (msgspec.DecodeError, LookupError, ValueError, RecursionError):
        return f"The request succeeded, but its reply has no {path}, and only that is passed on."
