"""Worker processes, for computing that could hold up the event loop for long.

A thread would not do. A library call that holds the GIL stops the loop from any thread, and a
thread can be neither ended nor limited in memory. A worker can, and it runs at a lower priority.

A worker runs the gateway's own code with the gateway's rights, so each side trusts the other's
pickles. Workers start when they are needed, and end when they have been idle for a while.
"""

import copyreg
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any, TypeVar

import trio
from msgspec import Raw

from mtlsgw.protocol.refusals import Refused

T = TypeVar("T")

MOST_WORKERS = 4
IDLE_SECONDS = 60
OWN_MEMORY = 64 * 2**20  # What a worker may take beyond its job's limit: the interpreter's.
NICENESS = 10
START = f"from {__name__} import work; work()"


class WorkerFailed(Exception):
    """The job needed more time or memory than it was allowed, or its worker could not run."""


class WorkerPool:
    """Runs jobs in up to `MOST_WORKERS` processes. Further jobs wait, in order."""

    def __init__(self) -> None:
        self._slots = trio.CapacityLimiter(MOST_WORKERS)
        self._threads = trio.CapacityLimiter(MOST_WORKERS)
        self._idle: dict[_Worker, trio.Event] = {}  # The event is set when it is wanted again.

    async def run(
        self, job: Callable[[], T], seconds: float, memory: int, on_sent: Callable[[], None] | None
    ) -> T:
        """Return `job()`, or raise its Refused, ValueError or RecursionError. Cancelling ends it.

        Raises WorkerFailed if it needs more than `seconds` of CPU time or `memory` bytes. `on_sent`
        is called in a thread once the worker has its copy, so that a large input can be freed.
        """
        async with self._slots:
            worker = self._take()
            try:
                result, error = await trio.to_thread.run_sync(
                    partial(worker.call, (job, seconds, memory), on_sent),
                    limiter=self._threads,
                    abandon_on_cancel=True,
                )
            except BaseException as failure:
                worker.close()
                if isinstance(failure, OSError | EOFError | pickle.UnpicklingError | RuntimeError):
                    raise WorkerFailed(worker.why_ended(failure)) from None
                raise
            wanted = self._idle[worker] = trio.Event()
            trio.lowlevel.spawn_system_task(self._retire, worker, wanted)
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def _take(self) -> "_Worker":
        while self._idle:
            worker, wanted = self._idle.popitem()
            wanted.set()
            if worker.process.poll() is None:
                return worker
            worker.close()
        try:
            return _Worker()
        except OSError as error:
            raise WorkerFailed(f"no worker could be started: {error}") from None

    async def _retire(self, worker: "_Worker", wanted: trio.Event) -> None:
        """End a worker that stays idle, or is idle when the program ends."""
        try:
            with trio.move_on_after(IDLE_SECONDS):
                await wanted.wait()
        finally:
            if not wanted.is_set():
                del self._idle[worker]
                worker.close()


class _Worker:
    def __init__(self) -> None:
        command, pipe = [sys.executable, "-P", "-c", START, __name__], subprocess.PIPE
        # In a group of its own, so that Ctrl-C lets its call finish like any other.
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, process_group=0)

    def call(self, message: object, on_sent: Callable[[], None] | None) -> Any:
        """Blocks. Large values go to and from the pipes with no copy, and without the GIL."""
        assert self.process.stdin and self.process.stdout
        _send(message, self.process.stdin)
        if on_sent:
            on_sent()
        return pickle.load(self.process.stdout)

    def close(self) -> None:
        with suppress(BrokenPipeError), self.process:
            self.process.kill()

    def why_ended(self, failure: Exception) -> str:
        if self.process.returncode == -signal.SIGPROF:
            return "it took too much CPU time"
        if self.process.returncode == -signal.SIGABRT:
            return "it took more memory than limits.buffered"
        return f"its worker failed ({failure}; exit status {self.process.returncode})"


def _send(message: object, pipe: IO[bytes]) -> None:
    pickler = pickle.Pickler(pipe, protocol=5)
    pickler.dispatch_table = copyreg.dispatch_table | {
        Raw: lambda raw: (Raw, (pickle.PickleBuffer(raw),)),
        Refused: lambda r: (partial(Refused, detail=r.detail, data=r.data), (r.reason, r.message)),
    }
    pickler.dump(message)
    pipe.flush()


# In the worker


def _do_next_job() -> None:
    job, seconds, memory = pickle.load(sys.stdin.buffer)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with suppress(ValueError):  # A lower hard limit then holds.
        resource.setrlimit(resource.RLIMIT_DATA, (memory + OWN_MEMORY, hard))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # The signal ends the process, whatever it runs.
    outcome: tuple[object, Exception | None]
    try:
        outcome = job(), None
    except (Refused, ValueError, RecursionError) as error:
        outcome = None, error
    signal.setitimer(signal.ITIMER_PROF, 0)
    _send(outcome, sys.stdout.buffer)


def work() -> None:
    """A worker's main function."""
    os.nice(NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump would hold callers' data.
    try:
        while True:
            _do_next_job()
    except MemoryError:
        os.abort()  # As the libraries that are written in Rust or C++ do.
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):  # The gateway has gone.
        os._exit(0)
