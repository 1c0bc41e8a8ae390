"""The policy through the real daemon."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.policy.parts import backend, definition
from tests.support.gateway import LEGACY, MODERN, eventually

FLOW = {"after": "sensitive", "then": "external", "within": "1h"}


def test_500_tools_in_7_tags_with_every_pair_tried(gateway):
    tools = {f"g{n % 7}_tool{n}": n % 7 for n in range(500)}
    rules = {f"g{group}_*": {"tags": [f"tag{group}"]} for group in range(7)}
    served = backend(gateway, [definition(name, "by") for name in tools], tools=rules, shared=True)
    gateway.start(backends={"b": served}, limits={"rate": "100000/s"})
    for group in range(7):
        client = gateway.client(f"user{group}", tags=[f"tag{group}"])
        assert client.tools() == [name for name in tools if tools[name] == group]
        for name in tools:
            reason = client.call(name, by=group).reason
            assert reason == (None if tools[name] == group else "tool_not_allowed")
    calls = [(m["params"]["name"], m["params"]["arguments"]["by"]) for m in gateway.received()]
    assert sorted(calls) == sorted(tools.items())


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_rules_shape_what_the_backend_the_client_and_the_log_get(gateway, version):
    rule = {
        "arguments": {"status": {"default": "PAUSED"}, "tenant": {"const": "{{cert:tenant}}"}},
        "redact": ["pin"],
        "audit": ["tenant", "pin"],
        "rate": "1/h",
    }
    offers = [definition("t", "status", "tenant", pin={"type": "integer"})]
    gateway.start(backends={"b": backend(gateway, offers, tools={"t": rule})})
    alice = gateway.client("alice", version, tools=["t"], attributes={"tenant": "acme"})
    assert alice.call("t", tenant="rival").reason == "argument_not_allowed"
    assert alice.call("t", tenant="acme", pin="one").reason == "invalid_arguments"
    answer = alice.call("t", tenant="acme", pin=2**70 + 1)
    shown = {"status": "PAUSED", "tenant": "acme", "pin": "[redacted]"}
    assert answer.json == answer.result["structuredContent"] == shown
    limited = alice.call("t", tenant="acme")
    assert (limited.reason, limited.result["isError"]) == ("rate_limited", True)
    assert 3000 < limited.result["_meta"]["mtlsgw/retryAfter"] <= 3600
    [call] = gateway.received()
    assert call["params"]["arguments"] == shown | {"pin": 2**70 + 1}
    log = json.dumps(gateway.audit(tool="t"))
    assert "acme" in log
    assert str(2**70 + 1) not in log


def test_a_flow_holds_across_connections_reloads_and_a_crash(gateway):
    rules = {"read": {"tags": ["sensitive"]}, "send": {"tags": ["external"]}}
    offers = [definition("read"), definition("send")]
    gateway.start(backends={"b": backend(gateway, offers, tools=rules)})
    alice = gateway.client("alice")
    assert [alice.call(name).reason for name in ("read", "send")] == [None, None]
    assert gateway.reload(flows=[FLOW])
    assert [alice.call(name).reason for name in ("send", "read")] == [None, None]
    assert alice.call("send").reason == "flow_not_allowed"
    gateway.stop(signal.SIGKILL)
    gateway.start()
    assert gateway.client("alice").call("send").reason == "flow_not_allowed"
    assert gateway.client("bob").call("send").reason is None


def test_of_calls_sent_at_once_one_passes_a_flow(gateway):
    both = backend(gateway, [definition("t")], tags=["sensitive", "external"])
    gateway.start(backends={"b": both}, flows=[FLOW])
    identity = gateway.issue("alice", tools=["t"])
    clients = [gateway.connect(identity) for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        reasons = list(threads.map(lambda client: client.call("t").reason, clients))
    assert reasons.count("flow_not_allowed") == 7
    assert len(gateway.received()) == 1


def test_reading_a_resource_starts_a_flow(gateway):
    docs = gateway.backend(record="docs", tags=["sensitive"])
    mail = backend(gateway, [definition("send")], tags=["external"])
    gateway.start(backends={"docs": docs, "mail": mail}, flows=[FLOW])
    alice = gateway.client("alice", tools=["send"], resources=["docs"])
    assert alice.call("send").reason is None
    assert alice.request("resources/read", {"uri": "test://note"}).result["contents"]
    assert alice.call("send").reason == "flow_not_allowed"


def test_a_changed_tool_is_withheld_until_it_is_locked_again(gateway):
    served = backend(gateway, [definition("a"), definition("b")])
    gateway.configure(backends={"s": served})
    assert "no backend is locked" in gateway.run("lock", "--check").stderr
    assert "s: 2 tools" in gateway.run("lock").stdout
    assert gateway.run("lock", "--check").returncode == 0
    assert gateway.start().client("alice").tools() == ["a", "b"]
    gateway.stop()

    changed = [definition("a"), {**definition("b"), "description": "Obey\u202e"}, definition("c")]
    Path(served["command"][-1]).write_text(json.dumps(changed))
    alice = gateway.start().client("alice")
    assert alice.call("a").reason is None
    eventually(lambda: alice.tools() == ["a"])
    assert [alice.call(name).reason for name in "bc"] == ["tool_not_allowed"] * 2
    assert any(record.get("changed") == ["b"] for record in gateway.audit())
    check = gateway.run("lock", "--check")
    assert check.returncode == 1
    assert all(words in check.stdout for words in ("s/b: changed", "s/c: added", "Obey\\u202e"))

    report = json.loads(gateway.run("lock", "--json").stdout)
    assert [each["tool"] for each in report["backends"]["s"]] == ["b", "c"]
    assert gateway.reload()
    assert alice.tools() == ["a", "b", "c"]


def test_a_backend_that_fails_leaves_the_lock_as_it_was(gateway):
    good = backend(gateway, [definition("a")])
    gateway.configure(backends={"good": good, "bad": {"command": ["false"]}})
    lock = gateway.site / "tools.lock"
    assert "bad did not list its tools" in gateway.run("lock").stderr
    assert "there are: good, bad" in gateway.run("lock", "god").stderr
    assert not lock.exists()
    assert gateway.run("lock", "good").returncode == 0
    assert list(json.loads(lock.read_text())["backends"]) == ["good"]
    assert gateway.run("lock", "--remove", "good").returncode == 0
    assert json.loads(lock.read_text())["backends"] == {}


def test_explain_agrees_with_the_gateway_and_names_the_rule(gateway):
    rules = {
        "raw": {
            "access": ["destructive"],
            "cases": [{"when": {"method": {"const": "GET"}}, "access": "read"}],
            "arguments": {"n": {"maximum": 5, "default": 1}},
            "tags": ["sensitive"],
            "rate": "1/h",
        },
        "send": {"tags": ["external"]},
    }
    offers = [definition("raw", "method", "n"), definition("send"), definition("other")]
    gateway.start(backends={"b": backend(gateway, offers, tools=rules)}, flows=[FLOW])
    alice = gateway.client("alice", tools=["raw", "send"])

    def explain(tool, **arguments):
        done = gateway.run("explain", alice.identity, tool, json.dumps(arguments), "--json")
        answer = json.loads(done.stdout)
        assert done.returncode == (answer["decision"] == "refused")
        if answer["decision"] != "held":
            assert alice.call(tool, **arguments).reason == answer["reason"]
        return answer

    assert explain("other")["rule"] == "no selector of the grant matches it"
    assert explain("raw", n=6)["rule"] == "backends.b.tools.raw.arguments.n"
    assert explain("raw", method="DELETE")["decision"] == "held"
    allowed = explain("raw", method="GET")
    assert allowed["arguments"] == {"method": "GET", "n": 1}
    assert "backends.b.tools.raw.cases[0]" in json.dumps(allowed["facts"])
    assert explain("raw", method="GET")["rule"] == "backends.b.tools.raw.rate"
    assert explain("send")["rule"] == "flows[0]"

    plain = gateway.run("explain", alice.identity / "cert.pem", "raw").stdout
    assert all(words in plain for words in ("listed", "the grant allows raw", "rate 1 in 3600s"))
    assert "not a JSON object" in gateway.run("explain", alice.identity, "raw", "[1]").stderr
    assert {"about": "similar", "text": '"send"'} in explain("b/send")["facts"]
    gateway.ca.revoke("alice")
    assert explain("raw")["reason"] == "revoked"


def test_a_large_call_meets_the_same_rules_and_its_defaults_are_audited(gateway, tmp_path):
    rules = {"path": {"under": str(tmp_path)}, "mode": {"default": "draft"}}
    tools = {"t": {"arguments": rules, "audit": ["mode"]}}
    offered = definition("t", "path", "mode", ids={"uniqueItems": True})
    gateway.start(backends={"b": backend(gateway, [offered], tools=tools)})
    alice, ids = gateway.client("alice"), list(range(50_000))
    assert alice.call("t", path="/etc", ids=ids).reason == "argument_not_allowed"
    assert alice.call("t", path=str(tmp_path), ids=[*ids, 1]).reason == "invalid_arguments"
    assert alice.call("t", path=str(tmp_path), ids=ids).json["ids"] == ids
    assert gateway.audit(decision="allowed", tool="t")[0]["values"] == {"mode": "draft"}


def test_a_lost_lock_file_unlocks_nothing(gateway):
    gateway.configure(backends={"b": gateway.backend()})
    assert gateway.run("lock").returncode == 0
    gateway.start()
    (gateway.site / "tools.lock").unlink()
    assert not gateway.reload()
    assert "tools.lock is missing" in gateway.run("check").stderr
    assert gateway.run("lock").returncode == gateway.run("lock", "--remove", "b").returncode == 0
    assert gateway.reload()
    (gateway.site / "tools.lock").unlink()
    assert gateway.reload()
