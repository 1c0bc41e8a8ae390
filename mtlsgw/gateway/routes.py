"""The route table: every HTTP route, with the listener, credential and role that it requires.

`App` enforces a route's row before its handler runs, so no handler checks these itself. The
monitor has an app of its own, which serves only the monitor's rows.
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
    HOLDER = enum.auto()  # A certificate that is no delegate.
    HOLDER_OR_DELEGATE = enum.auto()  # The same, or a delegate as itself. No token is read.
    PUBLISHER = enum.auto()  # A holder, even if a CRL is stale: it may be bringing a fresh one.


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
        slash = "/?" if self.handler.startswith(("mcp", "console")) else ""  # People type these.
        target = re.escape(self.target).replace(r"\*", "[^ ]+")
        return re.compile(target.replace(r"\{id\}", "([0-9A-Za-z_-]{1,64})") + slash)

    def require_role(self, caller: Caller) -> None:
        if self.role is APPROVER:
            if not is_approver(caller):
                message = "This needs a certificate issued with `--approves`."
                raise Refused(Reason.CANNOT_APPROVE, message)
        elif self.role is not ANY and not caller.has_role(Role[self.role.name]):
            message = f"This needs a certificate issued with `--role {self.role.name.lower()}`."
            raise Refused(Reason.ROLE_REQUIRED, message)


MTLS, TOKEN, MONITOR = ListenerKind.MTLS, ListenerKind.TOKEN, ListenerKind.MONITOR
NONE, CALLER, CALLER_OR_DELEGATE = Credential.NONE, Credential.CALLER, Credential.CALLER_OR_DELEGATE
HOLDER, HOLDER_OR_DELEGATE = Credential.HOLDER, Credential.HOLDER_OR_DELEGATE
PUBLISHER = Credential.PUBLISHER
ANY, ADMIN, AUDITOR, APPROVER = (
    RouteRole.ANY,
    RouteRole.ADMIN,
    RouteRole.AUDITOR,
    RouteRole.APPROVER,
)

ROUTES = (
    Route(MTLS, CALLER, ANY, "* /mcp", "mcp"),
    Route(TOKEN, CALLER, ANY, "* /mcp", "mcp"),
    Route(MTLS, HOLDER_OR_DELEGATE, ANY, f"GET {WELL_KNOWN}", "metadata"),
    Route(MTLS, HOLDER_OR_DELEGATE, ANY, f"GET {WELL_KNOWN}/mcp", "metadata"),
    Route(TOKEN, NONE, ANY, f"GET {WELL_KNOWN}", "metadata"),
    Route(TOKEN, NONE, ANY, f"GET {WELL_KNOWN}/mcp", "metadata"),
    # The API
    Route(MTLS, CALLER_OR_DELEGATE, ANY, "GET /api/v1/whoami", "whoami"),
    Route(MTLS, HOLDER_OR_DELEGATE, ANY, "GET /api/v1/renewal", "renewal"),
    Route(MTLS, CALLER, ANY, "POST /api/v1/login/needs", "login_needs"),
    Route(MTLS, CALLER, ANY, "POST /api/v1/login", "login"),
    Route(MTLS, CALLER, ANY, "POST /api/v1/logout", "logout"),
    Route(MTLS, HOLDER, APPROVER, "GET /api/v1/approvals", "approvals"),
    Route(MTLS, HOLDER, APPROVER, "POST /api/v1/approvals/show", "approvals_show"),
    Route(MTLS, HOLDER, APPROVER, "POST /api/v1/approvals/decide", "approvals_decide"),
    Route(MTLS, HOLDER, ADMIN, "GET /api/v1/status", "status"),
    Route(MTLS, HOLDER, ADMIN, "GET /api/v1/blocks", "blocks"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/block", "block"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/unblock", "unblock"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/forget", "forget"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/confirm", "confirm"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/restart", "restart"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/move", "move"),
    Route(MTLS, HOLDER, ADMIN, "GET /api/v1/tools/new", "tools_new"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/tools/accept", "tools_accept"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/tools/release", "tools_release"),
    Route(MTLS, HOLDER, ADMIN, "POST /api/v1/audit/accept", "audit_accept"),
    Route(MTLS, PUBLISHER, ADMIN, "POST /api/v1/publish", "publish"),
    Route(MTLS, HOLDER, AUDITOR, "GET /api/v1/audit", "audit"),
    Route(MTLS, HOLDER, AUDITOR, "GET /api/v1/audit/counts", "audit_counts"),
    Route(MTLS, HOLDER, AUDITOR, "GET /api/v1/audit/chain", "audit_chain"),
    # The console
    Route(MTLS, HOLDER, ANY, "GET /", "console_home"),
    Route(MTLS, HOLDER, ANY, "GET /console", "console_home"),
    Route(MTLS, HOLDER, ANY, "GET /console/me", "console_me"),
    Route(MTLS, HOLDER, APPROVER, "GET /console/approvals", "console_queue"),
    Route(MTLS, HOLDER, APPROVER, "GET /console/approvals/{id}", "console_preview"),
    Route(MTLS, HOLDER, APPROVER, "POST /console/approvals/{id}", "console_decide"),
    Route(MTLS, HOLDER, AUDITOR, "GET /console/audit", "console_audit"),
    Route(MTLS, HOLDER, ADMIN, "GET /console/status", "console_status"),
    Route(MTLS, HOLDER, ADMIN, "POST /console/status/restart", "console_restart"),
    Route(MTLS, HOLDER, ADMIN, "POST /console/status/block", "console_block"),
    Route(MTLS, HOLDER, ADMIN, "POST /console/status/unblock", "console_unblock"),
    # The monitor. HEAD is served as GET.
    Route(MONITOR, NONE, ANY, "GET /healthz", "healthz"),
    Route(MONITOR, NONE, ANY, "GET /readyz", "readyz"),
    Route(MONITOR, NONE, ANY, "GET /metrics", "metrics"),
)
NOT_FOUND = Route(MTLS, HOLDER, ANY, "", "not_found")  # For any other request, on any port.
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
