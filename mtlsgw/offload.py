"""Work on arguments and results: on the event loop if that is quick, else in a worker."""

import dataclasses
import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec

from mtlsgw import symlinks
from mtlsgw.identity.caller import Caller
from mtlsgw.policy.arguments import Resolved
from mtlsgw.policy.calls import INPUT_SCHEMA, CheckedCall, Prepared, check_call
from mtlsgw.policy.cost import NotQuick, is_quick_as_cbor
from mtlsgw.policy.redact import Redactor
from mtlsgw.policy.repair import QUICK_STEPS, Repaired, repair
from mtlsgw.policy.tool import Tool
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.sealing import arguments_digest
from mtlsgw.shares import loop_shares
from mtlsgw.workers import JobTooCostly, WorkerFailed

T = TypeVar("T")
CHECK_SECONDS, REDACTION_SECONDS = 5, 120  # Of CPU time.


async def prepare_check(caller: Caller, tool: Tool, arguments: Json) -> Prepared:
    """What `check_call` says of a call. If that could hold up other calls, a worker runs it.

    Arguments that the tool's schema refuses are repaired once, and then checked from the start.
    A signed call is not repaired, since its signature must cover what the backend gets.
    """
    outcome = await _check(caller, tool, arguments)
    if isinstance(outcome, CheckedCall) or outcome.detail != INPUT_SCHEMA or tool.signed:
        return outcome
    try:
        if (repaired := await _repair(caller, tool, arguments)) is None:
            return outcome
    except Refused as refusal:
        return refusal.without_frames()
    outcome = await _check(caller, tool, repaired.arguments)
    if isinstance(outcome, Refused):
        return outcome
    return msgspec.structs.replace(outcome, repaired=repaired)


async def _check(caller: Caller, tool: Tool, arguments: Json) -> CheckedCall | Refused:
    try:
        if not tool.cost.is_quick(arguments):
            return await _check_in_worker(_portable(caller), tool, arguments)
        links = await symlinks.resolve(tool.paths(caller, arguments)) if tool.has_paths else None
        return check_call(caller, tool, arguments, links)
    except Refused as refusal:
        return refusal.without_frames()


async def _repair(caller: Caller, tool: Tool, arguments: Json) -> Repaired | None:
    filled = set(tool.rules_for(caller).defaults if tool.has_rules else ())
    schema = tool.definition.get("inputSchema")
    job = partial(repair, schema, arguments, filled, loop_shares().limits)
    with suppress(NotQuick):
        return job(QUICK_STEPS)
    return await _in_worker(caller, job)


async def signed_digest(caller: Caller, nonce: bytes, arguments: Json) -> bytes:
    """`arguments_digest`, for checking a signature."""
    job = partial(arguments_digest, nonce, arguments)
    return job() if is_quick_as_cbor(arguments) else await _in_worker(caller, job)


def bound_arguments(arguments: Json) -> Json | bytes:
    """What a sealed value is bound to for these arguments. For large ones, a quicker digest."""
    if is_quick_as_cbor(arguments):
        return arguments
    return hashlib.sha256(msgspec.json.encode(arguments, order="sorted")).digest()


async def _check_in_worker(caller: Caller, tool: Tool, arguments: Json) -> CheckedCall:
    links: Resolved = {}
    if tool.has_paths:
        paths = await _in_worker(caller, partial(tool.paths, caller, arguments))
        links = await symlinks.resolve(paths)
    checked = await _in_worker(caller, partial(_check_only, caller, tool, arguments, links))
    filled = tool.rules_for(caller).fill(arguments) if tool.has_rules else arguments
    return msgspec.structs.replace(checked, arguments=filled)


def _check_only(caller: Caller, tool: Tool, arguments: Json, links: Resolved) -> CheckedCall:
    """Leaves out the arguments, which the gateway has already."""
    return msgspec.structs.replace(check_call(caller, tool, arguments, links), arguments={})


async def _in_worker(caller: Caller, job: Callable[[], T]) -> T:
    try:
        return await loop_shares().of(caller.name).in_worker(job, CHECK_SECONDS)
    except WorkerFailed as failure:
        message = f"The gateway could not check this call, so it did not run: {failure}."
        raise Refused(Reason.INTERNAL_ERROR, message, detail=f"checking: {failure}") from None
    except JobTooCostly as failure:
        message = "These arguments could not be checked within the gateway's limits; send less."
        raise Refused(Reason.INVALID_ARGUMENTS, message, detail=f"checking: {failure}") from None


def _portable(caller: Caller) -> Caller:
    """Without certificates, which cannot be pickled, and which no check reads."""
    delegate = caller.delegate and _portable(caller.delegate)
    return dataclasses.replace(caller, chain=(), delegate=delegate)


async def redacted(caller: Caller, members: Json, redact: Redactor) -> Json:
    """A redacted copy of a result, an error or a notification. `members` may be emptied."""
    try:
        with suppress(NotQuick):
            return redact.quick()(members)
        job, share = partial(redact.consume, members), loop_shares().of(caller.name)
        return await share.in_worker(job, REDACTION_SECONDS, on_done=members.clear)
    except WorkerFailed as failure:
        message = f"The call ran, but the gateway could not redact its result: {failure}."
        raise Refused(Reason.OUTCOME_UNKNOWN, message, detail=f"redacting: {failure}") from None
    except JobTooCostly as failure:
        message = "The call ran, but its result is too large to redact, so it is withheld."
        raise Refused(Reason.REPLY_TOO_LARGE, message, detail=f"redacting: {failure}") from None
    except (ValueError, RecursionError):
        message = "The call ran, but its result could not be read for redaction, so it is withheld."
        raise Refused(Reason.OUTCOME_UNKNOWN, message) from None
