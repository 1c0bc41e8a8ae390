"""Servers that are sloppy about JSON-RPC: calls end when their fate is known, and children live."""

import pytest

from tests.backends.parts import handwritten, started
from tests.support.gateway import LEGACY, MODERN, Gateway, eventually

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


def test_the_late_error_of_an_abandoned_call_ends_no_other(gateway):
    gateway.start(backends={"b": handwritten(gateway, timeout="1s")})
    alice = gateway.client("alice")
    assert alice.call("who", act="defer").reason == "outcome_unknown"
    pid = alice.call("who").json
    assert alice.call("who", act="late").json == pid


@pytest.mark.parametrize("habit", ["ignores-unknown", "dies-of-unknown"])
def test_a_modern_server_that_lacks_initialize_serves_a_legacy_client(gateway, habit):
    gateway.start(backends={"b": handwritten(gateway, "modern", habit)})
    eventually(lambda: "its catalog is read" in gateway.log)
    assert gateway.client("alice", LEGACY).call("who").json > 0
    assert "failed" not in gateway.log


@pytest.mark.parametrize(("habits", "version"), [(["modern"], LEGACY), ([], MODERN)])
def test_a_server_of_unknown_version_may_die_of_the_first_request(gateway, habits, version):
    env = {"TOKEN": "{{cert:name}}"}
    backend = handwritten(gateway, "checks-token", "dies-of-unknown", *habits, env=env)
    gateway.start(backends={"b": backend})
    for name in ("alice", "bob"):
        assert gateway.client(name, version).call("who").json > 0
