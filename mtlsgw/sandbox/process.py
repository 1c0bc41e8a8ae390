"""Spawning a child, and ending it with all that it started, also if the gateway is killed.

A child first runs confine.py, which reads a `SpawnSpec`, confines itself and becomes the backend.
It is ended by closing its input, then by SIGTERM and SIGKILL to its process group. If it has a PID
namespace, the gateway is the parent of that namespace's init too, and killing it ends them all.
"""

import fcntl
import marshal
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import trio

from pki.errors import UserError

CONFINE = str(Path(__file__).with_name("confine.py"))
GRACE_SECONDS = 2.0  # After the end of input, and again after SIGTERM.
POLL_SECONDS = 0.02
NAMESPACE_SECONDS = 30  # For making a child's namespaces, which nothing may interrupt.

# Linux has not enforced this limit since 2.4, yet hands it down through fork, exec and setsid.
# A child gets a value of its own there, which finds descendants that have left its group.
RLIMIT_LOCKS = 10
SWEEPS = 20  # A process may fork between being found and being signalled.
SIGNALS_AT_ONCE, SIGNAL_PAUSE_SECONDS = 32, 0.002  # Each signal wakes a process.
EXIT_MILLISECONDS = 5  # How long a killed process gets to end, before the next is killed.

_live_marks: set[int] = set()


@contextmanager
def kill_group_on_exit(group: int) -> Iterator[None]:
    """Kill a process group when this block is left, or when this process dies, however it does."""
    with ExitStack() as stack:
        ends = os.pipe()
        for end in ends:
            stack.callback(os.close, end)
        if sys.platform == "linux":
            # When either end closes, the kernel signals the other's owner. No process takes part,
            # so none can be killed along with the gateway.
            for end in ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, -group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        else:
            watch(group, ends[0])
        yield


def watch(group: int, read_end: int) -> None:
    """Leave a shell behind that kills the group once nobody can write to the pipe."""
    script = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- "-$0") >/dev/null 2>&1 &'
    command = ["/bin/sh", "-c", script, str(group)]
    subprocess.run(command, stdin=read_end, env={}, start_new_session=True, check=True)


def signal_group(group: int, number: int) -> bool:
    """Signal a process group. Returns False if it is empty."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def kill_marked(mark: int) -> None:
    """Kill all of a child's processes.

    All are paused first, so that none forks meanwhile. They then end one at a time, since thousands
    that end at once would keep the gateway from the CPU.
    """
    for pid in sorted(signal_marked(mark, signal.SIGSTOP)):
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            with open(os.pidfd_open(pid), "rb", buffering=0) as process:
                ended = select.poll()
                ended.register(process)
                ended.poll(EXIT_MILLISECONDS)
    signal_marked(mark, signal.SIGKILL)


def kill_all_children() -> None:
    """For a gateway that exits without ending its children one by one."""
    for mark in _live_marks:
        with suppress(OSError):
            signal_marked(mark, signal.SIGSTOP)
            signal_marked(mark, signal.SIGKILL)


def signal_marked(mark: int, number: int) -> set[int]:
    """Signal each of a child's processes once, and return their ids."""
    signalled: set[int] = set()
    for _ in range(SWEEPS):
        before = len(signalled)
        for pid in (pid for pid, its in _marked() if its == mark and pid not in signalled):
            with suppress(OSError):
                os.kill(pid, number)
            signalled.add(pid)
            if len(signalled) % SIGNALS_AT_ONCE == 0:
                time.sleep(SIGNAL_PAUSE_SECONDS)
        if len(signalled) == before:
            break
    return signalled


def _marked() -> Iterator[tuple[int, int]]:
    """Each process that may be a child's, with its mark."""
    if sys.platform == "linux":
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):
                yield pid, resource.prlimit(pid, RLIMIT_LOCKS)[1]


@dataclass
class Usage:
    """What a child's processes have used, with the ended ones that they have waited for."""

    pids: list[int] = field(default_factory=list)
    tasks: int = 0  # Processes and threads.
    cpu: int = 0  # Clock ticks.
    written: int = 0  # Bytes, to any disk. Some file systems, such as tmpfs, count none.
    output: int = 0  # Bytes, to any file, pipe or socket.


def survey() -> dict[int, Usage]:
    """The usage of each child of this process, by mark. See proc(5) for the fields."""
    found: dict[int, Usage] = defaultdict(Usage)
    for pid, mark in _marked():
        if mark in _live_marks:
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                usage = found[mark]
                usage.pids.append(pid)
                usage.cpu += sum(map(int, fields[11:15]))
                usage.tasks += int(fields[17])
                counters = Path(f"/proc/{pid}/io").read_bytes().split()
                usage.written += int(counters[counters.index(b"write_bytes:") + 1])
                usage.output += int(counters[counters.index(b"wchar:") + 1])
    return found


class NetworkStep(NamedTuple):
    """Gives a child a network namespace, in which `script` calls `run(channel, **arguments)`.

    The script may import only the standard library, and must not wait for the gateway.
    """

    script: str | None  # None: only a loopback interface.
    arguments: Mapping[str, object]
    channel: int  # A socket to the gateway, for passing descriptors.


class Root(NamedTuple):
    """A root folder for a child. `root.Layout` makes it."""

    folders: list[str]  # Each after its parent.
    files: list[str]  # Empty ones, for binds to cover.
    links: dict[str, str]
    # Source, target, the source's device and inode, and whether the child may write it.
    binds: list[tuple[str, str, tuple[int, int], bool]]
    rules: dict[str, int]  # Landlock's rights on paths that exist only in this root.
    init: str | None  # Process 1 of a PID namespace. None: the child has the host's.


@dataclass(frozen=True, kw_only=True)
class SpawnSpec:
    """What confine.py is to do."""

    command: Sequence[str]  # Empty: only run `setup`.
    env: Mapping[str, str] = field(repr=False)
    cwd: str
    mark: int
    # A script, and arguments for its function `run`, which is called first, inside the sandbox.
    setup: tuple[str, Mapping[str, object]] | None = None
    ruleset: int | None = None
    filter: bytes = b""
    cgroup: str | None = None  # The folder of a cgroup to join.
    limits: Mapping[int, int] = field(default_factory=dict)  # For setrlimit, soft and hard.
    user_namespace: bool = False  # Any other namespace implies it.
    network: NetworkStep | None = None
    root: Root | None = None
    lifeline: int | None = None  # For a PID namespace: a socket that its init reads until it ends.

    def descriptors(self) -> list[int]:
        """Those that the child must inherit."""
        channel = self.network.channel if self.network and self.network.script else None
        return [each for each in (self.ruleset, channel, self.lifeline) if each is not None]

    def encode(self) -> bytes:
        env = {os.fsencode(name): os.fsencode(value) for name, value in self.env.items()}
        plain = {"env": env, "network": self.network and tuple(self.network)}
        root = self.root and self.root._asdict()
        return marshal.dumps(
            {**vars(self), **plain, "root": root, "mark": (RLIMIT_LOCKS, self.mark)}
        )


class Adopted:
    """A process that confine.py has started as a child of ours. It acts like a `trio.Process`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None
        self._waiting = trio.Lock()

    @property
    def returncode(self) -> int | None:
        if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def kill(self) -> None:
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    async def wait(self) -> int:
        async with self._waiting:
            while (status := self.returncode) is None:
                try:
                    with open(os.pidfd_open(self.pid), "rb", buffering=0) as ended:
                        await trio.lowlevel.wait_readable(ended)
                except OSError:  # No descriptor is free.
                    await trio.sleep(POLL_SECONDS)
            return status


@dataclass(kw_only=True, eq=False)
class Process:
    """`stdin`, `stdout` and `stderr` are the gateway's ends of the pipes, and do not block."""

    stdin: int
    stdout: int
    stderr: int
    pid: int
    child: trio.Process | Adopted
    killed_because: str | None = None  # Set by whoever kills it, for whoever sees it end.
    replaced_path: str | None = None  # A path of its sandbox that now leads to another file.

    async def wait(self) -> int:
        return await self.child.wait()


@asynccontextmanager
async def spawn(spec: SpawnSpec) -> AsyncIterator[Process]:
    """Raises UserError or OSError if the program does not come to run."""
    async with AsyncExitStack() as stack:
        _live_marks.add(spec.mark)
        stack.callback(_live_marks.discard, spec.mark)
        input_end = stack.enter_context(ExitStack())
        channel, far_end = trio.socket.socketpair()
        stack.enter_context(channel)
        with far_end, ExitStack() as theirs:
            lifeline = None
            if spec.root and spec.root.init:
                lifeline, init_end = socket.socketpair()
                stack.enter_context(lifeline)
                spec = replace(spec, lifeline=theirs.enter_context(init_end).fileno())
            child_in, stdin = _pipe(theirs, input_end)
            stdout, child_out = _pipe(stack, theirs)
            stderr, child_err = _pipe(stack, theirs)
            starter = await trio.lowlevel.open_process(
                [sys.executable, "-I", "-S", CONFINE, str(far_end.fileno())],
                stdin=child_in,
                stdout=child_out,
                stderr=child_err,
                pass_fds=[far_end.fileno(), *spec.descriptors()],
                env={},
                start_new_session=True,
            )
        child: trio.Process | Adopted = starter
        started: list[Adopted] = []  # The init and the backend.
        stream = trio.SocketStream(channel)
        if lifeline:
            stack.push_async_callback(_kill_namespace, starter, started, spec.mark)
            with trio.move_on_after(NAMESPACE_SECONDS, shield=True):
                await _send_spec(stream, spec)
                await starter.wait()
            started += map(Adopted, started_by(lifeline))
            if starter.returncode is not None:
                await _await_exec(stream)
            if len(started) < 2:
                raise UserError("its namespaces were not made: the attempt hung, or was killed")
            child = started[1]
        else:
            stack.push_async_callback(_kill, starter, spec.mark)
            # Before the child has its spec, so that a backend can never outlive the gateway.
            stack.enter_context(kill_group_on_exit(starter.pid))
            await _send_spec(stream, spec)
            await _await_exec(stream)
        for end in (stdin, stdout, stderr):
            os.set_blocking(end, False)
        stack.push_async_callback(_stop_gracefully, child, input_end)
        yield Process(stdin=stdin, stdout=stdout, stderr=stderr, pid=child.pid, child=child)


def _pipe(reader: ExitStack | AsyncExitStack, writer: ExitStack) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    reader.callback(_close, read_end)
    writer.callback(_close, write_end)
    return read_end, write_end


def _close(descriptor: int) -> None:
    trio.lowlevel.notify_closing(descriptor)
    os.close(descriptor)


async def _send_spec(channel: trio.SocketStream, spec: SpawnSpec) -> None:
    with _while_starting():
        await channel.send_all(spec.encode())
        await channel.send_eof()


async def _await_exec(channel: trio.SocketStream) -> None:
    async with channel:
        with _while_starting():
            if error := await channel.receive_some():
                raise UserError(error.decode(errors="replace"))


@contextmanager
def _while_starting() -> Iterator[None]:
    try:
        yield
    except trio.BrokenResourceError:
        raise UserError(f"{sys.executable} ended before it could start the backend") from None


def started_by(lifeline: socket.socket) -> list[int]:
    """The processes that confine.py has started, of which we are the parent."""
    try:
        return list(map(int, lifeline.recv(64, socket.MSG_DONTWAIT).split()))
    except BlockingIOError:
        return []


async def _stop_gracefully(child: trio.Process | Adopted, input_end: ExitStack) -> None:
    input_end.close()
    with trio.move_on_after(GRACE_SECONDS, shield=True):
        await child.wait()
    signal_group(child.pid, signal.SIGTERM)
    with trio.move_on_after(GRACE_SECONDS, shield=True):
        await child.wait()
        while signal_group(child.pid, 0):
            await trio.sleep(POLL_SECONDS)


async def _kill(child: trio.Process, mark: int) -> None:
    """Kill the descendants that have left the process group, which is itself already killed."""
    with suppress(OSError):
        child.kill()
    with trio.move_on_after(5 * GRACE_SECONDS, shield=True):
        await trio.to_thread.run_sync(kill_marked, mark)
        await child.wait()


async def _kill_namespace(starter: trio.Process, started: list[Adopted], mark: int) -> None:
    """Kill a namespace's init, and with it all the rest. It can end only after the backend.

    The kernel would end the rest all at once, so `kill_marked` goes first.
    """
    with suppress(OSError, RuntimeError), trio.CancelScope(shield=True):  # No thread may be free.
        await trio.to_thread.run_sync(kill_marked, mark)
    everyone: list[trio.Process | Adopted] = [starter, *started]
    for each in everyone:
        each.kill()
    with trio.move_on_after(5 * GRACE_SECONDS, shield=True):
        for each in reversed(everyone):
            await each.wait()
