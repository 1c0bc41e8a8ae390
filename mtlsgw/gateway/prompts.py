"""Deciding requests for a prompt, and for completion of a prompt's or a template's arguments."""

from mtlsgw.gateway.forward import forwarding
from mtlsgw.gateway.job import Action, Job, answering
from mtlsgw.protocol.messages import Reply
from mtlsgw.protocol.refusals import Reason, Refused


async def get(job: Job) -> Action:
    arguments = job.entry.arguments = job.request.mapping("arguments")
    await job.runtime.supervisor.catch_up(job.caller)
    shelf, own_name = job.view.prompt(job.request.text("name"))
    return forwarding(job, shelf.backend, {"name": own_name, "arguments": arguments})


async def complete(job: Job) -> Action:
    request = job.request
    match request.mapping("ref"):
        case {"type": "ref/prompt", "name": str(name)}:
            job.entry.tool = name
            shelf, own_name = job.view.prompt(name)
            ref = {"type": "ref/prompt", "name": own_name}
        case {"type": "ref/resource", "uri": str(uri)}:
            job.entry.tool = uri
            shelf, ref = job.view.resource(uri), {"type": "ref/resource", "uri": uri}
        case _:
            raise Refused(Reason.BAD_PARAMS, "params.ref must name a prompt or a resource.")
    if "completions" not in shelf.advertised.capabilities:
        return answering(Reply({"completion": {"values": []}}))
    params = {"ref": ref, "argument": request.mapping("argument")}
    if context := request.mapping("context"):
        params["context"] = context
    return forwarding(job, shelf.backend, params)
