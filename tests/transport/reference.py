"""The reference server: Hypercorn's and h2's own classes, unchanged, behind `Server`'s interface.

It adds only what our apps need in their scope: the peer, and a hang-up that never happens.
"""

import logging
import math

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from mtlsgw.transport.asgi import Hangup


class ReferenceLink:
    def __init__(self, stream):
        self.address = stream.transport_stream.socket.getpeername()[0]
        self.certificate = stream.getpeercert(binary_form=True)

    def charge_to(self, share): ...

    async def flush(self):
        return True


class ReferenceServer:
    """`crashes` holds the exceptions that would have ended Hypercorn's process."""

    def __init__(self, app, handler, limits, *, proxies=()):
        self._app, self._handler = app, handler
        self._accepting = trio.CancelScope()
        self._config = Config()
        self._config.errorlog = logging.getLogger(__name__)
        self._config.keep_alive_timeout = math.inf
        self.crashes = []

    async def serve(self, sockets):
        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(s)) for s in sockets]
        if listeners:
            with self._accepting:
                await trio.serve_listeners(self._run_connection, listeners)

    async def drain(self):
        self._accepting.cancel()

    async def _run_app(self, scope, receive, send):
        await self._app({**scope, "hangup": Hangup()}, receive, send)

    async def _run_connection(self, tcp):
        stream = trio.SSLStream(tcp, self._handler.context(), server_side=True)
        await stream.do_handshake()
        peer = self._handler.connected(ReferenceLink(stream))
        app, context = ASGIWrapper(self._run_app), WorkerContext(max_requests=None)
        try:
            await TCPServer(app, self._config, context, {"peer": peer}, stream).run()
        except Exception as error:
            self.crashes.append(error)
        finally:
            self._handler.disconnected(peer)
