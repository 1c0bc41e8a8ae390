"""Stopping a child that would use up the disk or the task limit, which all children share.

Nothing lasting is deleted. A child is stopped by one of three rules:

1. Its home and temporary files pass `sandbox.home_size`. No child starts in a home of that size.
2. The disk is about to fill, with bytes or with inodes, and its files are the cause. Its identity
   then starts no child until half of that room is free again.
3. No process or thread can be started, and its identity has most of the children's.

Walking a home is costly, and asking the disk for its free room is not. So a running child is
measured only once the whole disk has grown by enough to have taken it past its bound, and only if
it has used the CPU meanwhile. A busy child is paused while it is measured for rule 2, since it
could otherwise fill the disk first.
"""

import _thread
import logging
import marshal
import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.ratelimit import FixedWindow
from mtlsgw.sandbox import measure
from mtlsgw.sandbox.homes import Scratch
from mtlsgw.sandbox.paths import real
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Process, Usage, kill_marked, signal_group, signal_marked, survey
from mtlsgw.settings.units import MIB

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
HURRIED_POLL_SECONDS = 0.02  # While the disk has less than four times LOW_ROOM.
ASSUMED_RATE = MIB  # Of growth, each second, because a deletion elsewhere can hide the real one.
LEAST_STEP = 1 / 32  # Of a child's bound: the growth between two measurements, however close it is.

LOW_ROOM = 256 * MIB
LOOK_AHEAD_SECONDS = 0.5  # Several times what it takes to find and pause a writer.
LEAST_FALL = 16 * MIB  # Any child might have written as much, so a smaller fall shows no cause.
SAMPLE_SECONDS = 0.03  # For seeing which children are busy.
MAX_PAUSE_SECONDS = 5

TASK_POLL_SECONDS = 1
TASKS_FOR_A_START = 24  # About what `npx` and its server need.
MANY_TASKS = 64
KILL_SECONDS = 1  # After this, the killing of many processes goes on in the background.
REAPING_SECONDS = 5  # A killed process counts until process 1 has waited for it.

_errors = FixedWindow(1, 60)


@dataclass(eq=False)
class Child:
    """A child from just before its start until all its processes have ended."""

    plan: LaunchPlan
    scratch: Scratch
    process: Process | None = None
    usage: Usage = field(default_factory=Usage)  # At the last survey.
    # At its last measurement: its size, and the CPU that it had used.
    size: int = 0
    cpu: int = 0
    due: float = math.inf  # The disk's growth at which it could be past its bound.

    def schedule(self, growth: float) -> None:
        """Set `due`, given that `size` was right when the disk had grown by `growth`."""
        if bound := self.plan.home_size:
            self.due = growth + max(bound - self.size, bound * LEAST_STEP)

    async def signal(self, number: int) -> None:
        with _retried_later(), trio.CancelScope(shield=True):
            if self.process and self.process.child.returncode is None:
                signal_group(self.process.pid, number)
            await trio.to_thread.run_sync(signal_marked, self.scratch.mark, number)


class Room(NamedTuple):
    """What is free on a disk. An inode counts as `measure.ENTRY_BYTES`."""

    bytes: float
    inodes: float


class Fall(NamedTuple):
    """A loss of room that threatens to fill the disk."""

    kind: int  # An index into Room.
    since: float  # A Unix time.
    before: float
    size: float


class Gauge:
    """Follows one kind of room, and reports when it is about to run out. It does no I/O."""

    def __init__(self, kind: int, free: float, now: float) -> None:
        self._kind = kind
        self.free, self._time = free, now
        self._before, self._since = free, now  # Where a fall would begin.

    def update(self, free: float, now: float) -> tuple[float, Fall | None]:
        """Return how much was used since the last update, and a Fall if there is one.

        It is a Fall when the room has halved and is, or soon will be, below LOW_ROOM. So a disk
        that is low to begin with can still be used.
        """
        used = self.free - free if self.free > free else 0
        expected = free - LOOK_AHEAD_SECONDS * used / max(now - self._time, HURRIED_POLL_SECONDS)
        self.free, self._time, fall = free, now, None
        if expected < LOW_ROOM and self._before - free >= max(self._before / 2, LEAST_FALL):
            # A file's time comes from a coarser clock, which may be a little behind.
            fall = Fall(self._kind, self._since - POLL_SECONDS, self._before, self._before - free)
        if fall or free >= self._before or expected >= 2 * LOW_ROOM:
            self._before, self._since = free, now
        return used, fall


class UsageMonitor:
    """Applies the three rules to the children of one Launcher."""

    def __init__(self) -> None:
        self._children: set[Child] = set()
        self._growth = 0.0  # Of the disk, in all. Deletions do not lower it.
        self._gauges: list[Gauge] = []
        self._barred: dict[str | Path, Fall] = {}  # By `_holder`.
        self._stopped: dict[Path, str] = {}  # By home, until a child starts there again.
        self._task_warning: str | None = None
        self._freeing_tasks = trio.Lock()
        self._slow_inquiry = trio.CancelScope()

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._repeat, self._enforce_bounds, POLL_SECONDS)
            tasks.start_soon(self._repeat, self._free_tasks, TASK_POLL_SECONDS)
            while True:
                low = self._children and self._gauges[0].free < 4 * LOW_ROOM
                await trio.sleep(seconds := HURRIED_POLL_SECONDS if low else POLL_SECONDS)
                self._growth += ASSUMED_RATE * seconds
                if self._children:
                    with _retried_later():
                        await self._watch_disk(tasks)

    def warnings(self) -> list[str]:
        stopped = [text for home, text in self._stopped.items() if home.exists()]
        return [*stopped, *filter(None, [self._task_warning])]

    async def admit(self, plan: LaunchPlan) -> None:
        """Before a child's folders are made: free tasks for it, and refuse it under rule 2."""
        await self._free_tasks(TASKS_FOR_A_START)
        fall = self._barred.get(_holder(plan))
        if fall and _room(plan)[fall.kind] < fall.before - fall.size / 2:
            raise self._refusal(plan, _filled_disk(plan), "free some space")
        self._barred.pop(_holder(plan), None)

    @asynccontextmanager
    async def watching(self, plan: LaunchPlan, scratch: Scratch) -> AsyncIterator[Child]:
        """Watch a child that is about to start, or refuse it under rule 1."""
        child = Child(plan, scratch)
        if plan.home_size and await trio.to_thread.run_sync(_has_files, plan.home):
            child.size = await _measure([plan.home], [], plan.home_size)
            if child.size >= plan.home_size:
                raise self._refusal(plan, _too_large(plan), "raise that, or clear out the home")
        self._stopped.pop(plan.home, None)
        if not self._children:  # The disk was not watched, so what the gauges hold is old.
            self._reset_gauges(plan)
        child.schedule(self._growth)
        self._children.add(child)
        try:
            yield child
        finally:
            self._children.remove(child)

    async def _repeat(self, step: Callable[[], Awaitable[None]], seconds: float) -> None:
        while True:
            await trio.sleep(seconds)
            if self._children:
                with _retried_later():
                    await step()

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
            child.size = await _measure(folders, child.usage.pids, bound)
            child.schedule(growth)
            if child.size >= bound:
                await self._stop(child, _too_large(child.plan))
        await trio.sleep(trio.current_time() - started)  # So this takes half a core at most.

    # Rule 2

    async def _watch_disk(self, tasks: trio.Nursery) -> None:
        children, now = list(self._children), time.time()
        rooms = zip(self._gauges, _room(children[0].plan), strict=True)
        updates = [gauge.update(free, now) for gauge, free in rooms]
        self._growth += sum(used for used, _ in updates)
        for fall in filter(None, (fall for _, fall in updates)):
            if await self._inquire_of_busy(children, fall):
                return self._reset_gauges(children[0].plan)
            self._slow_inquiry.cancel()
            self._slow_inquiry = trio.CancelScope()
            tasks.start_soon(self._inquire_of_all, children, fall, self._slow_inquiry)

    def _reset_gauges(self, plan: LaunchPlan) -> None:
        self._gauges = [Gauge(kind, free, time.time()) for kind, free in enumerate(_room(plan))]

    async def _inquire_of_busy(self, children: list[Child], fall: Fall) -> bool:
        """Pause and measure the children that are busiest now. Returns whether any was stopped."""
        await self._survey()
        before = {child: child.usage for child in children}
        await trio.sleep(SAMPLE_SECONDS)
        await self._survey()
        by_cpu = _foremost({c: c.usage.cpu - before[c].cpu for c in children})
        by_writes = _foremost({c: c.usage.written - before[c].written for c in children})
        busy = {*by_cpu, *by_writes}
        sizes: dict[Child, int] = {}

        async def pause_and_measure(child: Child) -> None:
            # No counter shows who made an empty file in a common folder. It is likely the busiest.
            written = fall.size if fall.kind and child in by_cpu[:1] else child.usage.written
            with _retried_later(), trio.move_on_after(MAX_PAUSE_SECONDS):
                await child.signal(signal.SIGSTOP)
                sizes[child] = await _measure_part(child, fall, written)
            if sizes.get(child, 0) < LEAST_FALL / 4:  # It need not wait for the others.
                await child.signal(signal.SIGCONT)

        try:
            async with trio.open_nursery() as measuring:
                for child in busy:
                    measuring.start_soon(pause_and_measure, child)
            return await self._stop_causes(sizes, fall)
        finally:
            for child in busy:
                await child.signal(signal.SIGCONT)

    async def _inquire_of_all(
        self, children: list[Child], fall: Fall, scope: trio.CancelScope
    ) -> None:
        """Look for a slow writer, or one that has finished. Nobody is paused for that."""
        sizes: dict[Child, int] = {}
        with scope:
            for child in sorted(children, key=lambda each: each.usage.written, reverse=True):
                with _retried_later():
                    sizes[child] = await _measure_part(child, fall, child.usage.written)
                if await self._stop_causes(sizes, fall):
                    return

    async def _stop_causes(self, sizes: dict[Child, int], fall: Fall) -> bool:
        """If these children made half of the fall, stop those that made the most of it."""
        causes = _foremost(sizes) if sum(sizes.values()) >= fall.size / 2 else []
        for child in causes:
            self._barred[_holder(child.plan)] = fall
            await self._stop(child, _filled_disk(child.plan))
        return bool(causes)

    # Rule 3

    async def _free_tasks(self, wanted: int = 1) -> None:
        """Unless so many tasks can be started, stop the children that are the cause, or warn."""
        async with self._freeing_tasks:
            if _can_start(wanted):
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
                    await self._stop(child, _too_many_tasks(child))
                with trio.move_on_after(REAPING_SECONDS):
                    while not _can_start(TASKS_FOR_A_START):
                        await trio.sleep(POLL_SECONDS)
                return
            warning = "the gateway is at its limit of processes and threads (TasksMax, `ulimit -u`)"
            warning += f"; the children of {holder} have the most, {count}" if count else ""
            if not self._task_warning:
                log.warning("%s", warning)
            self._task_warning = warning

    async def _survey(self) -> None:
        found = await trio.to_thread.run_sync(survey)
        for child in self._children:
            child.usage = found.get(child.scratch.mark, Usage())

    async def _stop(self, child: Child, why: str) -> None:
        self._note(child.plan, why)
        if child in self._children and child.process:
            child.process.killed_because = f"it was stopped because {why}"
            with _retried_later(), trio.move_on_after(KILL_SECONDS):
                mark = child.scratch.mark
                await trio.to_thread.run_sync(kill_marked, mark, abandon_on_cancel=True)
            child.process.child.kill()  # On a system that has no marks.

    def _refusal(self, plan: LaunchPlan, why: str, remedy: str) -> Refused:
        self._note(plan, why)
        message = f"The backend {plan.backend} cannot start: {why}. Its operator can {remedy}."
        return Refused(Reason.BACKEND_UNAVAILABLE, message, detail=why)

    def _note(self, plan: LaunchPlan, why: str) -> None:
        whose = f" for {plan.owner}" if plan.owner else ""
        text = f"backend {plan.backend}{whose} was stopped because {why}; its home is {plan.home}"
        self._stopped[plan.home] = text


def _too_large(plan: LaunchPlan) -> str:
    assert plan.home_size
    return f"its own files take more than {plan.home_size / MIB:.0f} MiB (sandbox.home_size)"


def _filled_disk(plan: LaunchPlan) -> str:
    return f"files written {f'for {plan.owner}' if plan.owner else 'by it'} nearly filled the disk"


def _too_many_tasks(child: Child) -> str:
    return f"its {child.usage.tasks} processes and threads left none for others"


def _holder(plan: LaunchPlan) -> str | Path:
    """Who answers for a child: its identity, or the child itself if it has none."""
    return plan.owner or plan.home


def _foremost(amounts: dict[Child, int]) -> list[Child]:
    """The children that have over a quarter of the largest amount, largest first."""
    least = max([0, *amounts.values()]) / 4
    return [child for child, amount in Counter(amounts).most_common() if amount > least]


def _room(plan: LaunchPlan) -> Room:
    disk = os.statvfs(plan.state_dir)
    inodes = disk.f_favail * measure.ENTRY_BYTES if disk.f_files else math.inf
    return Room(disk.f_bavail * disk.f_frsize, inodes)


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


async def _measure_part(child: Child, fall: Fall, written: float) -> int:
    """A child's part in a fall: the size of its files that have changed since that began."""
    access = child.plan.access
    granted = {path: str(real(path)) for path in access.write} if access else {}
    return await _measure(
        [child.plan.home, child.scratch.path],
        child.usage.pids,
        fall.size,
        personal=[text for path, text in granted.items() if access and path in access.create],
        common=list(granted.values()),
        written=int(written),
        since=fall.since,
    )


async def _measure(private: list[Path], pids: list[int], enough: float, **more: object) -> int:
    """Run `measure.measure` in a process of its own. Raises OSError if that fails."""
    nothing_more = {"personal": [], "common": [], "written": 0, "since": 0}
    asked = {"private": list(map(str, private)), "pids": pids, "enough": int(enough)}
    done = await trio.run_process(
        [sys.executable, "-I", "-S", measure.__file__],
        stdin=marshal.dumps(nothing_more | asked | more),
        capture_stdout=True,
        stderr=subprocess.STDOUT,
        check=False,
        env={},
    )
    if done.returncode:
        why = done.stdout.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"cannot measure {private[0]}: {why or f'status {done.returncode}'}")
    return int(done.stdout)


@contextmanager
def _retried_later() -> Iterator[None]:
    """Log an OSError, as when descriptors run out. The next poll or fall tries again."""
    try:
        yield
    except OSError as error:
        if _errors.allow():
            log.warning("cannot see what the children use: %s", error)
