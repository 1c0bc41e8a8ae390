"""A backend that is a child process, with one JSON-RPC message a line on its stdin and stdout."""

import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from mtlsgw.backends.connection import BackendConnection, Receiver
from mtlsgw.backends.mailbox import Mailbox
from mtlsgw.identity.caller import Caller
from mtlsgw.sandbox.launch import Launcher
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Process
from mtlsgw.settings.model import Config
from mtlsgw.shares import Share, loop_shares

READ_SIZE = 2**16
LONGEST_STDERR_LINE = 2**16
EDGE = 128  # How much of each end of an oversized line is kept.
LINES_PER_TURN = 256
LONGEST_JOINED_ON_LOOP = 2**23
FLOOD_DEBT = -0.01  # Seconds. With less credit than this, reading waits for a turn.
LONG_WAIT_SECONDS = 0.1  # For a child to read. The wall clock also counts a machine's sleep.
LAST_OUTPUT_SECONDS = 0.2  # For the exit code and the rest of the output, once the child is ending.


class StdioConnection(BackendConnection):
    """Launches the backend in its sandbox, and pumps its pipes."""

    def __init__(
        self, launcher: Launcher, config: Config, backend: str, caller: Caller | None
    ) -> None:
        self._launcher, self._config = launcher, config
        self._backend, self._caller = backend, caller
        self.share = loop_shares().of(caller.name if caller else ("backend", backend))
        self._plan: LaunchPlan | None = None
        self._outgoing: Mailbox[bytes] = Mailbox()
        self._overwrites: dict[int, bytes] = {}  # By offset.
        self._waited = 0.0  # Seconds, since the queue was last empty or looked at.

    async def prepare(self) -> None:
        self._plan = await self._launcher.plan(self._config, self._backend, self._caller)
        self.secrets = self._plan.secrets

    async def is_current(self, config: Config) -> bool:
        return await self._launcher.plan(config, self._backend, self._caller) == self._plan

    @asynccontextmanager
    async def open(self, receiver: Receiver) -> AsyncIterator[None]:
        assert self._plan is not None
        async with self._launcher.launch(self._plan) as process, trio.open_nursery() as tasks:
            self.address = f"pid {process.pid}"
            tasks.start_soon(self._pump, process, receiver)
            yield
            tasks.cancel_scope.cancel()

    def send(self, message: bytes) -> None:
        self._outgoing.put(message)
        self.queued += len(message) + 1

    def overwrite(self, offset: int, data: bytes) -> None:
        self._overwrites[offset] = data

    async def _pump(self, process: Process, receiver: Receiver) -> None:
        """Move lines until the process ends, or closes its input or output."""
        ending = trio.Event()

        async def until_ending(work: Callable[[], Awaitable[object]]) -> None:
            await work()
            ending.set()

        def long_diagnostic(_: bytes) -> None:
            receiver.on_diagnostic(b"(a very long line)")  # Its ends could hold part of a secret.

        limit = self._config.settings.limits.reply_size
        stdout = LineReader(
            process.stdout, limit, receiver.on_message, receiver.on_oversized, self.share
        )
        stderr = LineReader(
            process.stderr, LONGEST_STDERR_LINE, receiver.on_diagnostic, long_diagnostic, self.share
        )
        async with trio.open_nursery() as readers:
            readers.start_soon(stderr.run)
            readers.start_soon(until_ending, stdout.run)
            readers.start_soon(until_ending, process.wait)
            async with trio.open_nursery() as writer:
                writer.start_soon(until_ending, lambda: self._write_all(process.stdin, receiver))
                await ending.wait()
                writer.cancel_scope.cancel()
            readers.cancel_scope.relative_deadline = LAST_OUTPUT_SECONDS
        why = "it closed its input or output"
        with trio.move_on_after(0.01):
            why = _describe_exit(await process.wait())
        receiver.on_closed(process.killed_because or why)

    async def _write_all(self, descriptor: int, receiver: Receiver) -> None:
        """Returns when the child no longer reads."""
        while await self._write(descriptor, await self._outgoing.get(), receiver):
            if not self._outgoing.items:
                self._waited = 0

    async def _write(self, descriptor: int, first: bytes, receiver: Receiver) -> bool:
        """All that was queued within one turn of the event loop goes out in one system call."""
        rest = memoryview(bytearray(b"\n").join((first, *self._outgoing.items, b"")))
        self._outgoing.items.clear()
        while rest:
            if self._overwrites:
                self._apply_overwrites(rest)
            try:
                count = os.write(descriptor, rest)
            except BlockingIOError:
                await self._await_reader(descriptor, receiver)
            except OSError:
                return False
            else:
                self.written += count
                rest = rest[count:]
        return True

    def _apply_overwrites(self, rest: memoryview) -> None:
        for offset in [each for each in self._overwrites if each < self.written + len(rest)]:
            data, start = self._overwrites.pop(offset), offset - self.written
            rest[start : start + len(data)] = data

    async def _await_reader(self, descriptor: int, receiver: Receiver) -> None:
        began = time.time()
        await trio.lowlevel.wait_writable(descriptor)
        self._waited += abs(time.time() - began)
        if self._waited > LONG_WAIT_SECONDS:
            self._waited = 0
            await receiver.before_resuming()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    return f"it was ended by signal {-code} ({signal.strsignal(-code)})"


class LineReader:
    """Hands each line to `on_line`, and the two ends of one past `limit` to `on_oversized`.

    Time and memory are linear in the length of a line, and `share` pays for both. A line for which
    it has no room is oversized too.
    """

    def __init__(
        self,
        descriptor: int,
        limit: int,
        on_line: Callable[[bytes], Awaitable[None] | None],
        on_oversized: Callable[[bytes], None],
        share: Share,
    ) -> None:
        self._descriptor = descriptor
        self._limit = limit
        self._on_line = on_line
        self._on_oversized = on_oversized
        self._share = share
        self._parts: list[bytes] = []
        self._size = self._reserved = 0
        self._oversized = False

    async def run(self) -> None:
        """Returns at the end of the output."""
        try:
            await self._share.charged(self._read_all())
        finally:
            self._release()

    async def _read_all(self) -> None:
        while await self._read():  # A call of its own, so that an idle child holds no data.
            pass
        await self._end_kept_line(b"")

    async def _read(self) -> bool:
        await trio.lowlevel.wait_readable(self._descriptor)
        if self._share.credit < FLOOD_DEBT:
            with trio.CancelScope(shield=True):  # Its last output must not be lost to a wait.
                await self._share.pause()
        try:
            chunk = os.read(self._descriptor, READ_SIZE)
        except BlockingIOError:
            return True
        *lines, rest = chunk.split(b"\n") if b"\n" in chunk else (chunk,)
        for count, line in enumerate(lines, 1):
            if self._parts or len(line) > self._limit:
                await self._end_kept_line(line)
            elif line and (handling := self._on_line(line)):
                await handling
            if count % LINES_PER_TURN == 0:  # A flood must not hold up the others.
                await trio.lowlevel.checkpoint()
        if rest:
            self._keep(rest)
        return bool(chunk)

    def _keep(self, part: bytes) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > self._limit:
            self._oversized = True
        elif self._size > READ_SIZE and not self._oversized:
            self._oversized = not self._share.try_reserve(len(part))
            self._reserved += 0 if self._oversized else len(part)
        if self._oversized:
            head = b"".join(self._parts[:EDGE])[:EDGE]
            self._parts = [head, b"".join(self._parts[-EDGE:])[-EDGE:]]
            self._release()

    def _release(self) -> None:
        self._share.release(self._reserved)
        self._reserved = 0

    async def _end_kept_line(self, end: bytes) -> None:
        self._keep(end)
        if self._size > LONGEST_JOINED_ON_LOOP:  # A long join releases the GIL.
            with trio.CancelScope(shield=True):
                self._parts = [await trio.to_thread.run_sync(b"".join, self._parts)]
        line, oversized = b"".join(self._parts), self._oversized
        self._parts, self._size, self._oversized = [], 0, False
        if oversized:
            self._on_oversized(line)
        elif line and (handling := self._on_line(line)):
            await handling
        self._release()
