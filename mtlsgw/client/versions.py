"""MCP up to 2025-11-25: a session, which is made again unnoticed if the gateway loses it."""

import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import trio

from mtlsgw.client.exchange import Deliver, GatewayReply, ignore, post, read_answer, require_answer
from mtlsgw.client.failures import Failure
from mtlsgw.client.http2 import HttpRequest
from mtlsgw.client.messages import VERSION_HEADER, Incoming, Outgoing, Routing, header_text, member
from mtlsgw.client.pool import ConnectionPool
from mtlsgw.client.target import MCP_PATH
from mtlsgw.protocol.messages import CAPABILITIES_KEY, MODERN, VERSION_KEY
from mtlsgw.protocol.refusals import HEADER_MISMATCH, Reason

# MCP from 2026-07-28 on: every request stands alone.


def own_request(method: str, params: dict[str, Any]) -> Outgoing:
    """Each request has its own stream, so one id does for all."""
    meta = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}, **params.get("_meta", {})}
    return Outgoing.of(id=1, method=method, params={**params, "_meta": meta})


class ModernClient:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._routing = Routing()

    async def request(self, message: Outgoing, deliver: Deliver) -> Incoming:
        headers = self._routing.headers(message)
        answer = await self._post(message, headers, deliver)
        if message.method == "tools/call" and member(answer.error, "code") == HEADER_MISMATCH:
            # Refused before it ran, for want of headers that only the tool's schema names.
            await self.request(own_request("tools/list", {}), ignore)
            if (corrected := self._routing.headers(message)) != headers:
                return await self._post(message, corrected, deliver)
        return answer

    async def notify(self, message: Outgoing) -> None:
        await post(self._pool, message, self._routing.headers(message), ignore)

    async def _post(self, message: Outgoing, headers: dict[str, str], deliver: Deliver) -> Incoming:
        answer = require_answer(self._pool, await post(self._pool, message, headers, deliver))
        if message.method == "tools/list":
            self._routing.learn(answer.part("result", "tools"))
        return answer


# MCP up to 2025-11-25: a session, which is made again unnoticed if the gateway loses it.

SESSION_HEADER = "mcp-session-id"
GOODBYE_SECONDS = 1
WISH_PATIENCE_SECONDS = 5
SHORTEST_PAUSE_SECONDS = 0.01


class LegacyClient:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._hello: Outgoing | None = None
        self._headers: dict[str, str] = {}  # Empty until there is a session; new for each one.
        self._wishes: dict[str, Outgoing] = {}  # The log level and subscriptions, to ask for again.
        self._handshaking = trio.Lock()
        self.initialized = trio.Event()
        self.capabilities: object = None

    @property
    def subscribed(self) -> list[str]:
        return [uri for wish in self._wishes.values() if (uri := wish.param("uri"))]

    async def request(self, message: Outgoing, deliver: Deliver) -> Incoming:
        if message.method == "initialize":
            async with self._handshaking:
                self._hello, self._wishes = message, {}
                answer, self._headers = await self._initialize(message)
                return answer
        headers = self._headers or await self._replace(self._headers)
        reply = await post(self._pool, message, headers, deliver)
        if SESSION_HEADER in headers and _session_is_lost(reply):
            reply = await post(self._pool, message, await self._replace(headers), deliver)
        answer = require_answer(self._pool, reply)
        if not answer.error:
            self._remember(message)
        return answer

    async def notify(self, message: Outgoing) -> None:
        """A notification or a response. It would mean nothing to a later session."""
        try:
            reply = await post(self._pool, message, self._headers, ignore)
        finally:
            if self._hello and message.method == "notifications/initialized":
                self.initialized.set()
        if reply.answer and reply.answer.error and not _session_is_lost(reply):
            if message.is_response:  # Or the question's call would wait out its deadline.
                instead = Outgoing.of(id=message.fields.get("id"), error=reply.answer.error)
                await post(self._pool, instead, self._headers, ignore)
            raise Failure.from_error(reply.answer.error)

    async def listen(self, opened: Callable[[], Awaitable[None]], deliver: Deliver) -> bool:
        """Follow the GET stream to its end. False if the gateway has no such stream."""
        headers = self._headers or await self._replace(self._headers)
        request = HttpRequest(
            "GET", MCP_PATH, headers | {"accept": "text/event-stream"}, endless=True
        )
        async with self._pool.send(request) as stream:
            if stream.status == 200:
                # This may be another gateway, or a restarted one, that accepts the same session.
                await self._repeat_wishes(headers)
                await opened()
            await read_answer(stream, deliver)
        if stream.status == 404:
            await self._replace(headers)
        return stream.status != 405

    async def close(self) -> None:
        if SESSION_HEADER in self._headers:
            with trio.move_on_after(GOODBYE_SECONDS), suppress(Failure):
                async with self._pool.send(HttpRequest("DELETE", MCP_PATH, self._headers)):
                    pass

    async def _replace(self, stale: dict[str, str]) -> dict[str, str]:
        """Of the requests that find a session gone, the first makes the next one."""
        async with self._handshaking:
            if self._hello and self._headers is stale:
                self._headers = await self._handshake(self._hello)
            return self._headers

    async def _handshake(self, hello: Outgoing) -> dict[str, str]:
        answer, headers = await self._initialize(hello)
        if answer.error:
            raise Failure.from_error(answer.error)
        await post(self._pool, Outgoing.of(method="notifications/initialized"), headers, ignore)
        await self._repeat_wishes(headers)
        return headers

    async def _initialize(self, hello: Outgoing) -> tuple[Incoming, dict[str, str]]:
        reply = await post(self._pool, hello, {}, ignore)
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
                self._wishes["level"] = message
            case "resources/subscribe":
                self._wishes[f"uri {message.param('uri')}"] = message
            case "resources/unsubscribe":
                self._wishes.pop(f"uri {message.param('uri')}", None)

    async def _repeat_wishes(self, headers: dict[str, str]) -> None:
        for wish in list(self._wishes.values()):
            again = Outgoing.of(**{**wish.fields, "id": f"mtlsgw-{os.urandom(8).hex()}"})
            give_up = trio.current_time() + WISH_PATIENCE_SECONDS
            while pause := _retry_after(await post(self._pool, again, headers, ignore)):
                if trio.current_time() + pause > give_up:
                    break
                await trio.sleep(pause)


def _retry_after(reply: GatewayReply) -> float:
    match reply.answer and reply.answer.error:
        case {"data": {"retryAfter": int(seconds) | float(seconds)}}:
            return max(seconds, SHORTEST_PAUSE_SECONDS)
    return 0


def _session_is_lost(reply: GatewayReply) -> bool:
    reason = member(reply.answer and reply.answer.error, "data", "reason")
    return reply.status == 404 and reason in (None, Reason.UNKNOWN_SESSION)
