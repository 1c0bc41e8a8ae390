"""Seeing and deciding requests for approval. The commands and the console both come here."""

import re
from functools import partial
from itertools import islice

import msgspec
import trio

from mtlsgw.admin.outlook import Outlook, outlook_of
from mtlsgw.admin.request import AdminRequest
from mtlsgw.controls.approvals import Approval, objection
from mtlsgw.controls.idempotency import ExecutionTable
from mtlsgw.controls.records import lock_of
from mtlsgw.protocol.messages import Json, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.visible import visible, visible_value
from mtlsgw.secrets.broker import forgotten_at
from mtlsgw.store.records import Transaction

WORD = re.compile('[^ "]+')
MOST_LISTED = 1000
LISTED_ARGUMENTS = 4096  # In a list, arguments of more bytes than this are null: never cut short.
LONGEST_NOTE = 1000
GLIMPSE, GLIMPSED = 120, 40  # Characters of all the arguments, and of each name and value.


class ShowBody(msgspec.Struct, forbid_unknown_fields=True):
    """The request for approval to show."""

    id: str


class DecideBody(msgspec.Struct, forbid_unknown_fields=True):
    """An approver's decision on one request."""

    id: str
    approve: bool
    note: str = ""


async def pending(request: AdminRequest) -> list[Json]:
    """The requests that this approver may decide, oldest first."""
    settings, caller = request.runtime.settings, request.caller

    def read(records: Transaction) -> list[_Facts]:
        waiting = _table(request, records).approvals.pending()
        theirs = [a for a in waiting if not objection(settings, caller, a)]
        return _facts(request, records, theirs[:MOST_LISTED], LISTED_ARGUMENTS)

    return await _previews(request, await request.runtime.store.transact(read))


async def preview(request: AdminRequest, id: str) -> Json:
    def read(records: Transaction) -> list[_Facts]:
        table, settings = _table(request, records).approvals, request.runtime.settings
        approval = table.find_for(settings, request.caller, id.strip().lower())
        return _facts(request, records, [approval], approval.size)

    return (await _previews(request, await request.runtime.store.transact(read)))[0]


async def decide(request: AdminRequest, id: str, approve: bool, note: str = "") -> Json:
    """Approve or deny a request, for good. Returns its preview."""
    if len(note) > LONGEST_NOTE:
        raise Refused(Reason.BAD_REQUEST, f"A note may have {LONGEST_NOTE} characters at most.")
    runtime, id, note = request.runtime, id.strip().lower(), note.strip()

    def find(records: Transaction) -> Approval:
        return _table(request, records).approvals.undecided(runtime.settings, request.caller, id)

    def record(records: Transaction) -> None:
        _table(request, records).approvals.decide(
            runtime.settings, request.caller, id, approve, note
        )

    subject, act = (await runtime.store.transact(find)).subject, "approve" if approve else "deny"
    async with request.change(act, subject.tool, approval=id, caller=subject.identity, note=note):
        await runtime.store.transact(record, lock=lock_of(subject.identity))
    return await preview(request, id)


async def show(request: AdminRequest, body: ShowBody) -> Json:
    return await preview(request, body.id)


async def decide_request(request: AdminRequest, body: DecideBody) -> Json:
    return await decide(request, body.id, body.approve, body.note)


def _table(request: AdminRequest, records: Transaction) -> ExecutionTable:
    return request.runtime.controls.table(records, request.runtime.settings)


class _Facts(msgspec.Struct):
    approval: Approval
    arguments: Json | None
    state: str
    outcome: str | None
    earlier: Json | None
    awaited: bool
    forgotten: bool


def _facts(
    request: AdminRequest, records: Transaction, approvals: list[Approval], largest: int
) -> list[_Facts]:
    """What the store says of each request. Arguments of over `largest` bytes are left out."""
    table, awaited = _table(request, records), request.runtime.controls.awaited(records)
    return [
        _Facts(
            each,
            _arguments(table, each) if each.size <= largest else None,
            each.state_at(records.now),
            _outcome(table, each),
            _earlier(table, each, records.now),
            each.id in awaited,
            each.requested <= forgotten_at(records, each.subject.identity),
        )
        for each in approvals
    ]


def _arguments(table: ExecutionTable, approval: Approval) -> Json:
    if (arguments := table.approvals.arguments(approval.id)) is None:
        message = f"The arguments of request {approval.id} are missing from the store."
        raise Refused(Reason.STORE_UNAVAILABLE, message)
    return arguments


def _earlier(table: ExecutionTable, approval: Approval, now: float) -> Json | None:
    if (before := table.approvals.get(approval.earlier)) is None:
        return None
    about = {"id": before.id, "state": before.state_at(now), "requested": before.requested}
    return about | {"outcome": _outcome(table, before)}


def _outcome(table: ExecutionTable, approval: Approval) -> str | None:
    if approval.outcome or approval.state != "used":
        return approval.outcome
    execution = table.get(approval.execution)
    return "running" if execution and not table.is_lost(execution) else Reason.OUTCOME_UNKNOWN.value


async def _previews(request: AdminRequest, facts: list[_Facts]) -> list[Json]:
    """Built in a thread, since long arguments take a while."""
    runtime, outlooks = request.runtime, []
    await runtime.snapshot.trust.refresh()
    for each in facts:  # Trust belongs to the event loop.
        known = each.state, each.outcome, each.awaited, each.forgotten
        outlooks.append(outlook_of(runtime, each.approval, *known))
        await trio.lowlevel.checkpoint()
    return await trio.to_thread.run_sync(list, map(partial(_preview, request), facts, outlooks))


def _glimpse(facts: _Facts) -> str:
    """The beginning of the arguments on one line. Values are JSON, so none can pass for a name."""
    if facts.arguments is None:
        return f"({facts.approval.size:,} bytes of arguments)"
    pairs = (
        f"{_cut(_name(name), GLIMPSED)}={visible(_cut(encode(value).decode(), GLIMPSED))}"
        for name, value in islice(facts.arguments.items(), GLIMPSE)
    )
    return _cut(" ".join(pairs), GLIMPSE)


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}…"


def _shown(arguments: Json) -> list[Json]:
    return [{"name": _name(name), "value": visible_value(arguments[name])} for name in arguments]


def _name(name: str) -> str:
    """A name in quotes, unless it is one word, so that `"path "` cannot pass for `path`."""
    return visible(name if WORD.fullmatch(name) else encode(name).decode())


def _preview(request: AdminRequest, facts: _Facts, outlook: Outlook) -> Json:
    approval, subject, decision = facts.approval, facts.approval.subject, facts.approval.decision
    attributes = {visible(name): visible(value) for name, value in subject.attributes.items()}
    return {
        "id": approval.id,
        "state": facts.state,
        "identity": visible(subject.identity),
        "agent": attributes.get("agent"),
        "attributes": attributes,
        "backend": visible(subject.backend),
        "tool": visible(subject.tool),
        "description": visible(subject.description, lines=True),
        "classes": subject.classes,
        "arguments": None if facts.arguments is None else _shown(facts.arguments),
        "glimpse": _glimpse(facts),
        "consequence": subject.consequence,
        "reversible": subject.reversible,
        "requested": approval.requested,
        "expires": approval.expires,
        "approver": visible(request.caller.name),
        "decided_by": decision and visible(decision.by),
        "decided": decision and decision.time,
        "note": decision and visible(decision.note),
        "outcome": facts.outcome,
        "obstacle": outlook.obstacle,
        "outlook": outlook.text,
        "earlier": facts.earlier,
    }
