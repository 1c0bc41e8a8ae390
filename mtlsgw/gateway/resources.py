"""Deciding requests about a resource. A URI names no backend, so the catalogues say whose it is."""

from mtlsgw.backends.listeners import Listener
from mtlsgw.gateway import flows
from mtlsgw.gateway.forward import forwarding
from mtlsgw.gateway.job import Action, Job
from mtlsgw.protocol.messages import Reply
from mtlsgw.protocol.refusals import Reason, Refused

MAX_SUBSCRIBED_URI = 8192


async def read(job: Job) -> Action:
    uri, runtime = job.request.text("uri"), job.runtime
    await runtime.supervisor.catch_up(job.caller)
    shelf = job.view.resource(uri)
    action = forwarding(job, shelf.backend, {"uri": uri})
    tags = frozenset(shelf.settings.tags)
    if tags and await flows.follow(runtime.store, runtime.settings.flows, job.caller, tags):
        message = "After what you have done, this needs approval, which only tool calls can get."
        raise Refused(Reason.FLOW_NOT_ALLOWED, message)
    return flows.renewing(job, tags, action) if tags else action


async def subscribe(job: Job) -> Action:
    uri, listener = job.request.text("uri"), _session_listener(job)
    action = subscribing(job, listener, uri)
    job.entry.backend = job.view.resource(uri).backend
    return action


def subscribing(job: Job, listener: Listener, uri: str) -> Action:
    if len(uri) > MAX_SUBSCRIBED_URI:
        raise Refused(Reason.BAD_PARAMS, f"A URI may have {MAX_SUBSCRIBED_URI} characters at most.")
    pool = job.runtime.supervisor.pools[job.view.resource(uri).backend]
    return lambda: pool.slot(job.caller).subscribe(uri, listener)


async def unsubscribe(job: Job) -> Action:
    uri, listener = job.request.text("uri"), _session_listener(job)

    async def action() -> Reply:
        listener.unsubscribe(uri)
        return Reply({})

    return action


def _session_listener(job: Job) -> Listener:
    if job.listener is None:
        raise Refused(Reason.BAD_PARAMS, "Subscriptions need a session: send initialize first.")
    return job.listener
