"""Opens listening sockets, accepts connections, limits their number, and drains them.

Under socket activation the listening sockets come from systemd. Otherwise we bind our own.
"""

import contextlib
import errno
import functools
import logging
import os
import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_address

import trio

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.settings.model import Limits
from mtlsgw.settings.units import Address
from mtlsgw.transport.asgi import AsgiApp, Hangup, ServerState
from mtlsgw.transport.connection import ConnectionHandler, InboundConnection, Link
from mtlsgw.transport.proxy import plain_address
from mtlsgw.transport.wire import TURN
from pki.errors import UserError

__all__ = ["ConnectionHandler", "Hangup", "Link", "Server", "open_listeners"]

log = logging.getLogger(__name__)

EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
EXHAUSTED_PAUSE = 0.5  # Seconds. No event tells us that a descriptor has become free.
ACCEPTS_PER_TURN = 8  # Handshakes are costly, so many at once must not delay calls.

FIRST_PASSED_FD = 3
SOCKET_NAMES = ("mcp", "monitor", "oauth")
BACKLOG = 4096
ADVICE = {
    errno.EADDRINUSE: "stop what listens there, or choose another port",
    errno.EACCES: "choose a port above 1023, or let systemd open the socket",
}


class Server:
    """Serves one ASGI app on a set of listening sockets.

    `limits` is called at each use, so a reload takes effect at once. A client whose address is
    in `proxies` must begin with a PROXY header. A fault in one connection affects no other.
    """

    def __init__(
        self,
        app: AsgiApp,
        handler: ConnectionHandler,
        limits: Callable[[], Limits],
        *,
        proxies: Sequence[IPv4Network | IPv6Network] = (),
    ) -> None:
        self._app, self._handler, self._limits = app, handler, limits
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
        is_full = self.open_connections >= self._limits().total_connections
        if is_full and not self._evict_unauthenticated():
            sock.close()
            self._over_cap(host)
            return
        _tune(sock)
        connection = InboundConnection(shared, self._handler, sock, (host, port))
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
        self._handler.rejected(address, Refused(Reason.TOO_MANY_CONNECTIONS, message), None)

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


def open_listeners(address: Address, name: str) -> list[socket.socket]:
    """Return the sockets that systemd passed under `name`, or else bind `address`.

    `name` is systemd's FileDescriptorName. The caller must close the sockets.
    """
    if passed := _passed_by_systemd().get(name):
        return [_adopt(fd, name) for fd in passed]
    try:
        return _bind(address)
    except socket.gaierror as error:
        raise UserError(f"cannot listen on {address}: {error.strerror}; check the host") from None
    except OSError as error:
        code = error.errno or 0
        advice = ADVICE.get(code, "choose an address of this machine")
        raise UserError(f"cannot listen on {address}: {os.strerror(code)}; {advice}") from None


@functools.cache
def _passed_by_systemd() -> dict[str, list[int]]:
    """The passed descriptors by name; see sd_listen_fds(3). An unknown name counts as "mcp"."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return {}
    names = dict(enumerate(os.environ.get("LISTEN_FDNAMES", "").split(":"), FIRST_PASSED_FD))
    passed: dict[str, list[int]] = {}
    for fd in range(FIRST_PASSED_FD, FIRST_PASSED_FD + int(os.environ.get("LISTEN_FDS", 0))):
        os.set_inheritable(fd, False)  # Or a backend could accept our clients.
        passed.setdefault(names[fd] if names.get(fd) in SOCKET_NAMES else "mcp", []).append(fd)
    return passed


def _adopt(fd: int, name: str) -> socket.socket:
    listener = socket.socket(fileno=os.dup(fd))
    if listener.type == socket.SOCK_STREAM and listener.family in (socket.AF_INET, socket.AF_INET6):
        return listener
    listener.close()
    raise UserError(f"systemd's {name} socket is not TCP; use ListenStream= with a port")


def _bind(address: Address) -> list[socket.socket]:
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    places = list(dict.fromkeys((family, place[0]) for family, _, _, _, place in found))
    listeners: list[socket.socket] = []
    port = address.port
    for family, host in places:
        try:
            listener = socket.create_server(
                (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=_is_dual(host)
            )
        except OSError as error:
            # `localhost` names ::1 even on a machine without IPv6.
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                continue
            for listener in listeners:
                listener.close()
            raise
        listeners.append(listener)
        port = listener.getsockname()[1]  # Port 0 means the same free port at each address.
    if not listeners:
        raise OSError(errno.EADDRNOTAVAIL, "")
    return listeners


def _is_dual(host: str | int) -> bool:
    return host == "::" and socket.has_dualstack_ipv6()
