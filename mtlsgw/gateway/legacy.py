"""Legacy clients, before MCP 2026-07-28: their sessions, batches and server requests.

Their requests take the same pipeline as modern ones. These messages do not, because they concern
only the client's own session: `initialize`, `ping`, `logging/setLevel`, the GET stream, DELETE,
and notifications. An answer to a server request reaches its backend in the call's next round,
which does take the pipeline. So does `roots/list_changed`, for each backend that is to be told.
"""

import os
import secrets
import time
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import msgspec
import trio
from msgspec import UNSET, Raw

from mtlsgw.backends.listeners import END, Listener, Listeners
from mtlsgw.backends.mailbox import Mailbox
from mtlsgw.gateway.context import RequestContext
from mtlsgw.gateway.decide import ROOTS_CHANGED
from mtlsgw.gateway.http import HttpExchange
from mtlsgw.gateway.methods import stream
from mtlsgw.gateway.pipeline import Pipeline
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol import backend_side, client_side
from mtlsgw.protocol.backend_side import LIST_CHANGES, Declined
from mtlsgw.protocol.messages import (
    Json,
    Message,
    Reply,
    Request,
    RequestId,
    notification,
    parse_member,
    refusal_reply,
    response,
)
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import BrokenSeal, Sealer

MAX_ROUNDS = 100
ROUND_PAUSE_SECONDS = 0.25
NO_ANSWER = Declined(backend_side.NO_ANSWER)

MAX_SESSIONS = 256  # For each identity, of those that have a `SessionState`.
ENDED_REMEMBERED = 10_000
ABANDONED_SECONDS = 3600


class LegacySession(NamedTuple):
    """What a session id holds. The id is sealed, so it works after a restart and on any node."""

    key: bytes
    capabilities: Json


class SessionState:
    """A session's log level, subscriptions and stream. Only a session that uses them has one."""

    def __init__(self, caller: Caller) -> None:
        self.listener = Listener(caller, set(LIST_CHANGES), modern=False)
        self.listener.log_level = "debug"
        self.stream: HttpExchange | None = None
        self.stream_ended = trio.Event()
        self.seen = time.monotonic()


class LegacySessions:
    """Issues and opens session ids, each bound to one identity, and keeps the sessions' state."""

    def __init__(self, sealer: Sealer, listeners: Listeners) -> None:
        self._sealer, self._listeners = sealer, listeners
        self._states: dict[str, dict[bytes, SessionState]] = {}  # By Caller.key, then session.
        self._ended: dict[bytes, None] = {}  # Oldest first.
        self._unseal = lru_cache(maxsize=4096)(self._open)

    def begin(self, caller: Caller, capabilities: object) -> bytes:
        content = [os.urandom(12), backend_side.relayable_capabilities(capabilities)]
        return self._sealer.seal_text(content, ["session", caller.key]).encode()

    def of(self, exchange: HttpExchange) -> LegacySession | None:
        """None for a request with no session id, which is served as one with no capabilities."""
        if (sealed := exchange.headers.get(b"mcp-session-id")) is None:
            return None
        session = self._unseal(sealed, exchange.caller.key)
        if session.key in self._ended:
            raise _unknown_session()
        return session

    def _open(self, sealed: bytes, identity: str) -> LegacySession:
        try:
            return LegacySession(*self._sealer.open_text(sealed, ["session", identity]))
        except BrokenSeal:
            raise _unknown_session() from None

    def log_level(self, caller: Caller, session: LegacySession) -> str | None:
        group = self._states.get(caller.key)
        if not group or (state := group.get(session.key)) is None:
            return "debug"  # Until a client sets a level, servers send everything.
        state.seen = time.monotonic()
        return state.listener.log_level

    def state(self, caller: Caller, session: LegacySession) -> SessionState:
        """Made on first use. At the cap, that ends the identity's least recently used session."""
        group = self._states.setdefault(caller.key, {})
        if session.key not in group:
            if len(group) >= MAX_SESSIONS:
                self.end(caller, min(group, key=lambda k: (bool(group[k].stream), group[k].seen)))
            group[session.key] = SessionState(caller)
            self._listeners.add(group[session.key].listener)
        return group[session.key]

    def end(self, caller: Caller, key: bytes) -> None:
        """Its next request is refused, so its client starts anew and misses no notification."""
        self._ended[key] = None
        if len(self._ended) > ENDED_REMEMBERED:
            del self._ended[next(iter(self._ended))]
        if state := self._states.get(caller.key, {}).pop(key, None):
            state.listener.put(END)
            self._listeners.remove(state.listener)

    def clean_up(self) -> None:
        now = time.monotonic()
        for identity, group in list(self._states.items()):
            for key, state in list(group.items()):
                if state.stream:
                    state.seen = now
                elif now - state.seen > ABANDONED_SECONDS:
                    self._listeners.remove(group.pop(key).listener)
            if not group:
                del self._states[identity]


class LegacyHandler:
    """Serves /mcp to legacy clients."""

    def __init__(self, runtime: Runtime, pipeline: Pipeline) -> None:
        self._runtime, self._pipeline, self._backends = runtime, pipeline, runtime.supervisor
        self.sessions = LegacySessions(runtime.sealer, runtime.supervisor.listeners)
        # Both by session and request id: how to cancel a request, and where an answer goes.
        self._cancels: dict[tuple[bytes, RequestId], Callable[[], None]] = {}
        self._answers: dict[tuple[bytes, RequestId], Mailbox[Json | Declined | None]] = {}

    async def post(self, exchange: HttpExchange, message: Message) -> None:
        if message.method == "initialize" and message.id is not UNSET:
            return await self._initialize(exchange, message.id, message.params or {})
        session = self.sessions.of(exchange)
        if message.id is UNSET or message.method is None:
            await self._notification_or_answer(exchange, session, message)
            return await exchange.answer(202, None)
        reply = await self._request(exchange, session, message, exchange.interrupt)
        await exchange.answer(client_side.for_legacy(reply), response(message.id, reply))

    async def batch(self, exchange: HttpExchange, members: list[Raw]) -> None:
        """Serve the members one after another, each as if it had come alone."""
        version = exchange.headers.get(b"mcp-protocol-version", client_side.BATCHING_VERSION)
        limits = self._runtime.settings.limits
        if version != client_side.BATCHING_VERSION or not 0 < len(members) <= limits.in_flight:
            message = f"A batch needs MCP 2025-03-26, and 1 to {limits.in_flight} members."
            raise Refused(Reason.BAD_REQUEST, message)
        session, responses = self.sessions.of(exchange), []
        for member in members:
            await exchange.account.share.turn()
            if answer := await self._member(exchange, session, member):
                responses.append(answer)
        if exchange.streaming:
            for answer in responses:
                await exchange.notify(answer)
            responses = []
        await exchange.answer(200 if responses else 202, responses or None)

    async def get_or_delete(self, exchange: HttpExchange) -> None:
        method = exchange.scope["method"]
        legacy = client_side.has_legacy_header(exchange.headers)
        session = self.sessions.of(exchange) if legacy else None
        if session and method == "GET":
            await self._stream(exchange, session)
        elif session and method == "DELETE":
            self.sessions.end(exchange.caller, session.key)
            for (key, _), cancel in list(self._cancels.items()):
                if key == session.key:
                    cancel()
            await exchange.answer(200, None)
        else:
            raise Refused(Reason.WRONG_HTTP_METHOD, "POST MCP messages here.")

    async def _initialize(self, exchange: HttpExchange, id: RequestId, params: Json) -> None:
        exchange.account.count_request()
        view = self._backends.views.of(exchange.caller)
        await exchange.account.share.pace(view.find_usable())
        self._backends.demand.connected(exchange.caller, modern=False)
        instructions = await self._backends.demand.instructions(view)
        result = client_side.initialize_result(params, instructions)
        sealed = self.sessions.begin(exchange.caller, params.get("capabilities"))
        await exchange.answer(200, response(id, Reply(result)), [(b"mcp-session-id", sealed)])

    async def _stream(self, exchange: HttpExchange, session: LegacySession) -> None:
        exchange.account.count_request()
        state = self.sessions.state(exchange.caller, session)
        while state.stream:  # A notification goes on one stream only: the newest.
            state.stream.interrupt()
            await state.stream_ended.wait()
        state.stream, state.stream_ended = exchange, trio.Event()
        try:
            if state.listener.caller.grants != exchange.caller.grants:
                self._apply_new_grants(state.listener, exchange.caller)
            exchange.on_hangup(exchange.interrupt)
            await exchange.keep_alive()
            await stream(exchange, self._backends.listeners, state.listener)
        finally:
            state.stream = None
            state.stream_ended.set()
        await exchange.end_unanswered()

    def _apply_new_grants(self, listener: Listener, caller: Caller) -> None:
        """A session outlasts a certificate, and the next one may allow less, or more."""
        view = self._backends.views.of(caller)
        readable = {catalog.backend for catalog in view.resource_backends}
        for uri, subscription in list(listener.subscriptions.items()):
            if subscription.backend not in readable:
                listener.unsubscribe(uri)
        listener.caller = caller
        listener.keep_only_list_changes()

    async def _member(
        self, exchange: HttpExchange, session: LegacySession | None, raw: Raw
    ) -> Json | None:
        try:
            message = parse_member(raw, self._runtime.settings.limits.nesting)
            if message.id is UNSET or message.method is None:
                await self._notification_or_answer(exchange, session, message)
                return None
        except Refused as refusal:
            self._runtime.observer.rejected(exchange.audit_entry(), refusal)
            return response(None, refusal_reply(None, refusal))
        with trio.CancelScope() as member:
            reply = await self._request(exchange, session, message, member.cancel)
            client_side.for_legacy(reply)
            return response(message.id, reply)
        return None

    async def _notification_or_answer(
        self, exchange: HttpExchange, session: LegacySession | None, message: Message
    ) -> None:
        """None of these is forwarded as it came."""
        if message.method is not None and not message.method.startswith("notifications/"):
            raise Refused(Reason.BAD_REQUEST, "A request needs an id.")
        if session is None:
            return
        if message.method == "notifications/cancelled":
            id = (message.params or {}).get("requestId")
            if isinstance(id, int | str) and (cancel := self._cancels.get((session.key, id))):
                cancel()
        elif message.method == ROOTS_CHANGED:
            exchange.account.count_request()
            for backend in self._backends.holding_roots(exchange.caller):
                request = Request(0, ROOTS_CHANGED, {"backend": backend}, {}, {}, None)
                await self._pipeline.run(RequestContext(exchange, request).derive(request))
        elif message.id is not UNSET and (
            box := self._answers.pop((session.key, message.id), None)
        ):
            box.put(_declined(message.error) if message.result is None else message.result)
        elif message.method is None and self._runtime.store.shared:
            text = (
                "The question that this answers is not waiting here: it has ended, or is on"
                " another gateway node. Start the call again."
            )
            raise Refused(Reason.BAD_REQUEST, text)

    async def _request(
        self,
        exchange: HttpExchange,
        session: LegacySession | None,
        message: Message,
        cancel: Callable[[], None],
    ) -> Reply:
        assert message.id is not UNSET and message.method is not None
        method, params, caller = message.method, message.params or {}, exchange.caller
        capabilities = session.capabilities if session else {}
        level = self.sessions.log_level(caller, session) if session else None
        counted, exchange.counted = exchange.counted, False  # Only a batch's first member was.
        try:
            if method in ("ping", "logging/setLevel"):
                if not counted:
                    exchange.account.count_request()
                if method == "logging/setLevel" and session:
                    level = client_side.log_level(params.get("level"))
                    self.sessions.state(caller, session).listener.log_level = level
                return Reply({})
            request = client_side.from_legacy(message.id, method, params, capabilities, level)
            context = RequestContext(exchange, request, None, counted)
            if method.endswith("subscribe"):
                if session is None:
                    why = "Subscriptions need a session: send initialize first."
                    raise Refused(Reason.BAD_PARAMS, why)
                context.listener = self.sessions.state(caller, session).listener
        except Refused as refusal:
            exchange.method = method
            self._runtime.observer.rejected(exchange.audit_entry(), refusal)
            return refusal_reply(method, refusal)
        key = (session.key if session else b"", message.id)
        self._cancels[key] = cancel
        try:
            reply = await self._pipeline.run(context)
            return await self._run_rounds(context, session, reply) if reply.needs_input else reply
        finally:
            self._cancels.pop(key, None)

    # A legacy client knows no rounds, so the gateway asks it and repeats the call on its behalf.

    async def _run_rounds(
        self, context: RequestContext, session: LegacySession | None, reply: Reply
    ) -> Reply:
        for _ in range(MAX_ROUNDS):
            assert reply.result is not None
            asking = context
            try:
                context = await self._next_round(asking, session, reply.result)
                reply = await self._pipeline.run(context)
            finally:
                if context is asking or not context.sent:
                    asking.abandon()
            if not reply.needs_input:
                return reply
        context.abandon()
        message = f"The backend still wanted more after {MAX_ROUNDS} rounds of questions."
        return refusal_reply(context.request.method, Refused(Reason.OUTCOME_UNKNOWN, message))

    async def _next_round(
        self, context: RequestContext, session: LegacySession | None, result: Json
    ) -> RequestContext:
        questions = result.get("inputRequests", {}).items()
        answers = {key: await self._ask(context, session, key, each) for key, each in questions}
        if not answers:  # The backend wants only time.
            await trio.sleep(ROUND_PAUSE_SECONDS)
        resume = {"inputResponses": answers, "requestState": result["requestState"]}
        request = context.request
        return context.derive(msgspec.structs.replace(request, params=request.params | resume))

    async def _ask(
        self, context: RequestContext, session: LegacySession | None, key: str, question: Json
    ) -> Json | Declined:
        """Send a server request, and wait for the answer while both sides still want one."""
        exchange, parked, box = context.exchange, context.parked, Mailbox[Json | Declined | None]()

        def is_open() -> bool:
            return not exchange.hung_up and (parked is None or parked.awaits(key))

        def on_change() -> None:
            if not is_open():
                box.put(None)

        if session is None or not exchange.takes_events or not is_open():
            return NO_ANSWER
        id = f"mtlsgw-{secrets.token_hex(8)}"
        self._answers[session.key, id] = box
        exchange.on_hangup(on_change)
        if parked:
            parked.on_change = on_change
        try:
            await exchange.notify(client_side.legacy_server_request(id, question))
            with trio.move_on_after(self._runtime.settings.limits.call):
                if (answer := await box.get()) is not None:
                    return answer
        finally:
            self._answers.pop((session.key, id), None)
            exchange.on_hangup(None)
            if parked:
                parked.on_change = None
        await exchange.notify(notification("notifications/cancelled", {"requestId": id}))
        return NO_ANSWER


def _declined(error: Json | None) -> Declined:
    match error:
        case {"code": int(code), "message": str(message)}:
            return Declined({"code": code, "message": message})
    return NO_ANSWER


def _unknown_session() -> Refused:
    return Refused(Reason.UNKNOWN_SESSION, "This session has ended or is not yours; initialize.")
