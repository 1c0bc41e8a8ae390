"""What is done at one node holds at all."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtlsgw.protocol.sealing import Signature
from tests.client.stdio_client import Connect, enrol, modern, text_of
from tests.controls.scenario import EVERY_TOOL, HELD, KEY, held, replayed
from tests.gateway.helpers import in_flight
from tests.support.gateway import LEGACY, MODERN, eventually

pytestmark = pytest.mark.outside

ASKABLE = {"elicitation": {}}


def reasons(clients, tool="echo"):
    return [client.call(tool).reason for client in clients]


def test_a_block_or_a_revocation_holds_everywhere_within_a_second(fleet):
    first, _, third = fleet.start()
    admins, alice = fleet.admins(), fleet.everywhere("alice")
    bob, carol = fleet.everywhere("bob"), fleet.everywhere("carol")
    assert reasons(alice + bob + carol) == [None] * 9
    waiting = in_flight(third, alice[2])

    assert admins[0].http.post("/api/v1/block", json={"name": "alice"}).is_success
    time.sleep(1)
    assert reasons(alice) == ["blocked"] * 3
    assert waiting.result(5).reason == "blocked"
    assert admins[1].http.post("/api/v1/unblock", json={"name": "alice"}).is_success

    # Only the first node's file changes, and no request prompts it to look.
    assert first.run("revoke", "bob", program="mtlsgw-ca").returncode == 0
    time.sleep(1)
    assert reasons(bob[::-1]) == ["revoked"] * 3
    assert reasons(alice + carol) == [None] * 6

    third.stop()
    assert third.start().connect(bob[0].identity).call("echo").reason == "revoked"


def test_a_call_held_on_one_node_is_approved_on_a_second_and_runs_once_on_the_third(fleet):
    nodes = fleet.start(backend={"tools": {"echo": HELD}}, approvals={"wait": "0s"})
    alice, boss = fleet.everywhere("alice"), fleet.everywhere("boss", approves=EVERY_TOOL)
    id = held(alice[0].call("echo", text="once"))
    assert [each["id"] for each in boss[1].http.get("/api/v1/approvals").json()] == [id]
    ruling = {"id": id, "approve": True}
    assert boss[1].http.post("/api/v1/approvals/decide", json=ruling).is_success
    assert alice[2].call("echo", text="once").text == "once"
    assert held(alice[0].call("echo", text="once")) != id
    assert fleet.runs() == [{"text": "once"}]
    ran = [len(node.audit(decision="allowed", tool="echo", approval=id)) for node in nodes]
    assert ran == [0, 0, 1]


def at_once(clients, count, *arguments, **named):
    duplicates = [clients[n % len(clients)].duplicate() for n in range(count)]
    with ThreadPoolExecutor(count) as threads:
        answers = list(
            threads.map(lambda duplicate: duplicate.call(*arguments, **named), duplicates)
        )
    for duplicate in duplicates:
        duplicate.http.close()
    return answers


def test_fifty_repeats_of_one_key_run_once(fleet):
    fleet.start()
    answers = at_once(fleet.everywhere("alice"), 50, "sleep", meta={KEY: "k1"}, seconds=0.5)
    assert [answer.text for answer in answers] == ["slept"] * 50
    assert sum(map(replayed, answers)) == 49
    assert len(fleet.runs()) == 1


def test_rates_and_flows_are_counted_over_all_nodes(fleet):
    tools = {"echo": {"rate": "7/h"}, "inspect": {"tags": ["in"]}, "remember": {"tags": ["out"]}}
    flow = {"after": "in", "then": "out", "within": "1h", "action": "deny"}
    fleet.start(backend={"tools": tools}, flows=[flow])
    alice = fleet.everywhere("alice")
    answers = at_once(alice, 30, "echo")
    assert sorted(answer.reason or "ok" for answer in answers) == ["ok"] * 7 + ["rate_limited"] * 23
    assert reasons(alice, "remember") == [None] * 3
    assert alice[0].call("inspect").reason is None
    assert reasons(alice, "remember") == ["flow_not_allowed"] * 3


def test_a_signature_serves_once_in_the_whole_fleet(fleet):
    first, *others = fleet.start(backend={"tools": {"echo": {"signed": True}}})
    identity = enrol(first, "alice")
    relay = Connect("--identity", identity)
    fleet.cleanup.callback(relay.close)
    assert text_of(relay.ask(modern(1, "tools/call", name="echo", arguments={"text": "a"}))) == "a"
    proof = first.audit(decision="allowed", tool="echo")[0]["signature"]
    meta = {"mtlsgw/signature": {name: proof[name] for name in Signature.__struct_fields__}}
    for node in others:
        again = node.connect(identity).call("echo", meta=meta, text="a")
        assert again.reason == "bad_signature" and "used before" in again.text
    assert len(fleet.runs()) == 1


def test_a_users_secret_and_a_renewal_reach_every_node(fleet):
    first, second, _ = fleet.start(backend={"env": {"TOKEN": "{{user-secret:token}}"}})
    alice, admin = fleet.everywhere("alice"), fleet.admins()[0].identity
    assert reasons(alice) == ["login_required"] * 3
    login = {"backend": "b", "secrets": {"token": "alices-own-token"}}
    assert alice[0].http.post("/api/v1/login", json=login).is_success
    time.sleep(1)
    assert reasons(alice) == [None] * 3
    stored = fleet.postgres.sql("SELECT value FROM records", fleet.database)
    assert not any(b"alices-own-token" in value for (value,) in stored)

    assert "BEGIN CERTIFICATE" not in alice[1].http.get("/api/v1/renewal").text
    assert first.run("renew", "alice", program="mtlsgw-ca").returncode == 0
    done = second.run("publish", first.site / "ca", identity=admin)
    assert done.returncode == 0, done.stderr
    assert all("BEGIN CERTIFICATE" in each.http.get("/api/v1/renewal").text for each in alice)


def test_a_session_works_everywhere_and_a_misrouted_answer_is_told_why(fleet):
    _, second = fleet.start(2)
    here, there = fleet.everywhere("alice", LEGACY, ASKABLE)
    there.headers = here.headers
    assert there.call("echo", text="hi").text == "hi"

    def answer_at_both(question):
        answer = {"result": {"action": "decline"}}
        misrouted.append(there.post({"jsonrpc": "2.0", "id": question["id"], **answer}))
        return answer

    here.on_request, misrouted = answer_at_both, []
    assert here.call("ask").json == [{"action": "decline"}]
    assert misrouted[0].status == 400 and "another gateway node" in misrouted[0].error["message"]
    assert second.audit(reason="bad_request")


def test_a_parked_question_is_answered_on_its_own_node(fleet):
    fleet.start(2)
    here, there = fleet.everywhere("alice", MODERN, ASKABLE)
    asked = here.call("ask").result
    answers = {key: {"action": "decline"} for key in asked["inputRequests"]}
    again = {"name": "ask", "arguments": {}, "inputResponses": answers}
    again["requestState"] = asked["requestState"]
    misrouted = there.request("tools/call", again)
    assert misrouted.reason == "bad_state" and "another gateway node" in misrouted.error["message"]
    assert here.request("tools/call", again).json == [{"action": "decline"}]


def test_a_new_tool_is_seen_and_accepted_at_any_node(fleet):
    fleet.start(2, backend={"tools": {"echo": {"access": "read"}}})
    admins, alice = fleet.admins(), fleet.everywhere("alice")
    alice[0].call("add_tool", name="extra")
    [new] = eventually(lambda: admins[1].http.get("/api/v1/tools/new").json())
    assert (new["tool"], alice[0].call("extra").reason) == ("extra", "tool_not_allowed")
    body = {"backend": "b", "tools": ["extra"]}
    assert admins[1].http.post("/api/v1/tools/accept", json=body).is_success
    eventually(lambda: "extra" in alice[0].tools())
