"""Servers that are sloppy about JSON-RPC: calls end when their fate is known, and children live."""

import pytest

from tests.backends.parts import handwritten, started
from tests.support.gateway import LEGACY, Gateway, eventually

HABITS = """string-ids float-ids no-jsonrpc null-members empty-error echoes-method logs-json pretty
runs-together no-line-end crlf empty-arrays text-errors nameless-errors answers-notifications
ignores-unknown dies-of-unknown""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Gateway(tmp_path_factory.mktemp("sloppy"))
    backends = {h: handwritten(site, h, prefix=f"{h}_", record=h) for h in HABITS}
    try:
        yield site.start(backends=backends | {"b": handwritten(site)}, limits={"liveness": "3s"})
    finally:
        site.close()


def probes(site, habit):
    return len(site.received(habit, "ping") + site.received(habit, "tools/list"))


def test_each_habit_is_served_and_loses_no_child(site):
    alice = site.client("alice")
    eventually(lambda: len(alice.tools()) == 2 * len(HABITS) + 2, 60)
    pids = {habit: alice.call(f"{habit}_who").json for habit in HABITS}
    before = {habit: probes(site, habit) for habit in HABITS}
    eventually(lambda: all(probes(site, habit) > before[habit] + 1 for habit in HABITS))
    assert {habit: alice.call(f"{habit}_who").json for habit in HABITS} == pids
    assert started(site, "alice") == sorted(HABITS)


@pytest.mark.parametrize("act", ["nameless", "batch", "close"])
def test_a_call_that_will_get_no_answer_ends_at_once(site, act):
    client = site.client(act)
    eventually(lambda: "who" in client.tools())
    pid = client.call("who").json
    assert client.call("who", act=act).reason == "outcome_unknown"
    assert (client.call("who").json == pid) == (act != "close")


def test_an_error_beside_a_result_is_no_success(site):
    assert site.client("bob").call("who", act="both").error["message"] == "boom"


def test_a_nameless_error_ends_only_the_call_that_it_is_for(site):
    carol, seen = site.client("carol"), len(site.received())
    slow = carol.in_background(lambda client: client.call("who", act="defer"))
    eventually(lambda: len(site.received()) == seen + 1)
    failed = carol.in_background(lambda client: client.call("who", act="nameless"))
    eventually(lambda: len(site.received()) == seen + 2)
    pid = carol.call("who", act="release").json
    assert (slow.result(30).json, failed.result(30).reason) == (pid, "outcome_unknown")


def test_a_modern_server_that_ignores_initialize_serves_a_legacy_client(gateway):
    gateway.start(backends={"b": handwritten(gateway, "modern", "ignores-unknown")})
    assert gateway.client("alice", LEGACY).call("who").json > 0
