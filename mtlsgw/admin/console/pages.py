"""Each page asks the API and hands the answer to a template. None decides anything."""

from typing import Literal
from urllib.parse import urlencode

import msgspec

from mtlsgw.admin import approvals, identities, operations
from mtlsgw.admin import audit as audit_api
from mtlsgw.admin.console import chart
from mtlsgw.admin.console.guard import read_form
from mtlsgw.admin.console.render import HtmlPage, Redirect
from mtlsgw.admin.request import AdminRequest, as_struct, fields_of
from mtlsgw.controls.approvals import is_approver
from mtlsgw.identity.caller import Caller
from pki.grant import Role, grant_as_lines, grant_from_json

APPROVALS, AUDIT, STATUS = "/console/approvals", "/console/audit", "/console/status"


class RefreshQuery(msgspec.Struct):
    """Whether a page has stopped refreshing itself."""

    paused: bool = False


class DecisionForm(msgspec.Struct, forbid_unknown_fields=True):
    """An approver's decision, as the form sends it."""

    approve: bool
    note: str = ""


class DoneQuery(msgspec.Struct):
    """The change that was just made, for the status page to confirm."""

    done: Literal["restart", "block", "unblock"] | None = None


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
    return HtmlPage("preview", {"call": call, "paused": request.query(RefreshQuery).paused})


async def decide(request: AdminRequest, id: str) -> Redirect:
    form = await read_form(request, DecisionForm)
    await approvals.decide(request, id, form.approve, " ".join(form.note.split()))
    return Redirect(f"{APPROVALS}/{id}")


async def audit(request: AdminRequest) -> HtmlPage:
    asked = fields_of(request.exchange.scope["query_string"])
    period = as_struct({k: v for k, v in asked.items() if k == "span"}, audit_api.Period)
    search = {k: v for k, v in asked.items() if k != "span"}

    def link(**changes: object) -> str:
        fields = {**asked, "before": None, **changes}
        return f"{AUDIT}?" + urlencode({k: v for k, v in fields.items() if v is not None})

    values = {"asked": asked, "link": link, "spans": audit_api.STEPS, "span": period.span}
    return HtmlPage(
        "audit",
        {
            **values,
            "page": await audit_api.search(request, search),
            "chart": chart.draw(await audit_api.counts(request, period)),
            "chain": await audit_api.chain(request),
        },
    )


async def status(request: AdminRequest) -> HtmlPage:
    return HtmlPage(
        "status", {**await operations.status(request), "done": request.query(DoneQuery).done}
    )


async def restart(request: AdminRequest) -> Redirect:
    await operations.restart(request, await read_form(request, operations.RestartBody))
    return Redirect(f"{STATUS}?done=restart")


async def block(request: AdminRequest) -> Redirect:
    await identities.block(request, await read_form(request, identities.BlockBody))
    return Redirect(f"{STATUS}?done=block")


async def unblock(request: AdminRequest) -> Redirect:
    await identities.unblock(request, await read_form(request, identities.BlockTarget))
    return Redirect(f"{STATUS}?done=unblock")
