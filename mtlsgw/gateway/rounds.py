"""`requestState`: what carries over between the rounds of one call, sealed to that call."""

import secrets
import time

import msgspec

from mtlsgw.backends.pool import Pool
from mtlsgw.gateway.job import Job, Round
from mtlsgw.protocol.messages import Reply
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import BrokenSeal
from mtlsgw.store.records import Transaction

TICKETS = "round"
SHORTEST_LIFE = 600  # A person may be filling in a form.


def seal(job: Job, pool: Pool, reply: Reply) -> None:
    assert reply.result is not None
    state, expires = reply.result["requestState"], time.time() + max(pool.timeout, SHORTEST_LIFE)
    round = Round(expires, parked=state) if job.parked else Round(expires, state=state)
    if passage := job.passage:
        passage.asked = round
        if passage.run:
            round.run, round.number = passage.run.id, passage.run.round + 1
        else:
            round.ticket = secrets.token_hex(16)
    sealed = job.runtime.sealer.seal_text(msgspec.to_builtins(round), _binding(job, pool.name))
    reply.result["requestState"] = sealed
    if not reply.result["inputRequests"]:
        del reply.result["inputRequests"]


def previous(job: Job, backend: str) -> Round | None:
    if job.request.params["requestState"] is None:
        return None
    try:
        opened = job.runtime.sealer.open_text(
            job.request.text("requestState"), _binding(job, backend)
        )
    except BrokenSeal:
        raise start_again("This requestState was not issued to you for this call.") from None
    round = msgspec.convert(opened, Round)
    if round.expires < time.time():
        raise start_again("This requestState has expired.")
    return round


async def continues(job: Job) -> bool:
    """Whether this round is part of a call already counted. Sent again, it is a call of its own."""
    if (round := job.previous) is None or (ticket := round.ticket) is None:
        return bool(round and round.run)

    def use(records: Transaction) -> bool:
        unused = records.get(TICKETS, ticket) is None
        records.put(TICKETS, ticket, 1, round.expires + SHORTEST_LIFE)
        return unused

    return await job.runtime.store.transact(use, lock=f"{TICKETS} {ticket}")


def start_again(why: str) -> Refused:
    return Refused(Reason.BAD_STATE, f"{why} Start the call again.")


def _binding(job: Job, backend: str) -> list[object]:
    request = job.request
    arguments = request.mapping("arguments")
    return ["requestState", job.caller.key, backend, request.method, request.subject, arguments]
