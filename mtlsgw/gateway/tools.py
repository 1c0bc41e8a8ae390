"""Deciding a tool call."""

from functools import partial

import trio

from mtlsgw.catalog.backend import AdvertisedLists
from mtlsgw.catalog.merged import MergedCatalog
from mtlsgw.catalog.view import CallerView
from mtlsgw.gateway import gate, read_back, symlinks
from mtlsgw.gateway.checked import Checked
from mtlsgw.gateway.forward import forwarding
from mtlsgw.gateway.job import Action, Job
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.calls import CheckedCall, check_call
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.client_side import check_mirrors
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused

DECIDED_ON_THE_LOOP = 2**16  # Bytes. Checking a larger request could hold up other calls.
_threads = trio.CapacityLimiter(2)


async def call(job: Job, take: read_back.Take) -> Action:
    """A call that has waited, for an approver or for its twin, is decided afresh."""
    runtime, caller, entry = job.runtime, job.caller, job.entry
    arguments = entry.arguments = job.request.mapping("arguments")
    while True:
        if runtime.supervisor.relisting:
            await runtime.supervisor.catch_up(caller)
        tool, settings = _find(job, arguments), runtime.settings
        if _effort(job, tool) > DECIDED_ON_THE_LOOP:
            verdict = await _decide_aside(caller, tool, arguments)
        else:
            found = (
                await symlinks.resolve(tool.paths(caller, arguments)) if tool.has_paths else None
            )
            verdict = check_call(caller, tool, arguments, found)
        if runtime.settings is not settings:  # A reload came meanwhile.
            await runtime.require_valid(caller)
            continue
        entry.access = verdict.access
        if entry.values is not None and verdict.arguments is not arguments:
            entry.values = tool.audited(verdict.arguments)
        params = {"name": tool.own_name, "arguments": verdict.arguments}
        action = forwarding(job, tool.backend, params, tool.redact)
        if verdict.hold or tool.stateful or job.has_history:
            if not (admitted := await gate.admit(Checked(job, tool, arguments, verdict), action)):
                await runtime.require_valid(caller)
                continue
            action = admitted
        if tool.read_back and not job.reads_back:
            return partial(read_back.after, job, tool, verdict, action, take)
        return action


def _effort(job: Job, tool: Tool) -> int:
    """Without rules only the number of values counts: the schema's checks of text are native."""
    return job.exchange.held - (0 if tool.has_rules else job.exchange.body_size)


async def _decide_aside(caller: Caller, tool: Tool, arguments: Json) -> CheckedCall:
    aside = partial(trio.to_thread.run_sync, limiter=_threads, abandon_on_cancel=True)
    found = await symlinks.resolve(await aside(tool.paths, caller, arguments))
    verdict: CheckedCall = await aside(check_call, caller, tool, arguments, found)
    return verdict


def _find(job: Job, arguments: Json) -> Tool:
    name, view = job.request.text("name"), job.view
    try:
        tool = view.tool(name)
    except Refused as refusal:
        if isinstance(forbidden := view.merged.find(name), Tool):
            _note(job, forbidden, arguments)
        if refusal.reason is Reason.TOOL_NOT_ALLOWED:
            _refuse_if_unlisted_backend(job, name)
        raise
    _note(job, tool, arguments)
    if job.request.headers is not None:
        check_mirrors(job.request.headers, tool.mirrors, arguments)
    return tool


def _note(job: Job, tool: Tool, arguments: Json) -> None:
    job.tool, job.entry.backend, job.entry.values = tool.name, tool.backend, tool.audited(arguments)


def _refuse_if_unlisted_backend(job: Job, name: str) -> None:
    """A caller who would be allowed the tool is told that its backend has not come up."""
    for pool in job.runtime.supervisor.pools.values():
        if pool.base.shelf is None and name.startswith(pool.settings.prefix):
            own = {"name": name.removeprefix(pool.settings.prefix), "inputSchema": {}}
            shelf = pool.shelve(AdvertisedLists(tools=[own]))
            try:
                CallerView(job.caller, MergedCatalog(job.runtime.settings, [shelf])).tool(name)
            except Refused:
                continue
            message = f"Backend {pool.name}, which may offer {name}, has not started yet."
            detail = pool.last_error.why if pool.last_error else None
            raise Refused(Reason.BACKEND_UNAVAILABLE, message, detail=detail)
