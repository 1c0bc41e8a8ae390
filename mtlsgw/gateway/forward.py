"""Carrying an authorized request to a child, and what comes of it back."""

import secrets
import time
from collections.abc import Callable
from functools import partial

import msgspec
import trio

from mtlsgw.backends.lists import program_digest
from mtlsgw.backends.pool import Pool
from mtlsgw.backends.rpc import Call, NeverSent, ServerRequest
from mtlsgw.gateway import rounds
from mtlsgw.gateway.job import Action, Job, Round
from mtlsgw.protocol import backend_side
from mtlsgw.protocol.backend_side import input_required, passed_on
from mtlsgw.protocol.messages import CALLER_KEY, Json, Reply, decoded, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.backend import Backend

Redact = Callable[[Json], Json] | None
REDACTED_ON_THE_LOOP = 2**16  # Bytes. A larger reply would hold up other calls.


def forwarding(job: Job, backend: str, params: Json, redact: Redact = None) -> Action:
    """`params` holds only what was checked; nothing else of the client's params goes on."""
    job.entry.backend = backend
    pool = job.runtime.supervisor.pools.get(backend)
    if pool is None:
        raise Refused(Reason.BACKEND_UNAVAILABLE, f"Backend {backend} was removed.")
    if "requestState" in job.request.params:
        job.previous = rounds.previous(job, backend)
    return partial(_forward, job, pool, pool.settings, params, job.previous, redact)


async def _forward(
    job: Job, pool: Pool, decided: Backend, params: Json, previous: Round | None, redact: Redact
) -> Reply:
    if previous and previous.parked:
        reply = await _follow(job, _resume(job, previous.parked), redact)
    else:
        try:
            reply = await _send(job, pool, decided, params, previous, redact)
        except NeverSent:  # Its child had just died. Only this may be sent again.
            reply = await _send(job, pool, decided, params, previous, redact)
    reply = await hold_and_redact(job, reply, redact)
    if reply.needs_input:
        rounds.seal(job, pool, reply)
    return reply


async def hold_and_redact(job: Job, reply: Reply, redact: Redact) -> Reply:
    if not job.exchange.hold(reply.size):
        message = "The call ran, but too much data is in flight to hold its result."
        raise Refused(Reason.REPLY_TOO_LARGE, message)
    if redact and reply.size > REDACTED_ON_THE_LOOP:
        return await trio.to_thread.run_sync(_redacted, reply, redact)
    return _redacted(reply, redact) if redact else reply


async def _send(
    job: Job, pool: Pool, decided: Backend, params: Json, previous: Round | None, redact: Redact
) -> Reply:
    request, slot = job.request, pool.slot(job.caller)
    child = slot.child if slot.child and slot.child.ready else await slot.ready_child()
    if pool.settings is not decided or job.passage:
        _require_same_ground(job, pool, decided)
    child.last_used = time.monotonic()
    if previous or "inputResponses" in request.params:
        answers = backend_side.admissible(request.mapping("inputResponses"), child.channel.offered)
        if declined := next(
            (a for a in answers.values() if isinstance(a, backend_side.Declined)), None
        ):
            return Reply(error=declined.error)
        extra = {"inputResponses": answers or None, "requestState": previous and previous.state}
        params = params | {key: value for key, value in extra.items() if value is not None}
    meta = passed_on(request.meta) if request.meta else {}
    meta[CALLER_KEY] = job.caller.metadata
    call = child.channel.start(request.method, params, pool.timeout, request, meta)
    reply = await _follow(job, call, redact)
    if reply.needs_input and reply.result and not job.parked:
        backend_side.require_answerable(call.offered, reply.result["inputRequests"])
    return reply


def _require_same_ground(job: Job, pool: Pool, decided: Backend) -> None:
    """After a reload, no new program runs a call that old rules, or an approver, allowed."""
    now, run = pool.settings, job.passage and job.passage.run
    if run and run.program:
        changed = program_digest(now) != run.program
    else:
        new_rules = now is not decided and [*now.entries()] != [*decided.entries()]
        changed = new_rules and program_digest(now) != program_digest(decided)
    if changed or now.shared != decided.shared:  # The child may now be the catalogue's.
        message = f"Backend {pool.name} changed while the call waited. It did not run; repeat it."
        raise Refused(Reason.BACKEND_UNAVAILABLE, message)


async def _follow(job: Job, call: Call, redact: Redact) -> Reply:
    job.sent = True
    try:
        while not call.asked:
            item = await call.get()
            if isinstance(item, Reply):
                return item
            if isinstance(item, Refused):
                job.sent = not isinstance(item, NeverSent)
                raise item
            if not isinstance(item, ServerRequest):
                await _relay(job, item, redact)
    except BaseException:
        call.cancel()
        raise
    return _park(job, call)


async def _relay(job: Job, news: Json, redact: Redact) -> None:
    if redact and len(encode(news)) > REDACTED_ON_THE_LOOP:
        news["params"] = await trio.to_thread.run_sync(redact, news["params"])
    elif redact:
        news["params"] = redact(news["params"])
    if news["method"] == "notifications/progress":
        if "progressToken" not in job.request.meta:
            return
        news["params"]["progressToken"] = job.request.meta["progressToken"]
        for key in ("progress", "total") if job.progress else ():  # Progress must keep rising.
            if isinstance(news["params"].get(key), int | float):
                news["params"][key] += job.progress
    await job.exchange.notify(news)


def _park(job: Job, call: Call) -> Reply:
    """An older child is waiting in mid-call. Its call stays open while the client is asked."""
    key = secrets.token_hex(16)
    job.parked, job.exchange.account.parked[key] = call, (job.caller, call)
    call.request = msgspec.structs.replace(job.request, params={})
    return Reply(result=input_required({ask.key: ask.body for ask in call.asked}, key))


def _resume(job: Job, key: str) -> Call:
    answers = job.request.mapping("inputResponses")
    _, call = job.exchange.account.parked.pop(key, (None, None))
    if call is None:
        raise rounds.start_again(
            "The call that this continues is not waiting here: it has ended, or is on another"
            " gateway node."
        )
    for ask in list(call.asked):
        answer = answers.get(ask.key)
        if isinstance(answer, backend_side.Declined):
            call.answer(ask, Reply(error=answer.error))
        elif isinstance(answer, dict):
            call.answer(ask, Reply(result=answer))
    if call.failed:
        call.cancel()
    return call


def _redacted(reply: Reply, redact: Callable[[Json], Json]) -> Reply:
    try:
        if reply.result is None:
            assert reply.error is not None
            return Reply(error=redact(reply.error) | {"code": reply.error["code"]})
        result = redact(decoded(reply.result))
    except (ValueError, RecursionError):
        message = "The call ran, but its result could not be read for redaction, so it is withheld."
        raise Refused(Reason.OUTCOME_UNKNOWN, message) from None
    if reply.needs_input:  # The state is sealed before it leaves, and must come back whole.
        result |= {key: reply.result[key] for key in ("resultType", "requestState")}
    return Reply(result=result)
