"""A backend that is a child process, with one JSON-RPC message a line on its stdin and stdout."""

import os
import re
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import msgspec
import trio

from mtlsgw.backends.connection import BackendConnection, Receiver
from mtlsgw.backends.mailbox import Mailbox
from mtlsgw.backends.parsing import is_reply
from mtlsgw.egress.network import ChildNetwork
from mtlsgw.identity.caller import Caller
from mtlsgw.packages.launcher import PackageLauncher
from mtlsgw.sandbox.plan import LaunchPlan
from mtlsgw.sandbox.process import Process
from mtlsgw.settings.model import Config
from mtlsgw.shares import Share, loop_shares

READ_SIZE = 2**16
LONGEST_STDERR_LINE = 2**16
EDGE = 128  # How much of each end of an oversized line is kept.
LINES_PER_TURN = 256
NO_ROOM = "what is free of limits.buffered or limits.total_buffered"
CONTINUATION = re.compile(rb'[ \t]++(?!\{"jsonrpc")|\}\r?$')  # Of an indented object.
LONGEST_REPAIRED = 2**20  # A message that is spread over lines, or lacks its line end.
LINE_END_SECONDS = 0.05  # How long a whole message waits for its line end.
LONGEST_JOINED_ON_LOOP = 2**23
FLOOD_DEBT = -0.01  # Seconds. With less credit than this, reading waits for a turn.
LONG_WAIT_SECONDS = 0.1  # For a child to read. The wall clock also counts a machine's sleep.
LAST_OUTPUT_SECONDS = 0.2  # For the exit code and the rest of the output, once the child is ending.
LAST_READS = 16  # Enough to empty the largest pipe.
# Slow replies are handled side by side, until they take this part of `limits.buffered`.
BACKLOG_PART, LEAST_IN_BACKLOG = 4, 2**18


class StdioConnection(BackendConnection):
    """Launches the backend in its sandbox, and pumps its pipes."""

    def __init__(
        self, launcher: PackageLauncher, config: Config, backend: str, caller: Caller | None
    ) -> None:
        self._launcher, self._config = launcher, config
        self._backend, self._caller = backend, caller
        self.share = loop_shares().of(caller.name if caller else ("backend", backend))
        self._plan: LaunchPlan | None = None
        self._outgoing: Mailbox[bytes] = Mailbox()
        self._overwrites: dict[int, bytes] = {}  # By offset.
        self._waited = 0.0  # Seconds, since the queue was last empty or looked at.
        self._stdout: LineReader | None = None
        self._network: ChildNetwork | None = None
        self._process: Process | None = None

    async def prepare(self) -> None:
        self._plan = await self._launcher.plan(self._config, self._backend, self._caller)
        self.secrets = self._plan.secrets
        self.is_shared = self._config.settings.backends[self._backend].shared

    async def is_current(self, config: Config) -> bool:
        plan = await self._launcher.plan(config, self._backend, self._caller, wait=False)
        return plan == self._plan

    @asynccontextmanager
    async def open(self, receiver: Receiver) -> AsyncIterator[None]:
        assert self._plan is not None
        async with self._launcher.launch(self._plan) as process, trio.open_nursery() as tasks:
            self.address, self._process = f"pid {process.pid}", process
            self._network = self._launcher.networks.get(process)
            tasks.start_soon(self._pump, process, receiver)
            yield
            tasks.cancel_scope.cancel()

    def send(self, message: bytes) -> None:
        self._outgoing.put(message)
        self.queued += len(message) + 1

    def overwrite(self, offset: int, data: bytes) -> None:
        self._overwrites[offset] = data

    @property
    def is_behind(self) -> bool:
        return self._stdout is not None and self._stdout.is_behind

    @property
    def replaced_path(self) -> str | None:
        return self._process.replaced_path if self._process else None

    async def refused_since(self, moment: float) -> list[str]:
        return await self._network.refused_since(moment) if self._network else []

    async def _pump(self, process: Process, receiver: Receiver) -> None:
        """Move lines until the process ends, or closes its input or output."""
        ending = trio.Event()

        async def until_ending(work: Callable[[], Awaitable[object]]) -> None:
            await work()
            ending.set()

        def long_diagnostic(*_: object) -> None:
            receiver.on_diagnostic(b"(a very long line)")  # Its ends could hold part of a secret.

        limit = self._config.settings.limits.reply_size
        on_line = LineJoiner(receiver, min(limit, LONGEST_REPAIRED)).on_line
        stdout = LineReader(process.stdout, limit, on_line, receiver.on_oversized, self.share)
        stderr = LineReader(
            process.stderr, LONGEST_STDERR_LINE, receiver.on_diagnostic, long_diagnostic, self.share
        )
        async with trio.open_nursery() as readers:
            self._stdout = stdout
            readers.start_soon(stderr.run)
            readers.start_soon(stdout.run)
            async with trio.open_nursery() as writer:
                writer.start_soon(until_ending, stdout.ended.wait)
                writer.start_soon(until_ending, process.wait)
                writer.start_soon(until_ending, lambda: self._write_all(process.stdin, receiver))
                await ending.wait()
                writer.cancel_scope.cancel()
            readers.start_soon(stdout.finish)
            readers.start_soon(stderr.finish)
            with trio.move_on_after(LAST_OUTPUT_SECONDS):
                await process.wait()
        why = "it closed its input or output"
        with trio.move_on_after(0.01):
            why = _describe_exit(await process.wait())
        if denial := await self.denial(time.perf_counter()):
            why += f" ({denial})"
        receiver.on_closed(self._launcher.monitor.why_ended(process) or why)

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


class LineJoiner:
    """Passes on a child's lines, and joins those of an object that is indented over several."""

    def __init__(self, receiver: Receiver, limit: int) -> None:
        self._receiver, self._limit = receiver, limit
        self._text: bytearray | None = None  # Of an object that is not yet closed.
        self._oversized = False

    def on_line(self, line: bytes) -> Awaitable[None] | None:
        if len(line) < 3 and line.rstrip() == b"{":
            self._text, self._oversized = bytearray(line), False
        elif self._text is None or not CONTINUATION.match(line):
            return self._receiver.on_message(line)
        else:
            self._text += b"\n" + line
            if len(self._text) > self._limit:
                del self._text[EDGE:-EDGE]
                self._oversized = True
            if line.startswith(b"}"):
                text, self._text = bytes(self._text), None
                if not self._oversized:
                    return self._receiver.on_message(text)
                self._receiver.on_oversized(text)
        return None


class LineReader:
    """Hands each line to `on_line`, and the two ends of one past `limit` to `on_oversized`.

    Time and memory are linear in the length of a line, and `share` pays for both. A line for which
    it has no room is oversized too. Lines are handled in order, except that later ones may overtake
    a reply for which `on_line` has to wait.
    """

    def __init__(
        self,
        descriptor: int,
        limit: int,
        on_line: Callable[[bytes], Awaitable[None] | None],
        on_oversized: Callable[[bytes, str], None],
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
        self._backlog = 0  # Bytes of the replies that are being handled in the background.
        self._is_waiting = self._is_finishing = False
        self.ended = trio.Event()  # No more will be read.

    async def run(self) -> None:
        """Returns at the end of the output, once all of it is handled."""
        async with trio.open_nursery() as self._background:
            try:
                await self._share.charged(self._read_all())
            finally:
                self._release()

    async def finish(self) -> None:
        """Read only what is written by `LAST_OUTPUT_SECONDS` from now, however long that takes."""
        while True:
            with trio.move_on_after(LAST_OUTPUT_SECONDS):
                return await self.ended.wait()
            self._is_finishing = True
            trio.lowlevel.notify_closing(self._descriptor)  # This only ends a wait for it.

    @property
    def is_behind(self) -> bool:
        """Whether it reads nothing now because earlier lines are still being handled."""
        return self._is_waiting or (self.ended.is_set() and self._backlog > 0)

    async def _read_all(self) -> None:
        with suppress(trio.ClosedResourceError):
            # A call of its own, so that an idle child holds no data.
            while not self._is_finishing and await self._read():
                pass
        for _ in range(LAST_READS if self._is_finishing else 0):
            await self._read_available()
        await self._end_kept_line(b"")
        self.ended.set()

    async def _read(self) -> bool:
        if self._parts and self._parts[-1].endswith(b"}") and self._size <= LONGEST_REPAIRED:
            await self._end_unfinished_line()
        await trio.lowlevel.wait_readable(self._descriptor)
        return await self._read_available()

    async def _read_available(self) -> bool:
        if self._share.credit < FLOOD_DEBT:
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
                await self._handle(line, handling)
            if count % LINES_PER_TURN == 0:  # A flood must not hold up the others.
                await trio.lowlevel.checkpoint()
        if rest:
            self._keep(rest)
        return bool(chunk)

    async def _end_unfinished_line(self) -> None:
        """Some servers write no line end. End the line if it is whole JSON, and nothing follows."""
        with trio.move_on_after(LINE_END_SECONDS):
            return await trio.lowlevel.wait_readable(self._descriptor)
        with suppress(ValueError, RecursionError):
            msgspec.json.decode(b"".join(self._parts), type=msgspec.Raw)
            await self._end_kept_line(b"")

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
            self._parts = [await trio.to_thread.run_sync(b"".join, self._parts)]
        line, oversized = b"".join(self._parts), self._oversized
        limit = "limits.reply_size" if self._size > self._limit else NO_ROOM
        self._parts, self._size, self._oversized = [], 0, False
        if oversized:
            self._on_oversized(line, limit)
        elif line and (handling := self._on_line(line)):
            await self._handle(line, handling)
        self._release()

    async def _handle(self, line: bytes, handling: Awaitable[None]) -> None:
        """Wait for a slow line, or leave it and its reserved memory to a task of its own."""
        room = self._share.all.limits.buffered // BACKLOG_PART
        if self._backlog < room and is_reply(line):
            size, reserved, self._reserved = max(len(line), LEAST_IN_BACKLOG), self._reserved, 0
            self._backlog += size
            return self._background.start_soon(self._handle_aside, handling, size, reserved)
        self._is_waiting = True
        await handling
        self._is_waiting = False

    async def _handle_aside(self, handling: Awaitable[None], size: int, reserved: int) -> None:
        try:
            await handling
        finally:
            self._backlog -= size
            self._share.release(reserved)
