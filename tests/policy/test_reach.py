"""Rules reach a backend's hints, prompts and resources, and every resource is reachable."""

import base64
import json

import pytest
from msgspec import Raw

from mtlsgw.policy.redact import Redactor
from mtlsgw.protocol.messages import encode
from mtlsgw.settings.rules import Redact
from pki.grant import Role
from tests.policy.parts import backend, definition, grant, issue
from tests.support.gateway import LEGACY, MODERN, eventually

EVERYTHING = "*/*", "resources:*", "prompts:*"
FETCH = definition("fetch", "url", limit={"type": "integer"})
PROMPT = {"name": "fetch", "arguments": [{"name": "url"}]}
NO_WAIT = {"wait": "0s"}


def serving(gateway, tools, rules, record="b", **more):
    offers = {
        "tools": tools,
        "prompts": [PROMPT],
        "resources": [{"uri": "db://x", "name": "ssn=7"}],
    }
    return backend(gateway, offers, record, tools=rules, **more)


def prompt(client, **arguments):
    return client.request("prompts/get", {"name": "fetch", "arguments": arguments})


def test_a_trusted_destructive_hint_holds_the_call(gateway):
    hint = {"annotations": {"destructiveHint": True}}
    tools = [definition(name) | hint for name in ("wipe", "waived", "classed")]
    rules = {"waived": {"approval": "never"}, "classed": {"access": "write"}}
    settings = backend(gateway, tools, tools=rules, trust_annotations=True)
    alice = gateway.start(backends={"b": settings}, approvals=NO_WAIT).client("alice")
    reasons = [alice.call(name).reason for name in ("wipe", "waived", "classed")]
    assert reasons == ["approval_required", None, None]
    told = gateway.run("explain", alice.identity, "wipe", "{}", "--json")
    assert json.loads(told.stdout)["decision"] == "held"


def test_a_disabled_tool_is_off_and_is_no_problem(gateway):
    tools = [FETCH, definition("other")]
    gateway.start(backends={"b": serving(gateway, tools, {"fetch": {"disabled": True}})})
    alice = issue(gateway, "alice", grant(*EVERYTHING))
    assert alice.tools() == ["other"]
    assert alice.call("fetch").reason == "tool_not_allowed"
    assert prompt(alice).reason == "prompt_not_allowed"
    assert "tools.fetch disables it" in gateway.run("explain", alice.identity, "fetch").stdout
    assert "fetch" not in gateway.run("check").stderr
    [report] = (
        gateway.client("root", roles=Role.ADMIN).http.get("/api/v1/status").json()["backends"]
    )
    assert (report["state"], report["tools"], report["withheld"]) == ("ready", 1, 0)


def test_a_backend_cannot_speak_for_the_gateway_in_a_definition(gateway):
    meta = {"mtlsgw/signed": {"gateway": "elsewhere"}, "own": 1}
    gateway.start(backends={"b": backend(gateway, [definition("t") | {"_meta": meta}])})
    assert gateway.client("alice").request("tools/list").result["tools"][0]["_meta"] == {"own": 1}


def test_redactions_cover_resources_and_prompts(gateway):
    rules = {"other": {"redact": {"fields": ["ssn"], "patterns": [r"\d{4}", "user"]}}}
    gateway.start(backends={"b": serving(gateway, [definition("other")], rules)})
    alice = issue(gateway, "alice", grant(*EVERYTHING))
    text, blob = alice.request("resources/read", {"uri": "db://x"}).result["contents"]
    assert (json.loads(text["text"]), blob["blob"]) == ({"ssn": "[redacted]"}, "12345678")
    assert alice.request("resources/list").result["resources"][0]["name"] == "ssn=[redacted]"
    [message] = prompt(alice, ssn="1").result["messages"]
    assert (message["role"], message["content"]["text"]) == ("user", '{"ssn":"[redacted]"}')


@pytest.mark.parametrize("padding", [0, 2**17])
def test_a_resource_of_text_is_redacted_in_base64_too(padding):
    blob = base64.b64encode(b'{"ssn": 7}' + b" " * padding).decode()
    contents = Raw(encode([{"mimeType": "application/json", "blob": blob, "ssn": 7}]))
    redacted = Redactor([Redact(("ssn",))]).consume({"contents": contents})
    [done] = json.loads(encode(redacted))["contents"]
    assert (base64.b64decode(done["blob"]), done["ssn"]) == (b'{"ssn":"[redacted]"}', "[redacted]")


def test_a_prompt_takes_the_rules_of_its_namesake_tool(gateway):
    arguments = {"url": {"hosts": ["example.com"]}, "limit": {"default": 5}}
    rules = {"fetch": {"arguments": arguments, "rate": "2/h"}}
    gateway.start(backends={"b": serving(gateway, [FETCH], rules)})
    alice, good = issue(gateway, "alice", grant(*EVERYTHING)), "https://example.com/"
    for refused in ({"url": "https://example.org/"}, {"link": "https://example.org/"}):
        assert prompt(alice, **refused).reason == "argument_not_allowed"
    assert prompt(alice, url=good).reason is None
    assert [m["params"]["arguments"] for m in gateway.received("b", "prompts/get")] == [
        {"url": good}
    ]
    assert alice.call("fetch", url=good).reason is None
    assert prompt(alice, url=good).reason == "rate_limited"
    bob = issue(gateway, "bob", grant(*EVERYTHING, deny=["b/fetch"]))
    assert prompt(bob, url=good).reason == "prompt_not_allowed"
    assert bob.request("prompts/list").result["prompts"] == []
    assert prompt(issue(gateway, "carol", grant("prompts:b")), url=good).reason is None


def test_the_approval_of_a_prompt_does_not_cover_its_tool(gateway):
    settings = serving(gateway, [FETCH], {"fetch": {"approval": "always"}})
    gateway.start(backends={"b": settings}, approvals=NO_WAIT)
    alice = issue(gateway, "alice", grant(*EVERYTHING))
    dana = issue(gateway, "dana", grant("*/*", approves=["*/*"]))
    assert prompt(alice, url="u").reason == "approval_required"
    [pending] = dana.http.get("/api/v1/approvals").json()
    assert gateway.run(
        "approvals", "approve", pending["id"], "--yes", identity=dana.identity
    ).stdout
    assert alice.call("fetch", url="u").reason == "approval_required"
    assert prompt(alice, url="u").result["messages"]


def test_a_tag_deny_covers_resources_and_prompts(gateway):
    gateway.start(backends={"b": serving(gateway, [], {}, tags=["private"])})
    bob = issue(gateway, "bob", grant(*EVERYTHING, deny=["tag:private"]))
    assert bob.request("resources/read", {"uri": "db://x"}).reason == "resource_not_allowed"
    assert prompt(bob).reason == "prompt_not_allowed"


def listed(client, method="resources/list", member="resources", key="uri"):
    return [entry[key] for entry in client.request(method).result[member]]


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_two_backends_that_list_one_uri_are_both_reachable(gateway, version):
    gateway.start(backends={name: gateway.backend(record=name) for name in "ab"})
    alice = gateway.client("alice", version, tools=["*/*"], resources=["*"])
    second = "mtlsgw:b/test://note"
    eventually(lambda: listed(alice) == ["test://note", second])
    templates = listed(alice, "resources/templates/list", "resourceTemplates", "uriTemplate")
    assert templates == ["test://note/{id}", second + "/{id}"]
    for name, uri in (("a", "test://note"), ("b", second)):
        assert alice.request("resources/read", {"uri": uri}).result["contents"]
        assert [m["params"]["uri"] for m in gateway.received(name, "resources/read")] == [
            "test://note"
        ]
    with alice.listening([second]) as news:
        alice.call("b_touch", uri="test://note")
        assert news.get(timeout=30)["params"]["uri"] == second
    only_a = gateway.client("bob", version, resources=["a"])
    assert only_a.request("resources/read", {"uri": second}).reason == "resource_not_allowed"


def test_a_link_in_a_result_leads_to_the_backend_that_gave_it(gateway):
    offers = {"tools": [definition("t")], "prompts": [PROMPT], "resources": [{"uri": "db://x"}]}
    rules = {"a": {}, "b": {}, "c": {"t": {"redact": ["ssn"]}}}
    backends = {n: backend(gateway, offers, n, prefix=n, tools=rules[n]) for n in "abc"}
    gateway.start(backends=backends)
    alice = issue(gateway, "alice", grant(*EVERYTHING))
    eventually(lambda: len(alice.tools()) == len(listed(alice)) == 3)

    def blocks(uri):
        embedded = {"type": "resource", "resource": {"uri": uri, "text": "db://x"}, "n": 10**30}
        web = {"type": "resource_link", "uri": "https://example.com/", "name": "web"}
        return [{"type": "resource_link", "uri": uri, "name": "x"}, embedded, web, {"uri": 1}, 1]

    for name, uri in (("a", "db://x"), ("b", "mtlsgw:b/db://x"), ("c", "mtlsgw:c/db://x")):
        assert alice.call(f"{name}t", blocks=blocks("db://x")).result["content"] == blocks(uri)
        assert alice.request("resources/read", {"uri": uri}).result["contents"][0]["uri"] == uri
        got = alice.request(
            "prompts/get", {"name": f"{name}fetch", "arguments": {"link": "db://x"}}
        )
        assert got.result["messages"][0]["content"]["uri"] == uri
    for readable, uri in (("a", "mtlsgw:b/db://x"), ("b", "db://x")):
        bob = issue(gateway, "bob", grant("*/*", f"resources:{readable}"))
        assert bob.call("bt", blocks=blocks("db://x")).result["content"] == blocks(uri)


def test_a_uri_does_not_move_while_its_backend_is_away(gateway):
    backends = {name: gateway.backend(record=name) for name in "ab"}
    gateway.start(backends=backends).stop()
    gateway.start(backends=backends | {"a": gateway.backend("--no-such-option")})
    alice = gateway.client("alice", resources=["*"])
    assert alice.request("resources/read", {"uri": "test://note"}).reason == "backend_unavailable"
    assert listed(alice) == ["mtlsgw:b/test://note"]
