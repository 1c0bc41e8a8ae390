"""Rule 4: each child's bounds on memory and tasks, and the memory of all children together.

Measuring every child is costly, and asking the host is not. So children are measured once the
host's memory or tasks have grown by enough to have taken one of them past a bound.
"""

import math
import operator
import os
import resource

import trio

from mtlsgw.sandbox import host, resources
from mtlsgw.sandbox.disk import POLL_SECONDS, Child
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.resources import Amount, ChildCgroup, memory_of
from mtlsgw.sandbox.usage.children import WatchedChildren
from mtlsgw.settings.units import MIB

RECOUNT_SECONDS = 10  # At the latest, since a fall elsewhere on the host can hide a child's growth.
LEAST_GROWTH = Amount(16 * MIB, 1)  # Between two counts, however close a child is to its bound.
LARGEST_OF_ALL = "the children together ran out of memory, and it had the most"


class BoundsWatcher:
    """Stops a child that is past a bound which the kernel does not hold."""

    def __init__(self, children: WatchedChildren) -> None:
        self._children = children
        # What the host had in use at the last poll, and by how much it may grow before a count.
        self._host = self._headroom = Amount(0, 0)
        self._counted = -math.inf

    async def run(self) -> None:
        await self._children.repeat(self._enforce_resources, POLL_SECONDS)

    def prepare(self, plan: LaunchPlan) -> None:
        """Count again before a new child can be past its bounds."""
        self._headroom = Amount(*map(min, self._headroom, plan.bound))

    async def _enforce_resources(self) -> None:
        before, self._host, started = self._host, resources.host_usage(), trio.current_time()
        grown = (max(0, now - then) for now, then in zip(self._host, before, strict=True))
        self._headroom = Amount(*map(operator.sub, self._headroom, grown))
        if min(self._headroom) > 0 and started < self._counted + RECOUNT_SECONDS:
            return
        self._counted, self._headroom = started, resources.UNBOUNDED
        children = list(self._children)
        if not all(child.cgroup for child in children):
            await self._children.survey()
        for_all = resources.memory_for_children()
        used = await trio.to_thread.run_sync(_count, children, for_all)
        causes = {c: why for c in children if (why := _past_bound(c.plan, used[c]))}
        memory_left = for_all - sum(used[c].memory for c in children if c not in causes)
        if memory_left < 0 and not causes:
            causes[max(children, key=lambda child: used[child].memory)] = LARGEST_OF_ALL
        memory = min(memory_left, *(c.plan.bound.memory - used[c].memory for c in children))
        tasks = min(c.plan.bound.tasks - used[c].tasks for c in children)
        left = map(max, (memory, tasks), LEAST_GROWTH)
        self._headroom = Amount(*map(min, self._headroom, left))  # A child may have come meanwhile.
        seconds = trio.current_time() - started
        for child, why in causes.items():
            self._children.note(child.plan, why)
            await self._children.stop(child, why)
        await trio.sleep(seconds)  # So this takes half a core at most.


def rlimits(plan: LaunchPlan) -> dict[int, int]:
    """For a child that enters a user namespace, in which RLIMIT_NPROC counts only its own tasks.

    That limit does not hold for root. This may block.
    """
    applies = plan.access and os.geteuid() != 0 and host.namespaces().user
    return {resource.RLIMIT_NPROC: int(kernel_bound(plan).tasks)} if applies else {}


def kernel_bound(plan: LaunchPlan) -> Amount:
    """One task more than its bound, by which a child shows that it has tried to pass that."""
    return plan.bound._replace(tasks=plan.bound.tasks + 1)


def _count(children: list[Child], memory_for_all: float) -> dict[Child, Amount]:
    """What each child has in use. Memory that a cgroup bounds counts as none."""
    used = {child: Amount(0, child.cgroup.most_tasks()) for child in children if child.cgroup}
    at_most = {c: memory_of(c.usage.pids, exactly=False) for c in children if c not in used}
    may_be_full = sum(at_most.values()) > memory_for_all
    for child, memory in at_most.items():
        if may_be_full or memory > child.plan.bound.memory:
            memory = memory_of(child.usage.pids, exactly=True)
        used[child] = Amount(memory, child.usage.tasks)
    return used


def _past_bound(plan: LaunchPlan, used: Amount) -> str | None:
    if used.memory > plan.bound.memory:
        return f"it took more than {plan.bound.memory / MIB:.0f} MiB of memory (sandbox.memory)"
    if used.tasks > plan.bound.tasks:
        return f"it had more than {plan.bound.tasks} processes and threads (sandbox.processes)"
    return None


def cause_in_cgroup(plan: LaunchPlan, cgroup: ChildCgroup) -> str | None:
    was_killed, at_own_bound = cgroup.memory_events()
    used = Amount(math.inf if was_killed and at_own_bound else 0, cgroup.most_tasks())
    return _past_bound(plan, used) or (LARGEST_OF_ALL if was_killed else None)
