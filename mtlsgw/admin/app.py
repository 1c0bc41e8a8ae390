"""The JSON API under /api/v1/. Each handler checks the role that it needs."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from mtlsgw.admin import approvals, audit, identities, leavers, logins, operations
from mtlsgw.admin.request import AdminRequest
from mtlsgw.gateway.exchange import Exchange
from mtlsgw.gateway.runtime import Runtime
from mtlsgw.protocol.refusals import Reason, Refused

T = TypeVar("T")
Handler = Callable[[AdminRequest], Awaitable[Any]]


def taking(kind: type[T], handler: Callable[[AdminRequest, T], Awaitable[Any]]) -> Handler:
    async def with_body(visit: AdminRequest) -> Any:
        return await handler(visit, await visit.body(kind))

    return with_body


def asking(kind: type[T], handler: Callable[[AdminRequest, T], Awaitable[Any]]) -> Handler:
    return lambda visit: handler(visit, visit.query(kind))


ROUTES: dict[str, Handler] = {
    "GET /api/v1/whoami": identities.whoami,
    "GET /api/v1/renewal": identities.renewal,
    "GET /api/v1/approvals": approvals.pending,
    "POST /api/v1/approvals/show": taking(approvals.ShowBody, approvals.show),
    "POST /api/v1/approvals/decide": taking(approvals.DecideBody, approvals.rule),
    "GET /api/v1/blocks": identities.list_blocks,
    "POST /api/v1/block": taking(identities.BlockBody, identities.block),
    "POST /api/v1/unblock": taking(identities.BlockTarget, identities.unblock),
    "POST /api/v1/forget": taking(leavers.Leaver, leavers.forget),
    "GET /api/v1/status": operations.status,
    "POST /api/v1/publish": operations.publish,
    "POST /api/v1/restart": taking(operations.Restart, operations.restart),
    "POST /api/v1/login/needs": taking(logins.BackendBody, logins.needs),
    "POST /api/v1/login": taking(logins.LoginBody, logins.login),
    "POST /api/v1/logout": taking(logins.BackendBody, logins.logout),
    "GET /api/v1/audit": asking(dict[str, str], audit.search),
    "GET /api/v1/audit/counts": asking(audit.Period, audit.counts),
    "GET /api/v1/audit/chain": audit.chain,
}


async def administer(runtime: Runtime, exchange: Exchange) -> None:
    exchange.account.admit()
    if exchange.in_console:
        from mtlsgw.admin.console.app import serve  # Commands alone never need it in memory.

        return await serve(AdminRequest(runtime, exchange))
    handler = ROUTES.get(f"{exchange.scope['method']} {exchange.scope['path']}")
    if handler is None:
        message = "There is nothing here. MCP is served at /mcp, and the console at /console."
        raise Refused(Reason.NOT_FOUND, message)
    if b"origin" in exchange.headers:  # Browsers send certificates unasked, for any site's page.
        raise Refused(Reason.ORIGIN_NOT_ALLOWED, "The API is not for web pages.")
    answer = await handler(AdminRequest(runtime, exchange))
    await exchange.answer(200, answer, [(b"cache-control", b"no-store")])
