"""Sharing the event loop, the buffers and the workers fairly between identities.

Each identity has a `Share`, which is charged for the time that its code runs on the loop. A share
has credit for a few milliseconds, and earns it back at `FREE_RATE`. Ordinary use never runs out.

Work asks for a `turn` before it starts. Without enough credit, it joins its share's queue. The
queues are served one at a time, the share that has used least first (deficit round robin). Between
two turns the loop serves everyone who has credit, and after a long step it does so for as long
again. So a busy identity gets all the time that others leave, and delays them by about one step.

Only `turn` and `pause` wait. Call them where no lock is held, and revalidate afterwards.
"""

import math
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Hashable, Iterable
from time import perf_counter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import trio

from mtlsgw.settings.model import Limits
from mtlsgw.workers import WorkerPool

T = TypeVar("T")

SLICE = 0.005  # Seconds: the most credit that a share has, and what a turn gives it.
FREE_RATE = 0.1  # Of the loop's time. Small calls at the default `limits.rate` need far less.
LEAST_COST = 0.0002  # Seconds that any queued work is expected to take.
BRIEF = 0.0005  # Seconds.
PASSES = 3  # Of the loop, between two turns. A small call needs them to reach its backend.
LONGEST_REST = 1  # Seconds.
# The last part of `total_buffered` is kept for identities that each hold at most a small part.
KEPT_PART, SMALL_PART = 1 / 4, 1 / 64


class Share:
    """One identity's use of the loop, of memory and of the workers."""

    def __init__(self, shares: "Shares") -> None:
        self.all = shares
        self.buffered = 0
        self.credit = SLICE
        self.queue: deque[tuple[float, trio.Event]] = deque()  # With each one's expected cost.
        self._earned_at = perf_counter()
        self._running_since = 0.0  # Zero while none of its code runs.
        self._worker = trio.Lock()

    # The event loop

    @types.coroutine
    def charged(self, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Await `work`, and charge for the time between its waits."""
        outcome = None
        while True:
            self._running_since = perf_counter()
            try:
                trap = work.send(outcome)  # trio resumes a task only by `send`, also to cancel it.
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                self.charge(self._running_since)
                self._running_since, outcome = 0.0, None
            outcome = yield trap

    def charge(self, since: float) -> None:
        """Charge for a step that began at this `perf_counter`, and ends now."""
        seconds = perf_counter() - since
        self.credit -= seconds
        if seconds > 2 * SLICE:
            self.all.rest_until = since + seconds + min(seconds, LONGEST_REST)

    async def turn(self, cost: float = 0) -> None:
        """Wait before new work, behind earlier work. `cost` is the seconds that it may take."""
        if self.queue or not (cost < BRIEF < self.credit or self._may_go_on(cost)):
            await self._wait(cost, self.queue.append)

    async def pause(self, cost: float = 0) -> None:
        """Wait between two steps of work that has begun. It goes before work that has not."""
        if not self._may_go_on(cost):
            await self._wait(cost, self.queue.appendleft)

    async def pace(self, steps: Iterable[object]) -> None:
        """Run a generator to its end, with a `pause` wherever it yields."""
        for _ in steps:
            await self.pause()

    def _may_go_on(self, cost: float) -> bool:
        """While others queue, only brief work goes out of turn. Or many could take a slice each."""
        now = perf_counter()
        self.credit = min(SLICE, self.credit + FREE_RATE * (now - self._earned_at))
        self._earned_at = now
        needed = cost + (now - self._running_since if self._running_since else 0)
        return needed < self.credit and (needed < BRIEF or self.all.is_turn_of(self))

    async def _wait(self, cost: float, join: Callable[[tuple[float, trio.Event]], None]) -> None:
        while True:
            join(place := (cost, trio.Event()))
            self.all.enqueue(self)
            try:
                await place[1].wait()
            finally:
                if not place[1].is_set():
                    self.queue.remove(place)
            if self.credit > 0:
                return
            join = self.queue.appendleft  # Those woken with it have used up the turn.

    def wake(self) -> None:
        """Let as much queued work go on as is expected to fit into one turn."""
        expected = 0.0
        while self.queue and expected < SLICE:
            cost, event = self.queue.popleft()
            expected += max(cost, LEAST_COST)
            event.set()

    # Memory

    def try_reserve(self, size: int) -> bool:
        """Count bytes as buffered, unless that would pass a limit."""
        limits = self.all.limits
        own, total, whole = self.buffered + size, self.all.buffered + size, limits.total_buffered
        kept = whole * KEPT_PART if own > whole * SMALL_PART else 0
        if own > limits.buffered or total > whole - kept:
            return False
        self.buffered, self.all.buffered = own, total
        return True

    def release(self, size: int) -> None:
        self.buffered -= size
        self.all.buffered -= size

    # Work that is too slow for the loop

    async def in_worker(
        self, job: Callable[[], T], seconds: float, on_sent: Callable[[], None] | None = None
    ) -> T:
        """`WorkerPool.run`, with as much memory as `limits.buffered`, and one job at a time."""
        async with self._worker:
            return await self.all.workers.run(job, seconds, self.all.limits.buffered, on_sent)


class Shares:
    """Every share of one event loop, and the order of their turns."""

    def __init__(self) -> None:
        self.limits = Limits()
        self.buffered = 0
        self.workers = WorkerPool()
        self.rest_until = -math.inf  # No turn is given before this.
        self._by_owner: WeakValueDictionary[Hashable, Share] = WeakValueDictionary()
        self._queued: dict[Share, None] = {}  # The longest unserved first.
        self._serving = False
        self._served: Share | None = None

    def of(self, owner: Hashable) -> Share:
        """The share of an identity's name, or of another user of the loop, such as a backend."""
        return self._by_owner.get(owner) or self._by_owner.setdefault(owner, Share(self))

    def is_turn_of(self, share: Share) -> bool:
        return share is self._served or not self._serving

    def enqueue(self, share: Share) -> None:
        self._queued[share] = None
        if not self._serving:
            self._serving = True
            trio.lowlevel.spawn_system_task(self._serve)

    async def _serve(self) -> None:
        while self._queued:
            if (rest := self.rest_until - perf_counter()) > 0:
                self.rest_until = -math.inf
                await trio.sleep(rest)
            share = self._served = max(self._queued, key=lambda each: each.credit)
            given = SLICE - share.credit
            for each in self._queued:
                each.credit = min(SLICE, each.credit + given)
            del self._queued[share]
            share.wake()
            if share.queue:
                self._queued[share] = None
            for _ in range(PASSES):
                await trio.lowlevel.checkpoint()
        self._serving, self._served = False, None


_current: trio.lowlevel.RunVar[Shares | None] = trio.lowlevel.RunVar("shares", None)


def loop_shares() -> Shares:
    """The shares of the event loop that is running."""
    if (shares := _current.get()) is None:
        _current.set(shares := Shares())
    return shares
