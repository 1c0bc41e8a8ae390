"""The audit log, for auditors. Every read is bounded, and runs in a thread, one at a time."""

import math
import time
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

import msgspec
import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.admin.request import AdminRequest, as_struct
from mtlsgw.audit.fleet import FleetReader, open_reader
from mtlsgw.audit.format import END, Head
from mtlsgw.audit.query import FIELDS, Filter
from mtlsgw.audit.reader import Reader, parse_time
from mtlsgw.audit.verify import VerifyReport, verify
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from pki.errors import UserError

T = TypeVar("T")

MINUTE, HOUR = 60, 3600
# How many steps each span has, and how long one is.
STEPS = {"1h": (60, MINUTE), "24h": (48, 30 * MINUTE), "7d": (56, 3 * HOUR), "30d": (60, 12 * HOUR)}
NEWEST_CHECKED = 3000  # Records. The whole chain is for `mtlsgw audit verify`.
MOST_WAITING = 16
SEARCH_FIELDS = (*FIELDS, "only", "since", "until", "before", "limit")

# Readers share the interpreter with calls, so a second one would only slow both.
_turn = trio.CapacityLimiter(1)


class Paging(msgspec.Struct):
    """Which page of a search is wanted."""

    before: Annotated[int, msgspec.Meta(gt=0, le=END - 1)] | None = None  # The last `cursor`.
    limit: Annotated[int, msgspec.Meta(gt=0, le=500)] = 50


class Period(msgspec.Struct, forbid_unknown_fields=True):
    """How far back the counts go."""

    span: Literal["1h", "24h", "7d", "30d"] = "24h"


async def search(request: AdminRequest, asked: dict[str, str]) -> Json:
    """One page of rows. `asked` has the options of `mtlsgw audit show`."""
    if unknown := sorted(asked.keys() - set(SEARCH_FIELDS)):
        message = f"A search takes no {unknown[0][:40]!r}, only {', '.join(SEARCH_FIELDS)}."
        raise Refused(Reason.BAD_REQUEST, message)
    times = {name: _time(asked.get(name)) for name in ("since", "until")}
    wanted, paging = as_struct({**asked, **times}, Filter), as_struct(asked, Paging)
    page = await _read(lambda: _reader(request).page(wanted, paging.limit, paging.before))
    return msgspec.structs.asdict(page)


async def counts(request: AdminRequest, period: Period) -> Json:
    """Everyone's decisions, in steps that begin on round times. The last step holds now."""
    number, step = STEPS[period.span]
    end = (math.floor(time.time() / step) + 1) * step
    edges = range(end - number * step, end + 1, step)
    totals = await _read(lambda: _reader(request).counts(edges))
    steps = [
        {"time": start, "allowed": each.allowed, "refused": each.refused}
        for start, each in zip(edges, totals, strict=False)
    ]
    return {"span": period.span, "step": step, "steps": steps}


async def chain(request: AdminRequest) -> Json:
    """This gateway's own chain: its extent, and whether its newest stretch verifies."""
    audit = request.runtime.audit
    reader, head = Reader(audit.folder), audit.head
    summary, report, nodes = await _read(
        lambda: (reader.summary(), _verify_newest(reader, audit.public_key, head), _nodes(request))
    )
    return {
        "chain": summary.chain,
        "writable": audit.healthy,
        "first": summary.first.seq,
        "begun": summary.first.time,
        "last": summary.last.seq,
        "signed_through": report.signed_through,
        "head": str(summary.signed),
        "files": summary.files,
        "size": summary.size,
        "checked": {"ok": report.ok, **msgspec.to_builtins(report)},
        "nodes": nodes,
    }


def _nodes(request: AdminRequest) -> list[Json]:
    """How far each chain of a fleet has reached the store."""
    reader = _reader(request)
    chains = reader.chains().values() if isinstance(reader, FleetReader) else ()
    return [
        {
            "node": each.node,
            "chain": each.chain,
            "last": each.last_seq,
            "time": each.last and each.last.time,
            "closed": each.closed,
        }
        for each in sorted(chains, key=lambda each: each.node)
    ]


def _verify_newest(reader: Reader, key: Ed25519PublicKey, head: Head) -> VerifyReport:
    """Verify up to the writer's own `head`, so that an end that was cut or rewritten shows too."""
    lines = reader.lines(max(head.seq - NEWEST_CHECKED, 0), head.seq + 1)
    return verify(lines, key, [head], partial=True)


def _reader(request: AdminRequest) -> Reader | FleetReader:
    return open_reader(request.runtime.store, request.runtime.settings.state_dir)


def _time(text: str | None) -> float | None:
    try:
        return None if text is None else parse_time(text)
    except UserError as error:
        raise Refused(Reason.BAD_REQUEST, f"{error}.") from None


async def _read(work: Callable[[], T]) -> T:
    if _turn.statistics().tasks_waiting >= MOST_WAITING:
        raise Refused(Reason.OVERLOADED, "Too many are reading the audit log; try again soon.")
    try:
        return await trio.to_thread.run_sync(work, limiter=_turn)
    except (UserError, OSError) as error:
        message = f"The audit log cannot be read: {error}."
        raise Refused(Reason.AUDIT_UNAVAILABLE, message) from None
