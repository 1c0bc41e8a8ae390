"""kill -9, with runs counted at the backend."""

import itertools
import time
from collections import Counter
from concurrent.futures import wait

from mtlsgw.controls.idempotency import LEASE_SECONDS
from tests.controls.scenario import HELD, KEY, held, replayed
from tests.support.gateway import eventually


def test_every_stage_survives_and_only_the_dead_are_taken_for_dead(scenario):
    alice = scenario.open({"echo": HELD, "sleep": HELD})
    pending = held(alice.call("echo", text="pending"))
    scenario.approved(alice, "echo", text="approved")
    alice.call("remember", {KEY: "ended"}, value="kept")
    running = scenario.approved(alice, "sleep", seconds=600)
    scenario.meanwhile(alice, "sleep", seconds=600)
    eventually(lambda: scenario.runs("sleep"))

    alice = scenario.crash()
    assert [each["id"] for each in scenario.pending()] == [pending]
    assert held(alice.call("echo", text="pending")) == pending
    assert alice.call("echo", text="approved").text == "approved"
    assert replayed(alice.call("remember", {KEY: "ended"}, value="kept"))
    outlasting = {"meta": {KEY: "alive"}, "seconds": LEASE_SECONDS + 2}
    scenario.approved(alice, "sleep", **outlasting)
    alive = scenario.crowd(2, alice, "sleep", **outlasting)
    assert alice.call("sleep", seconds=600).reason == "outcome_unknown"
    assert scenario.show(running)["outcome"] == "outcome_unknown"
    anew = held(alice.call("sleep", seconds=600))
    assert scenario.show(anew)["earlier"]["outcome"] == "outcome_unknown"
    assert [call.result().text for call in alive] == ["slept"] * 2
    assert [run["name"] for run in scenario.runs()] == ["remember", "sleep", "echo", "sleep"]


def test_kills_in_the_thick_of_it_never_yield_a_second_run(scenario):
    """Keyed, held and approved calls stream in, so each kill finds some at every step."""
    scenario.open({"b": HELD}, "--tools", "a,b", approvals={"pending": 1000})
    numbers, keyed, approved, requested = itertools.count(), [], [], {}

    def with_keys(client):
        while True:
            keyed.append(text := f"k{next(numbers)}")
            client.call("a", {KEY: text}, text=text)

    def with_approvals(client, boss):
        while True:
            text = f"h{next(numbers)}"
            requested[text] = held(client.call("b", text=text))
            scenario.decide(requested[text], by=boss)
            approved.append(text)
            client.call("b", text=text)

    for pause in (0, 0.003, 0.011, 0.023, 0.047):
        before, duplicate = len(approved), scenario.duplicate
        streams = [scenario.threads.submit(with_keys, duplicate(scenario.alice)) for _ in range(3)]
        for _ in range(3):
            clients = duplicate(scenario.alice), duplicate(scenario.boss)
            streams.append(scenario.threads.submit(with_approvals, *clients))
        eventually(lambda: len(approved) > before + 3)  # noqa: B023
        time.sleep(pause)
        scenario.crash()
        wait(streams)

    states = {text: scenario.show(id)["state"] for text, id in requested.items()}
    assert {states[text] for text in approved} <= {"approved", "used"}
    answers = [scenario.alice.call("a", {KEY: text}, text=text) for text in keyed]
    assert {answer.reason for answer in answers} <= {None, "outcome_unknown"}
    for text in [*requested, *requested]:
        scenario.alice.call("b", text=text)
    runs = Counter(run["arguments"]["text"] for run in scenario.runs())
    assert set(runs.values()) == {1}
    assert all(text in runs for text, a in zip(keyed, answers, strict=True) if a.reason is None)
    assert all((text in runs) == (s == "approved") for text, s in states.items() if s != "used")
