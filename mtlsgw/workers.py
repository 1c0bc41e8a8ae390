"""Worker processes, for computing that could hold up the event loop for long.

A thread would not do. A library call that holds the GIL stops the loop from any thread, and a
thread can be neither ended nor limited in memory. A worker can, and it runs at a lower priority.

A short job does not wait for long ones. If no ordinary slot is free, a job first runs in a slot
with small limits, and queues only if it passes those. Jobs have no effects, so they can run again.

A worker runs the gateway's own code with the gateway's rights, so each side trusts the other's
pickles. Workers start when they are needed, and end when they have been idle for a while.
"""

import copyreg
import hashlib
import logging
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import trio
from msgspec import Raw

import pki
from mtlsgw.protocol.refusals import Refused
from mtlsgw.ratelimit import FixedWindow

T = TypeVar("T")
log = logging.getLogger(__name__)

ORDINARY_SLOTS, SHORT_SLOTS = 4, 2
SHORT_SECONDS, SHORT_MEMORY = 0.5, 64 * 2**20
IDLE_SECONDS = 60
RETRY_SECONDS = 0.2
OWN_MEMORY = 64 * 2**20  # What a worker may take beyond its job's limit: the interpreter's.
NICENESS = 10
START = f"from {__name__} import work; work()"
# All that a worker gets of the environment, which may hold secrets.
INHERITED = {"LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONWARNINGS"}
INHERITED |= {"COVERAGE_PROCESS_CONFIG"}

_failures = FixedWindow(10, 60)


class JobTooCostly(Exception):
    """The job needed more CPU time or memory than it was allowed."""


class WorkerFailed(Exception):
    """No worker could run the job, through no fault of the job. A caller may read the text."""


class Job(NamedTuple):
    """A function that has no effects, and its limits."""

    function: Callable[[], Any]
    seconds: float  # Of CPU time.
    memory: int


class _Lane:
    """A number of slots, of which each owner has one at a time. Others wait, in order."""

    def __init__(self, slots: int) -> None:
        self._slots = trio.CapacityLimiter(slots)
        self._owners: WeakValueDictionary[Hashable, trio.Lock] = WeakValueDictionary()
        self._wanted = 0  # By jobs that run or wait, and are their owner's first.

    def is_free_for(self, owner: Hashable) -> bool:
        lock = self._owners.get(owner)
        return self._wanted < self._slots.total_tokens and not (lock and lock.locked())

    @asynccontextmanager
    async def slot(self, owner: Hashable) -> AsyncIterator[None]:
        """If `is_free_for`, the slot is taken before any other task runs."""
        lock = self._owners.setdefault(owner, trio.Lock())
        try:
            lock.acquire_nowait()
        except trio.WouldBlock:
            await lock.acquire()
        self._wanted += 1
        try:
            async with self._slots:
                yield
        finally:
            self._wanted -= 1
            lock.release()


class WorkerPool:
    """Runs jobs, each in a process that has a slot to itself."""

    def __init__(self) -> None:
        self._ordinary, self._short = _Lane(ORDINARY_SLOTS), _Lane(SHORT_SLOTS)
        self._threads = trio.CapacityLimiter(ORDINARY_SLOTS + SHORT_SLOTS)
        self._idle: dict[_Worker, trio.Event] = {}  # The event is set when it is wanted again.
        _running_code()

    async def run(self, owner: Hashable, job: Job, on_done: Callable[[], None] | None) -> Any:
        """Return the job's result, or raise its Refused, ValueError or RecursionError.

        Also raises JobTooCostly or WorkerFailed. Cancelling ends the job. `on_done` is called in a
        thread just before the result is received, so that a large input can be freed.
        """
        if not self._ordinary.is_free_for(owner):
            seconds, memory = min(job.seconds, SHORT_SECONDS), min(job.memory, SHORT_MEMORY)
            with suppress(JobTooCostly):
                async with self._short.slot(owner):
                    return await self._run_or_retry(Job(job.function, seconds, memory), on_done)
        async with self._ordinary.slot(owner):
            return await self._run_or_retry(job, on_done)

    async def _run_or_retry(self, job: Job, on_done: Callable[[], None] | None) -> Any:
        is_freed = False

        def free_input() -> None:
            nonlocal is_freed
            if on_done:
                is_freed = True
                on_done()

        for is_last in (False, True):
            try:
                return await self._run_once(job, free_input)
            except WorkerFailed as failure:
                if _failures.allow():
                    log.warning("%s", failure)
                if is_last or is_freed:
                    raise
            await trio.sleep(RETRY_SECONDS)

    async def _run_once(self, job: Job, on_done: Callable[[], None]) -> Any:
        worker = self._take()
        try:
            result, error = await trio.to_thread.run_sync(
                worker.call, job, on_done, limiter=self._threads, abandon_on_cancel=True
            )
        except BaseException as failure:
            worker.close()
            if isinstance(failure, RuntimeError):  # No thread could be started.
                raise WorkerFailed(f"no worker could be used ({failure})") from None
            raise
        wanted = self._idle[worker] = trio.Event()
        trio.lowlevel.spawn_system_task(self._retire, worker, wanted)
        if error:
            raise error
        return result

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
            raise WorkerFailed(f"no worker could be started ({error.strerror})") from None

    async def _retire(self, worker: "_Worker", wanted: trio.Event) -> None:
        """End a worker that stays idle, or is idle when the program ends."""
        try:
            with trio.move_on_after(IDLE_SECONDS):
                await wanted.wait()
        finally:
            if not wanted.is_set():
                del self._idle[worker]
                worker.close()


def own_environment() -> dict[str, str]:
    """The environment for another process that runs the gateway's own code."""
    env = {name: os.environ[name] for name in os.environ.keys() & INHERITED}
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


class _Worker:
    def __init__(self) -> None:
        command, pipe = [sys.executable, "-P", "-c", START, __name__], subprocess.PIPE
        env = own_environment()
        # In a group of its own, so that Ctrl-C lets its call finish like any other.
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, process_group=0)
        self._modules = 0  # How many it had imported when its code was last checked.

    def call(self, job: Job, on_done: Callable[[], None]) -> Any:
        """Blocks. Large values go to and from the pipes with no copy, and without the GIL."""
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout
        if not self._modules:
            _require_same_code()
        is_done = False  # Once it is, the job's input may be gone.
        try:
            _send((job.seconds, job.memory), stdin)
            _send(job.function, stdin)
            if (modules := pickle.load(stdout)) != self._modules:
                _require_same_code()
            self._modules, is_done = modules, True
            on_done()
            return pickle.load(stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.process.kill()
            status = self.process.wait()
        if status == -signal.SIGPROF:
            raise JobTooCostly(f"it took more than {job.seconds:g} s of CPU time")
        if status == -signal.SIGABRT and not is_done:
            raise JobTooCostly("it took more memory than limits.buffered")
        _require_same_code()
        how = f"was ended by signal {-status}" if status < 0 else f"exited with code {status}"
        raise WorkerFailed(f"a worker process {how}")

    def close(self) -> None:
        with suppress(BrokenPipeError), self.process:
            self.process.kill()


def _send(message: object, pipe: IO[bytes]) -> None:
    pickler = pickle.Pickler(pipe, protocol=5)
    pickler.dispatch_table = copyreg.dispatch_table | {
        Raw: lambda raw: (Raw, (pickle.PickleBuffer(raw),)),
        Refused: lambda r: (partial(Refused, detail=r.detail, data=r.data), (r.reason, r.message)),
    }
    pickler.dump(message)
    pipe.flush()


def _require_same_code() -> None:
    """A worker imports what is on the disk now. Another version could misread a job."""
    if _installed_code() != _running_code():
        raise WorkerFailed("mtlsgw's files have changed since it started; it needs a restart")


def _installed_code() -> bytes:
    digest = hashlib.sha256()
    for package in (Path(__file__).parent, Path(pki.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            with suppress(FileNotFoundError, PermissionError):
                digest.update(path.read_bytes())
    return digest.digest()


_running_code = cache(_installed_code)


# In the worker


def _do_next_job() -> None:
    seconds, memory = pickle.load(sys.stdin.buffer)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with suppress(ValueError):  # A lower hard limit then holds.
        resource.setrlimit(resource.RLIMIT_DATA, (memory + OWN_MEMORY, hard))
    function = pickle.load(sys.stdin.buffer)
    signal.setitimer(signal.ITIMER_PROF, seconds)  # The signal ends the process, whatever it runs.
    outcome: tuple[object, Exception | None]
    try:
        outcome = function(), None
    except (Refused, ValueError, RecursionError) as error:
        outcome = None, error
    signal.setitimer(signal.ITIMER_PROF, 0)
    _send(len(sys.modules), sys.stdout.buffer)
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
