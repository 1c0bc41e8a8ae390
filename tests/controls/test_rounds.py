"""Calls that ask questions: a continuation belongs to the call that it continues."""

import pytest

from tests.controls.scenario import ASKABLE, HELD, KEY, YES, go_on, held, replayed
from tests.support.gateway import LEGACY

both_backends = pytest.mark.parametrize("options", [("--modern",), ()], ids=["modern", "legacy"])


@both_backends
@pytest.mark.parametrize("meta", [None, {KEY: "k"}], ids=["approved", "keyed"])
def test_a_state_sent_again_runs_nothing(gateway, scenario, options, meta):
    scenario.open({"ask": {"rate": "1/h"} | ({} if meta else HELD)}, *options)
    alice = gateway.client("alice", capabilities=ASKABLE)
    if not meta:
        scenario.approved(alice, "ask", rounds=2)
    first = alice.call("ask", meta, rounds=2)
    assert replayed(alice.call("ask", meta, rounds=2))  # The question, to whoever missed it.
    second = go_on(alice, first, rounds=2)  # Even with the key left out.
    assert (
        go_on(alice, first, meta, rounds=2).result["requestState"] == second.result["requestState"]
    )
    assert go_on(alice, second, meta, rounds=2).json == [YES, YES]
    for question in (first, second):
        again = go_on(alice, question, rounds=2)
        assert again.json == [YES, YES] and replayed(again)
    assert len(scenario.runs()) == (3 if options else 1) and scenario.pending() == []


@both_backends
def test_a_legacy_client_answers_within_its_approval(gateway, scenario, options):
    scenario.open({"ask": HELD}, *options)
    alice = gateway.client("alice", LEGACY, ASKABLE)
    id = scenario.approved(alice, "ask", meta={KEY: "k"}, rounds=2)
    calls = scenario.crowd(5, alice, "ask", meta={KEY: "k"}, rounds=2)
    assert [call.result().json for call in calls] == [[YES, YES]] * 5
    assert len(scenario.runs()) == (3 if options else 1)
    assert scenario.show(id)["outcome"] == "ok"
    assert held(alice.call("ask", rounds=2)) != id


def test_a_state_from_before_the_tool_was_held_is_no_approval(gateway, scenario):
    scenario.open({}, "--modern")
    alice = gateway.client("alice", capabilities=ASKABLE)
    questions = [alice.call("ask"), alice.call("ask", {KEY: "k"})]
    scenario.change({"ask": HELD})
    assert [go_on(alice, question).reason for question in questions] == ["bad_state"] * 2
    assert len(scenario.runs()) == 2


def test_a_rate_counts_a_call_once_and_a_state_sent_again_as_another(gateway, scenario):
    scenario.open({"ask": {"rate": "1/h"}}, "--modern")
    alice = gateway.client("alice", capabilities=ASKABLE)
    question = alice.call("ask")
    assert go_on(alice, question).json == [YES]
    assert go_on(alice, question).reason == "rate_limited"


def test_a_flow_that_began_between_rounds_stops_the_answers(gateway, scenario):
    tools = {"ask": HELD | {"tags": ["mail"]}, "echo": {"tags": ["private"]}}
    scenario.open(tools, "--modern", flows=[{"after": "private", "then": "mail", "within": "1h"}])
    alice = gateway.client("alice", capabilities=ASKABLE)
    scenario.approved(alice, "ask")
    question = alice.call("ask")
    alice.call("echo")
    assert go_on(alice, question).reason == "flow_not_allowed" and len(scenario.runs("ask")) == 1


def test_a_question_can_be_answered_after_a_crash(gateway, scenario):
    scenario.open({}, "--modern")
    alice = gateway.client("alice", capabilities=ASKABLE)
    question = alice.call("ask", {KEY: "k"})
    scenario.crash()
    alice = gateway.connect(alice.identity, capabilities=ASKABLE)
    assert go_on(alice, question).json == alice.call("ask", {KEY: "k"}).json == [YES]
    assert len(scenario.runs()) == 2
