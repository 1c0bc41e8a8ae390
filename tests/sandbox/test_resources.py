"""Each child's bounds on memory and processes, and the share that is left for the gateway."""

import json
import os
import resource
from pathlib import Path

import pytest

from mtlsgw.sandbox import host, resources
from mtlsgw.sandbox.usage import bounds
from mtlsgw.settings.documents import ConfigError
from mtlsgw.settings.units import GIB, MIB
from pki.grant import Role
from tests.sandbox.limited import delegated_cgroup, forking
from tests.sandbox.site import PROBE, put
from tests.support.gateway import eventually

SMALL_HOST = Path(__file__).parents[1] / "backends" / "small_host"
BOUNDED = {"b": {"command": PROBE, "sandbox": {"memory": "64MiB", "processes": 20}}}


def taking(megabytes, seconds=20):
    return f"import time\nsys.held = b'x' * {megabytes * MIB}\ntime.sleep({seconds})"


def warnings(gateway):
    admin = gateway.issue("root", roles=Role.ADMIN)
    return "\n".join(json.loads(gateway.run("status", "--json", identity=admin).stdout)["warnings"])


def each_bound_ends_only_its_child(gateway):
    alice, bob = gateway.client("alice"), gateway.client("bob")
    assert bob.call("run", code=taking(30, 0)).json == "ok"
    in_a_descendant = f"if not os.fork():\n    os.setsid()\n    exec({taking(100)!r})\nos.wait()"
    for code, setting in ((in_a_descendant, "memory"), (forking(40, 20), "processes")):
        stopped = alice.call("run", code=code)
        assert stopped.reason == "outcome_unknown" and f"(sandbox.{setting})" in stopped.text
        assert "b for alice was stopped" in (said := warnings(gateway)) and setting in said
        alice = gateway.client("alice", tools=["*/*"], attributes={"next": setting})
    assert bob.call("run", code="result = len(sys.held)").json == 30 * MIB


def the_largest_ends_when_all_are_too_large(gateway):
    """With 300 MiB for all children."""
    alice, bob = gateway.client("alice"), gateway.client("bob")
    eventually(bob.tools)
    assert bob.call("run", code=taking(100, 0)).json == "ok"
    stopped = alice.call("run", code=taking(250))
    assert stopped.reason == "outcome_unknown" and "together ran out of memory" in stopped.text
    assert "b for alice was stopped" in warnings(gateway)
    assert bob.call("run", code="result = len(sys.held)").json == 100 * MIB


# Without a cgroup.


def test_a_measured_child_is_stopped_at_each_bound(gateway):
    each_bound_ends_only_its_child(gateway.start(backends=BOUNDED))
    assert "only measured" in str(json.loads(gateway.run("check", "--json").stdout)["notes"])


def test_pages_that_a_childs_processes_share_count_once(gateway):
    gateway.start(backends=BOUNDED)
    forks = "for _ in range(5):\n    os.fork() or os._exit(time.sleep(2) or 0)\ntime.sleep(1)"
    assert gateway.client("alice").call("run", code=f"{taking(30, 0)}\n{forks}").json == "ok"


def test_measured_children_leave_the_gateway_its_share(gateway, tmp_path):
    put(tmp_path / "host/proc/meminfo", f"MemTotal: {400 * 1024} kB\nMemAvailable: {400 * 1024} kB")
    path = os.pathsep.join(filter(None, [str(SMALL_HOST), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "SMALL_HOST": str(tmp_path / "host")}
    gateway.start(environment, backends={"b": {"command": PROBE}})
    the_largest_ends_when_all_are_too_large(gateway)


@pytest.mark.anyio
async def test_an_ordinary_users_child_gets_a_limit_of_tasks(site, monkeypatch):
    site.configure(sandbox={"processes": 20})
    plan = await site.plan()
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    for has_namespace, limits in ((True, {resource.RLIMIT_NPROC: 21}), (False, {})):
        monkeypatch.setattr(host, "namespaces", lambda has=has_namespace: host.Namespaces(user=has))
        assert bounds.rlimits(plan) == limits


@pytest.mark.parametrize("bound", [{"memory": "512"}, {"processes": 0}])
def test_a_bound_that_no_server_fits_is_refused(site, bound):
    with pytest.raises(ConfigError, match=next(iter(bound))):
        site.configure(sandbox=bound)


def test_the_share_is_taken_from_the_tightest_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "ROOT", tmp_path)
    put(tmp_path / "proc/meminfo", f"MemTotal: {64 * MIB} kB\nMemAvailable: {60 * MIB} kB")
    assert resources.memory_for_children() == 63 * GIB
    put(tmp_path / "proc/self/cgroup", "0::/unit/gateway")
    unit = tmp_path / "sys/fs/cgroup/unit"
    for folder, size, used in ((unit, 2000, 1100), (unit / "children", 1500, 1000)):
        put(folder / "memory.max", str(size * MIB))
        put(folder / "memory.current", str(used * MIB))
        put(folder / "memory.stat", "inactive_file 0\nactive_file 0")
        put(folder / "cgroup.subtree_control", "memory pids")
    assert resources.memory_for_children() == 1500 * MIB
    assert resources.spare_memory() == 350 * MIB


# In a delegated cgroup. These need root, and cgroups of version 2 with both controllers.

in_a_cgroup = pytest.mark.skipif(
    not resources.has_controllers(Path("/sys/fs/cgroup"), "cgroup.subtree_control"),
    reason="this host's cgroups of version 2 cannot bound memory and tasks",
)


@pytest.mark.outside
@in_a_cgroup
def test_the_kernel_holds_a_child_to_each_bound(gateway):
    with delegated_cgroup(gateway) as cgroup:
        each_bound_ends_only_its_child(gateway.start(backends=BOUNDED))
        assert "oom_kill 0" not in (cgroup / "children" / "memory.events").read_text()
        quits = "import time\ntry:\n    all(os.fork() for _ in range(40))\n    time.sleep(9)\n"
        quits += "finally:\n    os._exit(1)"
        assert "(sandbox.processes)" in gateway.client("carol").call("run", code=quits).text
        assert gateway.stop() == 0
        assert not list((cgroup / "children").glob("*/"))


@pytest.mark.outside
@in_a_cgroup
def test_the_kernel_leaves_the_gateway_its_share(gateway):
    with delegated_cgroup(gateway, {"memory.max": 400 * MIB, "pids.max": 200}) as cgroup:
        the_largest_ends_when_all_are_too_large(gateway.start(backends={"b": {"command": PROBE}}))
        stopped = gateway.client("carol").call("run", code=forking(cap=300))
        assert "processes and threads left none" in stopped.text
        assert (cgroup / "children" / "pids.max").read_text() == "150\n"
        assert "oom_kill 0" in (cgroup / "gateway" / "memory.events").read_text()
