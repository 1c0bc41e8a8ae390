"""Each page asks the API and hands the answer to a template. None decides anything."""

import time
from urllib.parse import urlencode

import msgspec

from mtlsgw.admin import approvals, identities, operations
from mtlsgw.admin import audit as audit_api
from mtlsgw.admin.console import chart
from mtlsgw.admin.console.filters import TypedFilters, understand
from mtlsgw.admin.console.guard import read_form
from mtlsgw.admin.console.render import HtmlPage, Redirect
from mtlsgw.admin.request import AdminRequest, as_struct, fields_of
from mtlsgw.audit.query import approval_of
from mtlsgw.audit.records import AuditEntry
from mtlsgw.controls.approvals import is_approver
from mtlsgw.identity import blocks
from mtlsgw.identity.caller import Caller
from mtlsgw.protocol.messages import Json
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Role, grant_as_lines, grant_from_json

APPROVALS, AUDIT, STATUS = "/console/approvals", "/console/audit", "/console/status"
JUST_NOW = 60  # Seconds.


class RefreshQuery(msgspec.Struct):
    """Whether a page has stopped refreshing itself."""

    paused: bool = False


class PreviewQuery(RefreshQuery):
    """`late`: the viewer's decision came after another one, or after the request expired."""

    late: bool = False


class DecisionForm(msgspec.Struct, forbid_unknown_fields=True):
    """An approver's decision, as the form sends it."""

    approve: bool
    note: str = ""


class DoneQuery(msgspec.Struct):
    """The change that was just made, for the status page to confirm."""

    done: str | None = None  # restart, block or unblock.
    name: str | None = None  # Whose block it was, or else
    serial: str | None = None  # which certificate's.


def tabs_of(caller: Caller) -> list[tuple[str, str]]:
    """The tabs to show. Access itself is checked by the route table."""
    offered = {
        ("Approvals", APPROVALS): is_approver(caller),
        ("Audit", AUDIT): caller.has_role(Role.AUDITOR),
        ("Status", STATUS): caller.has_role(Role.ADMIN),
    }
    return [tab for tab, is_theirs in offered.items() if is_theirs]


async def home(request: AdminRequest) -> Redirect:
    tabs = tabs_of(request.caller)
    return Redirect(tabs[0][1] if tabs else "/console/me")


async def me(request: AdminRequest) -> HtmlPage:
    who = await identities.whoami(request)
    return HtmlPage("me", {"who": who, "grant": grant_as_lines(grant_from_json(who["grant"]))})


async def queue(request: AdminRequest) -> HtmlPage:
    waiting = await approvals.pending(request)
    values = {"waiting": waiting, "most": approvals.MOST_LISTED}
    return HtmlPage("queue", {**values, "paused": request.query(RefreshQuery).paused})


async def preview(request: AdminRequest, id: str) -> HtmlPage:
    call = await approvals.preview(request, id)
    return HtmlPage(
        "preview", {"call": call, **msgspec.structs.asdict(request.query(PreviewQuery))}
    )


async def decide(request: AdminRequest, id: str) -> Redirect:
    """Lead to the request's page, also after a second click, or if it can no longer be decided."""
    form = await read_form(request, DecisionForm)
    try:
        await approvals.decide(request, id, form.approve, " ".join(form.note.split()))
    except Refused as refusal:
        if refusal.reason is not Reason.CANNOT_APPROVE:
            raise
        call = await approvals.preview(request, id)  # Refuses whoever may not decide it at all.
        is_same = call["decided_by"] == call["approver"] and form.approve != (
            call["state"] == "denied"
        )
        if not is_same:
            address, method = request.exchange.peer.link.address, f"POST {APPROVALS}/{id}"
            request.runtime.observer.rejected(AuditEntry(request.caller, address, method), refusal)
            return Redirect(f"{APPROVALS}/{id}?late=1")
    return Redirect(f"{APPROVALS}/{id}")


async def audit(request: AdminRequest) -> HtmlPage:
    filters = understand(fields_of(request.exchange.scope["query_string"]))
    has_span = "span" in filters.values and "span" not in filters.mistakes
    span = {"span": filters.values.pop("span")} if has_span else {}
    period = as_struct(span, audit_api.Period)
    page = None if filters.mistakes else await _search(request, filters)

    def link(**changes: object) -> str:
        fields = {**span, **filters.values, "before": None, **changes}
        return f"{AUDIT}?" + urlencode({k: v for k, v in fields.items() if v is not None})

    values = {
        "filters": filters,
        "link": link,
        "approval_of": approval_of,
        "spans": audit_api.STEPS,
        "span": period.span,
        "page": page,
        "chart": chart.draw(await audit_api.counts(request, period)),
        "chain": await audit_api.chain(request),
    }
    return HtmlPage("audit", values, 400 if filters.mistakes else 200)


async def _search(request: AdminRequest, filters: TypedFilters) -> Json:
    page = await audit_api.search(request, filters.values)
    if page["rows"] or "before" in filters.values:
        return page
    filters.respell(await audit_api.respell(request, filters.values))
    return await audit_api.search(request, filters.values) if filters.remarks else page


async def status(request: AdminRequest) -> HtmlPage:
    """The address says what was just done. The page confirms that only while it is still so."""
    values = await operations.status(request)
    done = await _confirmed(request, request.query(DoneQuery), values)
    return HtmlPage("status", values | {"done": None} | done)


async def _confirmed(request: AdminRequest, query: DoneQuery, status: Json) -> Json:
    if query.done == "restart":
        times = (pool.backend.restarted for pool in request.runtime.supervisor.pools.values())
        return {"done": "restart"} if time.time() - max(times, default=0) < JUST_NOW else {}
    try:
        named = blocks.new_block(name=query.name, serial=query.serial, by="")
    except Refused:  # It names nobody.
        return {}
    target = blocks.target_of(named)
    in_force = {blocks.target_of(each): each for each in status["blocks"]}
    shown = {"done": query.done, "target": named["name"] or f"serial {named['serial']}"}
    if query.done == "block" and target in in_force:
        about = await identities.look_up(request.runtime, in_force[target])
        return shown | {"warning": about["warning"]}
    # A serial can be given by its start.
    same = (key.startswith(target) or target.startswith(key) for key in in_force)
    is_blocked = target in in_force if named["name"] else any(same)
    return shown if query.done == "unblock" and status["blocks_readable"] and not is_blocked else {}


async def restart(request: AdminRequest) -> Redirect:
    await operations.restart(request, await read_form(request, operations.RestartBody))
    return Redirect(f"{STATUS}?done=restart")


async def block(request: AdminRequest) -> HtmlPage | Redirect:
    form = await read_form(request, identities.BlockBody)
    try:
        return _after("block", await identities.block(request, form))
    except Refused as refusal:
        if refusal.reason is not Reason.CONFIRMATION_REQUIRED:
            raise
        return HtmlPage("confirm_block", {"fields": msgspec.structs.asdict(form)}, 409)


async def unblock(request: AdminRequest) -> Redirect:
    form = await read_form(request, identities.BlockTarget)
    try:
        return _after("unblock", await identities.unblock(request, form))
    except Refused as refusal:
        if refusal.reason is not Reason.NOT_FOUND:  # As after a second click.
            raise
        return _after("unblock", msgspec.structs.asdict(form))


def _after(done: str, target: Json) -> Redirect:
    named = {key: target[key] for key in ("name", "serial") if target[key]}
    return Redirect(f"{STATUS}?{urlencode({'done': done, **named})}")
