"""Paused nodes, wrong clocks and a restored database: no effect twice, and none after a block."""

import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.controls.scenario import EVERY_TOOL, HELD, KEY, held, replayed
from tests.fleet.rig import Node, give_secrets
from tests.support.gateway import eventually

pytestmark = pytest.mark.outside

PAUSING_BACKEND = Path(__file__).parents[1] / "gateway" / "pausing_backend.py"
AT_ONCE = {"approvals": {"wait": "0s"}}
HOUR, DAY = 3600, 86400


def approve(boss, id):
    answer = boss.http.post("/api/v1/approvals/decide", json={"id": id, "approve": True})
    assert answer.is_success, answer.text
    return id


def state_of(boss, id):
    return boss.http.post("/api/v1/approvals/show", json={"id": id}).json()["state"]


def block(admin, name):
    assert admin.http.post("/api/v1/block", json={"name": name}).is_success


def effects(fleet):
    return Counter(each["text"] for each in fleet.runs() if "text" in each)


# Pauses


def slow_to_start(node):
    """Each node has its own record, so that one node's children can be held up alone."""
    rules = {"destroy": HELD, "write": {"dedupe": "5s"}}
    settings = node.backend(record=node.name, tools=rules)
    return settings | {"command": [sys.executable, "-S", str(PAUSING_BACKEND)]}


@contextmanager
def children_held_up(node, method="initialize"):
    (pause := node.records / f"{node.name}.pause").write_text(method)
    yield
    pause.unlink()


def test_a_node_that_was_paused_sends_nothing_that_was_given_up_or_blocked(fleet):
    a, b = fleet.start(2, slow_to_start, **AT_ONCE)
    boss, admin = fleet.everywhere("boss", approves=EVERY_TOOL)[1], fleet.admins()[1]
    calls = {
        "approved": lambda client, key="": client.call("destroy", text="approved"),
        "keyed": lambda client, key="old": client.call("echo", {KEY: key}, text="keyed"),
        "deduped": lambda client, key="": client.call("write", text="deduped"),
        "blocked": lambda client: client.call("echo", text="blocked"),
    }
    people = {name: fleet.everywhere(name) for name in calls}
    approve(boss, held(calls["approved"](people["approved"][0])))

    def starts():
        return len(a.received(a.name, "initialize"))

    before = starts()
    with children_held_up(a):
        waiting = {name: people[name][0].in_background(call) for name, call in calls.items()}
        eventually(lambda: starts() == before + len(calls))
        a.process.send_signal(signal.SIGSTOP)
    with a.paused():
        block(admin, "blocked")
        for name in ("approved", "keyed", "deduped"):
            assert calls[name](people[name][1]).reason == "outcome_unknown"
        approve(boss, held(calls["approved"](people["approved"][1])))
        for name in ("approved", "keyed"):
            assert calls[name](people[name][1], "new").reason is None
    ends = {name: call.result(30).reason for name, call in waiting.items()}
    assert ends == dict.fromkeys(calls, "outcome_unknown") | {"blocked": "blocked"}
    assert a.received(a.name) == [] and len(b.received(b.name)) == 2
    assert people["keyed"][0].call("echo", text="later").reason is None


def test_a_paused_node_withdraws_what_a_busy_child_has_not_read(fleet):
    a, b = fleet.start(2, slow_to_start)
    alice, bob, admin = fleet.everywhere("alice"), fleet.everywhere("bob"), fleet.admins()[1]
    large = "x" * 300_000  # More than a pipe holds.

    def await_records(count):
        eventually(lambda: len(a.audit(decision="allowed", tool="echo")) == count)

    with children_held_up(a, "tools/call"):
        for client in (alice[0], bob[0]):
            client.in_background(lambda client: client.call("echo", text="busy"))
        eventually(lambda: len(a.received(a.name)) == 2)
        keyed = alice[0].in_background(lambda client: client.call("echo", {KEY: "k"}, text=large))
        plain = bob[0].in_background(lambda client: client.call("echo", text=large))
        await_records(4)
        assert admin.http.get("/api/v1/whoami").is_success and a.is_ready()
        a.process.send_signal(signal.SIGSTOP)
    with a.paused():
        block(admin, "bob")
        assert alice[1].call("echo", {KEY: "k"}, text=large).reason == "outcome_unknown"
    assert (keyed.result(30).reason, plain.result(30).reason) == ("outcome_unknown", "blocked")
    assert alice[0].call("echo", text="later").reason is None
    texts = [call["params"]["arguments"]["text"] for call in a.received(a.name)]
    assert texts == ["busy", "busy", "later"] and not b.received(b.name)


def test_a_node_that_has_slept_hears_from_the_store_before_it_serves(fleet):
    _, second = fleet.start(2)
    alice, admin = fleet.everywhere("alice")[1], fleet.admins()[0]
    assert alice.call("echo").reason is None
    with second.paused():
        # With no connection, no notification lies waiting for it.
        cut = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = %s"
        fleet.postgres.sql(cut, parameters=[fleet.database])
        eventually(lambda: admin.http.post("/api/v1/block", json={"name": "alice"}).is_success)
        call = alice.in_background(lambda _: alice.call("echo", text="late"))
        time.sleep(1.5)
    assert call.result(30).reason == "blocked" and not effects(fleet)


def test_a_database_restart_does_not_start_a_second_run_beside_the_first(fleet):
    nodes = fleet.start(2, {"tools": {"sleep": {"dedupe": "1s"}}})
    alice = fleet.everywhere("alice")
    first = alice[0].in_background(lambda client: client.call("sleep", seconds=22))
    eventually(fleet.runs)
    with fleet.postgres.stopped():
        time.sleep(11)

    def repeat(client):
        while (answer := client.call("sleep", seconds=22)).reason:
            assert answer.reason == "store_unavailable"
        return answer

    repeats = [client.in_background(repeat) for client in alice]
    assert first.result(30).text == "slept"
    assert [replayed(each.result(30)) for each in repeats] == [True] * len(nodes)
    assert len(fleet.runs()) == 1


def test_every_node_knows_whether_a_held_calls_caller_still_waits(fleet):
    nodes = fleet.start(2, {"tools": {"echo": HELD}}, approvals={"wait": "10m"})
    awaited = "SELECT value FROM records WHERE kind = 'approval-awaited'"
    alice, boss = fleet.everywhere("alice"), fleet.everywhere("boss", approves=EVERY_TOOL)[1]
    call = alice[0].in_background(lambda client: client.call("echo", text="once"))
    id = eventually(lambda: boss.http.get("/api/v1/approvals").json())[0]["id"]

    def is_awaited():
        return any(id.encode() in value for (value,) in fleet.postgres.sql(awaited, fleet.database))

    eventually(is_awaited)
    assert nodes[0].stop() == 0 and held(call.result(30)) == id
    eventually(lambda: not is_awaited())


# Clocks


@pytest.mark.parametrize("lead", [25 * HOUR, 40 * DAY, -120])
def test_a_node_whose_clock_is_wrong_is_not_ready_and_deletes_nothing(fleet, lead):
    good, wrong, retired = fleet.start(3, {"tools": {"remember": HELD}}, audit={"keep": "30d"})
    identity = good.issue("alice", 90 * DAY, tools=["*/*"])
    assert good.reload(**AT_ONCE) and retired.stop() == 0 and wrong.stop() == 0
    alice = good.connect(identity)
    assert alice.call("echo", {KEY: "k"}, text="once").reason is None
    id = held(alice.call("remember"))

    wrong.set_clock(lead)
    wrong.start()
    unready = wrong.monitored("/readyz")
    assert unready.status_code == 503 and f"clock is {lead:+} s" in unready.text
    assert wrong.connect(identity).call("echo", {KEY: "k"}).reason == "store_unavailable"
    wrong.set_clock(0)
    eventually(wrong.is_ready)
    alice_there = wrong.connect(identity)
    assert replayed(alice_there.call("echo", {KEY: "k"}, text="once"))

    wrong.set_clock(lead)  # While it runs, with the caller's validity in its cache.
    assert alice_there.call("echo", text="skewed").reason == "store_unavailable"
    assert wrong.stop() == 0
    assert replayed(alice.call("echo", {KEY: "k"}, text="once"))
    assert held(alice.call("remember")) == id and effects(fleet) == {"once": 1}
    assert fleet.shipped(retired) == retired.lines()


# Restores


@pytest.mark.parametrize("nodes_are", ["stopped", "killed", "without heartbeat", "running"])
def test_a_restored_database_runs_nothing_twice_and_loses_no_block(fleet, nodes_are):
    nodes = fleet.start(2, {"tools": {"echo": HELD}}, **AT_ONCE)
    alice, bob = fleet.everywhere("alice"), fleet.everywhere("bob")
    boss, admin = fleet.everywhere("boss", approves=EVERY_TOOL)[0], fleet.admins()[0]
    assert bob[1].call("remember").reason is None
    assert alice[0].call("inspect", {KEY: "before"}, text="before").reason is None
    used = approve(boss, held(alice[0].call("echo", text="approved")))
    pending = held(alice[0].call("echo", text="pending"))

    dump = fleet.postgres.dump(fleet.database)
    assert alice[0].call("echo", text="approved").reason is None
    assert alice[1].call("inspect", {KEY: "after"}, text="after").reason is None
    block(admin, "bob")
    for node in nodes if nodes_are != "running" else ():
        node.stop(signal.SIGKILL if nodes_are == "killed" else signal.SIGTERM)
        if nodes_are == "without heartbeat":  # As after an upgrade from 0.1.0.
            (node.state / "heartbeat").unlink()
    fleet.postgres.restore(fleet.database, dump)
    if nodes_are == "running":
        with nodes[1].paused():  # Only that node knows of the key, so the other must wait for it.
            eventually(lambda: nodes[0].audit(event="store_went_back"))
            time.sleep(1)
            assert alice[0].call("inspect", {KEY: "after"}).reason == "store_unavailable"
    else:
        with ThreadPoolExecutor() as threads:
            list(threads.map(Node.start, nodes))
    eventually(lambda: all(node.audit(event="store_went_back") for node in nodes))

    def at(node, client):
        return node.connect(client.identity)

    for node in nodes:
        again = at(node, alice[0])
        eventually(lambda: again.call("remember", {KEY: "up"}).reason is None)  # noqa: B023
        assert held(again.call("echo", text="approved")) != used
        assert replayed(again.call("inspect", {KEY: "before"}, text="before"))
        assert again.call("inspect", {KEY: "after"}, text="after").reason == "outcome_unknown"
        eventually(lambda: at(node, bob[0]).call("remember").reason == "blocked")  # noqa: B023
        assert "had gone back" in at(node, admin).http.get("/api/v1/status").text
    assert {state_of(at(nodes[0], boss), id) for id in (used, pending)} == {"expired"}
    assert effects(fleet) == {"before": 1, "approved": 1, "after": 1}
    for node in nodes:
        assert node.stop() == 0 and fleet.shipped(node) == node.lines()
        assert len(node.start().audit(event="store_went_back")) == 1


def test_a_restored_database_brings_back_no_login_that_was_removed(fleet):
    (node,) = fleet.start(1, {"env": {"T": "{{user-secret:token}}"}})
    (alice,), (bob,), (admin,) = fleet.everywhere("alice"), fleet.everywhere("bob"), fleet.admins()
    for client in (alice, bob):
        login = {"backend": "b", "secrets": {"token": "marzipan"}}
        assert client.http.post("/api/v1/login", json=login).is_success
    dump = fleet.postgres.dump(fleet.database)
    assert alice.http.post("/api/v1/logout", json={"backend": "b"}).is_success
    for act in ("block", "forget", "unblock"):
        assert admin.http.post(f"/api/v1/{act}", json={"name": "bob"}).is_success
    node.stop()
    fleet.postgres.restore(fleet.database, dump)
    node.start()
    assert {node.client(name).call("echo").reason for name in ("alice", "bob")} == {
        "login_required"
    }


def test_a_repair_keeps_the_home_of_someone_who_came_back_through_another_node(fleet):
    nodes = fleet.start(2)
    (here, there), bob = fleet.admins(), fleet.everywhere("bob")[0]
    for act in ("block", "forget"):
        assert here.http.post(f"/api/v1/{act}", json={"name": "bob"}).is_success
    dump = fleet.postgres.dump(fleet.database)
    assert there.http.post("/api/v1/unblock", json={"name": "bob"}).is_success
    eventually(lambda: bob.call("echo", text="back").reason is None)
    (home,) = nodes[0].state.glob("homes/*/bob-*")
    (home / "work").write_text("new")
    assert [node.stop() for node in nodes] == [0, 0]
    fleet.postgres.restore(fleet.database, dump)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(nodes[0].start)
        eventually(lambda: nodes[0].audit(event="store_went_back"))
        nodes[1].start()
        first.result()
    assert (home / "work").read_text() == "new"
    eventually(lambda: nodes[0].connect(bob.identity).call("echo", text="on").reason is None)


def test_a_node_that_starts_late_voids_no_approval_given_since_the_restore(fleet):
    early, late = fleet.start(2, {"tools": {"echo": HELD}}, **AT_ONCE)
    dump = fleet.postgres.dump(fleet.database)
    assert early.stop() == late.stop() == 0
    fleet.postgres.restore(fleet.database, dump)
    alice, boss = early.start().client("alice"), early.client("boss", approves=EVERY_TOOL)
    approve(boss, held(alice.call("echo", text="new")))
    assert late.start().audit(event="store_went_back")
    assert alice.call("echo", text="new").text == "new"


# Poolers


def test_a_pooler_in_transaction_mode_fails_the_check_and_the_start(fleet):
    node = fleet.add()
    node.configure(store="{{secret:store-url}}", store_key="{{secret:store-key}}")
    assert node.run("check").returncode == 0
    with fleet.postgres.pooled(fleet.database) as url:
        give_secrets(node, url)
        for done in (node.run("check"), node.run("serve")):
            assert done.returncode and "not by a pooler" in done.stdout + done.stderr
