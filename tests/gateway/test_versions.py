"""The rest of MCP, in each pairing of a client's protocol version with a child's."""

import json
import threading
import time

import pytest

from tests.support.gateway import LEGACY, META, MODERN, PATIENCE, Gateway, eventually

EVERYTHING = {"tools": ["*/*"], "resources": ["*"], "prompts": ["*"]}
ASKABLE = {"elicitation": {}, "sampling": {}, "roots": {}}
names = (f"person{n}" for n in range(10**6))


@pytest.fixture(scope="module", params=[[], ["--modern"]], ids=["old-child", "new-child"])
def site(request, tmp_path_factory):
    site, flags = Gateway(tmp_path_factory.mktemp("versions")), request.param
    site.start(
        backends={
            "b": site.backend(*flags, env={"WHO": "{{cert:name}}"}),
            "s": site.backend(*flags, "--scheme", "s", record="s", prefix="s_", shared=True),
            "r": site.backend(*flags, "--scheme", "r", record="r", prefix="r_", allow_roots=True),
        }
    )
    site.modern_child = bool(flags)
    yield site
    site.close()


@pytest.fixture(params=[MODERN, LEGACY])
def person(request, site):
    def new(capabilities=ASKABLE, **granted):
        return site.client(next(names), request.param, capabilities, **granted or EVERYTHING)

    return new


def converse(client, tool, **arguments):
    """A call, with every question answered in the way of the client's version."""
    params = {"name": tool, "arguments": arguments}
    answer = client.request("tools/call", params)
    while answer.result and answer.result.get("resultType") == "input_required":
        asked = answer.result["inputRequests"]
        given = {key: client.on_request(ask)["result"] for key, ask in asked.items()}
        more = {"inputResponses": given, "requestState": answer.result["requestState"]}
        answer = client.request("tools/call", params | more)
    return answer


def test_resources_are_granted_and_routed_by_backend(person):
    everyone, narrow, none = person(), person(resources=["s"]), person(tools=["echo"])
    listed = everyone.request("resources/list").result["resources"]
    assert [each["uri"] for each in listed] == ["test://note", "s://note", "r://note"]
    assert listed[0]["name"].startswith("person")  # From its own child, not the catalog's.
    for uri, origin in (("test://note", "test"), ("s://note/7", "s")):
        read = everyone.request("resources/read", {"uri": uri}).result
        assert read["contents"][0]["text"] == origin
        assert read.get("cacheScope") == ("private" if everyone.version == MODERN else None)
    templates = narrow.request("resources/templates/list").result["resourceTemplates"]
    assert [each["uriTemplate"] for each in templates] == ["s://note/{id}"]
    code = -32602 if narrow.version == MODERN else -32002
    assert narrow.request("resources/read", {"uri": "test://note"}).error["code"] == code
    refused = none.request("resources/read", {"uri": "s://note"})
    assert (refused.reason, refused.error["code"]) == ("resource_not_allowed", code)
    assert none.request("resources/list").result["resources"] == []


def test_prompts_and_completion_are_granted_by_backend(person):
    client = person(prompts=["s"])
    assert client.request("prompts/list").result["prompts"] == [{"name": "s_greet"}]
    got = client.request("prompts/get", {"name": "s_greet"}).result
    assert got["messages"][0]["content"]["text"] == "greet from s"
    assert client.request("prompts/get", {"name": "greet"}).reason == "prompt_not_allowed"

    def complete(**ref):
        return client.request("completion/complete", {"ref": ref, "argument": {"name": "a"}})

    origin, ref = complete(type="ref/prompt", name="s_greet").result["completion"]["values"]
    assert (origin, json.loads(ref)["name"]) == ("s", "greet")
    assert complete(type="ref/prompt", name="greet").reason == "prompt_not_allowed"
    assert complete(type="ref/resource", uri="s://note/{id}").reason == "resource_not_allowed"


def test_progress_comes_back_under_the_callers_token(person):
    client = person()
    notifications = client.call("s_progress", {"progressToken": "mine"}).notifications
    assert [each["params"] for each in notifications] == [
        {"progressToken": "mine", "progress": step} for step in range(2)
    ]
    assert client.call("s_progress").notifications == []


def test_logs_follow_the_level_and_never_leave_a_shared_child(person):
    client = person()
    meta = {META + "logLevel": "warning"} if client.version == MODERN else None
    if client.version == LEGACY:
        assert client.request("logging/setLevel", {"level": "warning"}).result == {}
    notifications = client.call("log", meta, data="mine").notifications
    assert [each["params"] for each in notifications] == [{"level": "error", "data": "mine"}]
    assert client.call("s_log", meta, data="anyone's").notifications == []


@pytest.mark.parametrize("method", ["elicitation/create", "sampling/createMessage"])
def test_questions_reach_the_client_and_answers_the_child(person, method):
    client, asked = person(), []
    client.on_request = lambda ask: asked.append(ask["method"]) or {"result": {"n": len(asked)}}
    assert converse(client, "ask", method=method, rounds=2).json == [{"n": 1}, {"n": 2}]
    assert asked == [method, method]


def test_only_what_is_advertised_can_be_asked(person, site):
    def unanswered(answer):
        if site.modern_child:
            return answer.reason == "capability_missing"
        return answer.json[0]["code"] == -32021

    client = person()
    assert unanswered(converse(client, "s_ask"))
    assert unanswered(converse(person({}), "ask"))
    assert unanswered(converse(client, "ask", method="roots/list"))
    client.on_request = lambda ask: {"result": {"roots": []}}
    assert converse(client, "r_ask", method="roots/list").json == [{"roots": []}]


def test_a_legacy_clients_error_reaches_the_asker(site):
    client = site.client(next(names), LEGACY, ASKABLE)
    client.on_request = lambda ask: {"error": {"code": -1, "message": "No."}}
    answer = client.call("ask")
    assert (answer.error if site.modern_child else answer.json[0])["message"] == "No."


def test_request_state_is_sealed_to_identity_tool_and_arguments(site):
    alice, bob = (site.client(next(names), MODERN, ASKABLE) for _ in range(2))
    first = alice.call("ask").result
    given = {"inputResponses": {key: {"action": "accept"} for key in first["inputRequests"]}}
    retry = {"name": "ask", "arguments": {}, "requestState": first["requestState"], **given}
    assert bob.request("tools/call", retry).reason == "bad_state"
    for change in ({"name": "r_ask"}, {"arguments": {"rounds": 1}}, {"requestState": "[]"}):
        assert alice.request("tools/call", retry | change).reason == "bad_state"
    assert alice.request("tools/call", retry).json == [{"action": "accept"}]


def test_a_childs_list_change_is_its_identitys_alone(person):
    alice, bob = person(), person()
    with (
        alice.listening(toolsListChanged=True) as hers,
        bob.listening(toolsListChanged=True) as his,
    ):
        alice.call("add_tool", name="fresh")
        assert alice.call("fresh", text="new").text == "new"
        assert hers.get(timeout=PATIENCE)["method"] == "notifications/tools/list_changed"
        assert ("fresh" in alice.tools(), "fresh" in bob.tools()) == (True, False)
        assert his.empty()


def test_updates_reach_subscribers_alone(person):
    alice, bob, outsider = person(), person(), person(tools=["echo"])
    uri = f"s://note/{next(names)}"
    with (
        alice.listening([uri]) as hers,
        bob.listening(["test://note"]) as his,
        outsider.listening([uri]) as theirs,
    ):
        alice.call("touch", uri="test://note")
        alice.call("s_touch", uri=uri)
        update = hers.get(timeout=PATIENCE)
        assert (update["method"], update["params"]["uri"]) == (
            "notifications/resources/updated",
            uri,
        )
        assert (META + "subscriptionId" in update["params"].get("_meta", {})) == (
            alice.version == MODERN
        )
        assert his.empty() and theirs.empty()


def test_one_callers_unsubscribing_leaves_anothers(site):
    alice, bob = (site.client(next(names), LEGACY, **EVERYTHING) for _ in range(2))
    uri = "s://note/both"
    with alice.listening([uri]) as hers, bob.listening([uri]):
        bob.request("resources/unsubscribe", {"uri": uri})
        bob.call("s_touch", uri=uri)
        assert hers.get(timeout=PATIENCE)["params"]["uri"] == uri


def test_a_subscription_outlives_its_child(person):
    alice = person()
    with alice.listening(["test://note"]) as notifications:
        alice.call("die")
        eventually(lambda: "test://note" in alice.call("touch", uri="test://note").text)
        assert notifications.get(timeout=PATIENCE)["params"]["uri"] == "test://note"


def test_a_cancelled_call_is_cancelled_under_the_childs_id(person, site):
    client, seconds = person(), 600 + time.time() % 1
    body, headers = client.compose(
        "tools/call", {"name": "sleep", "arguments": {"seconds": seconds}}
    )
    duplicate = client.duplicate()
    duplicate.http.timeout = 2 if client.version == MODERN else PATIENCE

    def call():
        with (
            pytest.raises(Exception, match="timed out")
            if client.version == MODERN
            else duplicate.http
        ):
            duplicate.post(body, headers)
        duplicate.http.close()

    client.call("echo")
    cancels = len(site.received(method="notifications/cancelled"))
    (thread := threading.Thread(target=call)).start()
    (sent,) = eventually(lambda: [c for c in site.received() if str(seconds) in json.dumps(c)])
    if client.version == LEGACY:
        params = {"requestId": body["id"]}
        client.post({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})
    thread.join()
    (heard,) = eventually(lambda: site.received(method="notifications/cancelled")[cancels:])
    assert heard["params"]["requestId"] == sent["id"]
