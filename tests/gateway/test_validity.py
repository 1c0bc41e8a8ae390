"""Who gets in, and how soon that stops."""

import shutil
import subprocess

import httpx2
import pytest

from pki.authority import Authority
from pki.grant import Kind, Role, Selector
from tests.gateway.helpers import in_flight
from tests.support.gateway import LEGACY, MODERN, PATIENCE, eventually, grant


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_revocation_reaches_the_next_call_and_all_that_is_open(gateway, version):
    gateway.start(backends={"b": gateway.backend()})
    alice, bob = gateway.client("alice", version), gateway.client("bob", version)
    assert alice.call("echo", text="hi").text == "hi"
    waiting = in_flight(gateway, alice)
    with alice.listening(toolsListChanged=True) as notifications:
        assert gateway.run("revoke", "alice", program="mtlsgw-ca").returncode == 0
        refused = alice.call("echo")
        assert (refused.status, refused.reason) == (403, "revoked")
        assert waiting.result(5).reason == "revoked"
        assert notifications.get(timeout=5)["error"]["data"]["reason"] == "revoked"
        assert notifications.get(timeout=PATIENCE) is None
    assert gateway.audit(identity="alice", tool="echo", reason="revoked")
    assert eventually(lambda: gateway.received(method="notifications/cancelled"))
    assert bob.call("echo", text="hi").text == "hi"


def test_revocation_ends_a_call_that_waits_for_its_clients_answer(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice", capabilities={"elicitation": {}})
    assert alice.call("ask").result["resultType"] == "input_required"
    gateway.ca.revoke("alice")
    assert eventually(lambda: gateway.received(method="notifications/cancelled"))


def test_expiry_ends_an_open_stream_and_then_the_handshake(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.connect(gateway.issue("alice", lifetime=4, tools=["echo"]))
    with alice.listening(toolsListChanged=True) as notifications:
        assert notifications.get(timeout=PATIENCE)["error"]["data"]["reason"] == "expired"
    with pytest.raises(httpx2.TransportError, match=r"(?i)expired"):
        eventually(lambda: gateway.connect(alice.identity).call("echo").reason != "expired")
    eventually(lambda: gateway.audit(method="handshake", reason="expired"))


def test_unauthenticated_peers_get_the_tls_alert_and_the_log_says_why(gateway):
    gateway.start()
    foreign = gateway.folder / "foreign"
    Authority.create(gateway.folder / "other-ca", "Other").issue("mallory", grant(["*/*"]), foreign)
    curl = ["curl", "-sS", "--http2", "--cacert", gateway.site / "ca/ca.pem", gateway.url + "/mcp"]
    identity = ["--cert", foreign / "cert.pem", "--key", foreign / "key.pem"]
    for options, reason in (([], "no_certificate"), (identity, "unknown_ca")):
        assert subprocess.run([*curl, *options], capture_output=True).returncode != 0
        eventually(lambda reason=reason: reason in gateway.log and gateway.audit(reason=reason))
    assert "'mallory' at 127.0.0.1" in gateway.log


def test_what_the_gateway_cannot_honour_refuses_the_certificate(gateway):
    gateway.start(name="prod", backends={"b": gateway.backend()})
    elsewhere = gateway.client("alice", tools=["echo"], gateways=("staging",))
    unknown = gateway.client("bob", tools=["echo"], deny=(Selector(Kind.TAG, "payments"),))
    assert elsewhere.call("echo").reason == "wrong_gateway"
    assert unknown.call("echo").reason == "unknown_tag"
    assert gateway.client("carol", tools=["echo"], gateways=("prod",)).call("echo").reason is None
    assert len(gateway.received()) == 1


def test_publish_brings_a_crl_from_a_ca_that_the_gateway_cannot_reach(gateway):
    shutil.copy(gateway.site / "ca/ca.pem", gateway.site / "ca.pem")
    gateway.start(backends={"b": gateway.backend()}, trust={"ca": "ca.pem", "crl": "crl.pem"})
    admin, alice = gateway.issue("admin", roles=Role.ADMIN), gateway.client("alice")
    assert alice.call("echo").reason == "crl_missing"
    assert "--role admin" in gateway.run("publish", "ca", identity=alice.identity).stderr
    assert "CRL in force" in gateway.run("publish", "ca", identity=admin).stdout
    assert alice.call("echo").reason is None
    gateway.ca.revoke("alice")
    assert alice.call("echo").reason is None
    assert "1 revoked" in gateway.run("publish", "ca", identity=admin).stdout
    assert alice.call("echo").reason == "revoked"
    gateway.stop()
    assert gateway.start().connect(alice.identity).call("echo").reason == "revoked"
    assert gateway.audit(identity="admin", method="admin/publish")


def test_a_block_holds_at_once_and_over_a_restart_until_it_is_lifted(gateway):
    gateway.start(backends={"b": gateway.backend()})
    admin, alice = gateway.issue("admin", roles=Role.ADMIN), gateway.client("alice")
    assert gateway.run("block", "admin", identity=alice.identity).returncode == 1
    waiting = in_flight(gateway, alice)
    assert gateway.run("block", "alice", "--note", "lost", identity=admin).returncode == 0
    assert alice.call("echo").reason == waiting.result(5).reason == "blocked"
    gateway.stop()
    alice = gateway.start().connect(alice.identity)
    assert alice.call("echo").reason == "blocked"
    assert "alice, by admin" in gateway.run("status", identity=admin).stdout
    assert gateway.run("unblock", "alice", identity=admin).returncode == 0
    assert alice.call("echo").reason is None
    assert "not blocked" in gateway.run("unblock", "alice", identity=admin).stderr
    assert gateway.run("block", "alice", "--issued-before", "now", identity=admin).returncode == 0
    assert alice.call("echo").reason == "blocked"
    assert gateway.client("alice").call("echo").reason is None
    assert len(gateway.audit(identity="admin", method="admin/block")) == 2
