"""Two tools for trio tasks that cost less per request than the standard ones."""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

import outcome
import trio

log = logging.getLogger(__name__)

PooledCall = tuple[Callable[..., Awaitable[None]], tuple[Any, ...]]
MOST_IDLE = 128


class ChangeNotifier:
    """Lets tasks wait until a condition holds. It allocates nothing while no task waits."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: trio.Event | None = None

    def notify(self) -> None:
        """Make each waiting task test its condition again."""
        if self._event is not None:
            self._event.set()
            self._event = None

    async def until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Wait until `condition()` is true. Return False if `seconds` pass first."""
        with trio.move_on_after(seconds):
            while not condition():
                if self._event is None:
                    self._event = trio.Event()
                await self._event.wait()
        return bool(condition())


class TaskPool:
    """Runs async functions in tasks that are reused, as waking a task is cheaper than starting one.

    Calls never queue: if no task is idle, a new one starts. An exception is logged, and affects
    no other call.
    """

    def __init__(self, tasks: trio.Nursery) -> None:
        self._tasks = tasks
        self._idle: list[trio.lowlevel.Task] = []
        self._most_idle = MOST_IDLE

    def start(self, function: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        if self._idle:
            trio.lowlevel.reschedule(self._idle.pop(), outcome.Value((function, arguments)))
        else:
            self._tasks.start_soon(self._work, [(function, arguments)])

    def retire(self) -> None:
        """End the idle tasks now, and each busy task when its call returns."""
        self._most_idle = 0
        while self._idle:
            trio.lowlevel.reschedule(self._idle.pop(), outcome.Value(None))

    async def _work(self, first: list[PooledCall]) -> None:
        task = trio.lowlevel.current_task()

        def cancelled(_: object) -> trio.lowlevel.Abort:
            self._idle.remove(task)
            return trio.lowlevel.Abort.SUCCEEDED

        # trio keeps a task's arguments until it ends. Emptying the list frees the first request.
        call: PooledCall | None = first.pop()
        while call is not None:
            try:
                await call[0](*call[1])
            except Exception:
                log.exception("a transport task failed")
            call = None
            if len(self._idle) < self._most_idle:
                self._idle.append(task)
                call = await trio.lowlevel.wait_task_rescheduled(cancelled)
