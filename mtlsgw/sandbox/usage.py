"""Stopping a child that would use up the disk, the tasks or the memory that all children share.

Nothing lasting is deleted. A child is stopped by one of four rules:

1. Its home and temporary files pass `sandbox.home_size`. No child starts in a home of that size.
2. The disk is about to fill, with bytes or with inodes, and its files' growth is the cause (see
   `disk`). Its identity then starts no child until half of that room is free again.
3. No process or thread can be started, and its identity has most of the children's.
4. It is past `sandbox.memory` or `sandbox.processes`, or it is the largest when all children
   together reach the gateway's share of memory. In a cgroup, the kernel sees to the memory (see
   `resources`).

Walking a home is costly, and asking the disk for its free room is not. So a running child is
measured only once the whole disk has grown by enough to have taken it past its bound, and only if
it has used the CPU meanwhile. A busy child is paused while it is measured for rule 2, since it
could otherwise fill the disk first. For rule 4 likewise, children are measured when the host's
memory or tasks have grown by enough.

A heavy writer is also held to the disk's own speed. The store's commits wait for a flush of the
disk, which takes seconds behind gigabytes that are not yet written out.
"""

import _thread
import logging
import math
import operator
import os
import resource
import signal
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.ratelimit import FixedWindow
from mtlsgw.sandbox import host, resources
from mtlsgw.sandbox.disk import (
    HURRIED_POLL_SECONDS,
    LEAST_FALL,
    LEAST_PART,
    LOW_ROOM,
    POLL_SECONDS,
    Baselines,
    Child,
    Fall,
    Gauge,
    Inquiry,
    flush,
    room,
    size_of,
    written,
)
from mtlsgw.sandbox.homes import Scratch
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Process, Usage, kill_marked, signal_group, signal_marked, survey
from mtlsgw.sandbox.resources import Amount, ChildCgroup, memory_of
from mtlsgw.settings.units import MIB
from pki.names import printable

T = TypeVar("T")
log = logging.getLogger(__name__)

ASSUMED_RATE = MIB  # Of growth, each second, because a deletion elsewhere can hide the real one.
SURVEY_STEP = 1 / 64  # Of the free room: the growth after which write counters are read again.
SAMPLE_SECONDS = 0.03  # For seeing which children are busy.
MAX_PAUSE_SECONDS = 5
MOST_UNFLUSHED = 128 * MIB  # For each child.

TASK_POLL_SECONDS = 1
TASKS_FOR_A_START = 24  # About what `npx` and its server need.
MANY_TASKS = 64
KILL_SECONDS = 1  # After this, the killing of many processes goes on in the background.
REAPING_SECONDS = 5  # A killed process counts until process 1 has waited for it.

RECOUNT_SECONDS = 10  # At the latest, since a fall elsewhere on the host can hide a child's growth.
LEAST_GROWTH = Amount(16 * MIB, 1)  # Between two counts, however close a child is to its bound.
LARGEST_OF_ALL = "the children together ran out of memory, and it had the most"

_errors = FixedWindow(1, 60)


class DiskBan(NamedTuple):
    """Why an identity may start no child."""

    plan: LaunchPlan
    fall: Fall
    warning: str

    def holds(self) -> bool:
        return room(self.plan)[self.fall.kind] < self.fall.before - self.fall.size / 2


class UsageMonitor:
    """Applies the four rules to the children of one Launcher."""

    def __init__(self) -> None:
        self._children: set[Child] = set()
        self._growth = 0.0  # Of the disk, in all. Deletions do not lower it.
        self._gauges: list[Gauge] = []
        self._baselines = Baselines()
        # Each child's usage at the last survey, and at the last before the room began to fall.
        self._surveyed: dict[Child, Usage] = {}
        self._before_fall: dict[Child, Usage] = {}
        self._growth_at_survey = self._growth_at_pacing = 0.0
        self._flushing = trio.CapacityLimiter(1)
        self._barred: dict[str | Path, DiskBan] = {}  # By `_holder`.
        self._stopped: dict[Path, str] = {}  # By home, until a child starts there again.
        self._task_warning: str | None = None
        self._freeing_tasks = trio.Lock()
        self._slow_inquiry = trio.CancelScope()
        # What the host had in use at the last poll, and by how much it may grow before a count.
        self._host = self._headroom = Amount(0, 0)
        self._counted = -math.inf

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._repeat, self._enforce_bounds, POLL_SECONDS)
            tasks.start_soon(self._repeat, self._prepare_for_fall, POLL_SECONDS)
            tasks.start_soon(self._repeat, self._pace_writers, POLL_SECONDS)
            tasks.start_soon(self._repeat, self._free_tasks, TASK_POLL_SECONDS)
            tasks.start_soon(self._repeat, self._enforce_resources, POLL_SECONDS)
            while True:
                low = self._children and self._gauges[0].free < 4 * LOW_ROOM
                await trio.sleep(seconds := HURRIED_POLL_SECONDS if low else POLL_SECONDS)
                self._growth += ASSUMED_RATE * seconds
                if self._children:
                    with _retried_later():
                        await self._watch_disk(tasks)

    def warnings(self) -> list[str]:
        self._barred = {holder: ban for holder, ban in self._barred.items() if ban.holds()}
        stopped = [text for home, text in self._stopped.items() if home.exists()]
        barred = [ban.warning for ban in self._barred.values()]
        return [*stopped, *barred, *filter(None, [self._task_warning])]

    async def admit(self, plan: LaunchPlan) -> None:
        """Before a child's folders are made: free tasks for it, and refuse it under rule 2."""
        await self._free_tasks(TASKS_FOR_A_START)
        if (ban := self._barred.get(_holder(plan))) and ban.holds():
            raise _refusal(plan, _filled_disk(plan), "free some space")
        self._barred.pop(_holder(plan), None)

    @asynccontextmanager
    async def watching(self, plan: LaunchPlan, scratch: Scratch) -> AsyncIterator[Child]:
        """Watch a child that is about to start, or refuse it under rule 1."""
        child = Child(plan, scratch)
        if plan.home_size and await trio.to_thread.run_sync(_has_files, plan.home):
            child.size = await size_of([plan.home], [], plan.home_size)
            if child.size >= plan.home_size:
                self._note(plan, _too_large(plan))
                raise _refusal(plan, _too_large(plan), "raise that, or clear out the home")
        self._stopped.pop(plan.home, None)
        if not self._children:  # The disk was not watched, so what the gauges hold is old.
            self._reset_gauges(plan)
        child.schedule(self._growth)
        self._headroom = Amount(*map(min, self._headroom, plan.bound))
        self._children.add(child)
        try:
            if children := resources.children_cgroup():
                child.cgroup = await trio.to_thread.run_sync(
                    ChildCgroup, children, scratch.path.name, _kernel_bound(plan)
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
            with _retried_later():
                if why := _cause_in_cgroup(child.plan, child.cgroup):
                    self._note(child.plan, why)
                    process.killed_because = f"it was stopped because {why}"
        return process.killed_because

    async def _repeat(self, step: Callable[[], Awaitable[None]], seconds: float) -> None:
        while True:
            await trio.sleep(seconds)
            if self._children:
                with _retried_later():
                    await step()

    async def _pace_writers(self) -> None:
        """Pause the children that have written much, until that is on the disk."""
        if self._growth < self._growth_at_pacing + MOST_UNFLUSHED / 2:
            return
        self._growth_at_pacing = self._growth
        await self._survey()
        heavy = [c for c in self._children if c.usage.written - c.flushed >= MOST_UNFLUSHED]
        async with AsyncExitStack() as pauses:
            for child in heavy:
                child.flushed = child.usage.written
                await pauses.enter_async_context(_paused(child))
            if heavy:
                with trio.move_on_after(MAX_PAUSE_SECONDS):
                    await trio.to_thread.run_sync(
                        flush, heavy[0].plan, abandon_on_cancel=True, limiter=self._flushing
                    )

    # Rule 1

    async def _enforce_bounds(self) -> None:
        """Measure one child that is due: the one that has used the most CPU since its last turn."""
        if all(child.due > self._growth for child in self._children):
            return
        started, growth = trio.current_time(), self._growth
        await self._survey()
        for child in self._children:
            if child.usage.pids and child.usage.cpu == child.cpu:
                child.schedule(growth)
        if due := [child for child in self._children if child.due <= growth]:
            child = max(due, key=lambda each: abs(each.usage.cpu - each.cpu))
            child.cpu, bound = child.usage.cpu, child.plan.home_size
            assert bound
            folders = [child.plan.home, child.scratch.path]
            child.size = await size_of(folders, child.usage.pids, bound)
            child.schedule(growth)
            if child.size >= bound:
                self._note(child.plan, _too_large(child.plan))
                await self._stop(child, _too_large(child.plan))
        await trio.sleep(trio.current_time() - started)  # So this takes half a core at most.

    # Rule 2

    async def _watch_disk(self, tasks: trio.Nursery) -> None:
        children, now = list(self._children), time.time()
        rooms = zip(self._gauges, room(children[0].plan), strict=True)
        updates = [gauge.update(free, now) for gauge, free in rooms]
        self._growth += sum(used for used, _ in updates)
        for fall in filter(None, (fall for _, fall in updates)):
            inquiry = Inquiry(fall, self._before_fall, self._baselines)
            if await self._inquire_of_busy(children, inquiry):
                return self._reset_gauges(children[0].plan)
            self._slow_inquiry.cancel()
            self._slow_inquiry = trio.CancelScope()
            tasks.start_soon(self._inquire_of_rest, children, inquiry, self._slow_inquiry)
        if self._gauges[0].since == now:
            self._before_fall = self._surveyed

    def _reset_gauges(self, plan: LaunchPlan) -> None:
        self._gauges = [Gauge(kind, free, time.time()) for kind, free in enumerate(room(plan))]
        self._before_fall, self._baselines = self._surveyed, Baselines()

    async def _prepare_for_fall(self) -> None:
        """Keep the write counters recent, and take a baseline that a fall under way lacks."""
        step = max(LEAST_FALL, self._gauges[0].free * SURVEY_STEP)
        if self._growth > self._growth_at_survey + step:
            await self._survey()
        for gauge in [each for each in self._gauges if each.is_falling]:
            if lacking := [c for c in self._children if not self._baselines.of(c, gauge)]:
                child = max(lacking, key=lambda each: written(each, self._before_fall))
                await self._baselines.take(child, gauge)

    async def _inquire_of_busy(self, children: list[Child], inquiry: Inquiry) -> bool:
        """Pause and measure the children that are busiest now. Returns whether any was stopped."""
        await self._survey()
        before = {child: child.usage for child in children}
        await trio.sleep(SAMPLE_SECONDS)
        await self._survey()
        by_cpu = _foremost({c: c.usage.cpu - before[c].cpu for c in children})
        busy = {*by_cpu, *_foremost({c: written(c, before) for c in children})}
        busy |= {child for child in children if child.pauses}  # As a heavy writer.

        async def pause_and_measure(child: Child) -> None:
            with _retried_later(), trio.move_on_after(MAX_PAUSE_SECONDS):
                async with AsyncExitStack() as pause:
                    await pause.enter_async_context(_paused(child))
                    await inquiry.add(child, is_busiest=child in by_cpu[:1])
                    if inquiry.parts[child].size >= LEAST_PART:  # Else it need not wait.
                        suspects.push_async_exit(pause.pop_all())

        async with AsyncExitStack() as suspects:
            async with trio.open_nursery() as measuring:
                for child in busy:
                    measuring.start_soon(pause_and_measure, child)
            if await self._stop_causes(inquiry):
                return True
        return False

    async def _inquire_of_rest(
        self, children: list[Child], inquiry: Inquiry, scope: trio.CancelScope
    ) -> None:
        """Look for a slow writer, or one that has finished. Nobody is paused for that."""
        rest = [child for child in children if child not in inquiry.parts]
        with scope:
            for child in sorted(rest, key=lambda each: -written(each, inquiry.before)):
                with _retried_later():
                    await inquiry.add(child)
                if await self._stop_causes(inquiry):
                    return

    async def _stop_causes(self, inquiry: Inquiry) -> bool:
        """If the children so far made half of the fall, stop those that made the most of it."""
        sizes = {child: part.size for child, part in inquiry.parts.items()}
        causes = _foremost(sizes) if sum(sizes.values()) >= inquiry.fall.size / 2 else []
        for child in reversed(causes):  # So that an identity's warning is of its largest.
            plan, folders = child.plan, ", ".join(_foremost(inquiry.parts[child].folders))
            warning = f"{_was_stopped(plan, _filled_disk(plan))}; they were in {printable(folders)}"
            self._barred[_holder(plan)] = DiskBan(plan, inquiry.fall, warning)
        for child in causes:
            await self._stop(child, _filled_disk(child.plan))
        return bool(causes)

    # Rule 3

    async def _free_tasks(self, wanted: int = 1) -> None:
        """Unless so many tasks can be started, stop the children that are the cause, or warn."""
        async with self._freeing_tasks:
            if _children_can_start(wanted):
                self._task_warning = None
                return
            await self._survey()
            held: Counter[str | Path] = Counter()
            for child in self._children:
                held[_holder(child.plan)] += child.usage.tasks
            [(holder, count)] = held.most_common(1) or [("", 0)]
            if count >= MANY_TASKS and count > held.total() / 2:
                own = {c: c.usage.tasks for c in self._children if _holder(c.plan) == holder}
                for child in _foremost(own):
                    self._note(child.plan, _too_many_tasks(child))
                    await self._stop(child, _too_many_tasks(child))
                with trio.move_on_after(REAPING_SECONDS):
                    while not _children_can_start(TASKS_FOR_A_START):
                        await trio.sleep(POLL_SECONDS)
                return
            warning = "the gateway is at its limit of processes and threads (TasksMax, `ulimit -u`)"
            warning += f"; the children of {holder} have the most, {count}" if count else ""
            if not self._task_warning:
                log.warning("%s", warning)
            self._task_warning = warning

    # Rule 4

    async def _enforce_resources(self) -> None:
        before, self._host, started = self._host, resources.host_usage(), trio.current_time()
        grown = (max(0, now - then) for now, then in zip(self._host, before, strict=True))
        self._headroom = Amount(*map(operator.sub, self._headroom, grown))
        if min(self._headroom) > 0 and started < self._counted + RECOUNT_SECONDS:
            return
        self._counted, self._headroom = started, resources.UNBOUNDED
        children = list(self._children)
        if not all(child.cgroup for child in children):
            await self._survey()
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
            self._note(child.plan, why)
            await self._stop(child, why)
        await trio.sleep(seconds)  # So this takes half a core at most.

    async def _survey(self) -> None:
        found = await trio.to_thread.run_sync(survey)
        for child in self._children:
            child.usage = found.get(child.scratch.mark, Usage())
        self._surveyed = {child: child.usage for child in self._children}
        self._growth_at_survey = self._growth

    async def _stop(self, child: Child, why: str) -> None:
        if child in self._children and child.process:
            child.process.killed_because = f"it was stopped because {why}"
            with _retried_later(), trio.move_on_after(KILL_SECONDS):
                mark = child.scratch.mark
                await trio.to_thread.run_sync(kill_marked, mark, abandon_on_cancel=True)
            child.process.child.kill()  # On a system that has no marks.

    def _note(self, plan: LaunchPlan, why: str) -> None:
        self._stopped[plan.home] = f"{_was_stopped(plan, why)}; its home is {plan.home}"


@asynccontextmanager
async def _paused(child: Child) -> AsyncIterator[None]:
    child.pauses += 1
    try:
        await _signal(child, signal.SIGSTOP)
        yield
    finally:
        child.pauses -= 1
        if not child.pauses:
            await _signal(child, signal.SIGCONT)


async def _signal(child: Child, number: int) -> None:
    with _retried_later(), trio.CancelScope(shield=True):
        if child.process and child.process.child.returncode is None:
            signal_group(child.process.pid, number)
        await trio.to_thread.run_sync(signal_marked, child.scratch.mark, number)


def _refusal(plan: LaunchPlan, why: str, remedy: str) -> Refused:
    message = f"The backend {plan.backend} cannot start: {why}. Its operator can {remedy}."
    return Refused(Reason.BACKEND_UNAVAILABLE, message, detail=why)


def _was_stopped(plan: LaunchPlan, why: str) -> str:
    whose = f" for {plan.owner}" if plan.owner else ""
    return f"backend {plan.backend}{whose} was stopped because {why}"


def _too_large(plan: LaunchPlan) -> str:
    assert plan.home_size
    return f"its own files take more than {plan.home_size / MIB:.0f} MiB (sandbox.home_size)"


def _filled_disk(plan: LaunchPlan) -> str:
    return f"files written {f'for {plan.owner}' if plan.owner else 'by it'} nearly filled the disk"


def _too_many_tasks(child: Child) -> str:
    return f"its {child.usage.tasks} processes and threads left none for others"


def rlimits(plan: LaunchPlan) -> dict[int, int]:
    """For a child that enters a user namespace, in which RLIMIT_NPROC counts only its own tasks.

    That limit does not hold for root. This may block.
    """
    applies = plan.access and os.geteuid() != 0 and host.namespaces().user
    return {resource.RLIMIT_NPROC: int(_kernel_bound(plan).tasks)} if applies else {}


def _kernel_bound(plan: LaunchPlan) -> Amount:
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


def _cause_in_cgroup(plan: LaunchPlan, cgroup: ChildCgroup) -> str | None:
    was_killed, at_own_bound = cgroup.memory_events()
    used = Amount(math.inf if was_killed and at_own_bound else 0, cgroup.most_tasks())
    return _past_bound(plan, used) or (LARGEST_OF_ALL if was_killed else None)


def _holder(plan: LaunchPlan) -> str | Path:
    """Who answers for a child: its identity, or the child itself if it has none."""
    return plan.owner or plan.home


def _foremost(amounts: Mapping[T, float]) -> list[T]:
    """Those that have over a quarter of the largest amount, largest first."""
    least = max([0, *amounts.values()]) / 4
    return sorted((each for each in amounts if amounts[each] > least), key=lambda e: -amounts[e])


def _children_can_start(count: int) -> bool:
    return resources.spare_tasks() >= count and _can_start(count)


def _can_start(count: int) -> bool:
    """Whether so many more tasks can run. Unlike `threading`, this waits for none of them."""
    gate = _thread.allocate_lock()

    def wait() -> None:
        with gate:
            pass

    with gate, suppress(RuntimeError):
        for _ in range(count):
            _thread.start_new_thread(wait, ())
        return True
    return False


def _has_files(home: Path) -> bool:
    try:
        with os.scandir(home) as entries:
            return any(entries)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


@contextmanager
def _retried_later() -> Iterator[None]:
    """Log an OSError, as when descriptors run out. The next poll or fall tries again."""
    try:
        yield
    except OSError as error:
        if _errors.allow():
            log.warning("cannot see what the children use: %s", error)
