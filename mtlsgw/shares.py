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
from mtlsgw.workers import Job, WorkerPool

T = TypeVar("T")

SLICE = 0.005  # Seconds: the most credit that a share has, and what a turn gives it.
FREE_RATE = 0.1  # Of the loop's time. Small calls at the default `limits.rate` need far less.
LEAST_COST = 0.0002  # Seconds that any queued work is expected to take.
BRIEF = 0.0005  # Seconds.
PASSES = 3  # Of the loop, between two turns. A small call needs them to reach its backend.
# While several shares are in use, turns are also GAP apart, so that a quick backend can answer.
GAP, CONTENDED_SECONDS = 0.001, 1
AT_ONCE = 2  # Turns that may be given together: for an identity's connections and its requests.
LONG_STEP, LONGEST_REST = 2 * SLICE, 1  # Seconds.
# The last quarter of `total_buffered` is kept for identities that each hold at most a 64th.
KEPT_PART, SMALL_PART = 4, 64


class Share:
    """One identity's use of the loop, of memory and of the workers."""

    def __init__(self, shares: "Shares") -> None:
        self.all = shares
        self.buffered = 0
        self.credit = SLICE
        self.queue: deque[tuple[float, trio.Event]] = deque()  # With each one's expected cost.
        self._earned_at = perf_counter()
        self._running_since = 0.0  # When the step that now runs began. Zero between steps.

    # The event loop

    @types.coroutine
    def charged(self, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
        """Await `work`, and charge for the time between its waits."""
        if self.all.latest is not self:
            self.all.note_change_to(self)
        send, outcome = work.send, None  # trio resumes a task only by `send`, also to cancel it.
        while True:
            began = self._running_since = perf_counter()
            try:
                trap = send(outcome)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            finally:
                self._running_since, outcome = 0.0, None
                self.charge(perf_counter() - began)
            outcome = yield trap

    def charge(self, seconds: float) -> None:
        """Charge for a step that has just ended."""
        self.credit -= seconds
        if seconds > LONG_STEP:
            self.all.rest_until = perf_counter() + min(seconds, LONGEST_REST)

    def mark(self) -> float:
        """Identifies the step that now runs, for `may_skip_turn`."""
        return self._running_since

    def may_skip_turn(self, mark: float) -> bool:
        """Whether brief work may start at once, and this task has not waited since `mark`."""
        return self._running_since == mark and self.credit > 0 and not self.queue

    async def turn(self, cost: float = 0) -> None:
        """Wait before new work, behind earlier work. `cost` is the seconds that it may take."""
        if self.queue or not self._may_go_on(cost):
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
        if needed < self.credit:
            return needed < BRIEF or self.all.is_turn_of(self)
        return needed < BRIEF and self.all.give_turn_now(self)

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
        everyone, limits = self.all, self.all.limits
        own, free = self.buffered + size, limits.total_buffered - everyone.buffered - size
        if own * SMALL_PART > limits.total_buffered:
            free -= limits.total_buffered // KEPT_PART
        if own > limits.buffered or free < 0:
            return False
        self.buffered = own
        everyone.buffered += size
        return True

    def release(self, size: int) -> None:
        self.buffered -= size
        self.all.buffered -= size

    # Work that is too slow for the loop

    async def in_worker(
        self, job: Callable[[], T], seconds: float, on_done: Callable[[], None] | None = None
    ) -> T:
        """`WorkerPool.run`, with as much memory as `limits.buffered`."""
        limited = Job(job, seconds, self.all.limits.buffered)
        result: T = await self.all.workers.run(self, limited, on_done)
        return result


class Shares:
    """Every share of one event loop, and the order of their turns."""

    def __init__(self) -> None:
        self.limits = Limits()
        self.buffered = 0
        self.workers = WorkerPool()
        self.latest: Share | None = None  # The last to begin any work.
        self._contended_until = -math.inf  # Until then, several shares count as being in use.
        self.rest_until = -math.inf  # No turn is given before this.
        self._by_owner: WeakValueDictionary[Hashable, Share] = WeakValueDictionary()
        self._queued: dict[Share, None] = {}  # The longest unserved first.
        self._serving = False
        self._served: Share | None = None
        self._just_given: set[Share] = set()  # Had a turn within the last `PASSES`.

    def of(self, owner: Hashable) -> Share:
        """The share of an identity's name, or of another user of the loop, such as a backend."""
        return self._by_owner.get(owner) or self._by_owner.setdefault(owner, Share(self))

    def note_change_to(self, share: Share) -> None:
        if self.latest:
            self._contended_until = perf_counter() + CONTENDED_SECONDS
        self.latest = share

    def is_turn_of(self, share: Share) -> bool:
        return share is self._served or not (self._queued or self._served)

    def give_turn_now(self, share: Share) -> bool:
        """Spare a share the cost of queueing, if nobody waits and it has not just had a turn."""
        recent = self._just_given
        if self._queued or share in recent or len(recent) >= AT_ONCE:
            return False
        if perf_counter() < self.rest_until:
            return False
        recent.add(share)
        share.credit = SLICE
        self._start_serving()
        return True

    def enqueue(self, share: Share) -> None:
        self._queued[share] = None
        self._start_serving()

    def _start_serving(self) -> None:
        if not self._serving:
            self._serving = True
            trio.lowlevel.spawn_system_task(self._serve)

    async def _serve(self) -> None:
        while self._queued or self._just_given:
            if (rest := self.rest_until - perf_counter()) > 0:
                await trio.sleep(rest)
            if self._queued:
                self._give_turn()
            for _ in range(PASSES):
                await trio.lowlevel.cancel_shielded_checkpoint()
            if self._queued and perf_counter() < self._contended_until:
                await trio.sleep(GAP)
            self._served = None
            self._just_given.clear()
        self._serving = False

    def _give_turn(self) -> None:
        share = self._served = max(self._queued, key=lambda each: each.credit)
        given = SLICE - share.credit
        for each in self._queued:
            each.credit = min(SLICE, each.credit + given)
        del self._queued[share]
        self._just_given.add(share)
        share.wake()
        if share.queue:
            self._queued[share] = None


_current: trio.lowlevel.RunVar[Shares | None] = trio.lowlevel.RunVar("shares", None)


def loop_shares() -> Shares:
    """The shares of the event loop that is running."""
    if (shares := _current.get()) is None:
        _current.set(shares := Shares())
    return shares
