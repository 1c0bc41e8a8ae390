"""Rules 1 and 2: the disk space that children take.

Walking a home is costly, and asking the disk for its free room is not. So a running child is
measured only once the whole disk has grown by enough to have taken it past its bound, and only if
it has used the CPU meanwhile. A busy child is paused while it is measured for rule 2, since it
could otherwise fill the disk first.

A heavy writer is also held to the disk's own speed. The store's commits wait for a flush of the
disk, which takes seconds behind gigabytes that are not yet written out.
"""

import os
import time
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import trio

from mtlsgw.protocol.refusals import Reason, Refused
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
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Usage
from mtlsgw.sandbox.usage.children import (
    WatchedChildren,
    foremost,
    holder_of,
    paused,
    retried_later,
    was_stopped,
)
from mtlsgw.settings.units import MIB
from pki.names import printable

ASSUMED_RATE = MIB  # Of growth, each second, because a deletion elsewhere can hide the real one.
SURVEY_STEP = 1 / 64  # Of the free room: the growth after which write counters are read again.
SAMPLE_SECONDS = 0.03  # For seeing which children are busy.
MAX_PAUSE_SECONDS = 5
MOST_UNFLUSHED = 128 * MIB  # For each child.


class DiskBan(NamedTuple):
    """Why an identity may start no child."""

    plan: LaunchPlan
    fall: Fall
    warning: str

    def holds(self) -> bool:
        return room(self.plan)[self.fall.kind] < self.fall.before - self.fall.size / 2


class DiskWatcher:
    """Stops or refuses a child whose files are too large, or are about to fill the disk."""

    def __init__(self, children: WatchedChildren) -> None:
        self._children = children
        self._gauges: list[Gauge] = []
        self._baselines = Baselines()
        self._before_fall: dict[Child, Usage] = {}  # The last survey before the room began to fall.
        self._growth_at_pacing = 0.0
        self._flushing = trio.CapacityLimiter(1)
        self._barred: dict[str | Path, DiskBan] = {}  # By `holder_of`.
        self._slow_inquiry = trio.CancelScope()

    async def run(self) -> None:
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._children.repeat, self._enforce_bounds, POLL_SECONDS)
            tasks.start_soon(self._children.repeat, self._prepare_for_fall, POLL_SECONDS)
            tasks.start_soon(self._children.repeat, self._pace_writers, POLL_SECONDS)
            while True:
                low = self._children and self._gauges[0].free < 4 * LOW_ROOM
                await trio.sleep(seconds := HURRIED_POLL_SECONDS if low else POLL_SECONDS)
                self._children.disk_growth += ASSUMED_RATE * seconds
                if self._children:
                    with retried_later():
                        await self._watch_disk(tasks)

    def warnings(self) -> list[str]:
        self._barred = {holder: ban for holder, ban in self._barred.items() if ban.holds()}
        return [ban.warning for ban in self._barred.values()]

    def admit(self, plan: LaunchPlan) -> None:
        """Refuse a child under rule 2."""
        if (ban := self._barred.get(holder_of(plan))) and ban.holds():
            raise _refusal(plan, _filled_disk(plan), "free some space")
        self._barred.pop(holder_of(plan), None)

    async def prepare(self, child: Child) -> None:
        """Refuse a child under rule 1, or set when it is next measured."""
        plan = child.plan
        if plan.home_size and await trio.to_thread.run_sync(_has_files, plan.home):
            child.size = await size_of([plan.home], [], plan.home_size)
            if child.size >= plan.home_size:
                self._children.note(plan, _too_large(plan))
                raise _refusal(plan, _too_large(plan), "raise that, or clear out the home")
        if not self._children:  # The disk was not watched, so what the gauges hold is old.
            self._reset_gauges(plan)
        child.schedule(self._children.disk_growth)

    async def _pace_writers(self) -> None:
        """Pause the children that have written much, until that is on the disk."""
        if self._children.disk_growth < self._growth_at_pacing + MOST_UNFLUSHED / 2:
            return
        self._growth_at_pacing = self._children.disk_growth
        await self._children.survey()
        heavy = [c for c in self._children if c.usage.written - c.flushed >= MOST_UNFLUSHED]
        async with AsyncExitStack() as pauses:
            for child in heavy:
                child.flushed = child.usage.written
                await pauses.enter_async_context(paused(child))
            if heavy:
                with trio.move_on_after(MAX_PAUSE_SECONDS):
                    await trio.to_thread.run_sync(
                        flush, heavy[0].plan, abandon_on_cancel=True, limiter=self._flushing
                    )

    # Rule 1

    async def _enforce_bounds(self) -> None:
        """Measure one child that is due: the one that has used the most CPU since its last turn."""
        if all(child.due > self._children.disk_growth for child in self._children):
            return
        started, growth = trio.current_time(), self._children.disk_growth
        await self._children.survey()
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
                self._children.note(child.plan, _too_large(child.plan))
                await self._children.stop(child, _too_large(child.plan))
        await trio.sleep(trio.current_time() - started)  # So this takes half a core at most.

    # Rule 2

    async def _watch_disk(self, tasks: trio.Nursery) -> None:
        children, now = list(self._children), time.time()
        rooms = zip(self._gauges, room(children[0].plan), strict=True)
        updates = [gauge.update(free, now) for gauge, free in rooms]
        self._children.disk_growth += sum(used for used, _ in updates)
        for fall in filter(None, (fall for _, fall in updates)):
            inquiry = Inquiry(fall, self._before_fall, self._baselines)
            if await self._inquire_of_busy(children, inquiry):
                return self._reset_gauges(children[0].plan)
            self._slow_inquiry.cancel()
            self._slow_inquiry = trio.CancelScope()
            tasks.start_soon(self._inquire_of_rest, children, inquiry, self._slow_inquiry)
        if self._gauges[0].since == now:
            self._before_fall = self._children.surveyed

    def _reset_gauges(self, plan: LaunchPlan) -> None:
        self._gauges = [Gauge(kind, free, time.time()) for kind, free in enumerate(room(plan))]
        self._before_fall, self._baselines = self._children.surveyed, Baselines()

    async def _prepare_for_fall(self) -> None:
        """Keep the write counters recent, and take a baseline that a fall under way lacks."""
        step = max(LEAST_FALL, self._gauges[0].free * SURVEY_STEP)
        if self._children.disk_growth > self._children.growth_at_survey + step:
            await self._children.survey()
        for gauge in [each for each in self._gauges if each.is_falling]:
            if lacking := [c for c in self._children if not self._baselines.of(c, gauge)]:
                child = max(lacking, key=lambda each: written(each, self._before_fall))
                await self._baselines.take(child, gauge)

    async def _inquire_of_busy(self, children: list[Child], inquiry: Inquiry) -> bool:
        """Pause and measure the children that are busiest now. Returns whether any was stopped."""
        await self._children.survey()
        before = {child: child.usage for child in children}
        await trio.sleep(SAMPLE_SECONDS)
        await self._children.survey()
        by_cpu = foremost({c: c.usage.cpu - before[c].cpu for c in children})
        busy = {*by_cpu, *foremost({c: written(c, before) for c in children})}
        busy |= {child for child in children if child.pauses}  # As a heavy writer.

        async def pause_and_measure(child: Child) -> None:
            with retried_later(), trio.move_on_after(MAX_PAUSE_SECONDS):
                async with AsyncExitStack() as pause:
                    await pause.enter_async_context(paused(child))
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
                with retried_later():
                    await inquiry.add(child)
                if await self._stop_causes(inquiry):
                    return

    async def _stop_causes(self, inquiry: Inquiry) -> bool:
        """If the children so far made half of the fall, stop those that made the most of it."""
        sizes = {child: part.size for child, part in inquiry.parts.items()}
        causes = foremost(sizes) if sum(sizes.values()) >= inquiry.fall.size / 2 else []
        for child in reversed(causes):  # So that an identity's warning is of its largest.
            plan, folders = child.plan, ", ".join(foremost(inquiry.parts[child].folders))
            warning = f"{was_stopped(plan, _filled_disk(plan))}; they were in {printable(folders)}"
            self._barred[holder_of(plan)] = DiskBan(plan, inquiry.fall, warning)
        for child in causes:
            await self._children.stop(child, _filled_disk(child.plan))
        return bool(causes)


def _refusal(plan: LaunchPlan, why: str, remedy: str) -> Refused:
    message = f"The backend {plan.backend} cannot start: {why}. Its operator can {remedy}."
    return Refused(Reason.BACKEND_UNAVAILABLE, message, detail=why)


def _too_large(plan: LaunchPlan) -> str:
    assert plan.home_size
    return f"its own files take more than {plan.home_size / MIB:.0f} MiB (sandbox.home_size)"


def _filled_disk(plan: LaunchPlan) -> str:
    return f"files written {f'for {plan.owner}' if plan.owner else 'by it'} nearly filled the disk"


def _has_files(home: Path) -> bool:
    try:
        with os.scandir(home) as entries:
            return any(entries)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
