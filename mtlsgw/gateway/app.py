"""The ASGI app: who is calling, then which era's message it is."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from msgspec import UNSET, Raw

from mtlsgw.gateway import path
from mtlsgw.gateway.admission import Admission
from mtlsgw.gateway.exchange import MCP_PATHS, Exchange, HungUp, Receive, RefusalPage, Scope, Send
from mtlsgw.gateway.job import Job
from mtlsgw.gateway.legacy import LegacyHandler
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.gateway.streams import END
from mtlsgw.identity.resource import METADATA_PATHS, UnknownKey
from mtlsgw.protocol import client_side
from mtlsgw.protocol.messages import Message, Reserve, parse_body, response, subject_of
from mtlsgw.protocol.refusals import Reason, Refused

log = logging.getLogger(__name__)

PATROL_SECONDS = 0.25
LARGE_BODY = 2**18  # Bytes. A dense one this long takes tens of milliseconds to parse.
GLANCE_BYTES, GLANCE_SECONDS = 2**16, 1


class App:
    def __init__(
        self, runtime: Runtime, admin: Callable[[Exchange], Awaitable[None]], page: RefusalPage
    ) -> None:
        self._runtime = runtime
        self._admin = admin
        self._refusal_page = page
        self._legacy = LegacyHandler(runtime)
        self._open: set[Exchange] = set()
        self._admission = Admission(runtime)
        self.door, self.token_door = self._admission.door, self._admission.token_door

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._refusal_page)
        try:
            if await self._admit(exchange):
                await self._serve(exchange)
        except Refused as refusal:
            # These would keep the parsed request alive for as long as the client does not read.
            refusal.__traceback__ = refusal.__context__ = None
            self._runtime.record_refusal(exchange.entry(), refusal)
            if not exchange.answered:
                await exchange.refuse(refusal)
        except HungUp:
            pass
        except Exception:
            log.exception("a request failed inside the gateway")
            if not exchange.answered:
                await exchange.refuse(Refused(Reason.INTERNAL_ERROR, "The gateway failed."))
        finally:
            if exchange.held:
                exchange.account.release(exchange.held)

    async def _admit(self, exchange: Exchange) -> bool:
        """False if the request has had its answer."""
        try:
            exchange.headers = client_side.fold(exchange.scope["headers"])
            await self._runtime.snapshot.trust.refresh()
            if exchange.scope["path"] in METADATA_PATHS:
                await self._admission.describe(exchange)
                return False
            try:
                exchange.caller = self._admission.check(exchange)
            except UnknownKey:
                exchange.caller = await self._admission.check_with_new_keys(exchange)
        except Refused as refusal:
            await self._glance(exchange)
            await self._admission.turn_away(exchange, refusal)
            return False
        return True

    async def _glance(self, exchange: Exchange) -> None:
        """Learn what a refused identity was asking for, for the audit log and the reply's id."""
        if not hasattr(exchange, "headers") or (exchange.peer.token_port and not exchange.claimant):
            return  # Nothing is buffered for a stranger.
        with suppress(Refused, HungUp), trio.move_on_after(GLANCE_SECONDS):
            self._parse(exchange, await exchange.read_body(GLANCE_BYTES, counted=False))

    async def _serve(self, exchange: Exchange) -> None:
        account = exchange.account = self._runtime.accounts.of(exchange.caller.name)
        account.in_flight += 1
        self._open.add(exchange)
        try:
            with exchange.life:
                mcp = exchange.scope["path"] in MCP_PATHS
                return await (self._mcp(exchange) if mcp else self._admin(exchange))
        finally:
            self._open.discard(exchange)
            account.in_flight -= 1
        if exchange.interruption:
            raise exchange.interruption
        if not exchange.answered:
            await exchange.end_unanswered()

    async def _mcp(self, exchange: Exchange) -> None:
        sent, settings = exchange.headers, self._runtime.settings
        if b"origin" in sent and sent[b"origin"].decode("latin-1") not in settings.origins:
            raise Refused(Reason.ORIGIN_NOT_ALLOWED, "This web origin is not in `origins`.")
        if exchange.scope["method"] != "POST":
            return await self._session_request(exchange)
        exchange.require_json()
        body = await exchange.read_body(settings.limits.request_size)
        if len(body) > LARGE_BODY:
            await exchange.await_turn()
        if exchange.waited:  # The certificate may have been revoked while the body arrived.
            await self._runtime.require_valid(exchange.caller)
        message = self._parse(exchange, body, exchange.reserve)
        if not isinstance(message, Message):
            await self._legacy.batch(exchange, message)
        elif client_side.is_legacy(sent, message):
            await self._legacy.post(exchange, message)
        else:
            await self._modern(exchange, message)

    def _parse(
        self, exchange: Exchange, body: bytes, reserve: Reserve | None = None
    ) -> Message | list[Raw]:
        message = parse_body(body, self._runtime.settings.limits.nesting, reserve)
        if isinstance(message, Message) and message.method is not None:
            exchange.request_id = None if message.id is UNSET else message.id
            exchange.method = message.method
            exchange.subject = subject_of(message.method, message.params or {})
        return message

    async def _modern(self, exchange: Exchange, message: Message) -> None:
        if message.id is UNSET or message.method is None:
            if not (message.method or "").startswith("notifications/"):
                raise Refused(Reason.BAD_REQUEST, "A request needs an id and a method.")
            return await exchange.answer(202, None)
        params = message.params or {}
        request = client_side.from_modern(message.id, message.method, params, exchange.headers)
        exchange.end_on_hangup()
        reply = await path.take(Job(self._runtime, exchange, request))
        await exchange.answer(
            client_side.for_modern(request.method, reply), response(request.id, reply)
        )

    async def _session_request(self, exchange: Exchange) -> None:
        method = exchange.scope["method"]
        legacy = client_side.has_legacy_header(exchange.headers)
        session = self._legacy.sessions.of(exchange) if legacy else None
        if session and method == "GET":
            await self._legacy.stream(exchange, session)
        elif session and method == "DELETE":
            self._legacy.sessions.end(exchange.caller, session)
            await exchange.answer(200, None)
        else:
            raise Refused(Reason.WRONG_HTTP_METHOD, "POST MCP messages here.")

    async def patrol(self) -> None:
        """End whatever is still open for a certificate or token that has lost its standing."""
        while True:
            await trio.sleep(PATROL_SECONDS)
            with suppress(Refused):  # The store is away. Before long, `check` refuses for that.
                await self._runtime.snapshot.trust.refresh()
            for exchange in self._open:
                try:
                    self._admission.check(exchange)
                except Refused as refusal:
                    exchange.interrupt(refusal)
            self._admission.tidy()
            self._runtime.accounts.tidy(self._runtime.stands)
            self._legacy.sessions.tidy()

    def end_streams(self) -> None:
        """Streams never finish by themselves, so a stop ends them and waits only for calls."""
        self._runtime.stopping = True
        for group in self._runtime.supervisor.listeners.values():
            for listener in group:
                listener.put(END)
