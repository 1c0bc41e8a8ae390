"""The preview of a call that was made with a token."""

import pytest

from pki.grant import Role
from tests.console.parts import Visitor, hold


@pytest.mark.parametrize("blocked", ["al@x", "bot"], ids=["the person", "the delegate"])
def test_the_preview_says_that_the_caller_is_blocked(site, gateway, blocked):
    site.start({"b": gateway.backend(tools={"echo": {"approval": "always"}})}, name_claim="email")
    assert gateway.reload(approvals={"wait": "1ms"})
    address = hold(site.through(site.delegate(), site.delegated("u1", email="Al@x")), "echo")
    bob, admin = Visitor(gateway, "approver"), gateway.client("root", roles=Role.ADMIN)
    assert "runs once" in bob.get(address).text
    assert admin.http.post("/api/v1/block", json={"name": blocked}).status_code == 200
    assert "its caller's name is blocked" in bob.get(address).text
