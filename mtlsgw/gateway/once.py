"""Seeing a call through that must run at most once, and answering its repeats."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import trio
from msgspec import Raw

from mtlsgw.gateway import runs, symlinks
from mtlsgw.gateway.checked import Checked
from mtlsgw.gateway.forward import hold_and_redact
from mtlsgw.gateway.job import Action, Job
from mtlsgw.gateway.runs import UNKNOWN, Run, RunBook, Stored
from mtlsgw.gateway.vault import lock_of
from mtlsgw.gateway.waiting import wait_until
from mtlsgw.policy.calls import check_call
from mtlsgw.protocol.messages import REPLAYED_KEY, Json, Reply, decoded, encode
from mtlsgw.protocol.refusals import Refused
from mtlsgw.store.records import Transaction

log = logging.getLogger(__name__)

RENEW_SECONDS = runs.LEASE_SECONDS / 5
WATCH_SECONDS = 0.1
ENDING_PAUSES = (0, 0.5, 2)
LOOKED_INTO = ("_meta", "resultType", "requestState", "inputRequests")


class _Kept(msgspec.Struct):
    result: dict[str, Raw] | None
    error: Json | None


async def run(call: Checked, run: Run, forward: Action) -> Reply:
    """A client that gives up will ask again, so only the loss of its standing ends the call."""
    job, ending = call.job, UNKNOWN.refusal()
    run.request = job.entry.id
    with trio.CancelScope(shield=True):
        async with trio.open_nursery() as tasks:
            tasks.start_soon(_renew_lease, job, run)
            answer = await _attempt(job, run, forward)
            await _settle(job, run, ending if answer is None else answer)
            tasks.cancel_scope.cancel()
    if answer is None:
        await trio.lowlevel.checkpoint()  # The request's own cancellation takes it from here.
    if isinstance(answer, Reply):
        return answer
    raise answer or ending


async def _attempt(job: Job, run: Run, forward: Action) -> Reply | Exception | None:
    answer: Reply | Exception | None = None
    async with trio.open_nursery() as tasks:
        tasks.start_soon(_watch_standing, job, tasks.cancel_scope)
        try:
            if run.approval:
                await job.runtime.audit.sync()
            await job.runtime.require_valid(job.caller)
            answer = await forward()
        except Exception as error:
            answer = error
        tasks.cancel_scope.cancel()
    return answer


async def _watch_standing(job: Job, scope: trio.CancelScope) -> None:
    while job.exchange.interruption is None:
        await trio.sleep(WATCH_SECONDS)
    scope.cancel()


async def _renew_lease(job: Job, run: Run) -> None:
    while True:
        await trio.sleep(RENEW_SECONDS)
        with suppress(Refused):
            await job.runtime.store.transact(lambda records: _book(job, records).renew(run))


async def _settle(job: Job, run: Run, answer: Reply | Exception) -> None:
    assert job.passage is not None
    if isinstance(answer, Reply) and (asked := job.passage.asked):
        question, terms = _stored(answer), (asked.number, asked.expires, asked.parked)
        await _record(job, lambda book: book.ask(run, question, *terms))
    elif isinstance(answer, Reply):
        await _end(job, run, _stored(answer), answer.outcome)
    elif job.sent:
        refusal = answer if isinstance(answer, Refused) else UNKNOWN.refusal()
        stored = Stored(reason=refusal.reason, message=refusal.message)
        await _end(job, run, stored, refusal.reason.value)
    else:
        await take_back(job)


async def _end(job: Job, run: Run, stored: Stored, outcome: str) -> None:
    run.heard = not (job.exchange.hung_up or job.exchange.life.cancel_called)
    for pause in ENDING_PAUSES:  # An end is final, so it alone is safe to record twice.
        await trio.sleep(pause)
        if await _record(job, lambda book: book.end(run, stored, outcome)):
            return


async def take_back(job: Job) -> None:
    """For a call that was admitted, and provably never left."""
    if job.passage and (run := job.passage.run):
        with trio.CancelScope(shield=True):
            await _record(job, lambda book: book.take_back(run))


async def _record(job: Job, change: Callable[[RunBook], None]) -> bool:
    """If this fails, the lease lapses and repeats hear `outcome_unknown`, which is safe."""
    store, lock = job.runtime.store, lock_of(job.caller.name)
    try:
        await store.transact(lambda records: change(_book(job, records)), lock=lock)
    except Refused as refusal:
        log.warning("how request %s ended is not in the store: %s", job.entry.id, refusal.detail)
        return False
    return True


def _book(job: Job, records: Transaction) -> RunBook:
    return RunBook(job.runtime.vault, records, job.runtime.settings.idempotency)


def _stored(reply: Reply) -> Stored:
    return Stored(encode(_Kept(reply.result, reply.error)))


async def wait_for(job: Job, run: Run) -> None:
    def is_over(records: Transaction) -> bool:
        book = _book(job, records)
        now = book.get(run.id)
        return now is None or now.state != "running" or book.is_lost(now)

    await wait_until(job, runs.KIND, is_over, "Waiting for this same call, which is under way")


async def replaying(call: Checked, run: Run, stored: Stored) -> Action:
    """Policy has allowed this repeat. It must also allow the call as it ran."""
    caller, tool = call.job.caller, call.tool
    if run.forwarded != call.forwarded:
        arguments = call.arguments | msgspec.json.decode(run.defaults)
        check_call(caller, tool, arguments, await symlinks.resolve(tool.paths(caller, arguments)))
    if stored.reason:
        raise stored.refusal()
    call.job.note(replay_of=run.request)
    return partial(_replay, call, stored.reply)


async def _replay(call: Checked, encoded: bytes) -> Reply:
    kept = msgspec.json.decode(encoded, type=_Kept)
    reply = Reply(error=kept.error, size=len(encoded))
    if kept.result is not None:
        reply.result = {k: decoded(v) if k in LOOKED_INTO else v for k, v in kept.result.items()}
    reply = await hold_and_redact(call.job, reply, call.tool.redact)  # By today's rules too.
    if reply.result is not None:
        reply.result["_meta"] = {**reply.result.get("_meta", {}), REPLAYED_KEY: True}
    return reply
