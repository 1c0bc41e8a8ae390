"""Reading a resource after a write, so that the caller learns what is so, not what was claimed."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
import trio

from mtlsgw.audit.records import digest
from mtlsgw.gateway.job import Action, Job
from mtlsgw.policy.calls import CheckedCall
from mtlsgw.policy.read_back import NothingThere, read_arguments
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import READ_BACK_KEY, Json, Reply, Request, decoded, encode
from mtlsgw.protocol.refusals import Refused
from mtlsgw.settings.rules import ReadBack

Take = Callable[[Job], Awaitable[Reply]]
OBSERVED = ("content", "structuredContent")


class Failed(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


async def after(job: Job, tool: Tool, verdict: CheckedCall, write: Action, take: Take) -> Reply:
    reply = await write()
    if reply.outcome != "ok" or reply.result is None:
        return reply
    name = job.view.merged.name_of(tool.backend, _rule(tool).tool)
    # Whatever ends the request from here on, the write is on record as done.
    job.outcome = reply.outcome
    job.note(read_back={"tool": name, "status": "failed", "reason": "cancelled"})
    facts: Json
    try:
        state = await _observe(job, name, tool, verdict, reply.result, take)
    except Failed as failure:
        facts = recorded = {"status": "failed", "reason": failure.reason}
        text = f"The call succeeded, but reading it back with {name} failed: {failure.message}"
    else:
        facts = {"status": "ok", "observed": state}
        recorded = {"status": "ok", "digest": digest(job.runtime.keys.derive("audit"), state)}
        text = f"Read back with {name}, the state is now:\n{_as_text(state)}"
    job.note(read_back={"tool": name, **recorded})
    _add(reply.result, text, {"tool": name, **facts})
    return reply


def _rule(tool: Tool) -> ReadBack:
    assert tool.read_back is not None
    return tool.read_back


async def _observe(
    job: Job, name: str, tool: Tool, verdict: CheckedCall, result: Json, take: Take
) -> Json:
    rule = _rule(tool)
    try:
        arguments = read_arguments(rule, verdict.arguments, result)
        await job.runtime.require_valid(job.caller)
        with trio.fail_after(rule.timeout):
            reply = await take(_reading(job, name, arguments))
        return _state(reply)
    except NothingThere as error:
        raise Failed("nothing_to_read", str(error)) from None
    except Refused as refusal:
        raise Failed(refusal.reason.value, refusal.message) from None
    except trio.TooSlowError:
        raise Failed("timeout", "It did not answer in time.") from None
    except (ValueError, RecursionError):
        raise Failed("error", "A result could not be read.") from None


def _reading(job: Job, name: str, arguments: Json) -> Job:
    """As the same caller, with no capabilities: nobody is there to answer questions."""
    params = {"name": name, "arguments": arguments}
    reading = Job(job.runtime, job.exchange, Request(0, "tools/call", params, {}, {}, None))
    reading.reads_back = True
    reading.note(read_back_of=job.entry.id)
    return reading


def _state(reply: Reply) -> Json:
    reason = reply.refusal.value if reply.refusal else reply.outcome
    if reply.result is None:
        raise Failed(reason, str((reply.error or {}).get("message")))
    state = {key: decoded(reply.result[key]) for key in OBSERVED if key in reply.result}
    if reply.outcome != "ok":
        raise Failed(reason, _as_text(state))
    return state


def _as_text(state: Json) -> str:
    match state:
        case {"content": [{"type": "text", "text": str(text)}]}:
            return text
    return encode(state.get("structuredContent", state.get("content", ""))).decode()


def _add(result: Json, text: str, facts: Json) -> None:
    """Beside the backend's own words. `structuredContent` has a schema, so it is left alone."""
    with suppress(ValueError, RecursionError):  # Content that is no list stays as it is.
        blocks = msgspec.json.decode(encode(result.get("content", [])), type=list[msgspec.Raw])
        result["content"] = [*blocks, {"type": "text", "text": text}]
    result["_meta"] = {**result.get("_meta", {}), READ_BACK_KEY: facts}
