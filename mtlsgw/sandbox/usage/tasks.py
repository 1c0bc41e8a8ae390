"""Rule 3: keeping it possible to start a process or a thread."""

import _thread
import logging
from collections import Counter
from contextlib import suppress
from pathlib import Path

import trio

from mtlsgw.sandbox import resources
from mtlsgw.sandbox.disk import POLL_SECONDS, Child
from mtlsgw.sandbox.usage.children import WatchedChildren, foremost, holder_of

log = logging.getLogger(__name__)

TASK_POLL_SECONDS = 1
TASKS_FOR_A_START = 24  # About what `npx` and its server need.
MANY_TASKS = 64
REAPING_SECONDS = 5  # A killed process counts until process 1 has waited for it.


class TaskWatcher:
    """Stops the children of an identity that has used up the gateway's tasks."""

    def __init__(self, children: WatchedChildren) -> None:
        self.warning: str | None = None
        self._children = children
        self._freeing = trio.Lock()

    async def run(self) -> None:
        await self._children.repeat(self.free, TASK_POLL_SECONDS)

    async def free(self, wanted: int = 1) -> None:
        """Unless so many tasks can be started, stop the children that are the cause, or warn."""
        async with self._freeing:
            if _children_can_start(wanted):
                self.warning = None
                return
            await self._children.survey()
            held: Counter[str | Path] = Counter()
            for child in self._children:
                held[holder_of(child.plan)] += child.usage.tasks
            [(holder, count)] = held.most_common(1) or [("", 0)]
            if count >= MANY_TASKS and count > held.total() / 2:
                own = {c: c.usage.tasks for c in self._children if holder_of(c.plan) == holder}
                for child in foremost(own):
                    self._children.note(child.plan, _too_many_tasks(child))
                    await self._children.stop(child, _too_many_tasks(child))
                with trio.move_on_after(REAPING_SECONDS):
                    while not _children_can_start(TASKS_FOR_A_START):
                        await trio.sleep(POLL_SECONDS)
                return
            warning = "the gateway is at its limit of processes and threads (TasksMax, `ulimit -u`)"
            warning += f"; the children of {holder} have the most, {count}" if count else ""
            if not self.warning:
                log.warning("%s", warning)
            self.warning = warning


def _too_many_tasks(child: Child) -> str:
    return f"its {child.usage.tasks} processes and threads left none for others"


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
