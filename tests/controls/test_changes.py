"""A reload between a request and its run, or between a run and its repeat."""

import sys
from contextlib import ExitStack
from functools import partial

from tests.bridge.parts import document, serving
from tests.controls.scenario import ASKABLE, HELD, KEY, go_on, held, replayed
from tests.support.gateway import eventually

ELSEWHERE = {"env": {"DATABASE": "production"}}
EVER_ASKING = """
import json, sys
tool = {"name": "echo", "inputSchema": {"type": "object", "properties": {"text": {} } } }
results = {
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {} } },
    "tools/list": {"tools": [tool]},
    "tools/call": {"resultType": "input_required", "requestState": "again"},
}
for call in map(json.loads, sys.stdin):
    answer = {"jsonrpc": "2.0", "id": call["id"], "result": results[call["method"]]}
    print(json.dumps(answer), flush=True)
"""


def with_default(text, **rule):
    return {"echo": {"arguments": {"text": {"default": text}}} | rule}


def test_policy_is_asked_again_when_a_waiting_call_is_approved(scenario):
    alice = scenario.open({"echo": HELD}, wait="25s")
    call = scenario.meanwhile(alice, "echo", text="long")
    id = scenario.awaited()
    scenario.change({"echo": HELD | {"arguments": {"text": {"maxLength": 2}}}})
    scenario.decide(id)
    assert call.result().reason == "argument_not_allowed" and scenario.runs() == []


def test_a_new_default_or_program_voids_an_approval_and_another_change_does_not(scenario):
    alice = scenario.open(with_default("staging", **HELD))
    id = scenario.approved(alice, "echo")
    assert scenario.show(id)["arguments"] == [{"name": "text", "value": "staging"}]
    rules = with_default("production", **HELD)
    scenario.change(rules)
    assert scenario.approved(alice, "echo") != id
    scenario.change(rules, backend=ELSEWHERE)
    scenario.approved(alice, "echo")
    assert scenario.runs() == []
    scenario.change(rules | {"sleep": HELD}, backend=ELSEWHERE | {"timeout": "1m"})
    assert alice.call("echo").text == "production"


def test_a_bridged_tools_new_url_voids_an_approval(gateway, scenario):
    with ExitStack() as stack:
        staging, production = (stack.enter_context(serving()) for _ in "12")
        file = gateway.site / "api.yaml"
        file.write_text(document(staging.url, access="destructive", method="DELETE"))
        gateway.start(backends={"b": {"bridge": "api.yaml"}}, approvals={"wait": "0s"})
        alice = scenario.staff()
        eventually(alice.tools)
        id = scenario.approved(alice, "t")
        file.write_text(document(production.url, access="destructive", method="DELETE"))
        assert gateway.reload()
        assert scenario.approved(alice, "t") != id and staging.seen == production.seen == []
        assert alice.call("t").reason is None and len(production.seen) == 1


def test_a_program_that_changes_while_its_child_starts_is_not_given_the_call(gateway, scenario):
    alice = scenario.open({"echo": HELD}, "--delay", "2")
    eventually(alice.tools)
    id = scenario.approved(alice, "echo")
    call = scenario.meanwhile(alice, "echo")
    eventually(lambda: scenario.show(id)["state"] == "used")
    scenario.change({"echo": HELD}, backend=ELSEWHERE)
    assert held(call.result()) != id and scenario.runs() == []
    assert scenario.show(id)["state"] == "approved"


def test_a_rule_that_comes_while_the_child_starts_applies_to_the_waiting_call(gateway, scenario):
    rated = {"rate": "2/h"}
    alice = scenario.open({"echo": rated}, "--delay", "5")
    eventually(alice.tools)
    long, short = (scenario.meanwhile(alice, "echo", text=text) for text in ("long", "ok"))
    explain = partial(gateway.run, "explain", alice.identity, "echo", "{}")
    eventually(lambda: "rate_limited" in explain().stdout)  # So both have passed the controls.
    scenario.change({"echo": rated | {"arguments": {"text": {"maxLength": 2}}}})
    assert long.result().reason == "argument_not_allowed"
    assert short.result().text == "ok"  # Decided twice, but counted once.
    assert [run["arguments"] for run in scenario.runs()] == [{"text": "ok"}]


def test_an_approved_call_is_not_continued_by_another_program(gateway, scenario):
    scenario.open({"ask": HELD}, "--modern")
    alice = gateway.client("alice", capabilities=ASKABLE)
    id = scenario.approved(alice, "ask")
    question = alice.call("ask")
    scenario.change({"ask": HELD}, backend=ELSEWHERE)
    assert go_on(alice, question).reason == "outcome_unknown"
    assert held(alice.call("ask")) != id and len(scenario.runs()) == 1


def test_a_question_that_can_no_longer_be_answered_is_not_asked_for_ever(gateway):
    def backends(default):
        return {
            "b": {"command": [sys.executable, "-c", EVER_ASKING], "tools": with_default(default)}
        }

    alice = gateway.start(backends=backends("staging")).client("alice")
    assert "requestState" in alice.call("echo", {KEY: "k"}).result
    assert gateway.reload(backends=backends("production"))
    assert alice.call("echo", {KEY: "k"}).reason == "outcome_unknown"


def test_a_retry_is_still_a_retry_and_the_next_approver_hears_of_the_run(scenario):
    alice = scenario.open({"sleep": HELD})
    id = scenario.approved(alice, "sleep", seconds=2)
    scenario.hang_up_on("sleep", seconds=2)
    eventually(lambda: scenario.show(id)["outcome"] == "ok")
    scenario.change({"sleep": HELD | {"consequence": "Sleeps."}}, backend=ELSEWHERE)
    assert replayed(alice.call("sleep", seconds=2))
    earlier = scenario.show(held(alice.call("sleep", seconds=2)))["earlier"]
    assert (earlier["id"], earlier["outcome"], len(scenario.runs())) == (id, "ok", 1)
