"""Each stated limit refuses clearly, and only the identity that reached it."""

from tests.gateway.helpers import gone, in_flight, pid_of
from tests.support.gateway import eventually


def test_rate(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"rate": "3/h"})
    alice, second_laptop = gateway.client("alice"), gateway.client("alice")
    assert [alice.call("echo").reason for _ in range(3)] == [None] * 3
    refused = second_laptop.call("echo")
    assert (refused.reason, refused.result["isError"]) == ("rate_limited", True)
    assert 1100 < refused.result["_meta"]["mtlsgw/retryAfter"] <= 1200
    assert alice.request("tools/list").error["data"]["reason"] == "rate_limited"
    assert gateway.client("bob").call("echo").reason is None


def test_calls_in_flight(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"in_flight": 2})
    alice = gateway.client("alice")
    for _ in range(2):
        in_flight(gateway, alice)
    assert alice.call("echo").reason == "overloaded"
    assert gateway.client("bob").call("echo").reason is None


def test_connections(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"connections": 2})
    first, second, third = (gateway.client("alice") for _ in range(3))
    answers = [client.call("echo") for client in (first, second, third)]
    assert [answer.status for answer in answers] == [200, 200, 429]
    assert answers[2].reason == "too_many_connections"
    first.http.close()
    eventually(lambda: third.call("echo").status == 200)


def test_buffered_bytes(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"buffered": "1MiB"})
    alice = gateway.client("alice")
    assert alice.call("echo", text="x" * 2**21).reason == "overloaded"
    assert alice.call("blob", size=2**21).reason == "reply_too_large"
    assert [len(alice.call("blob", size=2**19).text) for _ in range(5)] == [2**19] * 5


def test_at_the_cap_the_longest_idle_child_stops(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"total_children": 2})
    eventually(lambda: "its catalog is read" in gateway.log)
    alice, bob, carol = map(gateway.client, ("alice", "bob", "carol"))
    hers, his = pid_of(alice), pid_of(bob)
    alice.call("echo")
    pid_of(carol)
    eventually(lambda: gone(his))
    assert pid_of(alice) == hers
    for busy in (alice, carol):
        in_flight(gateway, busy)
    assert bob.call("echo").reason == "overloaded"


def test_an_identitys_children(gateway):
    backends = {"b": gateway.backend(), "c": gateway.backend(prefix="c_", record="c")}
    gateway.start(backends=backends, limits={"children": 1})
    alice = gateway.client("alice")
    in_flight(gateway, alice)
    assert alice.call("c_echo").reason == "overloaded"
    assert gateway.client("bob").call("c_echo").reason is None


def test_refusals_cannot_fill_the_audit_log(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"rate": "100000/s"})
    alice = gateway.client("alice", "2025-11-25", tools=["echo"])
    for _ in range(300):
        assert alice.call("x" * 50_000).reason == "tool_not_allowed"
    assert (gateway.state / "audit" / "audit.jsonl").stat().st_size < 300_000
