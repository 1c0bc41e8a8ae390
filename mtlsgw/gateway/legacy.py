"""Clients older than 2026-07-28: sessions, batches and server requests, over the one path."""

import secrets
from collections.abc import Callable

import msgspec
import trio
from msgspec import UNSET, Raw

from mtlsgw.backends.listeners import Listener
from mtlsgw.backends.mailbox import Mailbox
from mtlsgw.gateway import path
from mtlsgw.gateway.exchange import Exchange
from mtlsgw.gateway.job import Job
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.gateway.sessions import Session, Sessions
from mtlsgw.gateway.streams import relay_news
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol import backend_side, client_side
from mtlsgw.protocol.backend_side import Declined
from mtlsgw.protocol.messages import (
    Json,
    Message,
    Reply,
    RequestId,
    notification,
    parse_member,
    refusal_reply,
    response,
)
from mtlsgw.protocol.refusals import Reason, Refused

MAX_ROUNDS = 100
ROUND_PAUSE_SECONDS = 0.25
ANSWER_POLL_SECONDS = 0.2
NO_ANSWER = Declined(backend_side.NO_ANSWER)


class LegacyHandler:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.sessions = Sessions(runtime)
        self._cancels: dict[tuple[bytes, RequestId], Callable[[], None]] = {}
        self._questions: dict[tuple[bytes, RequestId], Mailbox[Json | Declined]] = {}

    async def post(self, exchange: Exchange, message: Message) -> None:
        if message.method == "initialize" and message.id is not UNSET:
            return await self._initialize(exchange, message.id, message.params or {})
        session = self.sessions.of(exchange)
        if message.id is UNSET or message.method is None:
            self._hear(exchange, session, message)
            return await exchange.answer(202, None)
        reply = await self._request(exchange, session, message, exchange.interrupt)
        await exchange.answer(client_side.for_legacy(reply), response(message.id, reply))

    async def batch(self, exchange: Exchange, members: list[Raw]) -> None:
        version = exchange.headers.get(b"mcp-protocol-version", client_side.BATCHING_VERSION)
        limits = self._runtime.settings.limits
        if version != client_side.BATCHING_VERSION or not 0 < len(members) <= limits.in_flight:
            message = f"A batch needs MCP 2025-03-26, and 1 to {limits.in_flight} members."
            raise Refused(Reason.BAD_REQUEST, message)
        session, responses = self.sessions.of(exchange), []
        for member in members:
            await self._runtime.require_valid(exchange.caller)
            if answer := await self._member(exchange, session, member):
                responses.append(answer)
        if exchange.streaming:
            for answer in responses:
                await exchange.notify(answer)
            responses = []
        await exchange.answer(200 if responses else 202, responses or None)

    async def _member(self, exchange: Exchange, session: Session | None, raw: Raw) -> Json | None:
        try:
            message = parse_member(raw, self._runtime.settings.limits.nesting, exchange.reserve)
            if message.id is UNSET or message.method is None:
                self._hear(exchange, session, message)
                return None
        except Refused as refusal:
            self._runtime.record_refusal(exchange.entry(), refusal)
            return response(None, refusal_reply(None, refusal))
        with trio.CancelScope() as member:
            reply = await self._request(exchange, session, message, member.cancel)
            client_side.for_legacy(reply)
            return response(message.id, reply)
        return None

    async def stream(self, exchange: Exchange, session: Session) -> None:
        exchange.account.admit()
        attendance = self.sessions.attend(exchange.caller, session)
        while attendance.stream:  # News goes on one stream only: the newest.
            attendance.stream.interrupt()
            await trio.sleep(0.01)
        attendance.stream = exchange
        if attendance.listener.caller.grants != exchange.caller.grants:
            self._regrant(attendance.listener, exchange.caller)
        exchange.end_on_hangup()
        try:
            await exchange.keep_alive()
            if not self._runtime.stopping:
                await relay_news(exchange, attendance.listener)
        finally:
            attendance.stream = None
        await exchange.end_unanswered()

    def _regrant(self, listener: Listener, caller: Caller) -> None:
        """A session outlasts a certificate, and the next one may allow less, or more."""
        view = self._runtime.supervisor.views.of(caller)
        readable = {shelf.backend for shelf in view.resource_backends}
        for uri, slot in list(listener.subscriptions.items()):
            if slot.pool.name not in readable:
                listener.unsubscribe(uri)
        listener.caller = caller
        listener.keep_only_list_changes()

    async def _initialize(self, exchange: Exchange, id: RequestId, params: Json) -> None:
        exchange.account.admit()
        view = self._runtime.supervisor.views.of(exchange.caller)
        result = client_side.initialize_result(params, view.instructions())
        sealed = self.sessions.begin(exchange.caller, params.get("capabilities"))
        await exchange.answer(200, response(id, Reply(result)), [(b"mcp-session-id", sealed)])

    def _hear(self, exchange: Exchange, session: Session | None, message: Message) -> None:
        """Notifications and answers. None of them is forwarded as it came."""
        if message.method is not None and not message.method.startswith("notifications/"):
            raise Refused(Reason.BAD_REQUEST, "A request needs an id.")
        if session is None:
            return
        if message.method == "notifications/cancelled":
            id = (message.params or {}).get("requestId")
            if isinstance(id, int | str) and (cancel := self._cancels.get((session.key, id))):
                cancel()
        elif message.method == "notifications/roots/list_changed":
            exchange.account.admit()
            self._runtime.supervisor.roots_changed(exchange.caller)
        elif message.id is not UNSET and (
            box := self._questions.pop((session.key, message.id), None)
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
        exchange: Exchange,
        session: Session | None,
        message: Message,
        cancel: Callable[[], None],
    ) -> Reply:
        assert message.id is not UNSET and message.method is not None
        method, params, caller = message.method, message.params or {}, exchange.caller
        capabilities = session.capabilities if session else {}
        level = self.sessions.log_level(caller, session) if session else None
        try:
            if method in ("ping", "logging/setLevel"):
                exchange.account.admit()
                if method == "logging/setLevel" and session:
                    level = client_side.log_level(params.get("level"))
                    self.sessions.attend(caller, session).listener.log_level = level
                return Reply({})
            request = client_side.from_legacy(message.id, method, params, capabilities, level)
        except Refused as refusal:
            exchange.method = method
            self._runtime.record_refusal(exchange.entry(), refusal)
            return refusal_reply(method, refusal)
        job = Job(self._runtime, exchange, request)
        if session and method.endswith("subscribe"):
            job.listener = self.sessions.attend(caller, session).listener
        key = (session.key if session else b"", message.id)
        self._cancels[key] = cancel
        try:
            reply = await path.take(job)
            return await self._converse(job, session, reply) if reply.needs_input else reply
        finally:
            self._cancels.pop(key, None)

    async def _converse(self, job: Job, session: Session | None, reply: Reply) -> Reply:
        """Ask the client with server requests, and repeat the call with its answers."""
        for _ in range(MAX_ROUNDS):
            assert reply.result is not None
            asker = job
            try:
                job = await self._next_round(asker, session, reply.result)
                reply = await path.take(job)
            finally:
                if job is asker or not job.sent:
                    asker.abandon()
            if not reply.needs_input:
                return reply
        job.abandon()
        message = f"The backend still wanted more after {MAX_ROUNDS} rounds of questions."
        return refusal_reply(job.request.method, Refused(Reason.OUTCOME_UNKNOWN, message))

    async def _next_round(self, job: Job, session: Session | None, needs: Json) -> Job:
        questions = needs.get("inputRequests", {}).items()
        answers = {key: await self._ask(job, session, key, ask) for key, ask in questions}
        if not answers:  # The backend wants only time.
            await trio.sleep(ROUND_PAUSE_SECONDS)
        await self._runtime.require_valid(job.caller)
        resume = {"inputResponses": answers, "requestState": needs["requestState"]}
        request = msgspec.structs.replace(job.request, params=job.request.params | resume)
        following = Job(self._runtime, job.exchange, request)
        following.progress, following.admitted = job.progress, True
        return following

    async def _ask(self, job: Job, session: Session | None, key: str, ask: Json) -> Json | Declined:
        if session is None or not job.exchange.takes_events or not _is_open(job, key):
            return NO_ANSWER
        id, box = f"mtlsgw-{secrets.token_hex(8)}", Mailbox[Json | Declined]()
        self._questions[session.key, id] = box
        try:
            await job.exchange.notify(client_side.legacy_question(id, ask))
            with trio.move_on_after(self._runtime.settings.limits.call):
                while _is_open(job, key):
                    with trio.move_on_after(ANSWER_POLL_SECONDS):
                        return await box.get()
        finally:
            self._questions.pop((session.key, id), None)
        await job.exchange.notify(notification("notifications/cancelled", {"requestId": id}))
        return NO_ANSWER


def _is_open(job: Job, question: str) -> bool:
    """Whether the client can still be asked, and the backend still wants to know."""
    return not job.exchange.hung_up and (job.parked is None or job.parked.awaits(question))


def _declined(error: Json | None) -> Declined:
    match error:
        case {"code": int(code), "message": str(message)}:
            return Declined({"code": code, "message": message})
    return NO_ANSWER
