"""Lists, cut down to what the caller may use, and always on one page."""

from contextlib import suppress

import trio
from msgspec import Raw

from mtlsgw.backends.lists import LIST_KINDS, SIDE_LIST_SECONDS
from mtlsgw.backends.slot import Slot
from mtlsgw.gateway.job import Action, Job, answering
from mtlsgw.protocol.client_side import discover_result
from mtlsgw.protocol.messages import Json, Reply, encode
from mtlsgw.protocol.refusals import Reason, Refused


async def tools(job: Job) -> Action:
    await _prepare(job)
    modern = job.request.headers is not None
    return answering(
        _held(job, "tools", job.runtime.supervisor.views.encoded_tools(job.view, modern))
    )


async def prompts(job: Job) -> Action:
    await _prepare(job)
    return answering(_held(job, "prompts", Raw(encode(job.view.prompts()))))


async def templates(job: Job) -> Action:
    await _prepare(job)
    return answering(_merged(job, "templates"))


async def resources(job: Job) -> Action:
    """Resources are a caller's own data, so its own children are asked."""
    await _prepare(job)

    async def action() -> Reply:
        pools = job.runtime.supervisor.pools
        with trio.move_on_after(SIDE_LIST_SECONDS):
            async with trio.open_nursery() as tasks:
                for shelf in job.view.resource_backends:
                    if "resources" in shelf.advertised.capabilities and shelf.backend in pools:
                        tasks.start_soon(_relist, pools[shelf.backend].slot(job.caller))
        return _merged(job, "resources")

    return action


async def discover(job: Job) -> Action:
    return answering(Reply(discover_result(job.view.instructions())))


async def _prepare(job: Job) -> None:
    if job.request.params.get("cursor"):
        raise Refused(Reason.BAD_STATE, "This gateway gives no cursors: a list is one page.")
    if job.runtime.supervisor.relisting:
        await job.runtime.supervisor.catch_up(job.caller)


async def _relist(slot: Slot) -> None:
    with suppress(Refused):  # Its last known resources are listed, and reading one says why not.
        await slot.ready_child()
        await slot.relist("resources").wait()


def _merged(job: Job, field: str) -> Reply:
    listing, entries = LIST_KINDS[field], dict[str, Json]()
    for shelf in job.view.resource_backends:
        for entry in getattr(shelf.advertised, field):
            entries.setdefault(entry[listing.key], entry)
    return _held(job, listing.member, Raw(encode(list(entries.values()))))


def _held(job: Job, member: str, entries: Raw) -> Reply:
    """Each response is a copy, kept for as long as its client takes to read it."""
    job.exchange.reserve(len(entries))
    return Reply({member: entries})
