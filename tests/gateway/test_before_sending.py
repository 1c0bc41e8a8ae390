"""A request that is allowed, while its backend is slow to start or has stopped reading."""

import sys
from pathlib import Path

import httpx2
import pytest

from pki.grant import Role
from tests.support.gateway import eventually

KEY = {"mtlsgw/idempotencyKey": "k"}
UNRELIABLE = """
import json, os, sys, time
results = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": dict(tools={}, resources={})},
    "tools/list": {"tools": [{"name": name, "inputSchema": {} } for name in ("work", "deafen")]},
}
for call in map(json.loads, sys.stdin):
    params = call.get("params", {})
    if deaf := params.get("name") == "deafen":
        os.close(0)
    if "id" in call and params.get("uri") != "test://unanswered":
        result = results.get(call["method"], {"content": []})
        print(json.dumps({"jsonrpc": "2.0", "id": call["id"], "result": result}), flush=True)
    time.sleep(30 * deaf)
"""


def unreliable(**settings):
    return {"b": {"command": [sys.executable, "-c", UNRELIABLE], **settings}}


def give_up_on_a_call(gateway, meta, reload=False):
    backend = gateway.backend("--delay", "3", tools={"echo": {"rate": "1/h", "tags": ["in"]}})
    gateway.start(backends={"b": backend}, flows=[{"after": "in", "then": "in", "within": "1s"}])
    alice = gateway.client("alice")
    eventually(alice.tools)
    impatient = gateway.connect(alice.identity)
    impatient.http.timeout = httpx2.Timeout(30, read=1)
    with pytest.raises(httpx2.ReadTimeout):
        impatient.call("echo", meta, text="hi")
    impatient.http.close()
    assert not reload or gateway.reload()
    [result] = eventually(lambda: gateway.audit(type="result", tool="echo"))
    return alice, (result["outcome"], result.get("sent"))


def test_a_keyed_call_goes_on_if_its_client_leaves_while_the_child_starts(gateway):
    alice, outcome = give_up_on_a_call(gateway, KEY)
    assert outcome == ("ok", None) and alice.call("echo", KEY, text="hi").text == "hi"
    assert len(gateway.received()) == 1


@pytest.mark.parametrize(("meta", "reload"), [(None, False), (KEY, True)])
def test_any_other_call_is_recorded_as_cancelled_and_not_sent(gateway, meta, reload):
    _, outcome = give_up_on_a_call(gateway, meta, reload)
    assert outcome == ("cancelled", False) and not gateway.received()


def test_a_call_that_is_sent_again_has_one_record_so_its_signature_verifies(gateway):
    gateway.start(name="test", backends=unreliable(tools={"work": {"signed": True}}))
    alice = gateway.client("alice")
    assert alice.call("deafen").reason is None
    assert gateway.run("call", "work", "{}", identity=alice.identity).returncode == 0
    assert "backend b for alice failed" in gateway.log
    assert [r["type"] for r in gateway.audit(tool="work")] == ["decision", "result"]
    gateway.stop()
    assert "each signature holds" in gateway.run("audit", "verify").stdout


def test_one_unanswered_subscription_does_not_end_the_others(gateway):
    alice = gateway.start(backends=unreliable(timeout="1s")).client("alice", resources=["b"])
    with alice.listening(["test://1", "test://unanswered", "test://2"]):
        assert alice.acknowledged == {"resourceSubscriptions": ["test://1", "test://2"]}


@pytest.mark.parametrize("size", [10, 300_000])
def test_a_request_that_a_busy_child_has_not_read_is_withdrawn_by_a_block(gateway, size):
    command = [sys.executable, "-S", str(Path(__file__).with_name("pausing_backend.py"))]
    gateway.start(backends={"b": gateway.backend(shared=True) | {"command": command}})
    alice, bob = gateway.client("alice"), gateway.client("bob")
    admin = gateway.client("root", roles=Role.ADMIN)

    def sent(client, text):
        before = len(gateway.audit(decision="allowed"))
        call = client.in_background(lambda duplicate: duplicate.call("echo", text=text))
        eventually(lambda: len(gateway.audit(decision="allowed")) > before)
        return call

    (pause := gateway.records / "b.pause").write_text("tools/call")
    ahead = [sent(alice, "busy")]
    eventually(gateway.received)
    ahead += [sent(alice, "a" * 300_000)] if size == 10 else []  # It fills the pipe.
    unwanted, behind = sent(bob, "b" * size), sent(alice, "behind")
    assert admin.http.post("/api/v1/block", json={"name": "bob"}).is_success
    assert unwanted.result(30).reason == "blocked"
    pause.unlink()
    assert {call.result(30).text for call in (*ahead, behind)} == {"the result"}
    callers = {call["params"]["_meta"]["mtlsgw/caller"]["name"] for call in gateway.received()}
    assert callers == {"alice"}


@pytest.mark.parametrize("reason", ["blocked", "backend_unavailable"])
def test_a_withdrawn_request_counts_as_not_sent_and_is_not_sent_again(gateway, reason):
    command = [sys.executable, "-S", str(Path(__file__).with_name("pausing_backend.py"))]
    backend = gateway.backend(shared=True, timeout="60s" if reason == "blocked" else "3s")
    gateway.start(backends={"b": backend | {"command": command}})
    alice, bob = gateway.client("alice"), gateway.client("bob")
    admin = gateway.client("root", roles=Role.ADMIN)
    (pause := gateway.records / "b.pause").write_text("tools/call")
    busy = alice.in_background(lambda duplicate: duplicate.call("echo", text="busy"))
    eventually(gateway.received)
    text = "b" * 300_000  # More than the pipe holds.
    waiting = bob.in_background(lambda duplicate: duplicate.call("write", KEY, text=text))
    eventually(lambda: gateway.audit(decision="allowed", tool="write"))
    if reason == "blocked":
        assert admin.http.post("/api/v1/block", json={"name": "bob"}).is_success
    assert waiting.result(30).reason == reason
    [result] = eventually(lambda: gateway.audit(type="result", tool="write"))
    assert result["sent"] is False
    pause.unlink()
    busy.result(30)
    admin.http.post("/api/v1/unblock", json={"name": "bob"})
    assert gateway.connect(bob.identity).call("write", KEY, text=text).text == "the result"
    assert [call["params"]["name"] for call in gateway.received()] == ["echo", "write"]
