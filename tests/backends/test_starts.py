"""When children start, and how many."""

import os
import sqlite3
from contextlib import closing

import pytest

from tests.backends.parts import ADMIN, HERE, handwritten, started
from tests.gateway.helpers import gone, in_flight, pid_of
from tests.support.gateway import LEGACY, MODERN, eventually

MIB = 2**20


def several(gateway, names="abc"):
    return {n: gateway.backend("--scheme", n, prefix=f"{n}_", record=n) for n in names}


def remembered(gateway):
    with closing(sqlite3.connect(gateway.state / "store.db")) as store:
        return store.execute("SELECT count(*) FROM records WHERE kind = 'recent-use'").fetchone()[0]


def use_and_restart(gateway, names, **settings):
    """Returns where the new daemon's log begins."""
    gateway.start(backends=several(gateway), **settings)
    alice = gateway.client("alice")
    for name in names:
        alice.call(f"{name}_echo")
    eventually(lambda: remembered(gateway) == len(names))
    gateway.stop()
    since = len(gateway.log)
    gateway.start()
    eventually(lambda: gateway.log[since:].count("its catalog is read") >= 2)
    return since


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_a_returning_persons_children_start_when_they_connect(gateway, version):
    since = use_and_restart(gateway, "ab")
    alice = gateway.client("alice", version, tools=["a/*", "c/*"])
    if version == MODERN:
        alice.request("server/discover")
    eventually(lambda: started(gateway, "alice", since))
    pid_of(gateway.client("bob"), "b_inspect")  # Hers would have started by now.
    assert alice.call("a_echo").reason is None
    assert started(gateway, "alice", since) == ["a"]  # b is no longer granted, and c was not used.


def test_a_child_that_starts_ahead_stops_no_other(gateway):
    since = use_and_restart(gateway, "a", limits={"total_children": 3})
    bob = gateway.client("bob")
    pids = [pid_of(bob, f"{name}_inspect") for name in "abc"]
    gateway.client("alice", LEGACY).tools()
    assert [pid_of(bob, f"{name}_inspect") for name in "abc"] == pids
    assert started(gateway, "alice", since) == []


def test_forget_removes_what_a_person_used(gateway):
    gateway.start(backends=several(gateway, "a"))
    for name in ("alice", "bob"):
        gateway.client(name).call("a_echo")
    eventually(lambda: remembered(gateway) == 2)
    admin = gateway.issue("admin", **ADMIN)
    assert gateway.run("block", "alice", identity=admin).returncode == 0
    assert gateway.run("forget", "alice", identity=admin).returncode == 0
    assert remembered(gateway) == 1


def test_listing_resources_starts_only_children_whose_lists_may_be_the_callers_own(gateway):
    own = gateway.backend("--scheme", "own", prefix="own_", env={"WHO": "{{cert:name}}"})
    gateway.start(backends=several(gateway) | {"own": own})
    listed = gateway.client("alice", resources=["*"]).request("resources/list").result["resources"]
    assert [each["name"] for each in listed] == ["note", "note", "note", "alice"]
    assert started(gateway, "alice") == ["own"]


def test_a_server_that_allows_one_copy_works_for_one_and_suggests_sharing(gateway):
    gateway.start(backends={"b": handwritten(gateway, "one-copy")})
    alice = gateway.client("alice")
    pid = alice.call("who").json  # While the catalog's child still runs.
    refused = gateway.client("bob").call("who")
    assert refused.reason == "backend_unavailable" and "`shared: true`" in refused.text
    assert "Only if" in refused.text and "each other's data" in refused.text
    assert alice.call("who").json == pid


V2 = {
    "memory.max": 1000 * MIB,
    "memory.current": "USED",
    "memory.stat": "inactive_file 0\nactive_file 0",
}
V1 = {
    "memory.limit_in_bytes": 1000 * MIB,
    "memory.usage_in_bytes": "USED",
    "memory.stat": "total_inactive_file 0\ntotal_active_file 0",
}
HOSTS = {
    "host": {"proc/meminfo": "MemTotal: 1024000 kB\nMemAvailable: FREE kB"},
    "cgroup": {
        "proc/self/cgroup": "0::/slice/unit",
        "sys/fs/cgroup/slice/unit/memory.max": "max",
        **{f"sys/fs/cgroup/slice/{name}": text for name, text in V2.items()},
    },
    "cgroup-v1": {
        "proc/self/cgroup": "5:cpu:/other\n4:memory:/unit",
        **{f"sys/fs/cgroup/memory/unit/{name}": text for name, text in V1.items()},
    },
}


@pytest.mark.parametrize("host", HOSTS)
def test_children_are_capped_by_memory_unless_a_number_is_set(gateway, tmp_path, host):
    def leave_free(mib):
        for name, text in HOSTS[host].items():
            (path := tmp_path / "host" / name).parent.mkdir(parents=True, exist_ok=True)
            used, free = str((1000 - mib) * MIB), str(mib * 1024)
            path.write_text(str(text).replace("USED", used).replace("FREE", free))

    leave_free(500)
    path = os.pathsep.join(filter(None, [str(HERE / "small_host"), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "SMALL_HOST": str(tmp_path / "host")}
    gateway.start(environment, backends={"b": gateway.backend()})
    alice, bob, carol = map(gateway.client, ("alice", "bob", "carol"))
    in_flight(gateway, alice)
    idle = pid_of(bob)
    leave_free(120)
    refused = carol.call("echo")
    assert refused.reason == "overloaded" and "no memory" in str(refused.message)
    assert gone(idle)
    assert gateway.reload(limits={"total_children": 5})
    assert carol.call("echo").reason is None
