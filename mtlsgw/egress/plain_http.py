"""Passing one plain HTTP request to a proxy that makes no tunnel to port 80, as most do not.

The request is parsed and written anew for the host that was allowed, so a child can ask the proxy
for no other. Nothing that could quote the proxy's password goes back to the child.
"""

import socket
from contextlib import suppress

import h11
import trio

from mtlsgw.egress.names import Destination
from mtlsgw.settings.hosts import HostRule

# TRACE, and Max-Forwards, would make the proxy answer with the request that it got.
METHODS = (b"GET", b"HEAD", b"POST", b"PUT", b"PATCH", b"DELETE", b"OPTIONS")
DROPPED = (b"host", b"connection", b"upgrade", b"expect", b"max-forwards", b"proxy-authorization")
CLOSE = (b"connection", b"close")
READ_SIZE = 2**16


class _HttpPeer:
    def __init__(self, stream: trio.SocketStream, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self._stream, self.http = stream, h11.Connection(role)

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self._stream.receive_some(READ_SIZE))
        return event

    async def send(self, event: h11.Event) -> None:
        await self._stream.send_all(self.http.send(event) or b"")

    async def send_body_of(self, other: "_HttpPeer") -> None:
        while isinstance(event := await other.receive(), h11.Data):
            await self.send(event)
        await self.send(h11.EndOfMessage())


async def forward_request(connection: socket.socket, destination: Destination) -> bool:
    """Returns whether the child got a whole answer."""
    assert destination.proxy
    with suppress(OSError, h11.ProtocolError, trio.BrokenResourceError):
        async with (
            trio.SocketStream(trio.socket.from_stdlib_socket(connection.dup())) as near,
            await trio.open_tcp_stream(destination.proxy.host, destination.proxy.port) as far,
        ):
            child, proxy = _HttpPeer(near, h11.SERVER), _HttpPeer(far, h11.CLIENT)
            host = str(HostRule(destination.host, 80)).removesuffix(":80")
            return await _exchange(child, proxy, host.encode(), destination.proxy.login.encode())
    return False


async def _exchange(child: _HttpPeer, proxy: _HttpPeer, host: bytes, login: bytes) -> bool:
    request = await child.receive()
    if not isinstance(request, h11.Request) or request.method not in METHODS:
        return False
    if not request.target.startswith(b"/"):
        return False
    dropped: tuple[bytes, ...] = DROPPED
    if b"transfer-encoding" in dict(request.headers):  # With both, a body could pass for a request.
        dropped += (b"content-length",)
    headers = [
        (b"host", host),
        *(each for each in request.headers if each[0] not in dropped),
        CLOSE,
    ]
    headers += [(b"proxy-authorization", login)] if login else []
    target = b"http://" + host + request.target
    await proxy.send(h11.Request(method=request.method, target=target, headers=headers))
    if child.http.they_are_waiting_for_100_continue:
        await child.send(h11.InformationalResponse(status_code=100, headers=[]))
    await proxy.send_body_of(child)
    while isinstance(response := await proxy.receive(), h11.InformationalResponse):
        pass
    if not isinstance(response, h11.Response):
        return False
    if login and response.status_code >= 400:  # A proxy's error page may quote the request.
        empty = [(b"content-length", b"0"), CLOSE]
        await child.send(h11.Response(status_code=response.status_code, headers=empty))
        return True
    headers = [*(each for each in response.headers if each[0] != b"connection"), CLOSE]
    await child.send(h11.Response(status_code=response.status_code, headers=headers))
    await child.send_body_of(proxy)
    return True
