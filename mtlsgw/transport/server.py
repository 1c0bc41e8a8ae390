"""Accepts connections, limits their number, and drains them at shutdown."""

import contextlib
import errno
import logging
import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address

import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Limits
from mtlsgw.transport.asgi import AsgiApp, Hangup, ServerState
from mtlsgw.transport.connection import Door, InboundConnection, Link
from mtlsgw.transport.listeners import BACKLOG
from mtlsgw.transport.proxy import plain_address
from mtlsgw.transport.wire import TURN

__all__ = ["Door", "Hangup", "Link", "Server"]

log = logging.getLogger(__name__)

EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
EXHAUSTED_PAUSE = 0.5  # Seconds. No event tells us that a descriptor has become free.
ACCEPTS_PER_TURN = 8  # Handshakes are costly, so many at once must not delay calls.


class Server:
    """Serves one ASGI app on a set of listening sockets.

    `limits` is called at each use, so a reload takes effect at once. A client whose address is
    in `proxies` must begin with a PROXY header. A fault in one connection affects no other.
    """

    def __init__(
        self,
        app: AsgiApp,
        door: Door,
        limits: Callable[[], Limits],
        *,
        proxies: Sequence[IPv4Network | IPv6Network] = (),
    ) -> None:
        self._app, self._door, self._limits = app, door, limits
        self.proxies = proxies
        self._connections: set[InboundConnection] = set()
        self._unauthenticated: dict[InboundConnection, None] = {}  # In handshake; oldest first.
        self._accepting = trio.CancelScope()
        self._stopped: trio.Event | None = None

    @property
    def open_connections(self) -> int:
        return len(self._connections)

    async def serve(self, sockets: Sequence[socket.socket]) -> None:
        """Serve until drained or cancelled, then close the sockets."""
        self._stopped = trio.Event()
        try:
            async with trio.open_nursery() as tasks:
                shared = ServerState(self._app, self._limits, tasks)
                await self._listen(shared, sockets)
                shared.pool.retire()
                for connection in self._connections:
                    connection.finish()
        finally:
            self._stopped.set()

    async def drain(self) -> None:
        """Stop accepting. Return when the app has finished and every connection has closed."""
        self._accepting.cancel()
        if self._stopped is not None:
            await self._stopped.wait()

    async def _listen(self, shared: ServerState, sockets: Sequence[socket.socket]) -> None:
        with contextlib.ExitStack() as stack:
            for listener in sockets:
                stack.enter_context(listener).setblocking(False)
            with self._accepting:
                async with trio.open_nursery() as acceptors:
                    for listener in sockets:
                        acceptors.start_soon(self._accept_forever, shared, listener)
            for listener in sockets:  # Closing would reset the clients that are still queued.
                self._accept(shared, listener, BACKLOG)

    async def _accept_forever(self, shared: ServerState, listener: socket.socket) -> None:
        while True:
            await trio.lowlevel.wait_readable(listener)
            if not self._accept(shared, listener, ACCEPTS_PER_TURN):
                await trio.sleep(EXHAUSTED_PAUSE)

    def _accept(self, shared: ServerState, listener: socket.socket, most: int) -> bool:
        """Accept up to `most` clients. Return False if we are out of descriptors or memory."""
        for _ in range(most):
            try:
                sock, address = listener.accept()
            except BlockingIOError:
                break
            except OSError as error:  # Most errors concern only one client.
                if error.errno in EXHAUSTED and not self._evict_unauthenticated():
                    log.warning("cannot accept a client: %s; raise LimitNOFILE", error.strerror)
                    return False
            else:
                self._add(shared, sock, plain_address(address[0]), address[1])
        return True

    def _add(self, shared: ServerState, sock: socket.socket, host: str, port: int) -> None:
        if (
            self.open_connections >= self._limits().total_connections
            and not self._evict_unauthenticated()
        ):
            sock.close()
            self._over_cap(host)
            return
        _tune(sock)
        connection = InboundConnection(shared, self._door, sock, (host, port))
        self._connections.add(connection)
        self._unauthenticated[connection] = None
        shared.tasks.start_soon(self._run_connection, connection)

    def _evict_unauthenticated(self) -> bool:
        """Close the oldest connection that is still in its handshake. Return False if none is.

        Otherwise, peers that never finish a handshake could use up all the connections.
        """
        oldest = next(iter(self._unauthenticated), None)
        if oldest is not None:
            self._remove(oldest)
            self._over_cap(oldest.address)
        return oldest is not None

    def _over_cap(self, address: str) -> None:
        message = "the gateway has all the connections that it can take (limits.total_connections)"
        self._door.turned_away(address, Refused(Reason.TOO_MANY_CONNECTIONS, message), None)

    async def _run_connection(self, connection: InboundConnection) -> None:
        try:
            proxied = any(ip_address(connection.address) in network for network in self.proxies)
            if connection in self._unauthenticated and await connection.handshake(proxied):
                self._unauthenticated.pop(connection, None)
                if connection in self._connections:
                    await connection.serve()
        except Exception:
            if connection in self._connections:  # Else it was evicted, and its socket closed.
                log.exception("the connection from %s failed", connection.address)
        finally:
            self._remove(connection)

    def _remove(self, connection: InboundConnection) -> None:
        if connection in self._connections:
            self._connections.remove(connection)
            self._unauthenticated.pop(connection, None)
            connection.drop()


def _tune(sock: socket.socket) -> None:
    sock.setblocking(False)
    with contextlib.suppress(OSError):  # The client may be gone already.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        # Or a small reply would queue in the kernel behind megabytes of another stream's.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2 * TURN)
