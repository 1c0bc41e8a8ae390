"""The ASGI app: it authenticates each HTTP request, and hands it to its route's handler.

An MCP request becomes a `Request` and goes to the pipeline. The few MCP messages that do not are
answered by the gateway itself, and start nothing at a backend: see `legacy` and `_modern`. `routes`
says who may use each route.
"""

import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import trio
from msgspec import UNSET

from mtlsgw.gateway import routes
from mtlsgw.gateway.authentication import Authenticator
from mtlsgw.gateway.context import RequestContext
from mtlsgw.gateway.http import HttpExchange, HungUp, Receive, RefusalPage, Scope, Send
from mtlsgw.gateway.legacy import LegacyHandler
from mtlsgw.gateway.pipeline import Pipeline
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.gateway.tokens import step_up
from mtlsgw.protocol import client_side
from mtlsgw.protocol.messages import Message, outline, response
from mtlsgw.protocol.refusals import Reason, Refused

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.25
PEEK_BYTES, PEEK_SECONDS = 2**16, 1


class App:
    """Serves the mutual-TLS port and the token port."""

    def __init__(
        self,
        runtime: Runtime,
        admin: Callable[[HttpExchange], Coroutine[Any, Any, None]],
        page: RefusalPage,
    ) -> None:
        self._runtime, self._admin, self._error_page = runtime, admin, page
        self.authenticator = Authenticator(runtime)
        self._pipeline = Pipeline(
            runtime.supervisor,
            runtime.controls,
            runtime.observer,
            runtime.sealer,
            lambda context, refusal: step_up(context, refusal, runtime.snapshot.trust.tokens),
        )
        self._legacy = LegacyHandler(runtime, self._pipeline)
        self._open: set[HttpExchange] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        peer, validate = scope["state"]["peer"], self.authenticator.validate
        route = routes.find(peer.listener, scope["method"], scope["path"])
        exchange = HttpExchange(scope, receive, send, peer, route, validate, self._error_page)
        try:
            if route.credential is routes.NONE:  # On these two ports, only OAuth's metadata.
                await self.authenticator.serve_metadata(exchange)
            elif await self._authenticate(exchange):
                await self._serve(exchange)
        except Refused as refusal:
            self._runtime.observer.rejected(exchange.audit_entry(), refusal.without_frames())
            if not exchange.answered:
                await exchange.refuse(refusal)
        except HungUp:
            pass
        except Exception:
            log.exception("a request failed inside the gateway")
            if not exchange.answered:
                await exchange.refuse(Refused(Reason.INTERNAL_ERROR, "The gateway failed."))
        finally:
            exchange.release()

    async def _authenticate(self, exchange: HttpExchange) -> bool:
        """Set `exchange.caller` and return True, or answer with a refusal and return False."""
        try:
            exchange.headers = client_side.combine_headers(exchange.scope["headers"])
            await self.authenticator.validate(exchange)
        except Refused as refusal:
            await self._peek(exchange)
            await self.authenticator.reject(exchange, refusal)
            return False
        return True

    async def _peek(self, exchange: HttpExchange) -> None:
        """Learn what a refused identity was asking for, for the audit log and the reply's id."""
        anonymous = exchange.peer.listener is routes.TOKEN and not exchange.token_holder
        if hasattr(exchange, "headers") and not anonymous:
            with suppress(Refused, HungUp), trio.move_on_after(PEEK_SECONDS):
                parts = await exchange.receive_body(PEEK_BYTES, lambda _: None)
                exchange.describe(outline(b"".join(parts)))

    async def _serve(self, exchange: HttpExchange) -> None:
        """Run the route's handler, which the sweep or the client can interrupt."""
        account = exchange.account = self._runtime.accounts.of(exchange.caller.name)
        account.in_flight += 1
        self._open.add(exchange)
        try:
            with exchange.cancel_scope:
                return await account.share.charged(self._dispatch(exchange))
        finally:
            self._open.discard(exchange)
            account.in_flight -= 1
        # Reached only if the handler was cancelled: by the sweep, or else by the client.
        if exchange.interruption:
            raise exchange.interruption
        if not exchange.answered:
            await exchange.end_unanswered()

    def _dispatch(self, exchange: HttpExchange) -> Coroutine[Any, Any, None]:
        route = exchange.route
        if route.handler != "mcp":  # MCP counts each request, since a batch holds several.
            exchange.account.count_request()
        route.require_role(exchange.caller)
        if route.handler == "mcp":
            return self._mcp(exchange)
        if route.handler == "metadata":
            return self.authenticator.serve_metadata(exchange)
        if route is routes.NOT_FOUND:
            raise routes.not_found(exchange.peer.listener)
        return self._admin(exchange)

    async def _mcp(self, exchange: HttpExchange) -> None:
        headers, settings = exchange.headers, self._runtime.settings
        if b"origin" in headers and headers[b"origin"].decode("latin-1") not in settings.origins:
            raise Refused(Reason.ORIGIN_NOT_ALLOWED, "This web origin is not in `origins`.")
        if exchange.scope["method"] != "POST":
            return await self._legacy.get_or_delete(exchange)
        exchange.require_json()
        message = await exchange.read_message(settings.limits)
        if not isinstance(message, Message):
            await self._legacy.batch(exchange, message)
        elif client_side.is_legacy(headers, message):
            await self._legacy.post(exchange, message)
        else:
            await self._modern(exchange, message)

    async def _modern(self, exchange: HttpExchange, message: Message) -> None:
        """Every modern request takes the pipeline. Notifications are accepted and dropped."""
        if message.id is UNSET or message.method is None:
            if not (message.method or "").startswith("notifications/"):
                raise Refused(Reason.BAD_REQUEST, "A request needs an id and a method.")
            return await exchange.answer(202, None)
        params, message.result, message.error = message.params or {}, None, None
        request = client_side.from_modern(message.id, message.method, params, exchange.headers)
        exchange.on_hangup(exchange.interrupt)  # That is how a modern client cancels.
        reply = await self._pipeline.run(RequestContext(exchange, request, None, exchange.counted))
        status = client_side.for_modern(request.method, reply)
        await exchange.answer(status, response(request.id, reply))

    async def sweep(self) -> None:
        """Interrupt the open requests of callers who are no longer valid, and clean up.

        This ends calls and streams that have begun. What has not yet been sent does not depend on
        it: the pipeline revalidates that.
        """
        while True:
            await trio.sleep(SWEEP_SECONDS)
            with suppress(Refused):  # The store is away. Before long, `check` refuses for that.
                await self._runtime.snapshot.trust.refresh()
            for number, exchange in enumerate(list(self._open), 1):
                if number % 8 == 0:  # After a reload, each certificate is verified again.
                    await trio.lowlevel.checkpoint()
                try:
                    if exchange in self._open:
                        self.authenticator.check(exchange)
                except Refused as refusal:
                    exchange.interrupt(refusal)
            self.authenticator.clean_up()
            self._runtime.accounts.clean_up(self._runtime.is_valid)
            self._legacy.sessions.clean_up()
