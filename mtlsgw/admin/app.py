"""The JSON API under /api/v1/. `gateway.routes` says who may use each handler."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from mtlsgw.admin import approvals, audit, catalog, identities, leavers, logins, operations, renames
from mtlsgw.admin.request import AdminRequest
from mtlsgw.gateway.http import HttpExchange
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.protocol.refusals import Reason, Refused

T = TypeVar("T")
Handler = Callable[[AdminRequest], Awaitable[Any]]


def with_body(kind: type[T], handler: Callable[[AdminRequest, T], Awaitable[Any]]) -> Handler:
    async def read_then_handle(request: AdminRequest) -> Any:
        return await handler(request, await request.body(kind))

    return read_then_handle


def with_query(kind: type[T], handler: Callable[[AdminRequest, T], Awaitable[Any]]) -> Handler:
    return lambda request: handler(request, request.query(kind))


HANDLERS: dict[str, Handler] = {
    "whoami": identities.whoami,
    "renewal": identities.renewal,
    "approvals": approvals.pending,
    "approvals_show": with_body(approvals.ShowBody, approvals.show),
    "approvals_decide": with_body(approvals.DecideBody, approvals.decide_request),
    "blocks": identities.list_blocks,
    "block": with_body(identities.BlockBody, identities.block),
    "unblock": with_body(identities.BlockTarget, identities.unblock),
    "confirm": with_body(identities.ConfirmBody, identities.confirm),
    "forget": with_body(leavers.ForgetBody, leavers.forget),
    "status": operations.status,
    "publish": operations.publish,
    "restart": with_body(operations.RestartBody, operations.restart),
    "move": with_body(renames.MoveBody, renames.move),
    "tools_new": catalog.new_tools,
    "tools_accept": with_body(catalog.AcceptToolsBody, catalog.accept),
    "tools_release": with_body(catalog.ReleaseBody, catalog.release),
    "login_needs": with_body(logins.BackendBody, logins.needs),
    "login": with_body(logins.LoginBody, logins.login),
    "logout": with_body(logins.BackendBody, logins.logout),
    "audit": with_query(dict[str, str], audit.search),
    "audit_counts": with_query(audit.Period, audit.counts),
    "audit_chain": audit.chain,
    "audit_accept": with_body(audit.AcceptBody, audit.accept),
}


async def administer(runtime: Runtime, exchange: HttpExchange) -> None:
    """Serve one request of the API or the console."""
    if exchange.route.handler not in HANDLERS:
        from mtlsgw.admin.console.app import serve  # Commands alone never need it in memory.

        return await serve(AdminRequest(runtime, exchange))
    if b"origin" in exchange.headers:  # Browsers send certificates unasked, for any site's page.
        raise Refused(Reason.ORIGIN_NOT_ALLOWED, "The API is not for web pages.")
    answer = await HANDLERS[exchange.route.handler](AdminRequest(runtime, exchange))
    await exchange.answer(200, answer, [(b"cache-control", b"no-store")])
