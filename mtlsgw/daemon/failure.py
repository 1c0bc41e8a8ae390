"""Keeping the daemon at work when no thread can be started, and ending it when it cannot go on.

Each uses one private name of trio's, and has a test that fails if trio changes it.
"""

import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any, NoReturn

import outcome
import trio
from trio._core import _thread_cache

from mtlsgw.protocol.refusals import Refused
from mtlsgw.sandbox.process import kill_all_children
from pki.errors import UserError

log = logging.getLogger(__name__)

SPARE_THREADS = 8
RETRY_SECONDS = 1  # Python 3.11 leaks some memory for each thread that fails to start.
UNWIND_SECONDS = 1

Work = Callable[[], Any]
Deliver = Callable[[outcome.Outcome[Any]], object]


def keep_spare_threads() -> None:
    """Make work for a thread wait for a spare one, and not fail, when none can be started.

    trio starts threads on demand and ends idle ones. The children share the daemon's task limit, so
    one of them could otherwise stop the store, the audit log's sync and all that would stop it.
    """
    jobs: SimpleQueue[tuple[Work, Deliver]] = SimpleQueue()
    start_on_demand, retry_at = _thread_cache.THREAD_CACHE.start_thread_soon, 0.0

    def start_soon(fn: Work, deliver: Deliver, name: str | None = None) -> None:
        nonlocal retry_at
        if time.monotonic() >= retry_at:
            try:
                return start_on_demand(fn, deliver, name)
            except RuntimeError:
                retry_at = time.monotonic() + RETRY_SECONDS
        jobs.put((fn, deliver))

    def run_one(work: Work, deliver: Deliver) -> None:
        deliver(outcome.capture(work))

    def run_all() -> None:
        while True:
            run_one(*jobs.get())  # A call of its own, so that an idle thread holds no data.

    try:
        for _ in range(SPARE_THREADS):
            threading.Thread(target=run_all, name="spare", daemon=True).start()
    except RuntimeError:
        raise UserError("cannot start a thread; raise TasksMax or `ulimit -u`") from None
    _thread_cache.THREAD_CACHE = SimpleNamespace(start_thread_soon=start_soon)  # type: ignore[assignment]


async def exit_on_failure(serve: Callable[[Path], Awaitable[None]], config: Path) -> None:
    """Run the daemon. If one of its tasks fails, log why, end the children and exit with status 1.

    A failure cancels the other tasks, and trio reports it only when they have all ended. That can
    take long, with the listeners closed: a call that runs at most once is shielded, and a thread
    cannot be cancelled. So a failure that still waits after a moment ends the process from here.
    """
    main = trio.lowlevel.current_task()

    async def watch() -> None:
        earlier: list[Exception] = []
        while True:
            await trio.sleep(UNWIND_SECONDS)
            pending = list(_pending_errors(main, depth=2))
            for error in pending:
                if error in earlier:
                    _exit(error)
            earlier = pending

    trio.lowlevel.spawn_system_task(watch)
    try:
        await serve(config)
    except (UserError, OSError, Refused):
        raise  # It could not start. The command says why.
    except Exception as error:
        _exit(error)


def _pending_errors(task: trio.lowlevel.Task, depth: int) -> Iterator[Exception]:
    """The errors that wait in a task's nurseries, and in those of its tasks down to `depth`.

    Below the daemon's background tasks are connections and sessions, which handle their own errors.
    """
    for nursery in task.child_nurseries if depth else ():
        yield from (each for each in nursery._pending_excs if isinstance(each, Exception))
        for child in nursery.child_tasks:
            yield from _pending_errors(child, depth - 1)


def _exit(error: Exception) -> NoReturn:
    """Exit at once. The audit log and the store are made to survive that."""
    cause = error
    while isinstance(cause, ExceptionGroup):
        cause = cause.exceptions[0]
    try:
        log.critical("the gateway cannot go on, and exits: %r", cause, exc_info=error)
        kill_all_children()
    finally:
        os._exit(1)
