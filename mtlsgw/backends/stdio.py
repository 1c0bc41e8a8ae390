"""Lines to and from a child, in time and memory linear in their length."""

import os
from collections.abc import Callable

import trio

from mtlsgw.backends.mailbox import Mailbox

READ_SIZE = 2**16
EDGE = 128  # How much of each end of an oversized line is kept.
LINES_PER_TURN = 256


class LineReader:
    """Hands each line to `on_line`, and the two ends of one past `limit` to `on_oversized`."""

    def __init__(
        self,
        descriptor: int,
        limit: int,
        on_line: Callable[[bytes], None],
        on_oversized: Callable[[bytes], None],
    ) -> None:
        self._descriptor = descriptor
        self._limit = limit
        self._on_line = on_line
        self._on_oversized = on_oversized
        self._parts: list[bytes] = []
        self._size = 0

    async def run(self) -> None:
        """Returns at the end of the output."""
        while await self._read():  # A call of its own, so that an idle child pins no data.
            pass
        self._finish(b"")

    async def _read(self) -> bool:
        await trio.lowlevel.wait_readable(self._descriptor)
        try:
            chunk = os.read(self._descriptor, READ_SIZE)
        except BlockingIOError:
            return True
        *lines, rest = chunk.split(b"\n") if b"\n" in chunk else (chunk,)
        for count, line in enumerate(lines, 1):
            self._finish(line)
            if count % LINES_PER_TURN == 0:  # A flood must not hold up the others.
                await trio.lowlevel.checkpoint()
        if rest:
            self._keep(rest)
        return bool(chunk)

    def _keep(self, part: bytes) -> None:
        self._parts.append(part)
        self._size += len(part)
        if self._size > self._limit:
            head = b"".join(self._parts[:EDGE])[:EDGE]
            self._parts = [head, b"".join(self._parts[-EDGE:])[-EDGE:]]

    def _finish(self, line: bytes) -> None:
        size = len(line)
        if self._parts or size > self._limit:
            self._keep(line)
            line, size = b"".join(self._parts), self._size
            self._parts, self._size = [], 0
        if size > self._limit:
            self._on_oversized(line)
        elif size:
            self._on_line(line)


class LineWriter:
    """All that is sent within one turn of the loop goes out in one system call."""

    def __init__(self) -> None:
        self._lines: Mailbox[bytes] = Mailbox()
        self.queued = 0  # Both count bytes since the start.
        self.written = 0

    def send(self, line: bytes) -> None:
        self._lines.put(line)
        self.queued += len(line) + 1

    async def run(self, descriptor: int) -> None:
        """Returns when the child no longer reads."""
        while await self._write(descriptor, await self._lines.get()):
            pass

    async def _write(self, descriptor: int, first: bytes) -> bool:
        rest = memoryview(b"\n".join((first, *self._lines.items, b"")))
        self._lines.items.clear()
        while rest:
            try:
                count = os.write(descriptor, rest)
            except BlockingIOError:
                await trio.lowlevel.wait_writable(descriptor)
            except OSError:
                return False
            else:
                self.written += count
                rest = rest[count:]
        return True
