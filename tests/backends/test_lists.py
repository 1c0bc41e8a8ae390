"""Whose list decides a call, and when lists are read."""

import pytest

from pki.grant import Kind, Selector
from tests.backends.parts import backend_status, handwritten, log_in, set_habits, started
from tests.support.gateway import LEGACY, MODERN, PATIENCE, eventually

TOKEN = {"TOKEN": "{{user-secret:token}}"}


def test_no_first_call_reaches_a_tool_that_changed_under_the_lock(gateway):
    gateway.configure(backends={"b": handwritten(gateway)})
    assert gateway.run("lock").returncode == 0
    gateway.start()
    eventually(lambda: "its catalog is read" in gateway.log)
    set_habits(gateway, "changed")
    for name, version in (("alice", MODERN), ("bob", LEGACY)):
        client = gateway.client(name, version)
        assert client.tools() == ["who", "other"]
        assert client.call("who").reason == "tool_not_allowed"
        assert client.call("other").reason is None
    assert [call["params"]["name"] for call in gateway.received()] == ["other", "other"]


def test_a_child_that_will_not_list_its_tools_gets_no_call(gateway):
    gateway.start(backends={"b": handwritten(gateway)})
    set_habits(gateway, "no-list")
    answer = gateway.client("alice").call("who")
    assert answer.reason == "backend_unavailable" and "tools/list failed" in answer.text
    assert gateway.received() == []


@pytest.mark.parametrize("habit", ["checks-token", "lists-nothing"])
@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_a_server_that_needs_a_login_is_listed_by_the_callers_child(gateway, habit, version):
    gateway.start(backends={"b": handwritten(gateway, habit, env=TOKEN)})
    alice, bob = gateway.client("alice", version), gateway.client("bob")
    hello = alice.request("server/discover") if version == MODERN else alice.handshake
    assert "mtlsgw login b" in hello.result["instructions"]
    assert (alice.tools(), alice.call("who").reason) == ([], "login_required")
    with alice.listening(toolsListChanged=True) as notifications:
        log_in(alice)
        assert notifications.get(timeout=PATIENCE)["method"] == "notifications/tools/list_changed"
    assert (alice.tools(), alice.call("who").reason) == (["who", "other"], None)
    assert (bob.tools(), backend_status(gateway)["state"]) == ([], "ready")
    log_in(bob)
    assert bob.call("who").reason is None  # With no list first.


def test_a_callers_child_is_not_started_to_list_what_it_may_not_use(gateway):
    backend = handwritten(gateway, "checks-token", env={"TOKEN": "{{cert:name}}"})
    gateway.start(backends={"b": backend})
    denied = gateway.client("bob", tools=["*/*"], deny=(Selector(Kind.TOOL, "b/*"),))
    assert denied.tools() == gateway.client("carol", tools=["c/*"]).tools() == []
    assert gateway.client("alice").tools() == ["who", "other"]
    assert started(gateway, "(?:bob|carol)") == []


def test_status_says_what_is_known_of_a_server_that_needs_a_login(gateway):
    gateway.start(backends={"b": handwritten(gateway, "checks-token", env=TOKEN)})
    eventually(lambda: "each caller's child will" in gateway.log)
    assert backend_status(gateway)["state"] == "untried"
    log_in(alice := gateway.client("alice"), "a-wrong-token")
    assert "`mtlsgw login b`" in alice.call("who").text
    assert backend_status(gateway)["state"] == "failing"
    log_in(alice)
    assert alice.call("who").reason is None
    status = backend_status(gateway)
    assert (status["state"], status["tools"]) == ("ready", 2)


@pytest.mark.parametrize("habit", ["checks-token", "lists-nothing"])
def test_commands_list_a_server_that_rejects_the_catalog_as_a_caller(gateway, habit):
    gateway.configure(backends={"b": handwritten(gateway, habit, env={"TOKEN": "{{cert:name}}"})})
    alice = gateway.issue("alice", tools=["*/*"])
    checked, locked = gateway.run("check"), gateway.run("lock")
    assert checked.returncode == 0 and "its tools are unchecked" in checked.stderr
    assert locked.returncode == 1 and "--as" in locked.stderr and "--as" in checked.stderr
    assert "b: started, 2 tools" in gateway.run("check", "--as", alice).stdout
    wrong = gateway.run("check", "--as", gateway.issue("a-wrong-token", tools=["*/*"]))
    assert wrong.returncode == (habit == "checks-token") == ("bad token" in wrong.stderr)
    assert "bob is not granted it" in gateway.run("lock", "--as", gateway.issue("bob")).stderr
    assert list(gateway.state.glob("homes/b/alice*")) == []
    assert "b: 2 tools" in gateway.run("lock", "--as", alice).stdout
    set_habits(gateway, "changed")
    assert gateway.start().client("bob").tools() == ["other"]
    assert gateway.run("explain", alice, "other", "{}").returncode == 0


@pytest.mark.parametrize("command", ["check", "lock"])
def test_commands_say_why_the_certificate_to_list_as_is_refused(gateway, command):
    gateway.configure(backends={"b": handwritten(gateway)})
    done = gateway.run(command, "--as", gateway.site / "ca" / "ca.pem")
    assert done.returncode == 1 and "--as is refused: This is not a client's" in done.stderr


def test_tools_do_not_wait_for_resources(gateway):
    set_habits(gateway, "slow-resources")
    gateway.start(backends={"b": handwritten(gateway)})
    alice = gateway.client("alice", tools=["*/*"], resources=["*"])
    assert alice.tools() == ["who", "other"]
    with alice.listening(resourcesListChanged=True) as notifications:
        set_habits(gateway)
        assert "resources/list_changed" in notifications.get(timeout=PATIENCE)["method"]
    assert alice.request("resources/list").result["resources"][0]["uri"] == "hand://note"


@pytest.mark.parametrize("has_child", [True, False])
def test_a_list_is_read_again_when_its_ttl_runs_out(gateway, has_child):
    gateway.start(backends={"b": handwritten(gateway, "modern", "ttl")})
    alice = gateway.client("alice")
    pid = has_child and alice.call("who").text
    eventually(lambda: "its catalog is read" in gateway.log)
    set_habits(gateway, "later")
    eventually(lambda: "later" in alice.tools())
    assert started(gateway, "alice") == ["b"] * has_child
    assert not has_child or alice.call("later").text == pid
