"""Step 8 for the methods that are not simply forwarded: lists, subscriptions and roots."""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Raw

from mtlsgw.backends.listeners import END, Listener, Listeners
from mtlsgw.backends.lists import LIST_KINDS
from mtlsgw.backends.rpc import Permit
from mtlsgw.backends.session import BackendSession
from mtlsgw.backends.supervisor import Supervisor
from mtlsgw.catalog.encoded import ToolLists
from mtlsgw.gateway.context import RequestContext
from mtlsgw.gateway.decide import ROOTS_CHANGED, SubscribeRequest
from mtlsgw.gateway.http import HttpExchange
from mtlsgw.offload import redacted
from mtlsgw.protocol.backend_side import LIST_CHANGES
from mtlsgw.protocol.client_side import discover_result
from mtlsgw.protocol.messages import SUBSCRIPTION_KEY, Json, Reply, encode, notification
from mtlsgw.protocol.refusals import IDENTITY_REFUSED, Refused

KEEP_ALIVE_SECONDS = 15

Run = Callable[[RequestContext], Awaitable[Reply]]


class LocalMethods:
    """Answers requests that have a permit. A list is cut down to the caller's view, on one page."""

    def __init__(self, backends: Supervisor, run: Run) -> None:
        self._backends, self._run = backends, run
        self._tool_lists = ToolLists()

    async def answer(
        self, context: RequestContext, permit: Permit, session: BackendSession | None
    ) -> Reply:
        method = permit.request.method
        if session is None:
            return await self._answer_alone(context, permit)
        if method == ROOTS_CHANGED:
            session.rpc.forward_notification(permit)
            return Reply({})
        assert context.listener is not None
        return await self._backends.subscribe(permit, session, context.listener)

    async def _answer_alone(self, context: RequestContext, permit: Permit) -> Reply:
        view, views, share = context.view, self._backends.views, context.exchange.account.share
        match permit.request.method:
            case "tools/list":
                modern = permit.request.headers is not None
                await share.pace(self._tool_lists.build(view, modern))
                return _list(context, "tools", self._tool_lists.get(view, modern))
            case "prompts/list":
                return _list(context, "prompts", Raw(encode(view.prompts())))
            case "resources/templates/list":
                return await _resource_list(context, "templates")
            case "resources/list":
                await self._backends.relist_resources(permit)
                context.view = views.of(permit.caller)
                return await _resource_list(context, "resources")
            case "server/discover":
                await share.pace(view.find_usable())
                return Reply(discover_result(await self._backends.demand.instructions(view)))
            case "completion/complete":
                return Reply({"completion": {"values": []}})
            case "resources/unsubscribe":
                assert context.listener is not None
                context.listener.unsubscribe(permit.params["uri"])
                return Reply({})
        return await self._listen(context, permit)

    async def _listen(self, context: RequestContext, permit: Permit) -> Reply:
        """Subscribe to what is allowed, say what that is, and stream until the gateway stops."""
        tag, listeners = {SUBSCRIPTION_KEY: permit.request.id}, self._backends.listeners
        listeners.add(listener := Listener(permit.caller, permit.params["wanted"]))
        try:
            await self._subscribe(context, permit.params["groups"], listener)
            _forget_request(context, permit, listener)
            await context.exchange.notify(_acknowledgement(listener, tag))
            await stream(context.exchange, listeners, listener, tag)
        finally:
            listeners.remove(listener)
        return Reply({"_meta": tag})

    async def _subscribe(
        self, context: RequestContext, groups: list[list[str]], listener: Listener
    ) -> None:
        method, headers = context.request.method, context.request.headers
        for uris in groups:
            request = SubscribeRequest(0, method, {}, {}, {}, None, headers, uris=uris)
            part = context.derive(request)
            part.listener = listener
            reply = await self._run(part)
            if reply.error and reply.refusal and reply.refusal.code == IDENTITY_REFUSED:
                raise Refused(reply.refusal, reply.error["message"])


def _forget_request(context: RequestContext, permit: Permit, listener: Listener) -> None:
    """Free all that a stream's request held, so that an idle stream counts only for its URIs."""
    request = context.request
    for part in (request.params, request.meta, request.capabilities, permit.params):
        part.clear()
    context.exchange.subject = None
    context.exchange.release(keep=sum(map(len, listener.subscriptions)))


def _acknowledgement(listener: Listener, tag: Json) -> Json:
    honoured: Json = {f"{LIST_CHANGES[each]}ListChanged": True for each in listener.wanted}
    if listener.subscriptions:
        honoured["resourceSubscriptions"] = list(listener.subscriptions)
    params = {"notifications": honoured, "_meta": tag}
    return notification("notifications/subscriptions/acknowledged", params)


async def _resource_list(context: RequestContext, field: str) -> Reply:
    """Each entry under a URI that reaches its backend, and with that backend's redactions."""
    kind, view, entries = LIST_KINDS[field], context.view, list[Json]()
    for catalog in view.resource_backends:
        own = list[Json]()
        listed = view.resources.listed(catalog, getattr(catalog.advertised, field), kind.key, own)
        await context.exchange.account.share.pace(listed)
        if catalog.redact:
            own = (await redacted(view.caller, {"contents": own}, catalog.redact))["contents"]
        entries += own
    return _list(context, kind.member, Raw(encode(entries)))


def _list(context: RequestContext, member: str, entries: Raw) -> Reply:
    context.exchange.reserve(len(entries))  # The response is a copy, kept until it has been read.
    return Reply({member: entries})


async def stream(
    exchange: HttpExchange, listeners: Listeners, listener: Listener, tag: Json | None = None
) -> None:
    """Send a listener's notifications to its client, each with `tag` in its `_meta`.

    If the caller's grants change, the stream ends. Its next stream is decided by the new ones.
    """
    listener.attached = True
    try:
        while not listeners.closed or listener.items:
            with trio.move_on_after(KEEP_ALIVE_SECONDS) as quiet:
                message = await listener.get()
            if quiet.cancelled_caught:
                await exchange.keep_alive()
            elif message is END:
                return None
            else:
                await exchange.account.share.pause()
                await exchange.revalidate()
                if exchange.caller.grants != listener.caller.grants:  # A reload changed a scope.
                    return listener.items.appendleft(message)
                await exchange.notify(_tagged(message, tag) if tag else message)
    finally:
        listener.attached = False


def _tagged(message: Json, tag: Json) -> Json:
    meta = message["params"].get("_meta")
    tagged = (meta if isinstance(meta, dict) else {}) | tag
    return notification(message["method"], message["params"] | {"_meta": tagged})
