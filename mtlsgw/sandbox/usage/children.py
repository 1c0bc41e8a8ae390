"""The children that are watched, and how any rule measures, pauses and stops them."""

import logging
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import TypeVar

import trio

from mtlsgw.ratelimit import FixedWindow
from mtlsgw.sandbox.disk import Child
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Usage, kill_marked, signal_group, signal_marked, survey

T = TypeVar("T")
log = logging.getLogger(__name__)

KILL_SECONDS = 1  # After this, the killing of many processes goes on in the background.

_errors = FixedWindow(1, 60)


class WatchedChildren(set[Child]):
    """The running children. One survey serves all rules, since it reads every process."""

    def __init__(self) -> None:
        super().__init__()
        self.disk_growth = 0.0  # In all. Deletions do not lower it.
        self.surveyed: dict[Child, Usage] = {}  # Each child's usage at the last survey.
        self.growth_at_survey = 0.0
        self.stopped: dict[Path, str] = {}  # Warnings by home, until a child starts there again.

    async def repeat(self, step: Callable[[], Awaitable[None]], seconds: float) -> None:
        while True:
            await trio.sleep(seconds)
            if self:
                with retried_later():
                    await step()

    async def survey(self) -> None:
        found = await trio.to_thread.run_sync(survey)
        for child in self:
            child.usage = found.get(child.scratch.mark, Usage())
        self.surveyed = {child: child.usage for child in self}
        self.growth_at_survey = self.disk_growth

    async def stop(self, child: Child, why: str) -> None:
        if child in self and child.process:
            child.process.killed_because = f"it was stopped because {why}"
            with retried_later(), trio.move_on_after(KILL_SECONDS):
                mark = child.scratch.mark
                await trio.to_thread.run_sync(kill_marked, mark, abandon_on_cancel=True)
            child.process.child.kill()  # On a system that has no marks.

    def note(self, plan: LaunchPlan, why: str) -> None:
        self.stopped[plan.home] = f"{was_stopped(plan, why)}; its home is {plan.home}"


@asynccontextmanager
async def paused(child: Child) -> AsyncIterator[None]:
    child.pauses += 1
    try:
        await _signal(child, signal.SIGSTOP)
        yield
    finally:
        child.pauses -= 1
        if not child.pauses:
            await _signal(child, signal.SIGCONT)


async def _signal(child: Child, number: int) -> None:
    with retried_later(), trio.CancelScope(shield=True):
        if child.process and child.process.child.returncode is None:
            signal_group(child.process.pid, number)
        await trio.to_thread.run_sync(signal_marked, child.scratch.mark, number)


def was_stopped(plan: LaunchPlan, why: str) -> str:
    whose = f" for {plan.owner}" if plan.owner else ""
    return f"backend {plan.backend}{whose} was stopped because {why}"


def holder_of(plan: LaunchPlan) -> str | Path:
    """Who answers for a child: its identity, or the child itself if it has none."""
    return plan.owner or plan.home


def foremost(amounts: Mapping[T, float]) -> list[T]:
    """Those that have over a quarter of the largest amount, largest first."""
    least = max([0, *amounts.values()]) / 4
    return sorted((each for each in amounts if amounts[each] > least), key=lambda e: -amounts[e])


@contextmanager
def retried_later() -> Iterator[None]:
    """Log an OSError, as when descriptors run out. The next poll or fall tries again."""
    try:
        yield
    except OSError as error:
        if _errors.allow():
            log.warning("cannot see what the children use: %s", error)
