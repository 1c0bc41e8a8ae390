"""Any node's console serves the whole fleet."""

import pytest

from tests.console.parts import GRANTS, Page, hold
from tests.support.gateway import eventually

pytestmark = pytest.mark.outside


def test_a_form_from_one_node_decides_at_another_and_both_show_the_audit_log(fleet):
    backend = {"tools": {"echo": {"access": "operate"}}}
    fleet.start(2, backend, approvals={"wait": "1ms"})
    alice, bob = fleet.everywhere("alice"), fleet.everywhere("bob", **GRANTS["approver"])
    address = hold(alice[0], "echo", text="hi")
    form = {"token": Page(bob[0].http.get(address)).token(address), "approve": "true"}
    assert bob[1].http.post(address, data=form).status_code == 303
    assert alice[0].call("echo", text="hi").text == "hi"

    auditor = fleet.admins()[0].http
    eventually(lambda: "2 chains in the fleet" in auditor.get("/console/audit").text)
    (row,) = eventually(lambda: auditor.get("/api/v1/audit?identity=bob").json()["rows"])
    assert row["node"] == "node1"
    newest = Page(auditor.get("/console/audit?limit=1"))
    assert Page(auditor.get(newest.all(rel="next")[0]["href"])).status == 200
