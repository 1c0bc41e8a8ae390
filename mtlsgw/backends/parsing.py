"""Scrubs and parses a backend's message: on the event loop if that is quick, else in a worker."""

from contextlib import suppress
from functools import partial

import msgspec
import trio

from mtlsgw.protocol.backend_side import Line, answered_id, parse_intact_line, parse_line
from mtlsgw.secrets.scrub import Scrubber
from mtlsgw.shares import Share
from mtlsgw.workers import WorkerFailed

ALWAYS_QUICK = 2**13  # Bytes.
QUICK_IF_PLAIN = 2**22  # For a message that needs neither scrubbing nor repair.
WORKER_SECONDS = 20  # Of CPU time.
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


async def parse_in_worker(data: bytes, scrubber: Scrubber | None, share: Share) -> Parsed | None:
    """None if it takes more time or memory than is allowed."""
    # Shielded, so that a reply is not lost because its backend exits right after it.
    with trio.CancelScope(shield=True), suppress(WorkerFailed):
        return await share.in_worker(partial(parse, data, scrubber), WORKER_SECONDS)
    return None
