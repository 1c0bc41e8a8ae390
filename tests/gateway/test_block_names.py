"""Blocking a name that nobody has, and blocking yourself."""

from base64 import b64encode

import pytest

from pki.grant import Role
from tests.support.gateway import Gateway


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    gateway = Gateway(tmp_path_factory.mktemp("names"))
    gateway.start(backends={"b": gateway.backend()})
    gateway.admin = gateway.client("admin", roles=Role.ADMIN)
    yield gateway
    gateway.close()


def block(site, **body):
    return site.admin.http.post("/api/v1/block", json=body).json()


def test_a_mistyped_name_is_blocked_with_a_warning_and_the_nearest_names(site):
    alice = site.client("Alice")
    for client in (alice, site.client("bob.smith@example.com")):
        client.call("echo")
    done = site.run("block", "alcie", identity=site.admin.identity)
    assert (done.returncode, done.stdout) == (3, "")
    assert "Nobody named alcie" in done.stderr and "nearest names: alice." in done.stderr
    assert site.client("alcie").call("echo").reason == "blocked"
    assert block(site, name="bob")["nearest"] == ["bob.smith@example.com"]

    done = site.run("block", "ALICE", identity=site.admin.identity)
    assert (done.returncode, done.stderr) == (0, "")
    assert alice.call("echo").reason == "blocked"


def test_a_published_certificate_and_a_seen_serial_are_known(site):
    carol = site.issue("carol", tools=["*/*"])
    serial = site.client("dave").http.get("/api/v1/whoami").json()["serial"]
    upload = {"certificates": b64encode((carol / "cert.pem").read_bytes()).decode()}
    assert site.admin.http.post("/api/v1/publish", json=upload).is_success
    assert block(site, name="carol")["known"]
    assert block(site, serial=serial[:8])["known"]
    assert not block(site, serial=serial[:7])["known"]


def test_blocking_yourself_needs_confirming(site):
    me = site.client("Root", roles=Role.ADMIN)
    serial = me.http.get("/api/v1/whoami").json()["serial"]
    for target in ({"name": "root"}, {"serial": serial[:8]}):
        answer = me.http.post("/api/v1/block", json=target)
        assert answer.json()["error"]["data"]["reason"] == "confirmation_required"
    assert "--yes" in site.run("block", "root", identity=me.identity).stderr
    assert me.http.get("/api/v1/whoami").status_code == 200
    assert site.run("block", "root", "--yes", identity=me.identity).returncode == 0
    assert me.http.get("/api/v1/whoami").status_code == 403


def test_the_root_leads_a_browser_to_the_console(site):
    page = site.admin.http.get("/", follow_redirects=True)
    assert (page.status_code, page.url.path) == (200, "/console/status")
    assert site.admin.http.post("/", json={}).status_code == 404
