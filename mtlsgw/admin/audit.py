"""The audit log, for auditors. Every read is bounded, and runs in a thread, one at a time."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal, TypeVar

import msgspec
import trio
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from mtlsgw.admin.request import AdminRequest, as_struct
from mtlsgw.audit.chains import ChainCopy, Verdict, check_lines
from mtlsgw.audit.damage import Damage
from mtlsgw.audit.fleet import FleetReader, open_reader
from mtlsgw.audit.format import END, Head
from mtlsgw.audit.query import FIELDS, NAMES, Filter, SourcedRow
from mtlsgw.audit.reader import Reader, parse_time
from mtlsgw.audit.verify import VerifyReport, verify
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from pki.errors import UserError

T = TypeVar("T")

MINUTE, HOUR = 60, 3600
# How many steps each span has, and how long one is.
STEPS = {"1h": (60, MINUTE), "24h": (48, 30 * MINUTE), "7d": (56, 3 * HOUR), "30d": (60, 12 * HOUR)}
NEWEST_CHECKED = 3000  # Records, at each request. The whole log is verified in the background.
MOST_DAMAGE_LISTED = 20
MOST_ROWS = 500
MOST_WAITING = 16
WORST_FIRST: tuple[Verdict, ...] = ("failed", "unsigned", "verified")
SEARCH_FIELDS = (*FIELDS, "only", "since", "until", "before", "limit")

# Readers share the interpreter with calls, so a second one would only slow both.
_turn = trio.CapacityLimiter(1)


class Paging(msgspec.Struct):
    """Which page of a search is wanted."""

    before: Annotated[int, msgspec.Meta(gt=0, le=END - 1)] | None = None  # The last `cursor`.
    limit: Annotated[int, msgspec.Meta(gt=0, le=MOST_ROWS)] = 50


class Period(msgspec.Struct, forbid_unknown_fields=True):
    """How far back the counts go."""

    span: Literal["1h", "24h", "7d", "30d"] = "24h"


class AcceptBody(msgspec.Struct, forbid_unknown_fields=True):
    """What the administrator has found out about the damage, for the audit log."""

    note: Annotated[str, msgspec.Meta(max_length=1000)] = ""


async def search(request: AdminRequest, asked: dict[str, str]) -> Json:
    """One page of rows, each verified. `asked` has the options of `mtlsgw audit show`."""
    wanted, paging = _filter(asked), as_struct(asked, Paging)
    page = await _read(lambda: _reader(request).page(wanted, paging.limit, paging.before))
    verifier = request.runtime.verifier
    disk = verifier.disk_copy()  # After the page was read, so that its head covers every row.
    own = None if request.runtime.store.shared else disk.head.chain
    verdicts = await _read(lambda: _verify_rows(page.rows, verifier.shown_copies(disk), own))
    rows: list[Json] = [
        row | {"integrity": each} for row, each in zip(page.rows, verdicts, strict=True)
    ]
    verifier.doubt(row["seq"] for row in rows if row["integrity"] == "failed")
    return {"rows": rows, "cursor": page.cursor, "unreadable": page.unreadable}


async def respell(request: AdminRequest, asked: dict[str, str]) -> dict[str, str]:
    """The names in a search that the log spells in another case, if that finds a row."""
    wanted, texts = _filter(asked), {name: asked[name] for name in NAMES if name in asked}
    lowered = {name: text.lower() for name, text in texts.items() if text != text.lower()}
    # A search in lower case reaches much further back than one in any case.
    if lowered and await _first_row(request, _filter(asked | lowered)):
        return lowered
    row = await _first_row(request, replace(wanted, any_case=True)) if texts else None
    spelt = {
        name: value[: len(text) - 1] + "*" if text.endswith("*") else value
        for name, text in texts.items()
        if row and isinstance(value := row.get(name), str)
    }
    return {name: text for name, text in spelt.items() if text != texts[name]}


async def _first_row(request: AdminRequest, wanted: Filter) -> SourcedRow | None:
    return next(iter((await _read(lambda: _reader(request).page(wanted, 1))).rows), None)


def _filter(asked: dict[str, str]) -> Filter:
    if unknown := sorted(asked.keys() - set(SEARCH_FIELDS)):
        message = f"A search takes no {unknown[0][:40]!r}, only {', '.join(SEARCH_FIELDS)}."
        raise Refused(Reason.BAD_REQUEST, message)
    times = {name: _time(asked.get(name)) for name in ("since", "until")}
    return as_struct({**asked, **times}, Filter)


def _verify_rows(
    rows: list[SourcedRow], copies: dict[str, ChainCopy], own: str | None
) -> list[Verdict]:
    """Each row's verdict is the worst among its lines. Outside a fleet, all are of chain `own`."""
    chains = [own or row["chain"] for row in rows]
    lines: dict[str, list[bytes]] = defaultdict(list)
    for row, chain in zip(rows, chains, strict=True):
        lines[chain] += row.lines
    found = {name: check_lines(copies[name], lines[name]) for name in lines.keys() & copies.keys()}
    return [
        min((found.get(chain, {}).get(line, "failed") for line in row.lines), key=WORST_FIRST.index)
        for row, chain in zip(rows, chains, strict=True)
    ]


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
    """This gateway's own chain: its extent, and what is known of the whole log's integrity."""
    audit = request.runtime.audit
    reader, head = Reader(audit.folder), audit.head
    summary, report, nodes = await _read(
        lambda: (reader.summary(), _verify_newest(reader, audit.public_key, head), _nodes(request))
    )
    request.runtime.verifier.doubt(problem.seq for problem in report.problems)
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
        "verification": await verification(request),
        "nodes": nodes,
    }


async def verification(request: AdminRequest) -> Json:
    """What verifying the whole log in the background has found."""
    verifier = request.runtime.verifier
    await verifier.refresh()
    damage = verifier.damage
    return {
        "state": verifier.state,
        "verified": verifier.verified,
        "error": verifier.error,
        "unsigned": verifier.unsigned,
        "problems": len(damage),
        "damage": [_damage(each) for each in damage[:MOST_DAMAGE_LISTED]],
    }


async def accept(request: AdminRequest, body: AcceptBody) -> Json:
    """Stop reporting as new the damage that has been found so far."""
    async with request.change("accept_damage", None, note=body.note):
        accepted = await request.runtime.verifier.accept(request.caller.name)
    return {"accepted": [_damage(each) for each in accepted]}


def _damage(damage: Damage) -> Json:
    shown = {k: v for k, v in msgspec.structs.asdict(damage).items() if k != "can_end"}
    return shown | {"summary": str(damage)}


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
