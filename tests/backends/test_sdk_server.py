"""A server on the Python SDK, which speaks both protocol versions."""

import json
import sys

import pytest

from tests.backends.parts import HERE, backend_status, log_in, started
from tests.support.gateway import LEGACY, META, MODERN, PATIENCE, Gateway, eventually

COMMAND = [sys.executable, str(HERE / "sdk_server.py")]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Gateway(tmp_path_factory.mktemp("sdk"))
    pinned = {"command": COMMAND, "prefix": "old_", "protocol": "2025-06-18"}
    try:
        site.start(backends={"b": {"command": COMMAND}, "old": pinned})
        anyone = site.client("anyone")
        eventually(lambda: {"version", "old_version"} <= set(anyone.tools()), 60)
        yield site
    finally:
        site.close()


def test_a_child_starts_in_its_callers_version(site):
    alice = site.client("alice", LEGACY, {"elicitation": {}})
    alice.on_request = lambda _: {"result": {"action": "accept", "content": {"name": "Ada"}}}
    assert (alice.call("greet").text, alice.call("version").text) == ("Hello, Ada", LEGACY)
    assert site.client("bob").call("version").text == MODERN


def test_a_child_that_starts_at_a_login_has_its_listeners_version(gateway):
    env = {"TOKEN": "{{user-secret:token}}"}
    command = ["sh", "-c", 'test "$TOKEN" != _catalogue && exec "$0" "$@"', *COMMAND]
    gateway.start(backends={"b": {"command": command, "env": env, "sandbox": "off"}})
    alice = gateway.client("alice", LEGACY)
    with alice.listening() as notifications:
        log_in(alice)
        assert "tools/list_changed" in notifications.get(timeout=PATIENCE)["method"]
    assert alice.call("version").text == LEGACY


def test_a_child_that_starts_for_a_subscription_has_its_callers_version(site):
    dave, uri = site.client("dave", tools=["b/*"], resources=["b"]), "sdk://note"
    with dave.listening([uri]):
        assert dave.acknowledged == {"resourceSubscriptions": [uri]}
        assert dave.call("version").text == MODERN


def test_a_child_that_started_ahead_gives_way_to_its_first_callers_version(gateway):
    gateway.start(backends={"b": {"command": COMMAND}})
    eventually(gateway.client("bob").tools)
    gateway.client("alice").call("version")
    gateway.stop()
    since = len(gateway.log)
    gateway.start()
    gateway.client("alice").tools()
    eventually(lambda: started(gateway, "alice", since))
    assert gateway.client("alice", LEGACY).call("version").text == LEGACY
    assert gateway.client("alice").call("version").text == LEGACY  # It may have state by now.


def test_protocol_pins_a_version(site):
    assert site.client("bob").call("old_version").text == "2025-06-18"


def test_a_pinned_version_that_the_server_lacks_is_named(gateway):
    gateway.start(backends={"b": gateway.backend(protocol=MODERN)})
    assert f"does not speak MCP {MODERN}" in backend_status(gateway)["last_error"]["why"]


def test_a_stream_that_the_server_ends_is_opened_again(site):
    bob, uri = site.client("bob", tools=["b/*"], resources=["b"]), "sdk://note"
    with bob.listening([uri]) as updates:
        bob.call("update", part=uri, times=6000)
        eventually(lambda: "backlog full" in site.log)

        def is_followed():
            """Only a stream that was opened again can bring this many."""
            bob.call("update", part=uri, times=500)
            return updates.qsize() > 6000

        eventually(is_followed)
        assert updates.get(timeout=PATIENCE)["params"]["uri"] == uri


@pytest.mark.parametrize(
    "how", ['"id":%d,"result":{}', '"method":"notifications/cancelled","params":{"requestId":%d}']
)
def test_what_a_gap_in_a_stream_may_have_lost_is_reported(gateway, how):
    gateway.start(backends={"b": gateway.backend("--modern")})
    alice = gateway.client("alice", tools=["b/*"], resources=["b"])

    def streams():
        sent = gateway.received(method="subscriptions/listen")
        return [each["id"] for each in sent if "test://note" in str(each)]

    with alice.listening(["test://note"]) as updates:
        alice.call("raw", before='{"jsonrpc":"2.0",' + how % eventually(streams)[0] + "}\n")
        [again] = eventually(lambda: streams()[1:])
        params = {"_meta": {META + "subscriptionId": again}}
        acknowledged = {"method": "notifications/subscriptions/acknowledged", "params": params}
        alice.call("raw", before=json.dumps(acknowledged) + "\n")
        assert updates.get(timeout=PATIENCE)["params"]["uri"] == "test://note"
