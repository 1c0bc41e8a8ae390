import base64
import hashlib
import re
import subprocess
import sys

import pytest

from pki.grant import parse_selector
from tests.console.parts import GRANTS, MARKED_NAME, MARKED_TOOL, MARKUP, PAGES, Visitor, hold
from tests.support.gateway import eventually

STATUS = "/console/status"


@pytest.mark.parametrize("role", GRANTS)
def test_each_role_has_only_its_own_pages(site, role):
    visitor = Visitor(site, role)
    assert visitor.http.get("/console/").headers["location"] == PAGES[role]
    for owner, path in PAGES.items():
        page = visitor.get(path)
        assert page.status == (200 if owner in (role, "caller") else 403)
        offered = {link.get("href", "") for link in page.all(tag="a")} & set(PAGES.values())
        assert offered == {PAGES[role], "/console/me"}


@pytest.mark.parametrize("http2", [True, False])
@pytest.mark.parametrize("path", [*PAGES.values(), "/console/nowhere"])
def test_a_page_may_load_nothing_but_its_own_style(site, path, http2):
    role = next((role for role in PAGES if PAGES[role] == path), "caller")
    response = Visitor(site, role, f"{role} {http2}", http2).http.get(path)
    (style,) = re.findall(r"<style>(.*?)</style>", response.text, re.S)
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    assert set(response.headers["content-security-policy"].split("; ")) == {
        "default-src 'none'",
        f"style-src 'sha256-{digest}'",
        "img-src data:",
        "form-action 'self'",
        "base-uri 'none'",
        "frame-ancestors 'none'",
    }
    assert response.headers["cache-control"] == "no-store"
    assert not re.search(r'<script| style=|(href|src|action)="(https?:)?//', response.text)


def test_a_failed_authentication_is_a_page_that_tells_nothing_of_the_gateway(site):
    leaver = Visitor(site, "admin", "leaver")
    assert "prod" in leaver.get(STATUS).text
    site.ca.revoke("leaver")
    page = leaver.get(STATUS)
    assert page.status == 403
    assert "Your certificate is revoked" in page.text
    assert "prod" not in page.text
    assert site.audit(identity="leaver", reason="revoked", method=f"GET {STATUS}")
    assert leaver.http.get("/api/v1/status").json()["error"]["data"]["reason"] == "revoked"


def test_an_admin_blocks_and_unblocks(site):
    admin, target = Visitor(site, "admin"), site.client(MARKED_NAME + " 2")
    page = admin.submit(STATUS, f"{STATUS}/block", name=f" {MARKED_NAME} 2", serial="", note=MARKUP)
    assert MARKUP in page.text
    assert not page.all(id="planted")
    assert target.call("search").reason == "blocked"
    (button,) = page.all(tag="button", name="name")
    page = admin.submit(STATUS, f"{STATUS}/unblock", name=button["value"])
    assert "Nobody is blocked" in page.text
    assert target.call("search", text="back").text == "back"
    assert site.audit(identity="admin", method="admin/unblock", decision="allowed")


def test_a_block_of_present_certificates_spares_a_replacement(site):
    admin, old = Visitor(site, "admin"), site.client("robbed")
    page = admin.submit(STATUS, f"{STATUS}/block", name="robbed", issued_before="now")
    assert "issued before" in page.text
    assert old.call("search").reason == "blocked"
    assert site.client("robbed").call("search", text="new").text == "new"
    admin.submit(STATUS, f"{STATUS}/unblock", name="robbed")


def test_a_form_that_names_nobody_says_so(site):
    page = Visitor(site, "admin").submit(STATUS, f"{STATUS}/block", name="", serial="")
    assert page.status == 400
    assert "give either a name or a serial" in page.text


def test_status_shows_what_is_wrong_and_restarts_a_backend(gateway):
    failing = [sys.executable, "-S", "-c", f"raise SystemExit({MARKUP!r})".replace("{{7*7}}", "")]
    gateway.start(backends={"b": gateway.backend(), "broken": {"command": failing}})
    admin, alice = Visitor(gateway, "admin"), gateway.client("alice")
    assert not gateway.reload(lisen="typo")
    page = eventually(lambda: "onerror" in (page := admin.get(STATUS)).text and page)
    for expected in ("broken failing", "lisen", "CRL", "Test CA"):
        assert expected in page.text
    assert not page.all(id="planted")
    before = alice.call("inspect").json["pid"]
    assert admin.submit(STATUS, f"{STATUS}/restart", backend="b").status == 200
    assert alice.call("inspect").json["pid"] != before


def test_hold_preview_approve_result(site):
    alice, bob = site.client("alice"), Visitor(site, "approver", "bob")
    address = hold(alice, id=7, why="old\u202egnp.exe")
    assert bob.get("/console/approvals").all(tag="a", href=address)
    text = bob.get(address).text
    for shown in ("alice", "delete", "destructive", "cannot be undone", "its history", "as bob"):
        assert shown in text
    assert "id 7 why old⟦U+202E⟧gnp.exe" in text
    page = bob.submit(address, address, approve="true", note="Fine\r\nby me")
    assert "By bob" in page.text and "Fine by me" in page.text and "has not run yet" in page.text
    assert page.refreshes
    assert alice.call("delete", id=7, why="old\u202egnp.exe").reason is None
    page = bob.get(address)
    assert "ran, and succeeded" in page.text
    assert not page.all(tag="form") and not page.refreshes
    assert "asked for before" in bob.get(hold(alice, id=7, why="old\u202egnp.exe")).text


def test_a_denial_is_final(site):
    carol, bob = site.client("carol"), Visitor(site, "approver", "bob")
    address = hold(carol, id=8)
    token = bob.get(address).token(address)
    assert "did not run" in bob.post(address, token=token, approve="false").text
    again = bob.post(address, token=token, approve="true")
    assert "too late, and changed nothing" in again.text and "Denied By bob" in again.text
    assert carol.call("delete", id=8).reason == "approval_denied"


def test_an_approver_sees_neither_own_calls_nor_uncovered_ones(site):
    address = hold(site.client("dave"), id=9)
    narrow = parse_selector("b/search")
    for visitor in (
        Visitor(site, "approver", "dave"),
        Visitor(site, "approver", "erin", approves=(narrow,)),
    ):
        assert not visitor.get("/console/approvals").all(href=address)
        assert visitor.get(address).status == 403


def test_the_queue_refreshes_until_paused(site):
    bob = Visitor(site, "approver", "bob")
    assert bob.get("/console/approvals").refreshes
    assert not bob.get("/console/approvals?paused=1").refreshes


def test_markup_stays_text(site):
    eve = site.client(MARKED_NAME, tools=["*/*"], attributes={"agent": MARKUP})
    address = hold(eve, MARKED_TOOL, **{MARKUP: MARKUP})
    bob, auditor = Visitor(site, "approver", "bob"), Visitor(site, "auditor")
    for page in (bob.get("/console/approvals"), bob.get(address), auditor.get("/console/audit")):
        assert all(text in page.text for text in (MARKED_NAME, MARKED_TOOL, MARKUP))
        assert not page.all(id="planted")


def test_the_daemon_and_the_api_do_without_jinja():
    script = "import sys, mtlsgw.daemon.serve, mtlsgw.admin.app; sys.exit('jinja2' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
