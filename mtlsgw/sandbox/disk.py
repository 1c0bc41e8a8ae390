"""Noticing that the disk is about to fill, and finding each child's part in that.

A child answers for what its files have grown by, not for their size. Its own folders are measured
when the room begins to fall, and their growth counts from that baseline. For the time before it,
and for folders in which others write too, the bytes that the child has written are the bound.
"""

import ctypes
import marshal
import math
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import trio

from mtlsgw.sandbox import measure
from mtlsgw.sandbox.homes import Scratch
from mtlsgw.sandbox.paths import real
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Process, Usage
from mtlsgw.sandbox.resources import ChildCgroup
from mtlsgw.settings.units import MIB

POLL_SECONDS = 0.1
HURRIED_POLL_SECONDS = 0.02  # While the disk has less than four times LOW_ROOM.
LEAST_STEP = 1 / 32  # Of a child's bound: the growth between two measurements, however close it is.

LOW_ROOM = 256 * MIB
LOOK_AHEAD_SECONDS = 0.5  # Several times what it takes to find and pause a writer.
LEAST_FALL = 16 * MIB  # Any child might have written as much, so a smaller fall shows no cause.
LEAST_PART = LEAST_FALL / 4


@dataclass(eq=False)
class Child:
    """A child from just before its start until all its processes have ended."""

    plan: LaunchPlan
    scratch: Scratch
    process: Process | None = None
    cgroup: ChildCgroup | None = None
    usage: Usage = field(default_factory=Usage)  # At the last survey.
    flushed: int = 0  # What it had written when the disk was last flushed for it.
    pauses: int = 0  # It is paused until all of these have ended.
    # At its last measurement: its size, and the CPU that it had used.
    size: int = 0
    cpu: int = 0
    due: float = math.inf  # The disk's growth at which it could be past its bound.

    def schedule(self, growth: float) -> None:
        """Set `due`, given that `size` was right when the disk had grown by `growth`."""
        if bound := self.plan.home_size:
            self.due = growth + max(bound - self.size, bound * LEAST_STEP)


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
        self.kind = kind
        self.free, self._time = free, now
        self._before, self.since = free, now  # Where a fall would begin.

    @property
    def is_falling(self) -> bool:
        return self._before - self.free >= LEAST_FALL / 2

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
            fall = Fall(self.kind, self.since - POLL_SECONDS, self._before, self._before - free)
        if fall or free >= self._before or expected >= 2 * LOW_ROOM:
            self._before, self.since = free, now
        return used, fall


class Baseline(NamedTuple):
    """The sizes of a child's own folders at one time."""

    time: float
    free: float  # On the disk.
    sizes: dict[str, int]


class Baselines(dict[tuple[Path, int], Baseline]):
    """By home and kind of room, so that a baseline outlasts a restart of its child."""

    def of(self, child: Child, fall: Fall | Gauge) -> Baseline | None:
        baseline = self.get((child.plan.home, fall.kind))
        return baseline if baseline and baseline.time >= fall.since else None

    async def take(self, child: Child, fall: Fall | Gauge) -> measure.Sizes | None:
        """Measure the folders that only the child's identity writes."""
        sizes = await _measure_granted(child, fall, written=0)
        totals = {folder: total for folder, (total, _) in (sizes or {}).items()}
        free = room(child.plan)[fall.kind]
        self[child.plan.home, fall.kind] = Baseline(time.time(), free, totals)
        return sizes


class FallPart(NamedTuple):
    """How much of a fall a child may have caused, in all and by folder."""

    size: float
    folders: dict[str, float]


class Inquiry:
    """Collects the children's parts in one fall. `before` is their usage when that began."""

    def __init__(self, fall: Fall, before: dict[Child, Usage], baselines: Baselines) -> None:
        self.fall, self.before = fall, before
        self.parts: dict[Child, FallPart] = {}
        # What is measured now is the baseline for the next fall.
        self._earlier, self._next = Baselines(baselines), baselines

    async def add(self, child: Child, is_busiest: bool = False) -> None:
        """Measure a child's part. Raises OSError if that fails."""
        fall, (size, folders) = self.fall, await self._own_part(child)
        # No counter shows who made an empty file in a common folder. It is likely the busiest.
        left = (fall.size if fall.kind and is_busiest else written(child, self.before)) - size
        if size < fall.size / 2 and left >= LEAST_PART:
            every = await _measure_granted(child, fall, int(left)) or {}
            common = {path: new for path, (_, new) in every.items() if path not in folders}
            size, folders = size + sum(common.values()), folders | common
        self.parts[child] = FallPart(size, folders)

    async def _own_part(self, child: Child) -> FallPart:
        fall, baseline = self.fall, self._earlier.of(child, self.fall)
        if (sizes := await self._next.take(child, fall)) is None:  # It hides some of its files.
            return FallPart(fall.size, {str(child.plan.home): fall.size})
        totals = {path: total for path, (total, _) in sizes.items()}
        earlier = baseline.sizes if baseline else totals
        unseen = max(fall.before - baseline.free, 0) if baseline else fall.size
        if not fall.kind:  # No counter shows how many files it has made.
            output = child.usage.output - self.before.get(child, Usage()).output
            unseen = min(unseen, max(written(child, self.before), output))
        folders = {
            path: min(changed, total - earlier.get(path, 0) + unseen)
            for path, (total, changed) in sizes.items()
        }
        growth = sum(totals.values()) - sum(earlier.values())
        size = min(sum(changed for _, changed in sizes.values()), growth + unseen)
        return FallPart(max(size, 0), folders)


def written(child: Child, before: dict[Child, Usage]) -> int:
    """The bytes that a child has written to any disk since an earlier survey."""
    return max(child.usage.written - before.get(child, Usage()).written, 0)


def room(plan: LaunchPlan) -> Room:
    disk = os.statvfs(plan.state_dir)
    inodes = disk.f_favail * measure.ENTRY_BYTES if disk.f_files else math.inf
    return Room(disk.f_bavail * disk.f_frsize, inodes)


def flush(plan: LaunchPlan) -> None:
    """Wait until all that has been written to the state's disk is on it. Linux only."""
    folder = os.open(plan.state_dir, os.O_RDONLY)
    try:
        ctypes.CDLL(None).syncfs(folder)  # Whoever wrote is told of an error at its own sync.
    finally:
        os.close(folder)


async def size_of(private: list[Path], pids: list[int], enough: int) -> int:
    """The size of a child's home and temporary files, up to `enough`."""
    sizes = await _measure(private, pids, enough=int(enough))
    return enough if sizes is None else sum(size for _, size in sizes.values())


async def _measure_granted(
    child: Child, fall: Fall | Gauge, written: float
) -> measure.Sizes | None:
    access = child.plan.access
    granted = {path: str(real(path)) for path in access.write} if access else {}
    return await _measure(
        [child.plan.home, child.scratch.path],
        child.usage.pids,
        personal=[text for path, text in granted.items() if access and path in access.create],
        common=list(granted.values()),
        written=written,
        since=fall.since,
        inodes=bool(fall.kind),
    )


async def _measure(private: list[Path], pids: list[int], **more: object) -> measure.Sizes | None:
    """Run `measure.measure` in a process of its own. Raises OSError if that fails."""
    done = await trio.run_process(
        [sys.executable, "-I", "-S", measure.__file__],
        stdin=marshal.dumps({"private": list(map(str, private)), "pids": pids, **more}),
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        env={},
    )
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(f"cannot measure {private[0]}: {why or f'status {done.returncode}'}")
    sizes: measure.Sizes | None = marshal.loads(done.stdout)
    return sizes
