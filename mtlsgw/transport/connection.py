"""One client connection, from its handshake to its close. It replaces Hypercorn's `TCPServer`.

The steps are: read the PROXY header if one is due; do the TLS handshake; tell the handler; pass
input to the protocol that ALPN chose; close. The handler is how the gateway takes part.
"""

import contextlib
import logging
import math
import socket
import ssl
from time import perf_counter
from typing import Protocol

import trio
from hypercorn.events import Closed, RawData

from mtlsgw.protocol.refusals import Reason, Refused
from mtlsgw.shares import Share
from mtlsgw.transport import proxy
from mtlsgw.transport.asgi import ConnectionState, ServerState
from mtlsgw.transport.http1 import Http1Protocol
from mtlsgw.transport.http2 import Http2Protocol
from mtlsgw.transport.tls import TlsHandshake
from mtlsgw.transport.wire import TURN, Wire

log = logging.getLogger(__name__)

MOST_HELD = 4 * TURN  # With more unsent bytes than this, a connection stops reading.


class Link(Protocol):
    """What the gateway may know of a connection, and do to it."""

    @property
    def address(self) -> str:
        """The client's IP address; behind a listed load balancer, the one that it reports."""

    @property
    def certificate(self) -> bytes | None:
        """The client's leaf certificate in DER, if the handshake asked for one."""

    def finish(self) -> None:
        """Answer the requests that are open or already sent, then close."""

    def charge_to(self, share: Share) -> None:
        """From now on, read and write large amounts only in this share's turns."""

    def cut(self) -> None:
        """Close now, and abandon any open requests."""

    async def flush(self) -> bool:
        """Wait until the kernel has all that was sent. False if the connection broke."""


class ConnectionHandler(Protocol):
    """The gateway's part in each connection. Its methods must not block."""

    def context(self) -> ssl.SSLContext | None:
        """Return the TLS context for a new connection, or None for plain HTTP/1.1.

        It may raise Refused to reject the connection.
        """

    def connected(self, link: Link) -> object:
        """Called after the handshake. The result is each request's `scope["state"]["peer"]`."""

    def disconnected(self, peer: object) -> None:
        """Called once when that connection has ended. Its requests may still be running."""

    def rejected(self, address: str, refusal: Refused, claimed_name: str | None) -> None:
        """Called for a client that was refused before or during the handshake.

        `claimed_name` is from its certificate, and is not verified.
        """


class InboundConnection:
    """An accepted socket. It implements `Link`; the server calls `handshake`, `serve`, `drop`."""

    def __init__(
        self,
        shared: ServerState,
        handler: ConnectionHandler,
        sock: socket.socket,
        client: proxy.HostPort,
    ) -> None:
        self.address, self._port = client
        self.certificate: bytes | None = None
        self._shared, self._handler = shared, handler
        self._wire = Wire(sock, shared.pool, lambda: shared.limits().stalled_client, self._end)
        self._reading = trio.CancelScope()
        self._protocol: Http1Protocol | Http2Protocol | None = None
        self._finishing = False

    def finish(self) -> None:
        if not self._finishing:
            self._finishing = True
            if self._protocol is not None:
                self._shared.pool.start(self._protocol.drain)

    def charge_to(self, share: Share) -> None:
        self._wire.share = share

    def cut(self) -> None:
        self._end()
        with contextlib.suppress(OSError):
            self._wire.socket.shutdown(socket.SHUT_RDWR)

    async def flush(self) -> bool:
        await self._wire.flushed()
        return not self._wire.broken

    def drop(self) -> None:
        """Close the socket and free its buffers."""
        self._wire.close()

    async def handshake(self, proxied: bool) -> bool:
        """Return whether the handshake succeeded. A failure is reported to the handler."""
        handshake = TlsHandshake()
        try:
            with trio.fail_after(self._shared.limits().handshake):
                await self._handshake(handshake, proxied)
        except Refused as refusal:
            self._handler.rejected(self.address, refusal, handshake.claimed_name)
            await self._wire.close_gracefully()
        except (trio.TooSlowError, EOFError, OSError) as error:
            if handshake.begun:
                did = "stalled in" if isinstance(error, trio.TooSlowError) else "left during"
                failure = Refused(Reason.HANDSHAKE_FAILED, f"the client {did} the TLS handshake")
                self._handler.rejected(self.address, failure, handshake.claimed_name)
        else:
            return True
        return False

    async def serve(self) -> None:
        """Serve requests until either side ends the connection."""
        peer = self._handler.connected(self)
        try:
            state = ConnectionState(self._shared, self._wire, self._client(), peer, self._end)
            await self._run_protocol(state)
            await self._wire.close_gracefully()
        finally:
            self._handler.disconnected(peer)

    def _client(self) -> proxy.HostPort:
        return self.address, self._port

    async def _handshake(self, handshake: TlsHandshake, proxied: bool) -> None:
        if proxied:
            self.address, self._port = await proxy.read_header(self._wire) or self._client()
        if (context := self._handler.context()) is not None:
            await handshake.perform(self._wire, context)
            assert self._wire.tls is not None
            self.certificate = self._wire.tls.getpeercert(binary_form=True)
            self._wire.acknowledge()

    async def _run_protocol(self, state: ConnectionState) -> None:
        tls = self._wire.tls
        is_http2 = tls and tls.selected_alpn_protocol() == "h2"
        protocol = self._protocol = Http2Protocol(state) if is_http2 else Http1Protocol(state)
        try:
            await protocol.initiate()
            if self._finishing:
                self._shared.pool.start(protocol.drain)
            with self._reading:
                await self._read(protocol, state)
        except (EOFError, OSError) as error:
            log.debug("the connection from %s ended: %r", self.address, error)
        finally:
            self._protocol = None
            await protocol.handle(Closed())
            state.ended = True
            state.changed.notify()

    async def _read(self, protocol: Http1Protocol | Http2Protocol, state: ConnectionState) -> None:
        """Pass input to the protocol. Start a graceful close once the connection has been idle.

        The idle timer is set again only when it expires, so that a request costs no timer.
        """
        # The first request may have arrived with the last bytes of the handshake.
        await protocol.handle(RawData(self._wire.decrypt(b"")))
        while True:
            now = trio.current_time()
            limit = self._shared.limits().idle_connection
            deadline = (state.last_active if protocol.idle else now) + limit
            if deadline <= now:
                self.finish()
                deadline = math.inf
            with trio.move_on_at(deadline):
                await self._pump(protocol)

    async def _pump(self, protocol: Http1Protocol | Http2Protocol) -> None:
        wire = self._wire
        while True:
            if wire.held > MOST_HELD:
                await wire.flushed()  # Or a client that never reads could grow our output.
            if protocol.full:
                await protocol.state.changed.until(lambda: not protocol.full)
            await protocol.handle(RawData(await wire.receive(self._shared.scratch)))
            if wire.share:
                wire.share.charge(perf_counter() - wire.read_at)  # `handle` never waits.

    def _end(self) -> None:
        self._reading.cancel()
