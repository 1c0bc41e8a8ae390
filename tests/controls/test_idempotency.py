import json
import resource
import sqlite3
import time

import pytest

from tests.controls.scenario import HELD, KEY, held, replayed
from tests.support.gateway import LEGACY, MODERN, eventually

K = {KEY: "k"}


def records(gateway):
    with sqlite3.connect(gateway.state / "store.db") as store:
        return store.execute("SELECT kind, key, value, expires FROM records").fetchall()


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_a_repeat_gets_the_stored_result(gateway, scenario, version):
    scenario.open()
    alice = gateway.client("alice", version)
    first, second = (alice.call("echo", K, n=2**70, f=0.1) for _ in "12")
    assert first.result["content"] == second.result["content"]
    assert (replayed(first), replayed(second), len(scenario.runs())) == (False, True, 1)
    assert KEY not in scenario.runs()[0]["_meta"]
    ran, repeated = gateway.audit(decision="allowed", tool="echo")
    assert repeated["replay_of"] == ran["request"]


def test_the_header_is_the_same_key(scenario):
    alice = scenario.open()

    def call(header, meta=None):
        return alice.request("tools/call", {"name": "echo"}, meta, {"idempotency-key": header})

    answers = [call("k"), call('"k"'), call("k", K), alice.call("echo", K)]
    assert list(map(replayed, answers)) == [False, True, True, True]
    bad = [call("other", K), call('""'), *(alice.call("echo", {KEY: k}) for k in (1, "x" * 256))]
    assert {answer.reason for answer in bad} == {"bad_params"} and len(scenario.runs()) == 1


def test_a_key_is_for_one_call_of_one_name(gateway, scenario):
    alice = scenario.open()
    alice.call("echo", K, text="a")
    elsewhere = gateway.client("alice", tools=["*/*"], attributes={"tenant": "other"})
    others = [
        alice.call("echo", K, text="b"),
        alice.call("remember", K, text="a"),
        elsewhere.call("echo", K, text="a"),
    ]
    assert {answer.reason for answer in others} == {"idempotency_conflict"}
    assert replayed(gateway.client("alice").call("echo", K, text="a"))
    assert not replayed(gateway.client("bob").call("echo", K, text="a"))
    assert len(scenario.runs()) == 2


def test_fifty_repeats_of_a_key_run_once_and_spend_one_call_of_the_rate(scenario):
    alice = scenario.open({"sleep": {"rate": "1/h"}})
    answers = [call.result() for call in scenario.crowd(50, alice, "sleep", meta=K, seconds=1)]
    assert [answer.text for answer in answers] == ["slept"] * 50
    assert sum(map(replayed, answers)) == 49 and len(scenario.runs()) == 1


def test_dedupe_joins_identical_calls_for_a_while(scenario):
    alice = scenario.open({"echo": {"dedupe": "1h"}, "remember": {"dedupe": "1s"}})
    calls = [alice.call("echo", text=text) for text in "aab"] + [alice.call("echo", K, text="a")]
    assert list(map(replayed, calls)) == [False, True, False, False]
    alice.call("remember")
    eventually(lambda: not replayed(alice.call("remember")))
    assert len(scenario.runs("remember")) == 2


def test_a_timeout_or_a_backends_death_is_never_run_again(scenario):
    alice = scenario.open(backend={"timeout": "1s"})
    for _ in "12":
        assert alice.call("sleep", K, seconds=60).reason == "outcome_unknown"
        assert alice.call("die", {KEY: "d"}).reason == "outcome_unknown"
    assert len(scenario.runs()) == 2


def test_a_backends_error_is_stored_like_a_result(scenario):
    alice = scenario.open()
    line = '{"jsonrpc": "2.0", "id": $ID, "error": {"code": 5, "message": "no"}}\n'
    assert [alice.call("raw", K, instead=line).error["code"] for _ in "12"] == [5, 5]
    assert len(scenario.runs()) == 1


def test_a_call_outlives_a_client_that_hangs_up(gateway, scenario):
    alice = scenario.open()
    scenario.hang_up_on("sleep", K, seconds=3)
    answer = alice.call("sleep", K, seconds=3)
    assert answer.text == "slept" and replayed(answer) and len(scenario.runs()) == 1
    assert gateway.received(method="notifications/cancelled") == []


def test_revocation_ends_even_a_call_that_runs_once(gateway, scenario):
    call = scenario.meanwhile(scenario.open(), "sleep", meta=K, seconds=600)
    eventually(scenario.runs)
    gateway.ca.revoke("alice")
    assert call.result().reason == "revoked"
    eventually(lambda: gateway.received(method="notifications/cancelled"))
    assert gateway.client("alice").call("sleep", K, seconds=600).reason == "outcome_unknown"
    assert len(scenario.runs()) == 1


def test_a_call_that_never_left_keeps_its_key_and_its_approval(gateway, scenario):
    alice = scenario.open({"echo": HELD}, backend={"env": {"T": "{{user-secret:token}}"}})
    id = scenario.approved(alice, "echo", meta=K)
    assert alice.call("echo", K).reason == "login_required"
    assert scenario.show(id)["state"] == "approved"
    alice.http.post("/api/v1/login", json={"backend": "b", "secrets": {"token": "marzipan"}})
    answer = alice.call("echo", K)
    assert answer.reason is None and not replayed(answer) and len(scenario.runs()) == 1


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_call_that_cannot_be_recorded_keeps_its_key_and_its_approval(gateway, scenario):
    alice = scenario.open({"echo": HELD, "inspect": {"audit": ["text"]}})
    id = scenario.approved(alice, "echo", text="held")
    log = gateway.state / "audit" / "audit.jsonl"
    while log.stat().st_size < 2**21:  # So that a limit on files' size spares the store.
        alice.call("inspect", text="x" * 16_000)
    calls = [lambda: alice.call("echo", text="held"), lambda: alice.call("remember", K)]

    before = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (log.stat().st_size, before[1]))
    assert [call().reason for call in calls * 2] == ["audit_unavailable"] * 4
    assert scenario.show(id)["state"] == "approved"
    resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, before)
    assert [(a.reason, replayed(a)) for a in (call() for call in calls)] == [(None, False)] * 2
    assert len(scenario.runs("echo")) == len(scenario.runs("remember")) == 1


def test_a_damaged_record_is_not_taken_for_a_missing_one(gateway, scenario):
    alice = scenario.open({"echo": HELD})
    alice.call("remember", K)
    damaged, whole = (held(alice.call("echo", text=text)) for text in "ab")
    with sqlite3.connect(gateway.state / "store.db") as store:
        for kind, key, value, _ in records(gateway):
            if kind == "run" or (kind, key) == ("approval", damaged):
                flipped = value[:-1] + bytes([value[-1] ^ 1])
                update = "UPDATE records SET value = ? WHERE kind = ? AND key = ?"
                store.execute(update, (flipped, kind, key))
    assert alice.call("remember", K).reason == "store_unavailable" and len(scenario.runs()) == 1
    assert [each["id"] for each in scenario.pending()] == [whole]


def test_a_stored_result_is_authorized_and_redacted_again(gateway, scenario):
    def rule(**text):
        return {"echo": {"arguments": {"text": text}}}

    alice = scenario.open(rule(default="blue 1234"))
    assert alice.call("echo", K).text == "blue 1234"
    assert gateway.client("alice", tools=["sleep"]).call("echo", K).reason == "tool_not_allowed"
    scenario.change(rule(default="green") | {"*": {"redact": {"patterns": [r"\d+"]}}})
    answer = alice.call("echo", K)
    assert answer.text.startswith("blue") and "1234" not in answer.text
    scenario.change(rule(default="green", const="green"))
    assert alice.call("echo", K).reason == "argument_not_allowed" and len(scenario.runs()) == 1


def test_a_replay_counts_for_flows(scenario):
    tools = {"echo": {"tags": ["private"]}, "remember": {"tags": ["mail"]}}
    alice = scenario.open(tools)
    alice.call("echo", K)
    scenario.change(tools, flows=[{"after": "private", "then": "mail", "within": "1h"}])
    assert replayed(alice.call("echo", K))
    assert alice.call("remember").reason == "flow_not_allowed"


def test_what_an_identity_stores_is_bounded(gateway, scenario):
    alice = scenario.open(idempotency={"result_size": "10KiB", "stored": "15KiB", "calls": 3})
    sizes = {"large": 20_000, "fits": 9000, "no room": 9000}
    for key, size in sizes.items():
        assert len(alice.call("blob", {KEY: key}, size=size).text) == size
    again = [alice.call("blob", {KEY: key}, size=size).reason for key, size in sizes.items()]
    assert again == ["reply_too_large", None, "reply_too_large"]
    assert alice.call("echo", K).reason == "overloaded" and len(scenario.runs()) == 3
    assert gateway.client("bob").call("echo", K).reason is None


def test_a_key_is_forgotten_when_it_expires(scenario):
    alice = scenario.open(idempotency={"keep": "1s"})
    alice.call("echo", K, text="a")
    eventually(lambda: alice.call("echo", K, text="b").reason is None)


def test_what_is_stored_is_sealed_and_expires_and_plain_calls_store_nothing(gateway, scenario):
    alice = scenario.open({"echo": HELD})
    before = {row[0] for row in records(gateway)}
    alice.call("remember", value="plain")
    assert not any(row[0].startswith(("run", "approval")) for row in records(gateway))
    scenario.approved(alice, "echo", meta={KEY: "marzipan"}, text="marzipan")
    assert alice.call("echo", {KEY: "marzipan"}, text="marzipan").text == "marzipan"
    ours = [row for row in records(gateway) if row[0].startswith(("run", "approval"))]
    assert ours and not before & {row[0] for row in ours}
    assert all(expires < time.time() + 2 * 86400 for *_, expires in ours)
    for file in [*gateway.state.glob("store.db*"), *gateway.state.glob("audit/*.jsonl")]:
        assert b"marzipan" not in file.read_bytes()
    assert "marzipan" not in json.dumps(gateway.log)
