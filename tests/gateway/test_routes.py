"""The route table is complete, and the real gateway enforces each of its rows."""

import pytest

from mtlsgw.admin.app import HANDLERS
from mtlsgw.admin.console.app import PAGES
from mtlsgw.gateway import routes
from pki.grant import Role
from tests.controls.scenario import EVERY_TOOL
from tests.support.gateway import Gateway

MTLS_ROUTES = [route for route in routes.ROUTES if route.listener is routes.MTLS]
GRANTS = {
    routes.ANY: {"tools": ["*/*"]},
    routes.ADMIN: {"roles": Role.ADMIN},
    routes.AUDITOR: {"roles": Role.AUDITOR},
    routes.APPROVER: {"approves": EVERY_TOOL},
}
REFUSALS = ("role_required", "cannot_approve")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    gateway = Gateway(tmp_path_factory.mktemp("routes"))
    yield gateway.start(limits={"rate": "10000/s"})
    gateway.close()


def refused(client, route):
    method, path = route.target.replace("*", "POST").replace("{id}", "0" * 12).split()
    response = client.http.request(method, path, json={} if method == "POST" else None)
    return response.status_code == 403 and any(reason in response.text for reason in REFUSALS)


def test_each_handler_has_a_route_and_each_route_a_handler():
    in_the_table = {route.handler for route in MTLS_ROUTES}
    assert in_the_table == {"mcp", "metadata", *HANDLERS, *PAGES}


def test_only_these_routes_are_open_to_a_caller_with_no_role():
    assert {route.handler for route in routes.ROUTES if route.role is routes.ANY} == {
        *("mcp", "metadata", "whoami", "renewal", "login_needs", "login", "logout"),
        *("console_home", "console_me", "healthz", "readyz", "metrics"),
    }
    on_the_token_port = {r.handler for r in routes.ROUTES if r.listener is routes.TOKEN}
    assert on_the_token_port == {"mcp", "metadata"}


@pytest.mark.parametrize("role", GRANTS, ids=lambda role: role.name)
def test_a_role_opens_its_own_routes_and_no_other_roles(gateway, role):
    client = gateway.client(role.name.lower(), **GRANTS[role])
    for route in MTLS_ROUTES:
        assert refused(client, route) == (route.role not in (routes.ANY, role)), route


def test_a_delegate_has_no_route_that_needs_a_certificates_own_holder(gateway):
    delegate = gateway.client("bot", tools=["*/*"], attributes={"delegate": "true"})
    for route in MTLS_ROUTES:
        own = route.credential in (routes.HOLDER, routes.PUBLISHER)
        assert refused(delegate, route) == own, route


def test_only_paths_that_people_type_may_end_in_a_slash():
    def handler(path):
        return routes.find(routes.MTLS, "GET", path).handler

    assert [handler(path) for path in ("/mcp/", "/console/", "/api/v1/whoami/")] == [
        "mcp",
        "console_home",
        "not_found",
    ]
