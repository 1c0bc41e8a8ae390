"""A queue for one reader, which costs no trip through the scheduler unless it is empty."""

from collections import deque
from typing import Generic, TypeVar

import trio

T = TypeVar("T")

# Past these, `put_or_drop` drops.
MAX_WAITING = 4096
MAX_WAITING_BYTES = 2**20


class Mailbox(Generic[T]):
    """Unlike a trio channel, `get` is no checkpoint when an item is waiting."""

    __slots__ = ("_bytes", "_reader", "items")

    def __init__(self) -> None:
        self.items: deque[T] = deque()
        self._bytes = 0
        self._reader: trio.lowlevel.Task | None = None

    def put(self, item: T) -> None:
        self.items.append(item)
        if self._reader is not None:
            trio.lowlevel.reschedule(self._reader)
            self._reader = None

    def put_or_drop(self, item: T, size: int) -> None:
        """Put an item that may be lost, such as progress, unless the reader is far behind."""
        if not self.items:
            self._bytes = 0
        if len(self.items) < MAX_WAITING and self._bytes < MAX_WAITING_BYTES:
            self._bytes += size
            self.put(item)

    async def get(self) -> T:
        while not self.items:
            self._reader = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        return self.items.popleft()

    async def wait(self) -> None:
        """Wait until there is an item, and leave it there."""
        self.items.appendleft(await self.get())

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._reader = None
        return trio.lowlevel.Abort.SUCCEEDED
