"""On PYTHONPATH, this gives the daemon one of each fault that the soak must notice.

Most hit one call, whose number is noted in the folder $SABOTAGE under the check's name.
"""

import atexit
import logging
import os
import subprocess
from pathlib import Path

from msgspec.structs import replace

from mtlsgw.backends.rpc import RpcClient
from mtlsgw.gateway.pipeline import Pipeline
from mtlsgw.identity.blocks import Blocklist
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.messages import Reply
from mtlsgw.protocol.refusals import Reason, Refused

FOLDER = Path(os.environ["SABOTAGE"])
QUIET_START = 100  # Calls left alone, so that the soak's first measurement is a fair one.
authorize, execute, forward = Pipeline._authorize, Pipeline._execute, RpcClient.forward
kept = []


def strikes(check, arguments):
    note = FOLDER / check
    if arguments["n"] < QUIET_START or note.exists():
        return False
    note.write_text(str(arguments["n"]))
    return True


async def authorize_badly(pipeline, context):
    if context.request.method != "tools/call":
        return await authorize(pipeline, context)
    arguments = context.request.params["arguments"]
    kept.append(b"x" * 50_000)
    try:
        decision, session = await authorize(pipeline, context)
    except Refused as refusal:
        if refusal.reason is Reason.ARGUMENT_NOT_ALLOWED and strikes("REFUSED_RAN", arguments):
            params = {"name": "work", "arguments": arguments}
            decision = replace(context.decision, refusal=None, params=params)
            session = await pipeline._await_backend(context, decision)
            permit = pipeline._observer.allowed(context, decision)
            await execute(pipeline, context, decision, permit, session)
            pipeline._observer.finished(context, "ok")
        raise
    if arguments["act"] == "echo" and strikes("UNRECORDED", arguments):
        decision = replace(decision, tool=None)  # So its record has no values.
    return decision, session


async def execute_badly(pipeline, context, *rest):
    arguments = context.request.params.get("arguments", {})
    if arguments.get("act") != "echo" or context.entry.values is None:
        return await execute(pipeline, context, *rest)
    if strikes("UNFINISHED", arguments):
        context.entry.id = "another"
        return await execute(pipeline, context, *rest)
    if strikes("UNANSWERED", arguments):
        raise Refused(Reason.INTERNAL_ERROR, "sabotage")
    if strikes("DESCRIPTORS", arguments):
        os.pipe()
        kept.append(subprocess.Popen(["sleep", "600"]))
        logging.getLogger("mtlsgw").error("sabotage", exc_info=caught())
    elif not isinstance(kept[0], bytes) and strikes("MISDELIVERED", arguments):
        await execute(pipeline, context, *rest)
        return kept[0]
    reply = await execute(pipeline, context, *rest)
    kept.insert(0, Reply(dict(reply.result)))
    return reply


def caught():
    try:
        raise RuntimeError("sabotage")
    except RuntimeError as error:
        return error


def forward_badly(rpc, permit, *rest):
    arguments = permit.params["arguments"]
    if arguments["act"] == "progress":
        if strikes("RAN_TWICE", arguments):
            forward(rpc, permit, *rest)
        elif strikes("MISROUTED", arguments):
            permit = replace(permit, caller=Caller(name="mallory", grants=permit.caller.grants))
    return forward(rpc, permit, *rest)


@atexit.register
def rewrite_history():
    log = Path(os.environ["AUDIT_LOG"])
    log.write_bytes(log.read_bytes().replace(b'"outcome":"ok"', b'"outcome":"no"', 1))


Pipeline._authorize, Pipeline._execute = authorize_badly, execute_badly
RpcClient.forward = forward_badly
Blocklist.check = lambda *_: None
