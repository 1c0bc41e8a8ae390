"""Seeing and deciding requests for approval. The commands and the console both come here."""

import re

import msgspec
import trio

from mtlsgw.admin.request import AdminRequest
from mtlsgw.controls.approvals import Approval, objection
from mtlsgw.controls.idempotency import ExecutionTable
from mtlsgw.controls.records import lock_of
from mtlsgw.protocol.messages import Json, encode
from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.protocol.visible import visible, visible_value
from mtlsgw.store.records import Transaction

WORD = re.compile('[^ "]+')
MOST_LISTED = 1000
LISTED_ARGUMENTS = 4096  # In a list, arguments of more bytes than this are null: never cut short.
LONGEST_NOTE = 1000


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
        return [
            _facts(request, records, a, a.size <= LISTED_ARGUMENTS) for a in theirs[:MOST_LISTED]
        ]

    return await _previews(request, await request.runtime.store.transact(read))


async def preview(request: AdminRequest, id: str) -> Json:
    def read(records: Transaction) -> _Facts:
        table, settings = _table(request, records).approvals, request.runtime.settings
        return _facts(
            request, records, table.find_for(settings, request.caller, id.strip().lower())
        )

    return (await _previews(request, [await request.runtime.store.transact(read)]))[0]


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
    return ExecutionTable(
        request.runtime.controls.encrypted, records, request.runtime.settings.idempotency
    )


class _Facts(msgspec.Struct):
    approval: Approval
    arguments: Json | None
    state: str
    outcome: str | None
    earlier: Json | None


def _facts(
    request: AdminRequest, records: Transaction, approval: Approval, whole: bool = True
) -> _Facts:
    table, now = _table(request, records), records.now
    arguments = table.approvals.arguments(approval.id) if whole else None
    if whole and arguments is None:
        message = f"The arguments of request {approval.id} are missing from the store."
        raise Refused(Reason.STORE_UNAVAILABLE, message)
    earlier = None
    if approval.earlier and (before := table.approvals.get(approval.earlier)):
        earlier = {"id": before.id, "state": before.state_at(now), "requested": before.requested}
        earlier["outcome"] = _outcome(table, before)
    return _Facts(approval, arguments, approval.state_at(now), _outcome(table, approval), earlier)


def _outcome(table: ExecutionTable, approval: Approval) -> str | None:
    if approval.outcome or approval.state != "used":
        return approval.outcome
    execution = table.get(approval.execution)
    return "running" if execution and not table.is_lost(execution) else Reason.OUTCOME_UNKNOWN.value


async def _previews(request: AdminRequest, facts: list[_Facts]) -> list[Json]:
    """Built in a thread, since long arguments take a while."""
    return await trio.to_thread.run_sync(lambda: [_preview(request, each) for each in facts])


def _shown(arguments: Json) -> list[Json]:
    return [{"name": _name(name), "value": visible_value(arguments[name])} for name in arguments]


def _name(name: str) -> str:
    """A name in quotes, unless it is one word, so that `"path "` cannot pass for `path`."""
    return visible(name if WORD.fullmatch(name) else encode(name).decode())


def _preview(request: AdminRequest, facts: _Facts) -> Json:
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
        "consequence": subject.consequence,
        "reversible": subject.reversible,
        "requested": approval.requested,
        "expires": approval.expires,
        "approver": visible(request.caller.name),
        "decided_by": decision and visible(decision.by),
        "decided": decision and decision.time,
        "note": decision and visible(decision.note),
        "outcome": facts.outcome,
        "earlier": facts.earlier,
    }
