"""Serving the console's pages. `gateway.routes` says who may use each one."""

from collections.abc import Awaitable, Callable
from functools import partial

from mtlsgw.admin.console import guard, pages
from mtlsgw.admin.console.render import HtmlPage, Redirect, show
from mtlsgw.admin.request import AdminRequest
from mtlsgw.gateway.http import HttpExchange
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.protocol.refusals import Reason, Refused

PAGES: dict[str, Callable[..., Awaitable[HtmlPage | Redirect]]] = {
    "console_home": pages.home,
    "console_me": pages.me,
    "console_queue": pages.queue,
    "console_preview": pages.preview,
    "console_decide": pages.decide,
    "console_audit": pages.audit,
    "console_status": pages.status,
    "console_restart": pages.restart,
    "console_block": pages.block,
    "console_unblock": pages.unblock,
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


async def serve(request: AdminRequest) -> None:
    guard.require_own_page(request)
    exchange, route = request.exchange, request.exchange.route
    if exchange.scope["method"] == "GET":  # A change, once begun, goes on if the browser leaves.
        exchange.on_hangup(exchange.interrupt)
    match = route.pattern.fullmatch(f"{exchange.scope['method']} {exchange.scope['path']}")
    assert match is not None
    page = await PAGES[route.handler](request, *match.groups())
    await show(exchange, page, **_frame(request), token_for=partial(guard.token_for, request))


async def show_refusal(runtime: Runtime, exchange: HttpExchange, refusal: Refused) -> None:
    heading = HEADINGS.get(refusal.reason, "The gateway refused")
    values = {"heading": heading, "message": refusal.message, "reason": refusal.reason.value}
    page = HtmlPage("refusal", values, exchange.status_for(refusal))
    await show(exchange, page, **_frame(AdminRequest(runtime, exchange)))


def _frame(request: AdminRequest) -> dict[str, object]:
    """The values around every page. An unauthenticated peer gets none, not even the name."""
    if not hasattr(request.exchange, "account"):
        return {"viewer": None, "gateway": None, "tabs": [], "path": ""}
    return {
        "viewer": request.caller.name,
        "gateway": request.runtime.settings.name,
        "tabs": pages.tabs_of(request.caller),
        "path": request.exchange.scope["path"],
    }
