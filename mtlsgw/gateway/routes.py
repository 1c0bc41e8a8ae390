"""The route table: every HTTP route, with the listener, credential and role that it requires.

`App` enforces a route's row before its handler runs, so no handler checks these itself.
"""

import enum
import re
from dataclasses import dataclass
from functools import cached_property

from mtlsgw.controls.approvals import is_approver
from mtlsgw.identity.caller import Caller
from mtlsgw.identity.resource import WELL_KNOWN
from mtlsgw.protocol.refusals import Reason, Refused
from pki.grant import Role


class ListenerKind(enum.StrEnum):
    """The port on which a request arrives."""

    MTLS = "listen"  # The handshake demands a client certificate.
    TOKEN = "oauth.listen"  # TLS with no client certificate.
    MONITOR = "monitor"  # Plain HTTP.


class Credential(enum.Enum):
    """Who may use a route. A delegate is a certificate that acts for people with their tokens."""

    NONE = enum.auto()
    CALLER = enum.auto()  # A certificate; a delegate with a token; on the token port, a token.
    CALLER_OR_DELEGATE = enum.auto()  # The same, or a delegate with no token.
    ANY_CERTIFICATE = enum.auto()  # A certificate or a delegate, as itself. No token is read.
    CERTIFICATE = enum.auto()  # A certificate that is no delegate.
    PUBLISHER = enum.auto()  # The same, even if a CRL is stale: it may be bringing a fresh one.


class RouteRole(enum.Enum):
    """What the caller's certificate must grant."""

    ANY = enum.auto()
    ADMIN = enum.auto()  # `--role admin`
    AUDITOR = enum.auto()  # `--role auditor`
    APPROVER = enum.auto()  # `--approves`


@dataclass(frozen=True)
class Route:
    """One row of the table."""

    listener: ListenerKind
    credential: Credential
    role: RouteRole
    target: str  # Method and path. `*` is any method, and `{id}` is one argument.
    handler: str

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        target = re.escape(self.target).replace(r"\*", "[^ ]+")
        return re.compile(target.replace(r"\{id\}", "([0-9A-Za-z_-]{1,64})") + "/?")

    def require_role(self, caller: Caller) -> None:
        if self.role is APPROVER:
            if not is_approver(caller):
                message = "This needs a certificate issued with `--approves`."
                raise Refused(Reason.CANNOT_APPROVE, message)
        elif self.role is not ANY and not caller.has_role(Role[self.role.name]):
            message = f"This needs a certificate issued with `--role {self.role.name.lower()}`."
            raise Refused(Reason.ROLE_REQUIRED, message)


MTLS, TOKEN, MONITOR = ListenerKind
NONE, CALLER, CALLER_OR_DELEGATE, ANY_CERTIFICATE, CERTIFICATE, PUBLISHER = Credential
ANY, ADMIN, AUDITOR, APPROVER = RouteRole

ROUTES = (
    Route(MTLS, CALLER, ANY, "* /mcp", "mcp"),
    Route(TOKEN, CALLER, ANY, "* /mcp", "mcp"),
    Route(MTLS, ANY_CERTIFICATE, ANY, f"GET {WELL_KNOWN}", "metadata"),
    Route(MTLS, ANY_CERTIFICATE, ANY, f"GET {WELL_KNOWN}/mcp", "metadata"),
    Route(TOKEN, NONE, ANY, f"GET {WELL_KNOWN}", "metadata"),
    Route(TOKEN, NONE, ANY, f"GET {WELL_KNOWN}/mcp", "metadata"),
    # The API
    Route(MTLS, CALLER_OR_DELEGATE, ANY, "GET /api/v1/whoami", "whoami"),
    Route(MTLS, ANY_CERTIFICATE, ANY, "GET /api/v1/renewal", "renewal"),
    Route(MTLS, CALLER, ANY, "POST /api/v1/login/needs", "login_needs"),
    Route(MTLS, CALLER, ANY, "POST /api/v1/login", "login"),
    Route(MTLS, CALLER, ANY, "POST /api/v1/logout", "logout"),
    Route(MTLS, CERTIFICATE, APPROVER, "GET /api/v1/approvals", "approvals"),
    Route(MTLS, CERTIFICATE, APPROVER, "POST /api/v1/approvals/show", "approvals_show"),
    Route(MTLS, CERTIFICATE, APPROVER, "POST /api/v1/approvals/decide", "approvals_decide"),
    Route(MTLS, CERTIFICATE, ADMIN, "GET /api/v1/status", "status"),
    Route(MTLS, CERTIFICATE, ADMIN, "GET /api/v1/blocks", "blocks"),
    Route(MTLS, CERTIFICATE, ADMIN, "POST /api/v1/block", "block"),
    Route(MTLS, CERTIFICATE, ADMIN, "POST /api/v1/unblock", "unblock"),
    Route(MTLS, CERTIFICATE, ADMIN, "POST /api/v1/forget", "forget"),
    Route(MTLS, CERTIFICATE, ADMIN, "POST /api/v1/restart", "restart"),
    Route(MTLS, PUBLISHER, ADMIN, "POST /api/v1/publish", "publish"),
    Route(MTLS, CERTIFICATE, AUDITOR, "GET /api/v1/audit", "audit"),
    Route(MTLS, CERTIFICATE, AUDITOR, "GET /api/v1/audit/counts", "audit_counts"),
    Route(MTLS, CERTIFICATE, AUDITOR, "GET /api/v1/audit/chain", "audit_chain"),
    # The console
    Route(MTLS, CERTIFICATE, ANY, "GET /console", "console_home"),
    Route(MTLS, CERTIFICATE, ANY, "GET /console/me", "console_me"),
    Route(MTLS, CERTIFICATE, APPROVER, "GET /console/approvals", "console_queue"),
    Route(MTLS, CERTIFICATE, APPROVER, "GET /console/approvals/{id}", "console_preview"),
    Route(MTLS, CERTIFICATE, APPROVER, "POST /console/approvals/{id}", "console_decide"),
    Route(MTLS, CERTIFICATE, AUDITOR, "GET /console/audit", "console_audit"),
    Route(MTLS, CERTIFICATE, ADMIN, "GET /console/status", "console_status"),
    Route(MTLS, CERTIFICATE, ADMIN, "POST /console/status/restart", "console_restart"),
    Route(MTLS, CERTIFICATE, ADMIN, "POST /console/status/block", "console_block"),
    Route(MTLS, CERTIFICATE, ADMIN, "POST /console/status/unblock", "console_unblock"),
    # The monitor. HEAD is served as GET.
    Route(MONITOR, NONE, ANY, "GET /healthz", "healthz"),
    Route(MONITOR, NONE, ANY, "GET /readyz", "readyz"),
    Route(MONITOR, NONE, ANY, "GET /metrics", "metrics"),
)
NOT_FOUND = Route(MTLS, CERTIFICATE, ANY, "", "not_found")  # For any other request, on any port.
_ANY_METHOD = {(r.listener, r.target[2:]): r for r in ROUTES if r.target[0] == "*"}  # For speed.


def find(listener: ListenerKind, method: str, path: str) -> Route:
    if route := _ANY_METHOD.get((listener, path)):
        return route
    target = f"{method} {path}"
    for route in ROUTES:
        if route.listener is listener and route.pattern.fullmatch(target):
            return route
    return NOT_FOUND


def not_found(listener: ListenerKind) -> Refused:
    console = ", and the console at /console" if listener is MTLS else ""
    return Refused(Reason.NOT_FOUND, f"There is nothing here. MCP is served at /mcp{console}.")
