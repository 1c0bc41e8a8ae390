"""The gateway's side of children's networks. None of their traffic passes through here.

The gateway keeps the sockets from each child's namespace. When a child first uses one, they go to
the relay, which runs only while it has such a child. If the relay dies, its connections end, and
the next use starts another.
"""

import errno
import logging
import os
import select
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import msgspec
import trio

from mtlsgw.egress.messages import FLUSH, MOST_DESCRIPTORS, Attachment, NetworkDenial, Unreachable
from mtlsgw.workers import own_environment

log = logging.getLogger(__name__)

INSIDE = str(Path(__file__).with_name("inside.py"))
RELAY = (sys.executable, "-P", "-c", "from mtlsgw.egress.relay import main; main()")
RETRY_SECONDS = 1
FLUSH_SECONDS = 2  # Enough for the relay to start.
LONGEST_REPORT = 4096
MOST_REMEMBERED = 32


class RelayProcess:
    """Starts the relay for its first child, and ends it after its last."""

    def __init__(self) -> None:
        self._running: tuple[trio.Process, trio.socket.SocketType] | None = None
        self._lock = trio.Lock()
        self._children = 0

    @asynccontextmanager
    async def serving(
        self, attachment: Attachment, sockets: list[int]
    ) -> AsyncIterator[trio.socket.SocketType]:
        """Gives the child's channel. Raises OSError."""
        channel, far_end = trio.socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._children += 1
        try:
            with channel:
                # In a file, since a long list of hosts is too much for one message.
                with far_end, open(os.memfd_create("attachment"), "wb") as file:
                    file.write(msgspec.json.encode(attachment))
                    file.seek(0)
                    await self._send([file.fileno(), far_end.fileno(), *sockets])
                yield channel
        finally:
            self._children -= 1
            if not self._children:
                await self._stop()

    async def _send(self, descriptors: list[int]) -> None:
        packed = b"".join(each.to_bytes(4, sys.byteorder) for each in descriptors)
        async with self._lock:
            if self._running and self._running[0].returncode is not None:
                await self._stop()
            self._running = self._running or await self._start()
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, packed
            await self._running[1].sendmsg([b"."], [rights])

    async def _start(self) -> tuple[trio.Process, trio.socket.SocketType]:
        control, far_end = trio.socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far_end, ExitStack() as on_failure:
            on_failure.enter_context(control)
            # In a session of its own, so that Ctrl-C lets calls finish.
            process = await trio.lowlevel.open_process(
                RELAY, stdin=far_end.fileno(), env=own_environment(), start_new_session=True
            )
            on_failure.pop_all()
        return process, control

    async def _stop(self) -> None:
        if self._running:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


class ChildNetwork:
    """One child's network. The child sends its sockets to `descriptor`; then call `start`."""

    def __init__(
        self,
        relay: RelayProcess,
        attachment: Attachment,
        on_denial: Callable[[NetworkDenial], NetworkDenial],
    ) -> None:
        self._relay, self._attachment, self._on_denial = relay, attachment, on_denial
        self._handover = socket.socketpair()
        self.descriptor = self._handover[1].fileno()
        self._sockets: list[int] = []
        self._channel: trio.socket.SocketType | None = None
        self._attached, self._flushed = trio.Event(), trio.Event()
        self._flushing = trio.Lock()
        self._scope, self._ended = trio.CancelScope(), trio.Event()
        self._refused: dict[str, float] = {}  # When each host last was. Oldest first.

    def start(self) -> None:
        with self._handover[0] as ours, self._handover[1]:
            ours.setblocking(False)
            _, sockets, flags, _ = socket.recv_fds(ours, 1, MOST_DESCRIPTORS)
        for each in sockets:
            os.set_inheritable(each, False)
        if flags & socket.MSG_CTRUNC or not sockets:
            for each in sockets:
                os.close(each)
            raise OSError(errno.EMFILE, "the gateway cannot take the sockets of its network")
        self._sockets = sockets
        trio.lowlevel.spawn_system_task(self._run)

    async def aclose(self) -> None:
        for end in self._handover:
            end.close()
        if self._sockets:
            self._scope.cancel()
            with trio.CancelScope(shield=True):
                await self._ended.wait()
        while self._sockets:
            os.close(self._sockets.pop())

    async def refused_since(self, moment: float) -> list[str]:
        """The hosts that it was refused since then, on the performance counter. Newest first."""
        with trio.move_on_after(FLUSH_SECONDS), suppress(OSError, trio.ClosedResourceError):
            if self._is_in_use():
                await self._attached.wait()
            async with self._flushing:
                if self._channel:
                    self._flushed = trio.Event()
                    await self._channel.send(FLUSH)
                    await self._flushed.wait()
        return [target for target, when in reversed(self._refused.items()) if when >= moment]

    def _is_in_use(self) -> bool:
        waiting = select.poll()
        for each in self._sockets:
            waiting.register(each, select.POLLIN)
        return bool(waiting.poll(0))

    async def _run(self) -> None:
        try:
            with self._scope:
                while True:
                    await self._await_use()
                    try:
                        await self._follow_relay()
                    except (OSError, RuntimeError, ValueError) as error:  # As with no thread left.
                        log.warning("a child's network is interrupted: %s", error)
                    await trio.sleep(RETRY_SECONDS)
        finally:
            self._ended.set()

    async def _await_use(self) -> None:
        async def wait(descriptor: int) -> None:
            await trio.lowlevel.wait_readable(descriptor)
            waiting.cancel_scope.cancel()

        async with trio.open_nursery() as waiting:
            for each in self._sockets:
                waiting.start_soon(wait, each)

    async def _follow_relay(self) -> None:
        async with self._relay.serving(self._attachment, self._sockets) as channel:
            self._channel = channel
            self._attached.set()
            try:
                while message := await channel.recv(LONGEST_REPORT):
                    if message == FLUSH:
                        self._flushed.set()
                    else:
                        self._note(msgspec.json.decode(message, type=NetworkDenial | Unreachable))
            finally:
                self._channel, self._attached = None, trio.Event()
                self._flushed.set()
        raise ConnectionError("the relay has ended")

    def _note(self, denial: NetworkDenial) -> None:
        target = self._on_denial(denial).target
        if isinstance(denial, Unreachable):
            return
        self._refused.pop(target, None)
        self._refused[target] = time.perf_counter()
        if len(self._refused) > MOST_REMEMBERED:
            del self._refused[next(iter(self._refused))]
