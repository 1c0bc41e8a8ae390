import json
import shutil
import tarfile
import time

import pytest

from pki.grant import Kind, Selector
from tests.controls.scenario import HELD, KEY, held, reason, replayed
from tests.support.gateway import LEGACY, MODERN, eventually


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_a_held_call_runs_once_when_it_is_repeated_after_approval(gateway, scenario, version):
    scenario.open({"echo": HELD})
    alice = gateway.client("alice", version)
    id = held(alice.call("echo", text="hi"))
    assert held(alice.call("echo", text="hi")) == id
    assert [each["id"] for each in scenario.pending()] == [id]
    assert scenario.decide(id)["decided_by"] == "boss"
    assert scenario.pending() == scenario.runs() == []
    assert alice.call("echo", text="hi").text == "hi"
    assert (scenario.show(id)["state"], scenario.show(id)["outcome"]) == ("used", "ok")

    again = held(alice.call("echo", text="hi"))
    assert again != id and len(scenario.runs()) == 1
    assert scenario.show(again)["earlier"]["outcome"] == "ok"
    assert [r["approval"] for r in gateway.audit(decision="allowed", method="tools/call")] == [id]
    assert gateway.audit(method="admin/approve")[0]["identity"] == "boss"


def test_a_call_approved_while_it_waits_runs_and_its_progress_rises(scenario):
    alice = scenario.open({"progress": HELD}, wait="25s")
    call = scenario.meanwhile(alice, "progress", meta={"progressToken": "p"})
    scenario.decide(id := scenario.awaited())
    assert call.result().text == "done"
    notifications = [each["params"] for each in call.result().notifications]
    steps = [each["progress"] for each in notifications]
    assert steps == sorted(set(steps)) and len(steps) >= 2
    assert all(id in each["message"] for each in notifications[:-2])


def test_waiting_sends_progress_and_ends(scenario):
    answer = scenario.open({"echo": HELD}, wait="1s").call("echo", meta={"progressToken": 7})
    assert held(answer) in answer.notifications[0]["params"]["message"]
    assert "repeat the same call" in answer.text


def test_a_restored_backup_does_not_bring_a_used_approval_back(gateway, scenario, tmp_path):
    alice = scenario.open({"echo": HELD})
    first = scenario.approved(alice, "echo", text="hi")
    assert gateway.run("backup", tmp_path / "state.tar").returncode == 0
    assert alice.call("echo", text="hi").text == "hi"
    gateway.stop()
    shutil.rmtree(gateway.state)
    with tarfile.open(tmp_path / "state.tar") as archive:
        archive.extractall(gateway.state, filter="tar")
    assert held(gateway.start().connect(alice.identity).call("echo", text="hi")) != first
    assert len(scenario.runs()) == 1


def test_what_is_held(scenario):
    cases = [{"when": {"text": {"const": "rm"}}, "approval": "always"}]
    tools = {
        "a": {"access": "operate"},
        "b": {"access": "destructive", "approval": "never"},
        "c": {"access": "write"},
        "d": {"access": "read", "approval": "always"},
        "e": {"cases": cases},
    }
    alice = scenario.open(tools, "--tools", "a,b,c,d,e,f")
    assert [name for name in "abcdef" if alice.call(name, text="ls").reason] == ["a", "d"]
    held(alice.call("e", text="rm"))
    assert [run["name"] for run in scenario.runs()] == list("bcef")


def test_nobody_approves_their_own_call_or_one_beyond_their_certificate(gateway, scenario):
    alice = scenario.open({"echo": HELD | {"tags": ["money"]}})
    id = held(alice.call("echo"))
    unfit = [
        alice,
        scenario.approver("alice", attributes={"agent": "other"}),
        scenario.approver("carol", (Selector(Kind.TOOL, "b/sleep"),)),
    ]
    for client in unfit:
        assert reason(scenario.decide(id, by=client)) == "cannot_approve"
        assert reason(scenario.show(id, by=client)) == "cannot_approve"
    assert [scenario.pending(client) for client in unfit[1:]] == [[], []]
    assert held(alice.call("echo")) == id and scenario.runs() == []
    by_tag = scenario.approver("dan", (Selector(Kind.TAG, "money"),))
    assert scenario.decide(id, by=by_tag)["state"] == "approved"
    assert reason(scenario.decide(id, False)) == "cannot_approve"
    assert reason(scenario.show("../x\0")) == "not_found"


def test_an_approval_is_for_one_identity_one_tool_and_those_arguments(gateway, scenario):
    alice = scenario.open({"*": HELD}, "--tools", "a,b")
    id = scenario.approved(alice, "a", text="x", n=1)
    elsewhere = gateway.client("alice", tools=["*/*"], attributes={"tenant": "other"})
    others = [
        alice.call("a", text="y", n=1),
        alice.call("a", text="x", n=True),
        alice.call("a", text="x", n=1, more=None),
        alice.call("b", text="x", n=1),
        gateway.client("bob").call("a", text="x", n=1),
        elsewhere.call("a", text="x", n=1),
    ]
    assert len({id, *map(held, others)}) == 7 and scenario.runs() == []
    assert gateway.client("alice").call("a", n=1, text="x").text == "x"  # A renewed certificate.


def test_an_expired_request_can_be_neither_used_nor_decided(scenario):
    alice = scenario.open({"echo": HELD}, approvals={"expire": "3s"})
    approved, undecided = scenario.approved(alice, "echo"), held(alice.call("echo", text="2"))
    eventually(lambda: time.sleep(0.2) or scenario.show(undecided)["state"] == "expired")
    assert scenario.pending() == []
    assert reason(scenario.decide(undecided)) == "cannot_approve"
    assert held(alice.call("echo")) != approved and scenario.runs() == []


def test_revocation_voids_an_approval_and_ends_a_wait(gateway, scenario):
    alice = scenario.open({"echo": HELD}, wait="1s")
    scenario.approved(alice, "echo")
    assert gateway.reload(approvals={"wait": "25s"})
    waiting = scenario.meanwhile(alice, "echo", text="waits")
    id = scenario.awaited()
    gateway.ca.revoke(name="alice")
    scenario.decide(id)
    assert waiting.result().reason == alice.call("echo").reason == "revoked"
    assert scenario.runs() == []


def test_revoking_the_approver_reopens_the_request(gateway, scenario):
    alice = scenario.open({"echo": HELD})
    id = scenario.approved(alice, "echo")
    gateway.ca.revoke(name="boss")
    assert held(alice.call("echo")) == id and scenario.runs() == []
    scenario.decide(id, by=scenario.approver("carol"))
    assert alice.call("echo").reason is None


def test_a_denial_reaches_the_caller_and_stays(scenario):
    alice = scenario.open({"echo": HELD}, wait="25s")
    call = scenario.meanwhile(alice, "echo")
    scenario.decide(scenario.awaited(), False, note="Not on a Friday.")
    assert call.result().reason == alice.call("echo").reason == "approval_denied"
    assert "Not on a Friday." in call.result().text
    assert scenario.pending() == scenario.runs() == []


def test_fifty_repeats_of_an_approved_call_run_it_once(gateway, scenario):
    alice = scenario.open({"sleep": HELD})
    scenario.approved(alice, "sleep", seconds=2)
    answers = [call.result() for call in scenario.crowd(50, alice, "sleep", seconds=2)]
    assert len(scenario.runs()) == 1
    ran = [answer for answer in answers if answer.reason is None]
    assert sum(not replayed(answer) for answer in ran) == 1 < len(ran)
    assert {answer.reason for answer in answers} <= {None, "approval_required"}


def test_repeats_that_wait_together_share_one_request_and_one_result(scenario):
    alice = scenario.open({"sleep": HELD}, wait="25s")
    calls = scenario.crowd(10, alice, "sleep", seconds=3)
    scenario.decide(scenario.awaited())
    assert {call.result().text for call in calls} == {"slept"}
    assert len(scenario.runs()) == len(scenario.gateway.audit(event="approval_requested")) == 1


def test_an_approved_call_with_a_key_is_replayed_with_no_new_request(scenario):
    alice = scenario.open({"echo": HELD})
    scenario.approved(alice, "echo", meta={KEY: "k"}, text="hi")
    assert [replayed(alice.call("echo", {KEY: "k"}, text="hi")) for _ in "12"] == [False, True]
    assert scenario.pending() == [] and len(scenario.runs()) == 1


def test_a_rate_is_spent_once_and_only_when_the_call_runs(scenario):
    alice = scenario.open({"echo": HELD | {"rate": "1/h"}})
    for _ in range(3):
        held(alice.call("echo", text="a"))
    scenario.approved(alice, "echo", text="a")
    second = scenario.approved(alice, "echo", text="b")
    assert alice.call("echo", text="a").text == "a"
    assert alice.call("echo", text="b").reason == "rate_limited"
    assert alice.call("echo", text="c").reason == "rate_limited"  # No approver is troubled.
    assert scenario.show(second)["state"] == "approved" and len(scenario.runs()) == 1


def test_a_flow_can_hold_and_one_that_denies_outranks_an_approval(scenario):
    tools = {name: {"tags": [name]} for name in ("private", "secret", "mail")}
    flows = [
        {"after": "private", "then": "mail", "within": "1h", "action": "hold"},
        {"after": "secret", "then": "mail", "within": "1h"},
    ]
    alice = scenario.open(tools, "--tools", "private,secret,mail", flows=flows)
    assert alice.call("mail").reason is None
    alice.call("private")
    scenario.approved(alice, "mail", text="a")
    scenario.approved(alice, "mail", text="b")
    assert alice.call("mail", text="a").text == "a"
    alice.call("secret")
    assert alice.call("mail", text="b").reason == "flow_not_allowed"
    assert len(scenario.runs("mail")) == 2


def test_requests_are_capped_in_number_and_size(gateway, scenario):
    alice = scenario.open({"echo": HELD}, approvals={"pending": 2, "arguments_size": "1KiB"})
    assert alice.call("echo", text="x" * 2000).reason == "invalid_arguments"
    first, _ = (held(alice.call("echo", text=text)) for text in "ab")
    assert alice.call("echo", text="c").reason == "overloaded"
    assert held(alice.call("echo", text="a")) == first
    held(gateway.client("bob").call("echo"))
    scenario.decide(first, False)
    held(alice.call("echo", text="c"))
    assert [each["identity"] for each in scenario.pending()] == ["alice", "bob", "alice"]


def test_long_arguments_are_shown_whole_or_not_at_all(scenario):
    id = held(scenario.open({"echo": HELD}).call("echo", text="x" * 100_000))
    assert scenario.pending()[0]["arguments"] is None
    assert scenario.show(id)["arguments"] == [{"name": "text", "value": "x" * 100_000}]


def test_the_commands_show_everything_and_decide(gateway, scenario):
    case = {"when": {"text": {"pattern": "exe"}}, "approval": "always", "reversible": False}
    scenario.open({"echo": HELD | {"consequence": "Pays.", "reversible": True, "cases": [case]}})
    agent = gateway.client("alice", tools=["echo"], attributes={"agent": "claude"})
    arguments = {"text": "a\u202eexe.txt\n\x1b[2J", "region": "eu"}
    request = {"name": "echo", "arguments": arguments}
    id = held(agent.request("tools/call", request, headers={"mcp-param-region": "eu"}))

    def approvals(*words):
        return gateway.run("approvals", *words, identity=scenario.boss.identity)

    assert f"{id}  alice asks for echo on b (destructive)" in approvals("list").stdout
    shown = approvals("show", id).stdout
    for part in ("agent=claude", "Pays.", "NO", "boss", "| a⟦U+202E⟧exe.txt", "| ⟦U+001B⟧[2J"):
        assert part in shown
    assert json.loads(approvals("approve", id, "--json").stdout)["agent"] == "claude"
    assert "approved request" in approvals("deny", id).stderr
    assert approvals("deny", held(scenario.alice.call("echo"))).stdout.startswith("Denied")


def test_no_name_or_long_line_passes_for_another_argument(gateway, scenario, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    posing = "世" * 17 + "  amount".ljust(40) + "    | 5"
    id = held(scenario.open({"echo": HELD}).call("echo", **{"text": posing, "path ": "a", "": "b"}))
    assert [each["name"] for each in scenario.show(id)["arguments"]] == ["text", '"path "', '""']
    shown = gateway.run("approvals", "show", id, identity=scenario.boss.identity).stdout
    assert shown.partition("  text\n")[2].splitlines()[:3] == [
        "    | " + posing[:17],
        "    : " + posing[17:51],
        "    : " + posing[51:],
    ]


def test_a_stopping_gateway_answers_those_who_wait(gateway, scenario):
    call = scenario.meanwhile(scenario.open({"echo": HELD}, wait="10m"), "echo")
    id = scenario.awaited()
    assert gateway.stop() == 0
    assert held(call.result()) == id
