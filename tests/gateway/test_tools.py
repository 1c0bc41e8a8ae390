"""The main job: each certificate sees and calls what it was granted, and nothing else."""

import itertools
import json

import pytest

from pki.grant import Kind, Selector
from tests.support.gateway import LEGACY, META, MODERN

VERSIONS = [MODERN, LEGACY]
TOOLS = ["web_search", "summarization", "database_query", "file_operations"]
GRANTS = {"alice": TOOLS[:2], "bob": TOOLS, "carol": ["summarization"]}


@pytest.mark.parametrize("child", [[], ["--modern"]], ids=["old-child", "new-child"])
@pytest.mark.parametrize("version", VERSIONS)
def test_exactly_the_granted_pairs_reach_the_backend(gateway, version, child):
    gateway.start(backends={"b": gateway.backend("--tools", ",".join(TOOLS), *child)})
    for name, granted in GRANTS.items():
        client = gateway.client(name, version, tools=granted)
        assert client.tools() == granted
        for tool in TOOLS:
            answer = client.call(tool, text="hi")
            assert answer.status == 200
            assert answer.text == "hi" if tool in granted else answer.reason == "tool_not_allowed"
    calls = [call["params"] for call in gateway.received()]
    reached = [(call["_meta"]["mtlsgw/caller"]["name"], call["name"]) for call in calls]
    assert reached == [(name, tool) for name, tools in GRANTS.items() for tool in tools]
    assert len(reached) == 7
    assert len(gateway.audit(reason="tool_not_allowed")) == 5


def test_every_version_of_client_reaches_every_version_of_child(gateway):
    versions = ["2025-11-25", "2025-06-18", "2025-03-26"]
    backends = {
        f"v{n}": gateway.backend("--version", version, prefix=f"v{n}_")
        for n, version in enumerate([*versions, "2024-11-05"])
    }
    gateway.start(backends=backends)
    for version, http2 in itertools.product([MODERN, *versions], [True, False]):
        client = gateway.client("alice", version, http2=http2)
        assert version == MODERN or client.handshake.result["protocolVersion"] == version
        assert [client.call(f"{name}_echo", text=name).text for name in backends] == [*backends]


def test_a_hidden_tool_and_a_missing_one_get_the_same_refusal(gateway):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice", tools=["echo"])
    hidden, missing = (json.dumps(alice.call(tool).error) for tool in ("sleep", "dream"))
    assert hidden.replace("sleep", "dream") == missing


def test_a_list_is_private_whole_and_on_one_page(gateway):
    gateway.start(backends={"b": gateway.backend("--tools", "a,b,c,d,e", "--page", "2")})
    listed = gateway.client("alice").request("tools/list").result
    assert (listed["cacheScope"], "nextCursor" in listed) == ("private", False)
    assert [tool["name"] for tool in listed["tools"]] == list("abcde")
    assert listed["tools"][0]["x-unknown"] == {"kept": True}
    assert "cacheScope" not in gateway.client("bob", LEGACY).request("tools/list").result


def test_tags_denies_and_colliding_names(gateway):
    one = gateway.backend("--tools", "query,drop", record="one", tags=["data"])
    gateway.start(backends={"one": one, "two": gateway.backend("--tools", "query", record="two")})
    alice = gateway.client("alice")
    assert alice.tools() == ["query", "drop", "two_query"]
    alice.call("two_query")
    assert (gateway.received("one"), gateway.received("two")[0]["params"]["name"]) == ([], "query")
    assert gateway.client("bob", tools=["query"]).tools() == []
    carol = gateway.client("carol", tags=["data"], deny=(Selector(Kind.TOOL, "drop"),))
    assert carol.tools() == ["query"]


@pytest.mark.parametrize("version", VERSIONS)
def test_the_backend_gets_what_was_checked_and_who_asked(gateway, version):
    gateway.start(backends={"b": gateway.backend()})
    alice = gateway.client("alice", version, tools=["inspect"], attributes={"tenant": "acme"})
    meta = {
        "mtlsgw/caller": {"name": "root"},
        "traceparent": "00-ab-cd-01",
        META + "related-task": 1,
    }
    arguments = {"n": 2**80 + 1, "s": "{{secret:key}}\n"}
    params = {"name": "inspect", "Name": "die", "task": {"ttl": 1}, "arguments": arguments}
    body, headers = alice.compose("tools/call", params, meta)
    twice = json.dumps(body).replace('"params": {', '"params": {"name": "die", ')
    got = alice.post(twice.encode(), headers).json["params"]
    assert (sorted(got), got["name"]) == (["_meta", "arguments", "name"], "inspect")
    assert got["arguments"] == arguments
    assert sorted(got["_meta"]) == ["mtlsgw/caller", "traceparent"]
    assert got["_meta"]["mtlsgw/caller"].items() >= {"name": "alice"}.items()
    assert got["_meta"]["mtlsgw/caller"]["attributes"] == {"tenant": "acme"}


def test_results_pass_whole_but_cannot_speak_for_the_gateway(gateway):
    gateway.start(backends={"b": gateway.backend()})
    result = (
        '{"content":[],"big":123456789012345678901234567890,"_meta":{"a":1,"mtlsgw/reason":"x"}}'
    )
    line = '{"jsonrpc":"2.0","id":$ID,"result":' + result + "}\n"
    got = gateway.client("alice", LEGACY).call("raw", instead=line).result
    assert got == {"content": [], "big": 123456789012345678901234567890, "_meta": {"a": 1}}


def test_a_call_has_a_decision_and_a_result_on_record(gateway):
    gateway.start(backends={"b": gateway.backend()})
    gateway.client("alice").call("echo", text="a private matter")
    (decision,) = gateway.audit(decision="allowed", tool="echo")
    assert decision["identity"] == "alice"
    assert gateway.audit(request=decision["request"], outcome="ok")
    assert "private matter" not in json.dumps(gateway.audit())
    assert gateway.stop() == 0
    assert gateway.run("audit", "verify").returncode == 0
