"""A client for each family of MCP versions. Both have `request` and `notify`.

`ModernClient` (2026-07-28) has no session, and repeats parts of each request in HTTP headers.
`LegacyClient` (up to 2025-11-25) keeps a session, and replaces it if the gateway loses it.
"""

import base64
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

from mtlsgw.client.exchange import Deliver, GatewayReply, ignore, post, read_answer, require_answer
from mtlsgw.client.failures import Failure
from mtlsgw.client.http2 import HttpRequest
from mtlsgw.client.messages import Incoming, Outgoing
from mtlsgw.client.pool import ConnectionPool
from mtlsgw.client.target import MCP_PATH
from mtlsgw.protocol.client_side import NAME_PARAMETER, Mirrors, mirrored_arguments
from mtlsgw.protocol.messages import CAPABILITIES_KEY, MODERN, VERSION_KEY, member
from mtlsgw.protocol.refusals import HEADER_MISMATCH, Reason

VERSION_HEADER = "mcp-protocol-version"
SESSION_HEADER = "mcp-session-id"
HEADER_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
# A header value that needs no base64: printable ASCII, with no blank at either end.
PLAIN = re.compile(r"(?!=\?base64\?.*\?=$)(?:[!-~](?:[ -~]*[!-~])?)?")

CLOSE_SECONDS = 1
RESTORE_SECONDS = 5  # How long to keep retrying a subscription that is refused by a rate limit.
MIN_PAUSE_SECONDS = 0.01


def own_request(method: str, params: dict[str, Any]) -> Outgoing:
    """A modern request of the client's own. Each has its own stream, so the id is fixed."""
    meta = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}, **params.get("_meta", {})}
    return Outgoing.of(id=1, method=method, params={**params, "_meta": meta})


class ModernClient:
    """Sends modern requests, with the headers that must mirror their bodies."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._mirrors: dict[str, Mirrors] = {}  # By tool, as its latest definition asks.

    async def request(self, message: Outgoing, deliver: Deliver) -> Incoming:
        headers = self._headers(message)
        answer = await self._post(message, headers, deliver)
        if message.method == "tools/call" and member(answer.error, "code") == HEADER_MISMATCH:
            # The call did not run. Fetch the tool's schema, which says what headers it needs.
            await self.request(own_request("tools/list", {}), ignore)
            if (corrected := self._headers(message)) != headers:
                return await self._post(message, corrected, deliver)
        return answer

    async def notify(self, message: Outgoing) -> None:
        await post(self._pool, message, self._headers(message), ignore)

    async def _post(self, message: Outgoing, headers: dict[str, str], deliver: Deliver) -> Incoming:
        answer = require_answer(self._pool, await post(self._pool, message, headers, deliver))
        if message.method == "tools/list":
            self._learn(answer.part("result", "tools"))
        return answer

    def _learn(self, tools: Any) -> None:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(name := member(tool, "name"), str):
                mirrors = mirrored_arguments(tool.get("inputSchema"))
                self._mirrors[name] = [each for each in mirrors if HEADER_NAME.fullmatch(each[0])]

    def _headers(self, message: Outgoing) -> dict[str, str]:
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
    """A value as MCP writes it in a header: as it is, or else in base64."""
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if PLAIN.fullmatch(text):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


class LegacyClient:
    """Sends legacy requests in a session.

    If the gateway no longer knows the session, this repeats the handshake, restores the log level
    and the subscriptions, and sends the request again. The MCP client notices nothing.
    """

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._init_request: Outgoing | None = None  # The MCP client's `initialize`.
        # Empty until there is a session. Each session has a new dict, so `is` tells them apart.
        self._headers: dict[str, str] = {}
        self._to_restore: dict[str, Outgoing] = {}  # Requests for the log level and subscriptions.
        self._handshaking = trio.Lock()
        self.initialized = trio.Event()
        self.capabilities: object = None

    @property
    def subscribed(self) -> list[str]:
        return [uri for request in self._to_restore.values() if (uri := request.param("uri"))]

    async def request(self, message: Outgoing, deliver: Deliver) -> Incoming:
        if message.method == "initialize":
            async with self._handshaking:
                self._init_request, self._to_restore = message, {}
                answer, self._headers = await self._initialize(message)
                return answer
        headers = self._headers or await self._replace_session(self._headers)
        reply = await post(self._pool, message, headers, deliver)
        if SESSION_HEADER in headers and _session_is_lost(reply):
            reply = await post(self._pool, message, await self._replace_session(headers), deliver)
        answer = require_answer(self._pool, reply)
        if not answer.error:
            self._remember(message)
        return answer

    async def notify(self, message: Outgoing) -> None:
        """Send a notification or a response. It is not resent: a new session could not use it."""
        try:
            reply = await post(self._pool, message, self._headers, ignore)
        finally:
            if self._init_request and message.method == "notifications/initialized":
                self.initialized.set()
        if reply.answer and reply.answer.error and not _session_is_lost(reply):
            # Answer the server request with the error, or its call would wait until it times out.
            if message.is_response:
                instead = Outgoing.of(id=message.fields.get("id"), error=reply.answer.error)
                await post(self._pool, instead, self._headers, ignore)
            raise Failure.from_error(reply.answer.error)

    async def listen(self, opened: Callable[[], Awaitable[None]], deliver: Deliver) -> bool:
        """Read the GET stream to its end. Returns False if the gateway offers no such stream."""
        headers = self._headers or await self._replace_session(self._headers)
        request = HttpRequest(
            "GET", MCP_PATH, headers | {"accept": "text/event-stream"}, endless=True
        )
        async with self._pool.send(request) as stream:
            if stream.status == 200:
                # This may be another or a restarted gateway, which lacks the session's state.
                await self._restore(headers)
                await opened()
            await read_answer(stream, deliver)
        if stream.status == 404:
            await self._replace_session(headers)
        return stream.status != 405

    async def close(self) -> None:
        if SESSION_HEADER in self._headers:
            with trio.move_on_after(CLOSE_SECONDS), suppress(Failure):
                async with self._pool.send(HttpRequest("DELETE", MCP_PATH, self._headers)):
                    pass

    async def _replace_session(self, stale: dict[str, str]) -> dict[str, str]:
        """Start a new session in place of `stale`, unless another request has already done so."""
        async with self._handshaking:
            if self._init_request and self._headers is stale:
                answer, headers = await self._initialize(self._init_request)
                if answer.error:
                    raise Failure.from_error(answer.error)
                initialized = Outgoing.of(method="notifications/initialized")
                await post(self._pool, initialized, headers, ignore)
                await self._restore(headers)
                self._headers = headers
            return self._headers

    async def _initialize(self, init_request: Outgoing) -> tuple[Incoming, dict[str, str]]:
        reply = await post(self._pool, init_request, {}, ignore)
        answer, headers = require_answer(self._pool, reply), {}
        self.capabilities = answer.part("result", "capabilities")
        if isinstance(version := answer.part("result", "protocolVersion"), str):
            headers[VERSION_HEADER] = header_text(version)
            if SESSION_HEADER in reply.headers:
                headers[SESSION_HEADER] = reply.headers[SESSION_HEADER]
        return answer, headers

    def _remember(self, message: Outgoing) -> None:
        match message.method:
            case "logging/setLevel":
                self._to_restore["level"] = message
            case "resources/subscribe":
                self._to_restore[f"uri {message.param('uri')}"] = message
            case "resources/unsubscribe":
                self._to_restore.pop(f"uri {message.param('uri')}", None)

    async def _restore(self, headers: dict[str, str]) -> None:
        for request in list(self._to_restore.values()):
            again = Outgoing.of(**{**request.fields, "id": f"mtlsgw-{os.urandom(8).hex()}"})
            deadline = trio.current_time() + RESTORE_SECONDS
            while pause := _retry_after(await post(self._pool, again, headers, ignore)):
                if trio.current_time() + pause > deadline:
                    break
                await trio.sleep(pause)


def _retry_after(reply: GatewayReply) -> float:
    match reply.answer and reply.answer.error:
        case {"data": {"retryAfter": int(seconds) | float(seconds)}}:
            return max(seconds, MIN_PAUSE_SECONDS)
    return 0


def _session_is_lost(reply: GatewayReply) -> bool:
    reason = member(reply.answer and reply.answer.error, "data", "reason")
    return reply.status == 404 and reason in (None, Reason.UNKNOWN_SESSION)
