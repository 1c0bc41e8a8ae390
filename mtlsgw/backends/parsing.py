"""Scrubs and parses a backend's message: on the event loop if that is quick, else in a worker."""

from functools import partial

import msgspec

from mtlsgw.protocol.backend_side import Line, answered_id, parse_intact_line, parse_line
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.secrets.scrub import Scrubber
from mtlsgw.shares import Share
from mtlsgw.workers import JobTooCostly, WorkerFailed

ALWAYS_QUICK = 2**13  # Bytes.
QUICK_IF_PLAIN = 2**22  # For a message that needs neither scrubbing nor repair.
WORKER_SECONDS = 120  # Of CPU time.
START = 40  # Bytes, which hold the first member after `jsonrpc` and `id`.
LOGGED = 1000  # Bytes of a message that is not JSON-RPC.


class Parsed(msgspec.Struct):
    """A message without its secrets."""

    line: Line | None  # None: it is not JSON-RPC.
    size: int
    start: bytes = b""  # In that case, its first bytes,
    answers: int | None = None  # and the request that it seems to answer.


def parse(data: bytes, scrubber: Scrubber | None) -> Parsed:
    data = scrubber(data) if scrubber else data
    if line := parse_line(data):
        return Parsed(line, len(data))
    return Parsed(None, len(data), data[:LOGGED], answered_id(data))


def parse_quickly(data: bytes, scrubber: Scrubber | None) -> Parsed | None:
    """None if it could hold up other calls."""
    if len(data) <= ALWAYS_QUICK:
        return parse(data, scrubber)
    if len(data) > QUICK_IF_PLAIN or (scrubber and scrubber.may_change(data)):
        return None
    line = parse_intact_line(data)
    return Parsed(line, len(data)) if line else None


async def parse_in_worker(data: bytes, scrubber: Scrubber | None, share: Share) -> Parsed:
    """Raises Refused, for the call that the message answers."""
    try:
        return await share.in_worker(partial(_parse_and_free, [data], scrubber), WORKER_SECONDS)
    except JobTooCostly as failure:
        raise too_large(str(failure)) from None
    except WorkerFailed as failure:
        message = f"The call ran, but the gateway could not read its result: {failure}."
        raise Refused(Reason.OUTCOME_UNKNOWN, message, detail=str(failure)) from None


def too_large(why: str) -> Refused:
    message = "The call ran, but its result is larger than this gateway allows."
    return Refused(Reason.REPLY_TOO_LARGE, message, detail=why)


def is_reply(data: bytes) -> bool:
    """Whether a message looks like a response, from its ends alone."""
    return answered_id(data) is not None and b'"method"' not in data[:START]


def _parse_and_free(holder: list[bytes], scrubber: Scrubber | None) -> Parsed:
    """The worker's copy is freed as soon as it has been scrubbed."""
    return parse(holder.pop(), scrubber)
