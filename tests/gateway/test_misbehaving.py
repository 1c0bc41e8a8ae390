"""Backends and clients that are within their rights, or nearly, at an awkward moment."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from mcp_types import ListPromptsResult, ListResourcesResult, ListResourceTemplatesResult

from mtlsgw.protocol.backend_side import MAX_VALUES, parse_line
from tests.gateway.helpers import pid_of
from tests.support.gateway import LEGACY, META, PATIENCE, eventually

FORMS = {"elicitation": {}}
NOTE = "test://note"


def misbehaving(*quirks, **settings):
    script = Path(__file__).with_name("misbehaving.py")
    return {"command": [sys.executable, "-S", str(script), *quirks], **settings}


def test_a_withdrawn_question_is_withdrawn_from_the_client_and_the_result_arrives(gateway):
    gateway.start(backends={"w": misbehaving()})
    alice = gateway.client("alice", LEGACY, FORMS)
    alice.on_request = lambda request: {"method": "ping"}  # Anything but an answer.
    answer = alice.call("impatient")
    question, withdrawal = answer.notifications
    assert withdrawal["method"] == "notifications/cancelled"
    assert withdrawal["params"]["requestId"] == question["id"]
    assert answer.json == "went on without"


def test_a_child_that_talks_but_never_answers_is_replaced(gateway):
    gateway.start(backends={"w": misbehaving(timeout="1s")}, limits={"liveness": "1s"})
    alice = gateway.client("alice")
    assert alice.call("deaf").reason == "outcome_unknown"
    eventually(lambda: "it stopped answering" in gateway.log, 15)
    eventually(lambda: alice.call("ready").reason is None)


def test_a_list_that_never_settles_does_not_slow_calls_to_other_backends(gateway):
    gateway.start(backends={"w": misbehaving("restless", shared=True), "b": gateway.backend()})
    alice = gateway.client("alice")
    calls = ThreadPoolExecutor().submit(lambda: [alice.call("echo").status for _ in range(40)])
    assert calls.result(PATIENCE) == [200] * 40  # Not at a second each.


@pytest.mark.parametrize("level", ["", 0, []])
def test_an_empty_log_level_is_refused_and_ends_no_child(gateway, level):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice")
    pid = pid_of(alice)
    assert alice.call("log", {META + "logLevel": level}, data="x").reason == "bad_params"
    assert pid_of(alice) == pid


def test_a_call_that_waited_for_a_shared_child_never_reaches_the_catalogs_child(gateway):
    gateway.start(backends={"w": misbehaving("slow", shared=True)})
    alice = gateway.client("alice")
    eventually(alice.tools)
    assert gateway.reload(backends={"w": misbehaving("slow", "again", shared=True)})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(alice.call, "ready")
        eventually(lambda: gateway.audit(tool="ready"))
        assert gateway.reload(backends={"w": misbehaving("slow", "again")})
        answer = waiting.result(PATIENCE)
    ran_before_the_reload = gateway.log.rfind("w: started") < gateway.log.rfind("reloaded")
    assert answer.reason == "backend_unavailable" or ran_before_the_reload


def test_one_backends_sloppy_entries_spoil_no_list(gateway):
    deep = json.loads("[" * 300 + "]" * 300)
    lists = {
        "prompts": [
            {"name": "p", "description": None, "arguments": [{"name": "a", "required": 1}, "b"]},
            {"name": "deep", "x": deep},
        ],
        "resources": [{"uri": "w://r", "size": "big", "annotations": {"priority": "high"}, "x": 1}],
        "resourceTemplates": [{"uriTemplate": "w://{id}", "mimeType": 5}],
    }
    gateway.start(backends={"w": misbehaving(json.dumps(lists)), "b": gateway.backend()})
    alice = gateway.client("alice", resources=["*"], prompts=["*"])
    prompts = alice.request("prompts/list").result
    resources = alice.request("resources/list").result
    assert prompts["prompts"] == [{"name": "p", "arguments": [{"name": "a"}]}, {"name": "greet"}]
    assert resources["resources"][0] == {"uri": "w://r", "name": "w://r", "annotations": {}, "x": 1}
    ListPromptsResult.model_validate(prompts)
    ListResourcesResult.model_validate(resources)
    ListResourceTemplatesResult.model_validate(alice.request("resources/templates/list").result)


def test_a_legacy_client_gets_the_id_that_it_needs_to_visit_a_page(gateway):
    gateway.start(backends={"w": misbehaving("modern")})
    answer = gateway.client("alice", LEGACY, {"elicitation": {"url": {}}}).call("visit")
    assert isinstance(answer.notifications[0]["params"]["elicitationId"], str)
    assert answer.json["q"]["action"] == "accept"


def test_a_backend_that_asks_only_for_time_is_given_it(gateway):
    gateway.start(backends={"w": misbehaving("modern")}, limits={"rate": "10000/s"})
    assert gateway.client("alice", LEGACY).call("later").text == '"done"'


@pytest.mark.parametrize("quirks", [(), ("--modern",)])
@pytest.mark.parametrize("limits", [{"rate": "2/h"}, {"in_flight": 1}])
def test_a_legacy_clients_answer_is_not_lost_to_its_limits(gateway, quirks, limits):
    gateway.start(backends={"b": gateway.backend(*quirks)}, limits=limits)
    answer = gateway.client("alice", LEGACY, FORMS).call("ask")
    assert (answer.reason, answer.json[0]["action"]) == (None, "accept")


def test_a_child_is_told_when_its_answer_may_no_longer_be_passed_on(gateway):
    gateway.start(backends={"b": gateway.backend(tags=["open"])})
    alice = gateway.client("alice", LEGACY, FORMS, tags=["open"])

    def answer_after_losing_the_tool(request):
        assert gateway.reload(backends={"b": gateway.backend(tools={"echo": {"tags": ["open"]}})})
        return {"result": {"action": "accept", "content": {}}}

    alice.on_request = answer_after_losing_the_tool
    assert alice.call("ask").reason == "tool_not_allowed"
    eventually(lambda: gateway.received(method="notifications/cancelled"), 15)


def test_a_bad_member_loses_no_other_members_result(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice", "2025-03-26")
    call, _ = alice.compose("tools/call", {"name": "echo", "arguments": {"text": "ran"}})
    ran, refused = alice.post([call, {"jsonrpc": "2.0", "method": "tools/call"}]).message
    assert ran["result"]["content"][0]["text"] == "ran"
    assert refused["error"]["data"]["reason"] == "bad_request"


def test_a_member_of_a_batch_can_be_cancelled(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice", "2025-03-26")
    slow, _ = alice.compose("tools/call", {"name": "sleep", "arguments": {"seconds": 600}})
    quick, _ = alice.compose("tools/call", {"name": "echo"})
    batch = alice.in_background(lambda duplicate: duplicate.post([slow, quick]))
    eventually(gateway.received)
    cancel = {"method": "notifications/cancelled", "params": {"requestId": slow["id"]}}
    alice.post({"jsonrpc": "2.0", **cancel})
    assert [each["id"] for each in batch.result(PATIENCE).message] == [quick["id"]]


def test_a_session_hears_only_what_its_present_certificate_allows(gateway):
    gateway.start(backends={"b": gateway.backend()})
    before = gateway.client("alice", LEGACY, tools=["*/*"], resources=["b"])
    before.request("resources/subscribe", {"uri": NOTE})
    before.call("touch", uri=NOTE)
    after = gateway.client("alice", LEGACY)
    after.headers = before.headers
    with after.listening() as notifications:
        after.call("touch", uri=NOTE)
        after.call("add_tool", name="new")
        assert notifications.get(timeout=PATIENCE)["method"] == "notifications/tools/list_changed"


def test_a_subscriptions_record_names_its_backend(gateway):
    gateway.start(backends={"b": gateway.backend()})
    gateway.client("alice", LEGACY, resources=["b"]).request("resources/subscribe", {"uri": NOTE})
    assert eventually(lambda: gateway.audit(method="resources/subscribe"))[0]["backend"] == "b"


def test_a_parked_call_can_be_resumed_at_the_limit_of_open_requests(gateway):
    gateway.start(backends={"b": gateway.backend()}, limits={"in_flight": 1})
    alice = gateway.client("alice", capabilities=FORMS)
    asked = alice.call("ask").result
    assert alice.call("echo").reason == "overloaded"
    answers = {key: {"action": "decline"} for key in asked["inputRequests"]}
    again = {"name": "ask", "inputResponses": answers, "requestState": asked["requestState"]}
    assert alice.request("tools/call", again).json == [{"action": "decline"}]


def test_more_streams_buy_no_more_subscriptions(gateway):
    gateway.start(backends={"b": gateway.backend("--modern")})
    alice = gateway.client("alice", resources=["b"])
    with ExitStack() as streams:
        for stream in range(5):
            streams.enter_context(alice.listening(f"{NOTE}/{stream}/{n}" for n in range(1000)))
        assert len(alice.acknowledged["resourceSubscriptions"]) == 96


def test_a_link_that_nobody_lists_goes_to_the_backend_that_lists_nothing(gateway):
    gateway.start(backends={"b": gateway.backend(), "w": misbehaving()})
    alice = gateway.client("alice", resources=["*"])
    assert alice.request("resources/read", {"uri": "report://7"}).error is None
    assert gateway.audit(tool="report://7")[0]["backend"] == "w"


def test_lists_count_as_buffered(gateway):
    lists = {"prompts": [{"name": "p", "description": "x" * 50_000}]}
    limits = {"buffered": "128KiB", "request_size": "64KiB", "reply_size": "64KiB"}
    gateway.start(backends={"w": misbehaving(json.dumps(lists))}, limits=limits)
    alice = gateway.client("alice", "2025-03-26", prompts=["w"])
    answers = alice.post([alice.compose("prompts/list")[0] for _ in range(3)]).message
    assert ["result" in answer for answer in answers] == [True, True, False]
    assert answers[2]["error"]["data"]["reason"] == "overloaded"


def test_a_call_does_not_wait_for_roots_that_its_client_lacks(gateway):
    gateway.start(backends={"b": gateway.backend(allow_roots=True)})
    [error] = gateway.client("alice").call("ask", method="roots/list").json
    assert error["data"]["requiredCapabilities"] == {"roots": {}}


def test_a_line_too_dense_to_parse_is_skipped_but_a_result_never_is():
    values = b"[" + b"0," * (MAX_VALUES + 1) + b"0]"
    assert parse_line(b'{"jsonrpc":"2.0","method":"m","params":{"data":%b}}' % values) is None
    assert parse_line(b'{"jsonrpc":"2.0","id":1,"error":{"data":%b}}' % values) is None
    assert parse_line(b'{"jsonrpc":"2.0","id":1,"result":{"a":"\\ud800","b":%b}}' % values).result
