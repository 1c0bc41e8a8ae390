"""The gateway's own requests that differ by protocol version: handshake, ping, subscriptions."""

from contextlib import suppress

import msgspec
import trio

from mtlsgw.backends.rpc import Call, RpcClient
from mtlsgw.protocol import backend_side
from mtlsgw.protocol.messages import MODERN, Json, Reply, decoded
from mtlsgw.protocol.refusals import METHOD_NOT_FOUND, Reason, Refused

PROBE_SECONDS = 2  # Some legacy servers say nothing to a method that they do not know.


class ServerInfo(msgspec.Struct, rename="camel"):
    """What a backend says of itself in the handshake."""

    capabilities: Json = {}
    instructions: str | None = None
    protocol_version: str | None = None
    supported_versions: list[str] = []


async def handshake(rpc: RpcClient, seconds: float, *, probe_first: bool) -> ServerInfo:
    """Find out whether the backend is modern or legacy, and leave it ready for calls.

    A modern server answers `server/discover`, and a legacy one `initialize`. A legacy server may
    fail or ignore the first, and a modern one may be slow to start, so each can follow the other.
    """
    probe = rpc.request("server/discover", {}, seconds) if probe_first else None
    if probe:
        with trio.move_on_after(PROBE_SECONDS):
            info, probe = _read(await probe.reply()), None
            if MODERN in info.supported_versions:
                return _as_modern(rpc, info)
    rpc.modern = False
    params = backend_side.initialize_params(rpc.offered)
    reply = await rpc.request("initialize", params, seconds).reply()
    if (info := _read(reply)).protocol_version in backend_side.BACKEND_VERSIONS:
        if probe:
            rpc.calls.pop(probe.id, None)
        return await _as_legacy(rpc, info)
    if reply.error and (probe or not probe_first):  # Modern after all, and slow to start.
        rpc.modern = True
        info = _read(await (probe or rpc.request("server/discover", {}, seconds)).reply())
        if MODERN in info.supported_versions:
            return _as_modern(rpc, info)
    said = reply.error["message"] if reply.error else f"version {info.protocol_version}"
    why = f"it speaks no version of MCP that this gateway does ({said[:200]})"
    raise Refused(Reason.BACKEND_UNAVAILABLE, why, detail=why)


def _read(reply: Reply) -> ServerInfo:
    try:
        return msgspec.convert(decoded(reply.result or {}), ServerInfo)
    except (ValueError, RecursionError):
        return ServerInfo()


def _as_modern(rpc: RpcClient, info: ServerInfo) -> ServerInfo:
    if wanted := backend_side.list_change_filter(info.capabilities):
        rpc.listen(wanted)
    return info


async def _as_legacy(rpc: RpcClient, info: ServerInfo) -> ServerInfo:
    rpc.notify("notifications/initialized", {})
    if rpc.offered and "logging" in info.capabilities:
        # The level holds for the whole session, so take everything and filter for each client.
        with suppress(Refused):
            await rpc.request("logging/setLevel", {"level": "debug"}, PROBE_SECONDS).reply()
    return info


def ping(rpc: RpcClient) -> Call:
    return rpc.request("server/discover" if rpc.modern else "ping", {}, float("inf"))


class ResourceWatcher:
    """The resources that one session has been asked to watch."""

    def __init__(self, rpc: RpcClient) -> None:
        self._rpc = rpc
        self._streams: dict[str, int] = {}

    async def add(self, uri: str, capabilities: Json, seconds: float) -> Reply:
        if not self._rpc.modern:
            return await self._rpc.request("resources/subscribe", {"uri": uri}, seconds).reply()
        if not backend_side.has_feature(capabilities, "resources", "subscribe"):
            return Reply(error={"code": METHOD_NOT_FOUND, "message": "No subscriptions here."})
        if uri not in self._streams:
            self._streams[uri] = self._rpc.listen({"resourceSubscriptions": [uri]})
        return Reply(result={})

    def remove(self, uri: str, seconds: float) -> None:
        if not self._rpc.modern:
            with suppress(Refused):
                self._rpc.request("resources/unsubscribe", {"uri": uri}, seconds)
        elif uri in self._streams:
            self._rpc.notify("notifications/cancelled", {"requestId": self._streams.pop(uri)})
