"""Read-back: after a write, calling a second tool to show the caller the state that resulted.

That call takes the whole pipeline, as the same caller. If it fails, the write still counts as done.
"""

from collections.abc import Callable
from contextlib import suppress

import msgspec
import trio

from mtlsgw.gateway.context import RequestContext
from mtlsgw.gateway.decide import Decision
from mtlsgw.gateway.methods import Run
from mtlsgw.policy.read_back import MissingValue, read_arguments
from mtlsgw.protocol.messages import READ_BACK_KEY, Json, Reply, Request, decoded, encode
from mtlsgw.settings.rules import ReadBack

OBSERVED = ("content", "structuredContent")


class ReadBackFailed(Exception):
    """The state could not be read."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


async def read_back(
    context: RequestContext,
    decision: Decision,
    reply: Reply,
    run: Run,
    digest: Callable[[Json], str],
) -> None:
    """After a good write, add what is read to its reply, and a digest to its result's record."""
    tool, checked = decision.tool, decision.checked
    assert tool and tool.read_back and checked
    if reply.outcome != "ok" or reply.result is None:
        return
    name = context.view.merged.name_of(tool.backend, tool.read_back.tool)
    context.entry.extra = {"read_back": {"tool": name, "status": "failed", "reason": "cancelled"}}
    facts: Json
    try:
        state = await _read(context, name, tool.read_back, checked.arguments, reply.result, run)
    except ReadBackFailed as failure:
        facts = recorded = {"status": "failed", "reason": failure.reason}
        text = f"The call succeeded, but reading it back with {name} failed: {failure.message}"
    else:
        facts = {"status": "ok", "observed": state}
        recorded = {"status": "ok", "digest": digest(state)}
        text = f"Read back with {name}, the state is now:\n{_as_text(state)}"
    context.entry.extra = {"read_back": {"tool": name, **recorded}}
    _add(reply.result, text, {"tool": name, **facts})


async def _read(
    context: RequestContext, name: str, rule: ReadBack, written: Json, result: Json, run: Run
) -> Json:
    try:
        params = {"name": name, "arguments": read_arguments(rule, written, result)}
        # It has no capabilities, since nobody is there to answer a question.
        reading = context.derive(Request(0, "tools/call", params, {}, {}, None), counted=False)
        reading.is_read_back = True
        with trio.fail_after(rule.timeout):
            reply = await run(reading)
        return _state(reply)
    except MissingValue as error:
        raise ReadBackFailed("nothing_to_read", str(error)) from None
    except trio.TooSlowError:
        raise ReadBackFailed("timeout", "It did not answer in time.") from None
    except (ValueError, RecursionError):
        raise ReadBackFailed("error", "A result could not be read.") from None


def _state(reply: Reply) -> Json:
    reason = reply.refusal.value if reply.refusal else reply.outcome
    if reply.result is None:
        raise ReadBackFailed(reason, str((reply.error or {}).get("message")))
    state = {key: decoded(reply.result[key]) for key in OBSERVED if key in reply.result}
    if reply.outcome != "ok":
        raise ReadBackFailed(reason, _as_text(state))
    return state


def _as_text(state: Json) -> str:
    match state:
        case {"content": [{"type": "text", "text": str(text)}]}:
            return text
    return encode(state.get("structuredContent", state.get("content", ""))).decode()


def _add(result: Json, text: str, facts: Json) -> None:
    """Append to the backend's content. `structuredContent` has a schema, so it is left alone."""
    with suppress(ValueError, RecursionError):  # Content that is no list stays as it is.
        blocks = msgspec.json.decode(encode(result.get("content", [])), type=list[msgspec.Raw])
        result["content"] = [*blocks, {"type": "text", "text": text}]
    result["_meta"] = {**result.get("_meta", {}), READ_BACK_KEY: facts}
