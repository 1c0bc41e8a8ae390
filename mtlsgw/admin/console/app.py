"""The console's addresses, and what every page has around it."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from mtlsgw.admin.console import guard, pages
from mtlsgw.admin.console.render import HtmlPage, Redirect, show
from mtlsgw.admin.request import AdminRequest
from mtlsgw.gateway.exchange import Exchange
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.protocol.refusals import Reason, Refused

ID = r"([0-9A-Za-z_-]{1,64})"
ROUTES: dict[str, Callable[..., Awaitable[HtmlPage | Redirect]]] = {
    "GET /console": pages.home,
    "GET /console/me": pages.me,
    "GET /console/approvals": pages.queue,
    f"GET /console/approvals/{ID}": pages.preview,
    f"POST /console/approvals/{ID}": pages.decide,
    "GET /console/audit": pages.audit,
    "GET /console/status": pages.status,
    "POST /console/status/restart": pages.restart,
    "POST /console/status/block": pages.block,
    "POST /console/status/unblock": pages.unblock,
}
HEADINGS = {
    Reason.ROLE_REQUIRED: "This page is for another role",
    Reason.CANNOT_APPROVE: "You cannot decide this",
    Reason.ORIGIN_NOT_ALLOWED: "That request was stopped",
    Reason.NOT_FOUND: "Not found",
    Reason.BAD_REQUEST: "That did not work",
    Reason.REVOKED: "Your certificate is revoked",
    Reason.EXPIRED: "Your certificate has expired",
    Reason.BLOCKED: "You are blocked",
    Reason.RATE_LIMITED: "Too many requests",
    Reason.INTERNAL_ERROR: "Something went wrong",
}


async def serve(visit: AdminRequest) -> None:
    guard.require_own_page(visit)
    scope = visit.exchange.scope
    if scope["method"] == "GET":  # A change, once begun, is seen through.
        visit.exchange.end_on_hangup()
    for pattern, handler in ROUTES.items():
        if match := re.fullmatch(pattern + "/?", f"{scope['method']} {scope['path']}"):
            page = await handler(visit, *match.groups())
            token_for = partial(guard.token_for, visit)
            return await show(visit.exchange, page, **_frame(visit), token_for=token_for)
    raise Refused(Reason.NOT_FOUND, "The console has no such page.")


async def show_refusal(runtime: Runtime, exchange: Exchange, refusal: Refused) -> None:
    heading = HEADINGS.get(refusal.reason, "The gateway refused")
    values = {"heading": heading, "message": refusal.message, "reason": refusal.reason.value}
    page = HtmlPage("refusal", values, exchange.status_for(refusal))
    await show(exchange, page, **_frame(AdminRequest(runtime, exchange)))


def _frame(visit: AdminRequest) -> dict[str, object]:
    """One who was turned away at the door learns nothing of the gateway, not even its name."""
    if not hasattr(visit.exchange, "account"):
        return {"viewer": None, "gateway": None, "tabs": [], "path": ""}
    return {
        "viewer": visit.caller.name,
        "gateway": visit.runtime.settings.name,
        "tabs": pages.tabs_of(visit.caller),
        "path": visit.exchange.scope["path"],
    }
