"""Steps 8 and 9: sending a permitted request to its backend, and bringing back what comes of it.

A backend may need the client's input before it can answer. The client then repeats the request
with its answers and a `requestState`, and each such round takes the whole pipeline. A legacy
backend asks in the middle of an open call instead, so that call is *parked* between the rounds.
"""

import secrets
import time

import msgspec

from mtlsgw.backends.connection import is_failure
from mtlsgw.backends.rpc import Call, Permit, ServerRequest
from mtlsgw.backends.session import BackendSession
from mtlsgw.controls.gate import Round, start_again
from mtlsgw.gateway.context import RequestContext
from mtlsgw.offload import bound_arguments, redacted
from mtlsgw.policy.redact import Redactor
from mtlsgw.protocol.backend_side import input_required, require_answerable
from mtlsgw.protocol.messages import Json, Reply
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import BrokenSeal, Sealer

Redact = Redactor | None

FORWARDED = {"tools/call", "prompts/get", "resources/read", "completion/complete"}
SHORTEST_ROUND = 600  # Seconds for which a `requestState` is good. A person may fill in a form.


def is_forwarded(permit: Permit) -> bool:
    return permit.backend is not None and permit.request.method in FORWARDED


async def send(
    context: RequestContext, permit: Permit, session: BackendSession | None, redact: Redact
) -> Reply:
    """Send the request, or resume its parked call. Relay notifications until there is a reply."""
    previous = context.previous
    if previous and previous.parked:
        call = _unpark(context, previous.parked)
        call.resume(permit)
    else:
        assert session is not None
        state = previous.state if previous else None
        call = session.rpc.forward(permit, session.backend.timeout, state)
    context.sent = True
    try:
        while not call.pending:
            if is_failure(item := await call.get()):
                item = await call.rpc.explained(item, context.started)
            if isinstance(item, Reply):
                if item.needs_input and item.result:
                    require_answerable(call.offered, item.result["inputRequests"])
                return item
            if isinstance(item, Refused):
                raise item
            if not isinstance(item, ServerRequest):
                await _relay(context, item, redact)
    except BaseException:
        call.cancel()
        context.sent = call.sent
        raise
    return _park(context, call)


async def redact_reply(context: RequestContext, reply: Reply, redact: Redact) -> Reply:
    """Count the reply against the caller's memory, and apply the tool's `redact` rules."""
    if not context.exchange.try_reserve(reply.size):
        message = "The call ran, but too much data is in flight to hold its result."
        raise Refused(Reason.REPLY_TOO_LARGE, message)
    if not redact:
        return reply
    await context.exchange.account.share.pause()
    clean = await redacted(context.exchange.caller, reply.result or reply.error or {}, redact)
    return Reply(error=clean) if reply.result is None else Reply(result=clean)


async def _relay(context: RequestContext, message: Json, redact: Redact) -> None:
    """Pass on a progress or log notification, redacted, under the client's own progress token."""
    await context.exchange.account.share.pause()
    if redact:
        try:
            message["params"] = await redacted(context.exchange.caller, message["params"], redact)
        except Refused:  # A notification may be lost.
            return
    if message["method"] == "notifications/progress":
        params, meta = message["params"], context.request.meta
        if "progressToken" not in meta:
            return
        params["progressToken"] = meta["progressToken"]
        # Progress must keep rising, also after the gateway's own reports while the call waited.
        for key in ("progress", "total") if context.progress else ():
            if isinstance(params.get(key), int | float):
                params[key] += context.progress
    await context.exchange.notify(message)


# Rounds


def _park(context: RequestContext, call: Call) -> Reply:
    key = secrets.token_hex(16)
    context.parked, context.exchange.account.parked[key] = call, (context.exchange.caller, call)
    # Both would keep the arguments in memory.
    call.request, call.revalidate = msgspec.structs.replace(context.request, params={}), None
    return Reply(result=input_required({each.key: each.body for each in call.pending}, key))


def _unpark(context: RequestContext, key: str) -> Call:
    context.request.mapping("inputResponses")  # Malformed answers must leave the call parked.
    _, call = context.exchange.account.parked.pop(key, (None, None))
    if call is None:
        raise start_again(
            "The call that this continues is not waiting here: it has ended, or is on another"
            " gateway node."
        )
    return call


def seal_round(context: RequestContext, permit: Permit, reply: Reply, sealer: Sealer) -> None:
    """Replace the backend's `requestState` by one that opens only for this caller and call."""
    assert reply.result is not None and permit.backend is not None
    settings, state = context.view.merged.settings, reply.result["requestState"]
    timeout = settings.backends[permit.backend].timeout or settings.limits.call
    expires = time.time() + max(timeout, SHORTEST_ROUND)
    round = Round(expires, parked=state) if context.parked else Round(expires, state=state)
    if context.call and (execution := context.call.state.execution):
        round.execution, round.number = execution.id, execution.round + 1
    elif context.call:
        round.ticket = secrets.token_hex(16)
    context.next_round = round
    binding = _binding(context, permit.backend)
    reply.result["requestState"] = sealer.seal_text(msgspec.to_builtins(round), binding)
    if not reply.result["inputRequests"]:
        del reply.result["inputRequests"]


def open_round(context: RequestContext, backend: str, sealer: Sealer) -> Round:
    """What the request's `requestState` holds. Refuses one that is another call's, or expired."""
    try:
        opened = sealer.open_text(context.request.text("requestState"), _binding(context, backend))
    except BrokenSeal:
        raise start_again("This requestState was not issued to you for this call.") from None
    round = msgspec.convert(opened, Round)
    if round.expires < time.time():
        raise start_again("This requestState has expired.")
    return round


def _binding(context: RequestContext, backend: str) -> list[object]:
    request, arguments = context.request, context.request.mapping("arguments")
    return [
        "requestState",
        context.exchange.caller.key,
        backend,
        request.method,
        request.subject,
        bound_arguments(arguments),
    ]
