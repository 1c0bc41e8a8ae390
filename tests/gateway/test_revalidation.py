"""A caller who loses validity while a request waits gets nothing more from that request.

The sweep also ends such requests, but only a moment later, and would hide a missing revalidation.
So it is off in this daemon. Each test holds a request at one point of waiting, revokes, blocks or
outlasts the certificate, and lets the request go on.
"""

import select
import time
from contextlib import ExitStack, closing
from urllib.parse import urlencode

import pytest

from tests.console.parts import GRANTS, Page
from tests.controls.scenario import ASKABLE, EVERY_TOOL, KEY, YES, held, replayed
from tests.gateway.revalidation import Person, Site
from tests.support.gateway import LEGACY, MODERN, PATIENCE, Gateway

AT_ONCE = ["revoked", "blocked"]
ALL_REASONS = [*AT_ONCE, "expired"]  # An expiry takes seconds, so few tests wait for one.
BATCHING = "2025-03-26"
PROGRESS = {"progressToken": 1}
NOTE = {"uri": "paused://note"}
PARAMS = {
    "tools/call": {"name": "echo", "arguments": {}},
    "tools/list": {},
    "prompts/get": {"name": "greet"},
    "completion/complete": {
        "ref": {"type": "ref/prompt", "name": "greet"},
        "argument": {"name": "a", "value": ""},
    },
    "resources/list": {},
    "resources/read": NOTE,
    "resources/subscribe": NOTE,
    "subscriptions/listen": {"notifications": {"resourceSubscriptions": [NOTE["uri"]]}},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with closing(Gateway(tmp_path_factory.mktemp("site"))) as gateway:
        yield Site(gateway)


@pytest.fixture
def person(site):
    with ExitStack() as cleanup:

        def make(*arguments, **options):
            made = Person(site, *arguments, **options)
            cleanup.enter_context(made.cleanup)
            return made

        yield make


@pytest.fixture
def calls_wait_for_approval(site):
    assert site.gateway.reload(approvals={"wait": "60s"})
    yield
    assert site.gateway.reload(approvals={"wait": "0s"})


def reason_of(answer):
    """From an HTTP 403, a JSON-RPC error or a tool result. None if the request was served."""
    assert answer.status in (200, 202, 403), answer
    return answer.reason if answer.error or answer.result else None


def assert_refused(caller, answer):
    assert reason_of(answer) == caller.reason, answer
    assert caller.gateway.audit(identity=caller.name, reason=caller.reason)


def names(calls):
    return [call["params"]["name"] for call in calls]


def test_the_sweep_is_off(person):
    alice = person("blocked")
    with alice.backend_paused_at("tools/call") as reached:
        call = alice.begin_call("echo")
        reached()
        alice.lose_validity()
        assert alice.client.call("echo").reason == "blocked"
        time.sleep(1.5)  # The sweep would end the call within a second.
    assert call.answer().text == "the result"


# The request's body


@pytest.mark.parametrize(
    ("reason", "version"), [*((reason, MODERN) for reason in ALL_REASONS), ("revoked", LEGACY)]
)
def test_a_call_whose_body_arrives_slowly(person, reason, version):
    alice = person(reason, version)
    call = alice.begin("tools/call", PARAMS["tools/call"], finish=False)
    alice.lose_validity()
    call.finish()
    answer = call.answer()
    assert alice.received() == []
    assert_refused(alice, answer)


def test_a_notification_whose_body_arrives_slowly(person):
    method = "notifications/roots/list_changed"
    alice = person("blocked", LEGACY, {"roots": {"listChanged": True}})
    alice.start_child()
    alice.client.post({"jsonrpc": "2.0", "method": method})
    notification = alice.post({"jsonrpc": "2.0", "method": method}, finish=False)
    alice.lose_validity()
    notification.finish()
    answer = notification.answer()
    assert len(alice.received(method)) == 1  # The one from before the block.
    assert_refused(alice, answer)


def test_large_bodies_that_wait_for_their_turn(site, person):
    alice = person("revoked")
    alice.start_child()
    # Each is slow to parse, and the next waits as long again, so most outwait the first reply.
    params, texts = (
        {"name": "echo", "padding": {str(n): 0 for n in range(90_000)}},
        "abcdefghijklmnop",
    )
    calls = [
        alice.begin("tools/call", params | {"arguments": {"text": text}}, finish=False)
        for text in texts
    ]
    with site.suspended():  # So that all bodies are complete at the same moment.
        for call in calls:
            call.finish()
    assert select.select(calls, [], [], PATIENCE)[0]
    with site.suspended():
        alice.lose_validity()
    reasons = {text: reason_of(call.answer()) for text, call in zip(texts, calls, strict=True)}
    assert set(reasons.values()) == {None, "revoked"}
    ran = sorted(call["params"]["arguments"]["text"] for call in alice.received())
    assert ran == [text for text, reason in reasons.items() if reason is None]


@pytest.mark.parametrize("reason", AT_ONCE)
def test_a_batch_member_that_waits_for_the_one_before(person, reason):
    alice = person(reason, BATCHING)
    batch = [alice.client.compose("tools/call", PARAMS["tools/call"])[0] for _ in range(2)]
    with alice.backend_paused_at("tools/call") as reached:
        request = alice.post(batch)
        reached()
        alice.lose_validity()
    answer = request.answer()
    assert len(alice.received()) == 1
    assert_refused(alice, answer)


# The decision


@pytest.mark.parametrize("method", ["tools/call", "resources/read", "prompts/get", "tools/list"])
def test_a_request_that_waits_for_a_backends_new_tool_list(site, person, method):
    # The gateway waits for one second at most. If the machine is too busy for that, start again.
    for _ in range(5):
        alice = person("revoked")
        alice.start_child()
        with alice.backend_paused_at("tools/list"):
            request = alice.begin(method, PARAMS[method], finish=False)
            began = time.monotonic()
            assert alice.client.call("change_tools").reason is None
            request.finish()
            site.catch_up()
            with site.suspended():
                still_waiting = time.monotonic() - began < 0.9
                alice.lose_validity()
        if still_waiting:
            break
    assert still_waiting
    answer = request.answer()
    if method != "tools/list":  # The gateway answers this one itself.
        assert [m for m in alice.received(method) if "change_tools" not in str(m)] == []
    assert_refused(alice, answer)


def test_a_call_that_waits_for_its_paths_to_be_resolved(site, person):
    alice = person("blocked")
    with site.slow_paths(alice.name) as paths:
        call = alice.begin_call("read_files", paths=paths)
        alice.lose_validity()
    answer = call.answer()
    assert names(alice.received()) == []
    assert_refused(alice, answer)


@pytest.mark.parametrize("reason", AT_ONCE)
def test_a_call_that_is_decided_again_after_a_reload(site, person, reason):
    alice = person(reason)
    with site.slow_paths(alice.name) as paths:
        call = alice.begin_call("read_files", paths=paths)
        assert site.gateway.reload()
        alice.lose_validity()
    answer = call.answer()
    assert names(alice.received()) == []
    assert_refused(alice, answer)


# Approval


def assert_runs_once(site, caller, approval):
    """The approval is still good, for one run."""
    assert site.state_of(approval) == "approved"
    client = caller.regain_validity()
    answer = client.call("destroy")
    assert answer.text == "the result" and not replayed(answer)
    assert site.state_of(approval) == "used"
    assert site.gateway.reload(approvals={"wait": "0s"})
    assert held(client.call("destroy")) != approval
    assert names(caller.received()) == ["destroy"]


@pytest.mark.usefixtures("calls_wait_for_approval")
@pytest.mark.parametrize("reason", ALL_REASONS)
def test_a_call_that_waits_for_an_approver(site, person, reason):
    alice = person(reason)
    call = alice.begin_call("destroy", PROGRESS)
    assert call.next_message()["method"] == "notifications/progress"
    (request,) = site.gateway.audit(event="approval_requested", identity=alice.name)
    alice.lose_validity()
    site.approve(request["approval"])
    answer = call.answer()
    assert alice.received() == []
    assert_refused(alice, answer)
    assert_runs_once(site, alice, request["approval"])


@pytest.mark.parametrize("reason", ALL_REASONS)
def test_an_approver_who_loses_validity_before_the_call_is_repeated(site, person, reason):
    alice = person(None)
    approval = held(alice.client.call("destroy"))
    boss = person(reason, approves=EVERY_TOOL)
    site.approve(approval, by=boss.client)
    boss.lose_validity()
    answer = alice.client.call("destroy")
    assert alice.received() == []
    assert held(answer) == approval and site.state_of(approval) == "pending"
    site.approve(approval)
    assert_runs_once(site, alice, approval)


def test_an_approver_who_loses_validity_while_the_child_starts(site, person):
    alice, boss = person(None), person("blocked", approves=EVERY_TOOL)
    approval = held(alice.client.call("destroy"))
    site.approve(approval, by=boss.client)
    with alice.backend_paused_at("initialize") as reached:
        call = alice.begin_call("destroy")
        reached()
        boss.lose_validity()
    answer = call.answer()
    assert alice.received() == []
    assert reason_of(answer) == "approval_required"
    assert site.state_of(approval) != "used"


# The store


@pytest.mark.parametrize("reason", AT_ONCE)
def test_a_duplicate_that_waits_for_the_first_call(person, reason):
    alice = person(reason)
    with alice.backend_paused_at("tools/call") as reached:
        alice.begin_call("echo", {KEY: "k"})
        reached()
        duplicate = alice.begin_call("echo", {KEY: "k"} | PROGRESS)
        assert duplicate.next_message()["method"] == "notifications/progress"
        alice.lose_validity()
    answer = duplicate.answer()
    assert "the result" not in str(answer.message)
    assert_refused(alice, answer)
    assert replayed(alice.regain_validity().call("echo", {KEY: "k"}))
    assert len(alice.received()) == 1


# A block is written to the store, so none can be made while the store is locked.


@pytest.mark.parametrize("reason", ["revoked", "expired"])
def test_a_call_that_waits_for_the_store_to_record_its_idempotency_key(site, person, reason):
    alice = person(reason)
    with site.store_locked():
        call = alice.begin_call("echo", {KEY: "k"})
        alice.lose_validity()
    answer = call.answer()
    assert alice.received() == []
    assert_refused(alice, answer)
    again = alice.regain_validity().call("echo", {KEY: "k"})
    assert again.text == "the result" and not replayed(again)


def test_a_repeat_that_waits_for_the_store_to_find_its_result(site, person):
    alice = person("revoked")
    assert alice.client.call("echo", {KEY: "k"}).text == "the result"
    with site.store_locked():
        repeat = alice.begin_call("echo", {KEY: "k"})
        alice.lose_validity()
    answer = repeat.answer()
    assert "the result" not in str(answer.message)
    assert_refused(alice, answer)


def test_a_call_that_waits_for_the_store_to_count_it(site, person):
    alice = person("revoked")
    alice.start_child()
    with site.store_locked():
        call = alice.begin_call("rated")
        alice.lose_validity()
    answer = call.answer()
    assert alice.received() == []
    assert_refused(alice, answer)


# The backend


@pytest.mark.parametrize(
    ("method", "version", "reason"),
    [
        ("tools/call", MODERN, "revoked"),
        ("tools/call", LEGACY, "blocked"),
        ("resources/read", MODERN, "revoked"),
        ("prompts/get", MODERN, "blocked"),
        ("completion/complete", MODERN, "blocked"),
        ("resources/list", MODERN, "blocked"),
        ("resources/subscribe", LEGACY, "revoked"),
        ("subscriptions/listen", MODERN, "blocked"),
    ],
)
def test_a_request_that_waits_for_the_child_to_start(person, method, version, reason):
    alice = person(reason, version)
    with alice.backend_paused_at("initialize") as reached:
        request = alice.begin(method, PARAMS[method])
        reached()
        alice.lose_validity()
    answer = request.answer()
    assert alice.received(method.replace("subscriptions/listen", "resources/subscribe")) == []
    assert_refused(alice, answer)


def test_an_approved_call_that_waits_for_the_child_to_start(site, person):
    alice = person("blocked")
    approval = held(alice.client.call("destroy"))
    site.approve(approval)
    with alice.backend_paused_at("initialize") as reached:
        call = alice.begin_call("destroy")
        reached()
        alice.lose_validity()
    answer = call.answer()
    assert alice.received() == []
    assert_refused(alice, answer)
    assert_runs_once(site, alice, approval)


@pytest.mark.parametrize("reason", AT_ONCE)
def test_a_read_back_that_waits_for_its_write(person, reason):
    alice = person(reason)
    with alice.backend_paused_at("tools/call") as reached:
        call = alice.begin_call("write")
        reached()
        alice.lose_validity()
    answer = call.answer()
    assert names(alice.received()) == ["write"]
    assert answer.text == "the result"  # The write has happened, and the caller must know.
    read_back = answer.result["_meta"]["mtlsgw/readBack"]
    assert (read_back["status"], read_back["reason"]) == ("failed", reason)


@pytest.mark.parametrize(("backend", "reason"), [("legacy", "revoked"), ("modern", "blocked")])
def test_a_legacy_call_that_waits_for_the_answer_to_an_elicitation(person, backend, reason):
    alice = person(reason, LEGACY, ASKABLE)
    call = alice.begin_call(f"{backend}_ask")
    question = call.next_message()
    assert question["method"] == "elicitation/create"
    alice.lose_validity()
    # The old certificate cannot deliver an answer, but a session outlasts a certificate.
    reply = {"jsonrpc": "2.0", "id": question["id"], "result": YES}
    assert alice.with_new_certificate().post(reply, alice.client.headers).status == 202
    answer = call.answer()
    assert names(alice.received(prefix=f"{backend}_")) == ["ask"]
    assert [m for m in alice.received(None, f"{backend}_") if "result" in m] == []
    assert_refused(alice, answer)


# The admin API and the console


def test_an_approval_whose_body_arrives_slowly(site, person):
    alice, boss = person(None), person("blocked", approves=EVERY_TOOL)
    approval = held(alice.client.call("destroy"))
    ruling = {"id": approval, "approve": True}
    request = boss.post(ruling, path="/api/v1/approvals/decide", finish=False)
    boss.lose_validity()
    request.finish()
    answer = request.answer()
    assert site.state_of(approval) == "pending"
    assert_refused(boss, answer)


def test_an_unblock_whose_body_arrives_slowly(person):
    admin = person("blocked", **GRANTS["admin"])
    request = admin.post({"serial": admin.serial}, path="/api/v1/unblock", finish=False)
    admin.lose_validity()
    request.finish()
    answer = request.answer()
    assert admin.client.http.get("/api/v1/whoami").status_code == 403
    assert_refused(admin, answer)


def test_a_console_form_that_arrives_slowly(person):
    admin, action = person("blocked", **GRANTS["admin"]), "/console/status/block"
    token = Page(admin.client.http.get("/console/status")).token(action)
    colleague = person(None)
    form = urlencode({"token": token, "name": colleague.name}).encode()
    headers = {"content-type": "application/x-www-form-urlencoded"}
    request = admin.post(form, headers, action, finish=False)
    admin.lose_validity()
    request.finish()
    status = request.response.status
    assert colleague.client.call("echo").reason is None
    assert status == 403 and admin.gateway.audit(identity=admin.name, reason="blocked")
