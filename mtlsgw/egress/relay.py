"""The relay: one process that carries the traffic of all children.

It is a process of its own, at a lower priority, so that no traffic takes the gateway's event loop,
descriptors or memory. Each child has a bound on its connections, lookups and reports, and each gets
its turn after one buffer. It serves a child until the gateway closes that child's channel.
"""

import io
import logging
import math
import os
import resource
import socket
import struct
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import trio

from mtlsgw.addresses import parse_address
from mtlsgw.egress import dns, host, upstream
from mtlsgw.egress.inside import OWN_ADDRESS
from mtlsgw.egress.messages import FLUSH, MOST_DESCRIPTORS, Attachment, NetworkDenial, Unreachable
from mtlsgw.egress.names import ChildNames, Destination
from mtlsgw.egress.plain_http import forward_request
from mtlsgw.ratelimit import FixedWindow

log = logging.getLogger(__name__)

NICENESS = 10
MOST_CONNECTIONS = 256  # Of one child. Chromium opens no more.
FEW_CONNECTIONS = 16  # So many may have large buffers, and are allowed when descriptors run short.
MOST_CONNECTIONS_IN_ALL = 8192  # Beyond each child's few. Each takes about 20 KB, and two sockets.
MOST_QUESTIONS = 64  # Unanswered, of one child. Its resolver repeats those that are dropped.
REPORTS_A_SECOND = 50
REFUSALS_AT_ONCE = 64
RETRY_SECONDS = 0.1
SEARCH_SECONDS = 1  # For a resolver to go through its search domains.


class ChildRelay:
    """Serves the sockets in one child's namespace."""

    in_all = 0  # The connections of all children.

    def __init__(self, attachment: Attachment, channel: socket.socket) -> None:
        self._channel, self._names = channel, ChildNames(attachment, self._report)
        self._connections = self._questions = 0
        self._is_settling = False
        self._reports = FixedWindow(REPORTS_A_SECOND, 1)

    async def serve(self, sockets: list[socket.socket]) -> None:
        watchers = [each for each in sockets if each.type == socket.SOCK_RAW]
        loops = {
            socket.SOCK_DGRAM: self._answer_all,
            socket.SOCK_STREAM: self._accept_all,
            socket.SOCK_RAW: self._watch,
        }
        async with trio.open_nursery() as self._tasks:
            for each in sockets:
                self._tasks.start_soon(loops[each.type], each)
            with suppress(ConnectionError):
                while await _readable(self._channel) and self._channel.recv(len(FLUSH)):
                    for each in watchers:
                        self._read_refusals(each)
                    self._names.settle(math.inf)
                    self._send(FLUSH)
            self._tasks.cancel_scope.cancel()

    def _report(self, denial: NetworkDenial) -> None:
        if self._reports.allow(type(denial)):
            self._send(msgspec.json.encode(denial))

    def _send(self, message: bytes) -> None:
        with suppress(OSError):  # The gateway is behind, or has gone.
            self._channel.send(message)

    # Lookups

    async def _answer_all(self, resolver: socket.socket) -> None:
        while await _readable(resolver):
            with suppress(BlockingIOError):
                message, extra, _, sender = resolver.recvmsg(512, socket.CMSG_SPACE(32))
                if self._questions < MOST_QUESTIONS and (question := dns.read_question(message)):
                    self._questions += 1
                    self._tasks.start_soon(self._answer, resolver, question, extra, sender)

    async def _answer(
        self, resolver: socket.socket, question: dns.DnsQuestion, extra: list[Any], sender: Any
    ) -> None:
        """`extra` holds the address that was asked, and makes it the answer's source."""
        with suppress(OSError):
            resolver.sendmsg([await self._names.answer(question)], extra, 0, sender)
        self._questions -= 1
        if not self._is_settling:
            self._is_settling = True
            while self._names.settle(trio.current_time() - SEARCH_SECONDS):
                await trio.sleep(SEARCH_SECONDS)
            self._is_settling = False

    # Connections to ports that are allowed for some host

    async def _accept_all(self, listener: socket.socket) -> None:
        while await _readable(listener):
            try:
                self._tasks.start_soon(self._carry, listener.accept()[0])
            except OSError:  # As when no descriptor is left.
                await trio.sleep(RETRY_SECONDS)

    async def _carry(self, child: socket.socket) -> None:
        self._connections += 1
        ChildRelay.in_all += 1
        try:
            with child:
                upstream.reset_on_close(child, True)  # Also if this process dies.
                if await self._carry_if_allowed(child):
                    upstream.reset_on_close(child, False)
        finally:
            self._connections -= 1
            ChildRelay.in_all -= 1

    async def _carry_if_allowed(self, child: socket.socket) -> bool:
        """Returns whether the child got all that the server sent."""
        is_among_few = self._connections <= FEW_CONNECTIONS
        with suppress(OSError):
            address, port = child.getsockname()[:2]
            goal = self._names.decide(parse_address(address), port)
            if isinstance(goal, NetworkDenial):
                self._report(goal)
            elif not (is_among_few or self._has_room()):
                self._report(
                    NetworkDenial(goal.host, port, "the child has too many connections open")
                )
            else:
                return await self._connect(child, goal, may_grow=is_among_few)
        return False

    async def _connect(self, child: socket.socket, goal: Destination, *, may_grow: bool) -> bool:
        upstream.tune(child, may_grow=False)
        try:
            server = await upstream.connect(goal)
        except upstream.ProxyFailed as failure:
            if goal.port == 80 and await forward_request(child, goal):
                return True
            kind = Unreachable if failure.status >= 500 else NetworkDenial
            self._report(kind(goal.host, goal.port, str(failure)))
            return False
        except OSError as error:
            self._report(Unreachable(goal.host, goal.port, os.strerror(error.errno or 0)))
            return False
        with server:
            upstream.tune(server, may_grow=may_grow)
            return await upstream.join(child, server)

    def _has_room(self) -> bool:
        """Half of the descriptors are kept for each child's first few connections."""
        room = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, MOST_CONNECTIONS_IN_ALL)
        return self._connections <= MOST_CONNECTIONS and ChildRelay.in_all <= room

    # Connections to other ports, which the kernel has refused

    async def _watch(self, watcher: socket.socket) -> None:
        while await _readable(watcher):
            self._read_refusals(watcher)
            await trio.sleep(RETRY_SECONDS)

    def _read_refusals(self, watcher: socket.socket) -> None:
        with suppress(OSError):
            for _ in range(REFUSALS_AT_ONCE):
                packet, (text, *_) = watcher.recvfrom(64)
                tcp = (packet[0] & 15) * 4 if watcher.family == socket.AF_INET else 0
                (port,), address = struct.unpack_from("!H", packet, tcp), parse_address(text)
                # A child also tries its own loopback, as while its browser starts.
                is_own = address.is_loopback and port not in host.listening_ports()
                if not is_own and text != OWN_ADDRESS:
                    found = self._names.decide(address, port)
                    if isinstance(found, NetworkDenial):
                        self._report(found)


async def _readable(source: socket.socket) -> bool:
    await trio.lowlevel.wait_readable(source)
    return True


async def _serve_child(descriptors: list[int], is_whole: bool) -> None:
    """A failure ends only this child's connections. The gateway then attaches it anew."""
    with ExitStack() as stack:
        file = stack.enter_context(io.FileIO(descriptors[0]))
        sockets = [stack.enter_context(socket.socket(fileno=each)) for each in descriptors[1:]]
        for each in sockets:
            each.setblocking(False)
        try:
            if is_whole:
                attachment = msgspec.json.decode(file.read(), type=Attachment)
                await ChildRelay(attachment, sockets[0]).serve(sockets[1:])
        except Exception:
            log.exception("the network relay failed for one child")


async def _serve(control: socket.socket) -> None:
    async with trio.open_nursery() as children:
        while await _readable(control):
            message, descriptors, flags, _ = socket.recv_fds(control, 1, MOST_DESCRIPTORS)
            if not message:
                break
            if descriptors:
                children.start_soon(_serve_child, descriptors, not flags & socket.MSG_CTRUNC)
        children.cancel_scope.cancel()


def main() -> None:
    """Its standard input is the socket on which the gateway attaches children."""
    os.nice(NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump would hold children's data.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with socket.socket(fileno=0) as control:
        trio.run(_serve, control)
