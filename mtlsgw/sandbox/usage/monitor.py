"""Watching each child, from just before its start until it has ended."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from mtlsgw.sandbox import resources
from mtlsgw.sandbox.disk import Child
from mtlsgw.sandbox.homes import Scratch
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Process
from mtlsgw.sandbox.resources import ChildCgroup
from mtlsgw.sandbox.usage.bounds import BoundsWatcher, cause_in_cgroup, kernel_bound
from mtlsgw.sandbox.usage.children import WatchedChildren, retried_later
from mtlsgw.sandbox.usage.space import DiskWatcher
from mtlsgw.sandbox.usage.tasks import TASKS_FOR_A_START, TaskWatcher


class UsageMonitor:
    """Applies the four rules to the children of one Launcher."""

    def __init__(self) -> None:
        self._children = WatchedChildren()
        self._disk = DiskWatcher(self._children)
        self._tasks = TaskWatcher(self._children)
        self._bounds = BoundsWatcher(self._children)

    async def run(self) -> None:
        async with trio.open_nursery() as watchers:
            watchers.start_soon(self._disk.run)
            watchers.start_soon(self._tasks.run)
            watchers.start_soon(self._bounds.run)

    def warnings(self) -> list[str]:
        stopped = [text for home, text in self._children.stopped.items() if home.exists()]
        return [*stopped, *self._disk.warnings(), *filter(None, [self._tasks.warning])]

    async def admit(self, plan: LaunchPlan) -> None:
        """Before a child's folders are made: free tasks for it, and refuse it under rule 2."""
        await self._tasks.free(TASKS_FOR_A_START)
        self._disk.admit(plan)

    @asynccontextmanager
    async def watching(self, plan: LaunchPlan, scratch: Scratch) -> AsyncIterator[Child]:
        """Watch a child that is about to start, or refuse it under rule 1."""
        child = Child(plan, scratch)
        await self._disk.prepare(child)
        self._children.stopped.pop(plan.home, None)
        self._bounds.prepare(plan)
        self._children.add(child)
        try:
            if children := resources.children_cgroup():
                child.cgroup = await trio.to_thread.run_sync(
                    ChildCgroup, children, scratch.path.name, kernel_bound(plan)
                )
            yield child
        finally:
            self._children.remove(child)
            if child.cgroup:
                with trio.CancelScope(shield=True):
                    await trio.to_thread.run_sync(child.cgroup.remove)

    def why_ended(self, process: Process) -> str | None:
        """If a child has ended because of a bound, say so. `warnings` then says so too."""
        child = next((each for each in self._children if each.process is process), None)
        if child and child.cgroup and not process.killed_because:
            with retried_later():
                if why := cause_in_cgroup(child.plan, child.cgroup):
                    self._children.note(child.plan, why)
                    process.killed_because = f"it was stopped because {why}"
        return process.killed_because
