"""What scopes grant, and how a client learns that it needs more."""

import re

import pytest

from tests.oauth.issuer import present
from tests.support.gateway import LEGACY, MODERN

SCOPES = {
    "b:read": {"tools": ["b/*"], "access": ["read"]},
    "b:write": {"tools": ["b/*"], "access": ["read", "write"]},
    "c:write": {"tools": ["c/*"], "access": ["read", "write"]},
    "prompts": {"prompts": ["b"]},
    "docs": {"resources": ["b"]},
    "b:all": {"tools": ["b/*"]},
}
RULES = {
    "inspect": {"access": "read"},
    "remember": {"access": "write"},
    "echo": {"access": "read", "cases": [{"when": {"text": {"const": "w"}}, "access": "write"}]},
}


@pytest.fixture
def scoped(site, gateway):
    backends = {
        "b": gateway.backend(tools=RULES),
        "c": gateway.backend(tools=RULES, prefix="c_"),
        "d": gateway.backend(prefix="d_", tags=["staff"]),
    }
    return site.start(backends, scopes=SCOPES, default_scopes=["b:read"], tags_claim="groups")


def wanted(answer):
    assert (answer.status, answer.reason) == (403, "insufficient_scope")
    challenge = answer.headers["www-authenticate"]
    assert 'error="insufficient_scope"' in challenge and "resource_metadata=" in challenge
    return re.search(r' scope="(.*?)"', challenge)[1]


def test_a_scopes_access_goes_only_with_its_own_tools(scoped, gateway):
    client = scoped.client(scoped.token(scope="b:read c:write unknown"))
    assert set(client.tools()) == {"echo", "inspect", "c_echo", "c_inspect", "c_remember"}
    assert client.call("c_echo", text="w").text == "w"
    assert wanted(client.call("echo", text="w")) == "b:read c:write b:write"
    present(client, scoped.token(scope="b:read", groups=["staff", "*/*", 7]))
    assert client.call("d_echo", text="hi").text == "hi"
    assert wanted(client.call("remember")) == "b:read b:write"
    assert gateway.audit(decision="refused", reason="insufficient_scope", tool="remember")


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_the_challenge_names_the_least_that_would_do(scoped, gateway, version):
    assert wanted(scoped.client(scoped.token(scope="openid")).call("echo")) == "b:read"
    client = scoped.client(scoped.token(scope="c:write"), version)
    assert wanted(client.call("echo", text="r")) == "c:write b:read"
    assert wanted(client.call("echo", text="w")) == "c:write b:write"
    assert wanted(client.call("sleep", seconds=0)) == "c:write b:all"
    prompt = gateway.client("p", prompts=["b"]).request("prompts/list").result["prompts"][0]
    assert wanted(client.request("prompts/get", {"name": prompt["name"]})) == "c:write prompts"
    assert wanted(client.request("resources/read", {"uri": "test://a"})) == "c:write docs"
    for name in ("d_echo", "missing"):
        answer = client.call(name)
        assert (answer.status, answer.reason) == (200, "tool_not_allowed")
    assert not gateway.received()


def test_no_scope_is_asked_for_that_the_delegate_could_not_use(scoped):
    client = scoped.through(scoped.delegate(tools=["b/*"]), scoped.delegated(scope="b:read"))
    assert wanted(client.call("remember")) == "b:read b:write"
    assert client.call("c_echo").reason == "tool_not_allowed"


def test_a_batch_is_not_challenged_once_part_of_it_has_run(scoped):
    client = scoped.client(scoped.token(scope="b:read"), "2025-03-26")
    members = [client.compose("tools/call", {"name": name})[0] for name in ("inspect", "remember")]
    answer = client.post(members)
    assert answer.status == 200 and "www-authenticate" not in answer.headers
    assert answer.message[1]["error"]["data"]["reason"] == "insufficient_scope"


def test_nor_when_its_token_expires_after_a_member_lacked_a_scope(site, gateway):
    site.start(scopes={"all": {"tools": ["sleep"]}, "more": {"tools": ["echo"]}})
    site.client(site.token()).call("sleep", seconds=0)
    client = site.client(site.token(lifetime=5), "2025-03-26")
    calls = [{"name": "echo"}, {"name": "sleep", "arguments": {"seconds": 60}}]
    answer = client.post([client.compose("tools/call", call)[0] for call in calls])
    assert answer.status == 403 and "www-authenticate" not in answer.headers
    assert "may have run" in answer.error["message"]


def test_a_reload_changes_what_a_seen_token_grants(site, gateway):
    client = site.start().client(site.token())
    assert "inspect" in client.tools()
    assert gateway.reload(oauth=site.oauth(scopes={"all": {"tools": ["echo"]}}))
    assert client.tools() == ["echo"]
