"""A gateway at its limit of processes and threads, in a cgroup of its own. These need root."""

import json

import pytest

from pki.grant import Role
from tests.sandbox.limited import forking, task_limit
from tests.sandbox.site import PROBE
from tests.support.gateway import eventually

pytestmark = pytest.mark.outside


def tasks(cgroup):
    return int((cgroup / "pids.current").read_text())


def keyed_calls(client, count, name):
    """All at once, so that they need several threads."""
    metas = [{"mtlsgw/idempotencyKey": f"{name}-{number}"} for number in range(count)]
    calls = [client.in_background(lambda c, m=m: c.call("run", m, code="pass")) for m in metas]
    return [call.result().reason for call in calls]


def test_a_child_that_forks_up_to_the_limit_is_stopped(gateway):
    with task_limit(gateway, 200) as cgroup:
        gateway.start(backends={"b": {"command": PROBE}})
        alice, bob = gateway.client("alice"), gateway.client("bob")
        bobs_child = bob.call("run", code="result = os.getpid()").json
        forker = alice.in_background(lambda c: c.call("run", code=forking(cap=300)))
        eventually(lambda: tasks(cgroup) == 200 or forker.done())
        assert gateway.client("carol").call("run", code="pass").json == "ok"
        assert keyed_calls(bob, 8, "key") == [None] * 8
        stopped = forker.result()
        assert stopped.reason == "outcome_unknown" and "processes and threads" in stopped.text
        eventually(lambda: tasks(cgroup) < 50)
        assert bob.call("run", code="result = os.getpid()").json == bobs_child
        status = gateway.run("status", identity=gateway.issue("root", roles=Role.ADMIN))
        assert "backend b for alice was stopped" in status.stdout


def test_at_the_limit_calls_go_on_and_a_block_stops_the_child(gateway):
    with task_limit(gateway, 60) as cgroup:  # Too few for the gateway to stop a child by itself.
        gateway.start(backends={"b": {"command": PROBE}})
        alice, bob = gateway.client("alice"), gateway.client("bob")
        root = gateway.issue("root", roles=Role.ADMIN)
        assert bob.call("run", code="pass").json == "ok"
        forker = alice.in_background(lambda c: c.call("run", code=forking(cap=100)))
        eventually(lambda: "the children of alice have the most" in gateway.log)
        assert keyed_calls(bob, 8, "key") == [None] * 8
        assert gateway.client("carol").call("run", code="pass").reason == "backend_unavailable"
        assert gateway.reload()
        status = json.loads(gateway.run("status", "--json", identity=root).stdout)
        assert status["audit"]["healthy"] and "children of alice" in status["warnings"][0]

        assert gateway.run("block", "alice", identity=root).returncode == 0
        assert forker.result().reason == "blocked"
        eventually(lambda: tasks(cgroup) < 30)
        carol = gateway.client("carol")
        eventually(lambda: carol.call("run", code="pass").reason is None)


def test_a_start_with_no_thread_to_spare_says_so(gateway):
    gateway.configure()
    with task_limit(gateway, 3):
        done = gateway.run("serve")
    assert done.returncode == 1 and "cannot start a thread; raise TasksMax" in done.stderr
