"""One socket, with or without TLS, and its output buffer.

`write` only appends to the buffer, and `flush` hands the buffer to the kernel. Neither blocks, so
a small response is sent with no task switch. If the kernel's buffer is full, a background task
sends the rest. A writer with much to send must watch `held` and call `make_room`.

TLS runs on memory buffers, so that many records cost one system call. OpenSSL's buffers never
shrink, so bytes pass through them one record at a time.
"""

import contextlib
import fcntl
import socket
import ssl
import sys
import termios
from collections.abc import Callable
from time import perf_counter

import trio

from mtlsgw.shares import Share
from mtlsgw.transport.tasks import TaskPool

RECORD = 16 * 1024  # The most that one TLS record holds.
TURN = 256 * 1024  # Bytes that one connection may move, each way, before other tasks run.
LINGER = 1.0  # Seconds for which a closing connection waits for the client to close too.


class Wire:
    """A non-blocking socket that reads and writes plain text.

    If sending fails, or the client reads nothing for `timeout()` seconds, `on_broken` is called
    and nothing more is sent.
    """

    def __init__(
        self,
        sock: socket.socket,
        pool: TaskPool,
        timeout: Callable[[], float],
        on_broken: Callable[[], None],
    ) -> None:
        self.socket = sock
        self.tls: ssl.SSLObject | None = None
        self.held = 0  # Bytes written here that the kernel has not yet taken.
        self.broken = False
        self.share: Share | None = None  # Who pays for its time on the loop, once that is known.
        self.read_at = 0.0  # When `receive` last began to work.
        self._pool, self._timeout, self._on_broken = pool, timeout, on_broken
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._plain: list[bytes | memoryview] = []
        self._unsent = b""
        self._unblocked: trio.Event | None = None  # Not None while the kernel's buffer is full.
        self._flush_due = False
        self._client_closed = False

    def start_tls(self, context: ssl.SSLContext) -> ssl.SSLObject:
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        return self.tls

    async def receive_raw(self, most: int, flags: int = 0) -> bytes:
        """Read without decrypting. Raises EOFError if the client has closed."""
        while True:
            await trio.lowlevel.wait_readable(self.socket)
            try:
                data = self.socket.recv(most, flags)
            except BlockingIOError:
                continue
            if not data:
                raise EOFError
            return data

    async def receive(self, scratch: memoryview) -> bytes:
        """Read and decrypt. Raises EOFError if the client has closed.

        The result is empty if no whole TLS record has arrived yet.
        """
        if self._client_closed:
            raise EOFError
        await trio.lowlevel.wait_readable(self.socket)
        if self.share and self.share.credit < 0:
            await self.share.turn()
        self.read_at = perf_counter()
        try:
            size = self.socket.recv_into(scratch)
        except BlockingIOError:
            return b""
        if not size:
            raise EOFError
        return self.decrypt(scratch[:size])

    def acknowledge(self) -> None:
        """Send a TCP acknowledgement now.

        We may have nothing to send after the handshake. A client that uses Nagle's algorithm
        would then hold its first request until our delayed acknowledgement arrived.
        """
        if sys.platform == "linux":
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    async def feed_handshake(self) -> None:
        self._incoming.write(await self.receive_raw(RECORD))

    def decrypt(self, raw: bytes | memoryview) -> bytes:
        """Return the plain text of every TLS record that is complete once `raw` is added."""
        if self.tls is None:
            return bytes(raw)
        incoming = self._incoming
        records: list[bytes] = []
        for start in range(0, len(raw) or 1, RECORD):
            incoming.write(raw[start : start + RECORD])
            try:
                while incoming.pending:
                    if not (record := self.tls.read(RECORD)):
                        self._client_closed = True  # close_notify. Earlier records are valid.
                        return b"".join(records)
                    records.append(record)
            except ssl.SSLWantReadError:
                pass
        return b"".join(records)

    def write(self, data: bytes | memoryview) -> None:
        self._plain.append(data)
        self.held += len(data)

    def flush_soon(self) -> None:
        """Flush after the other ready tasks have run, so that their replies share a system call."""
        if not self._flush_due:
            self._flush_due = True
            self._pool.start(self._flush_if_due)

    def flush(self) -> None:
        """Hand the buffer to the kernel, without waiting."""
        self._flush_due = False
        if self._unblocked is not None or self.broken:
            return
        try:
            if not self._send():
                self._unblocked = trio.Event()
                self._pool.start(self._send_when_writable, self._unblocked)
        except OSError:
            self._break()

    async def flushed(self) -> None:
        """Return once the kernel has taken everything, or the connection is broken."""
        self.flush()
        while self._unblocked is not None:
            await self._unblocked.wait()

    async def make_room(self) -> None:
        """Flush, then let other tasks run. If the kernel's buffer is full, wait for it."""
        began = perf_counter()
        self.flush()
        if self.share:
            self.share.charge(perf_counter() - began)
        await (trio.lowlevel.checkpoint() if self._unblocked is None else self._unblocked.wait())
        if self.share and self.share.credit < 0:
            await self.share.turn()

    async def close_gracefully(self) -> None:
        """Send what is buffered, close our side, and discard input until the client closes.

        Closing a socket that has unread input resets the connection, and the client may then lose
        our last response (RFC 9112, 9.6). The caller must still call `close`.
        """
        await self.flushed()
        if self.tls is not None:
            with contextlib.suppress(ssl.SSLError):
                self.tls.unwrap()
            await self.flushed()
        with contextlib.suppress(OSError, EOFError), trio.move_on_after(self._timeout()):
            self.socket.shutdown(socket.SHUT_WR)
            while not self.broken:
                with trio.move_on_after(LINGER):
                    while True:
                        await self.receive_raw(RECORD)
                # The kernel has no event for "all acknowledged", so ask once per LINGER.
                if not _is_delivering(self.socket):
                    return

    def close(self) -> None:
        self.broken = True
        trio.lowlevel.notify_closing(self.socket)
        self.socket.close()
        # Free the large buffers now. The rest is in a reference cycle, and waits for the collector.
        self.tls, self._plain, self._unsent = None, [], b""

    async def _flush_if_due(self) -> None:
        if self._flush_due:
            self.flush()

    def _send(self) -> bool:
        """Send as much as the kernel takes. Return True if nothing is left."""
        data = self._unsent + self._encrypt() if self._unsent else self._encrypt()
        try:
            sent = self.socket.send(data) if data else 0
        except BlockingIOError:
            sent = 0
        self._unsent = data[sent:]
        self.held = len(data) - sent
        return not self.held

    def _encrypt(self) -> bytes:
        plain = b"".join(self._plain)
        self._plain.clear()
        if self.tls is None:
            return plain
        if len(plain) <= RECORD:
            if plain:
                self.tls.write(plain)
            return self._outgoing.read()
        view, records = memoryview(plain), []
        for start in range(0, len(plain), RECORD):
            self.tls.write(view[start : start + RECORD])
            records.append(self._outgoing.read())
        return b"".join(records)

    async def _send_when_writable(self, unblocked: trio.Event) -> None:
        try:
            done = False
            while not done:
                with trio.fail_after(self._timeout()):
                    await trio.lowlevel.wait_writable(self.socket)
                done = self._send()
        except (OSError, trio.TooSlowError, trio.ClosedResourceError):
            self._break()
        finally:
            self._unblocked = None
            unblocked.set()

    def _break(self) -> None:
        self.broken = True
        self._on_broken()


def _is_delivering(sock: socket.socket) -> bool:
    """Whether the kernel holds bytes that the client has not acknowledged. Only Linux tells."""
    return sys.platform == "linux" and any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))
