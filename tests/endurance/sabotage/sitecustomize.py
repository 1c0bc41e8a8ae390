"""On PYTHONPATH, this gives the daemon one of each fault that the soak must notice.

Most hit one call, whose number is noted in the folder $SABOTAGE under the check's name.
"""

import atexit
import logging
import os
import subprocess
from pathlib import Path

from mtlsgw.backends.rpc import Channel
from mtlsgw.gateway import path
from mtlsgw.gateway.forward import forwarding
from mtlsgw.protocol.messages import Reply
from mtlsgw.protocol.refusals import Reason, Refused

FOLDER = Path(os.environ["SABOTAGE"])
QUIET_START = 100  # Calls left alone, so that the soak's first measurement is a fair one.
decide, start = path.DECIDERS["tools/call"], Channel.start
kept = []


def strikes(check, arguments):
    note = FOLDER / check
    if arguments["n"] < QUIET_START or note.exists():
        return False
    note.write_text(str(arguments["n"]))
    return True


async def decide_badly(job):
    arguments = job.request.params["arguments"]
    kept.append(b"x" * 50_000)
    try:
        action = await decide(job)
    except Refused as refusal:
        if refusal.reason is Reason.ARGUMENT_NOT_ALLOWED and strikes("REFUSED_RAN", arguments):
            job.runtime.audit.allowed(job.entry)
            await forwarding(job, job.entry.backend, {"name": "work", "arguments": arguments})()
            job.runtime.audit.finished(job.entry, "ok", 0)
        raise
    return spoil(job, arguments, action) if arguments["act"] == "echo" else action


def spoil(job, arguments, action):
    async def remembered():
        reply = await action()
        kept.insert(0, Reply(dict(reply.result)))
        return reply

    async def anothers():
        await action()
        return kept[0]

    async def refused():
        raise Refused(Reason.INTERNAL_ERROR, "sabotage")

    async def unfinished():
        job.entry.id = "another"
        return await action()

    if strikes("UNRECORDED", arguments):
        job.entry.values = None
    elif strikes("UNFINISHED", arguments):
        return unfinished
    elif strikes("UNANSWERED", arguments):
        return refused
    elif strikes("DESCRIPTORS", arguments):
        os.pipe()
        kept.append(subprocess.Popen(["sleep", "600"]))
        logging.getLogger("mtlsgw").error("sabotage", exc_info=caught())
    elif not isinstance(kept[0], bytes) and strikes("MISDELIVERED", arguments):
        return anothers
    return remembered


def caught():
    try:
        raise RuntimeError("sabotage")
    except RuntimeError as error:
        return error


def start_badly(channel, method, params, seconds, request=None, meta=None):
    if request and params["arguments"]["act"] == "progress":
        if strikes("RAN_TWICE", params["arguments"]):
            start(channel, method, params, seconds, request, dict(meta))
        elif strikes("MISROUTED", params["arguments"]):
            meta["mtlsgw/caller"] = {"name": "mallory"}
    return start(channel, method, params, seconds, request, meta)


@atexit.register
def rewrite_history():
    log = Path(os.environ["AUDIT_LOG"])
    log.write_bytes(log.read_bytes().replace(b'"outcome":"ok"', b'"outcome":"no"', 1))


path.DECIDERS["tools/call"], Channel.start = decide_badly, start_badly
