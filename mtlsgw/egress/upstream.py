"""Connecting on a child's behalf, directly or through a proxy, and copying the bytes.

A connection holds no data in the relay's memory. Bytes are read into one common buffer, and are
taken from their socket only once the other has accepted them.
"""

import errno
import re
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack

import trio

from mtlsgw.addresses import IPAddress
from mtlsgw.egress.host import family_of
from mtlsgw.egress.names import Destination
from mtlsgw.egress.proxies import HttpProxy
from mtlsgw.settings.hosts import HostRule

CONNECT_SECONDS, NEXT_ADDRESS_SECONDS = 30, 3
KEEPALIVE_SECONDS = 60
SMALL_BUFFER = 2**17
LONGEST_HEAD = 2**14
REMEDIES = {
    403: "; allow it at the proxy, or list the host in the gateway's NO_PROXY",
    407: "; correct the user and password in the gateway's proxy variables",
}

_buffer = memoryview(bytearray(2**18))


class ProxyFailed(Exception):
    """The proxy gave no connection. The text holds nothing that the proxy wrote but its status."""

    def __init__(self, what: str, status: int = 0) -> None:
        super().__init__(f"the gateway's proxy {what}{REMEDIES.get(status, '')}")
        self.status = status


async def connect(destination: Destination) -> socket.socket:
    """Raises OSError or ProxyFailed."""
    if not (proxy := destination.proxy):
        return await _connect_any(destination.addresses, destination.port)
    with ExitStack() as on_failure, trio.move_on_after(CONNECT_SECONDS):
        try:
            stream = await trio.open_tcp_stream(proxy.host, proxy.port)
            on_failure.callback(stream.socket.close)
            status = await _tunnel(stream, proxy, HostRule(destination.host, destination.port))
        except (OSError, trio.BrokenResourceError):
            raise ProxyFailed("cannot be reached") from None
        if not 200 <= status < 300:
            raise ProxyFailed(f"answered CONNECT with status {status}", status)
        return socket.socket(fileno=stream.socket.detach())
    raise ProxyFailed("did not answer in time")


async def _connect_any(addresses: Sequence[IPAddress], port: int) -> socket.socket:
    """Raises the failure at the first address, which is the one that the child was told."""
    failures = []
    for address in addresses:
        seconds = CONNECT_SECONDS if address == addresses[-1] else NEXT_ADDRESS_SECONDS
        try:
            with trio.move_on_after(seconds), trio.socket.socket(family_of(address)) as attempt:
                await attempt.connect((str(address), port))
                return socket.socket(fileno=attempt.detach())
            failures.append(OSError(errno.ETIMEDOUT, "timed out"))
        except OSError as error:
            failures.append(error)
    raise failures[0]


async def _tunnel(stream: trio.SocketStream, proxy: HttpProxy, target: HostRule) -> int:
    """Ask for a tunnel, and read exactly the head of the answer. Returns its status, or 0."""
    login = f"Proxy-Authorization: {proxy.login}\r\n" if proxy.login else ""
    await stream.send_all(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n".encode())
    head = b""
    while len(head) < LONGEST_HEAD:
        if not (more := await stream.socket.recv(LONGEST_HEAD, socket.MSG_PEEK)):
            break
        end = re.search(rb"\n\r?\n", head + more)
        head += await stream.socket.recv(end.end() - len(head) if end else len(more))
        if end:
            return int(found[1]) if (found := re.match(rb"HTTP/1\.\d (\d{3})", head)) else 0
    return 0


def tune(connection: socket.socket, *, may_grow: bool) -> None:
    """With `may_grow`, the kernel may enlarge its buffer to megabytes, for a distant server."""
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, SMALL_BUFFER)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if not may_grow:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_BUFFER)


def reset_on_close(connection: socket.socket, is_on: bool) -> None:
    """With a reset, the peer cannot take what it has for the whole."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_on, 0))


async def join(child: socket.socket, server: socket.socket) -> bool:
    """Copy both ways until both have ended. If either side fails, the other is reset.

    Returns False if that is the child, which the caller resets.
    """
    ended, failed = 0, None

    async def one_way(source: socket.socket, sink: socket.socket) -> None:
        nonlocal ended, failed
        try:
            await _copy(source, sink)
            ended += 1
            while ended < 2:  # The source may only have ended its output, or may have gone.
                await trio.sleep(KEEPALIVE_SECONDS)
                source.getpeername()
        except OSError:
            failed = source
        both.cancel_scope.cancel()

    async with trio.open_nursery() as both:
        both.start_soon(one_way, child, server)
        await one_way(server, child)
    reset_on_close(server, failed is child)
    return failed is not server


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    """Raises OSError if the source fails. If the sink does, what it has sent is still of use."""
    while True:
        await trio.lowlevel.wait_readable(source)
        try:
            size = source.recv_into(_buffer, 0, socket.MSG_PEEK)
        except BlockingIOError:
            continue
        try:
            if not size:
                return sink.shutdown(socket.SHUT_WR)
            size = sink.send(_buffer[:size])
        except BlockingIOError:
            await trio.lowlevel.wait_writable(sink)
        except OSError:
            return None
        else:
            source.recv_into(_buffer, size, socket.MSG_TRUNC)  # This discards, without a copy.
