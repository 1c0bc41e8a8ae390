"""Long-lived streams of news: `subscriptions/listen`, and the older clients' GET."""

from contextlib import suppress

import trio

from mtlsgw.backends.listeners import Listener
from mtlsgw.gateway.exchange import Exchange
from mtlsgw.gateway.job import Action, Job
from mtlsgw.gateway.resources import subscribing
from mtlsgw.protocol.backend_side import LIST_CHANGES
from mtlsgw.protocol.messages import SUBSCRIPTION_KEY, Json, Reply, notification
from mtlsgw.protocol.refusals import Reason, Refused

KEEP_ALIVE_SECONDS = 15
MAX_URIS = 1024
END: Json = {}  # Put in a listener's box to end its stream cleanly.


async def listen(job: Job) -> Action:
    asked = job.request.mapping("notifications")
    uris = asked.get("resourceSubscriptions") or []
    if not isinstance(uris, list) or not all(isinstance(uri, str) for uri in uris):
        raise Refused(Reason.BAD_PARAMS, "resourceSubscriptions must be a list of URIs.")
    if len(uris) > MAX_URIS:
        raise Refused(Reason.BAD_PARAMS, f"A stream takes {MAX_URIS} URIs at most.")
    wanted = {m for m, kind in LIST_CHANGES.items() if asked.get(f"{kind}ListChanged") is True}
    listener, subscriptions = Listener(job.caller, wanted), []
    for uri in dict.fromkeys(uris):
        with suppress(Refused):  # The acknowledgement leaves out what is not allowed.
            subscriptions.append(subscribing(job, listener, uri))
    job.entry.tool = " ".join(uris) or None
    return lambda: _serve(job, listener, subscriptions)


async def _serve(job: Job, listener: Listener, subscriptions: list[Action]) -> Reply:
    tag = {SUBSCRIPTION_KEY: job.request.id}
    job.runtime.supervisor.add_listener(listener)
    try:
        for subscribe in subscriptions:
            with suppress(Refused):
                await subscribe()
        honoured: Json = {f"{LIST_CHANGES[method]}ListChanged": True for method in listener.wanted}
        if listener.subscriptions:
            honoured["resourceSubscriptions"] = list(listener.subscriptions)
        params = {"notifications": honoured, "_meta": tag}
        await job.exchange.notify(notification("notifications/subscriptions/acknowledged", params))
        if not job.runtime.stopping:
            await relay_news(job.exchange, listener, tag)
    finally:
        job.runtime.supervisor.remove_listener(listener)
    return Reply({"_meta": tag})


async def relay_news(exchange: Exchange, listener: Listener, tag: Json | None = None) -> None:
    listener.attached = True
    try:
        while True:
            with trio.move_on_after(KEEP_ALIVE_SECONDS) as quiet:
                news = await listener.get()
            if quiet.cancelled_caught:
                await exchange.keep_alive()
            elif news is END:
                return
            else:
                await exchange.notify(_tagged(news, tag) if tag else news)
    finally:
        listener.attached = False


def _tagged(news: Json, tag: Json) -> Json:
    meta = news["params"].get("_meta")
    tagged = (meta if isinstance(meta, dict) else {}) | tag
    return notification(news["method"], news["params"] | {"_meta": tagged})
