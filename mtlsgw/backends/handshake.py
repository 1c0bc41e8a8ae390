"""The requests that differ by a child's era: the handshake, liveness and subscriptions."""

from contextlib import suppress

import msgspec
import trio

from mtlsgw.backends.rpc import Call, Channel
from mtlsgw.protocol import backend_side
from mtlsgw.protocol.messages import MODERN, Json, Reply, decoded
from mtlsgw.protocol.refusals import METHOD_NOT_FOUND, Reason, Refused

PROBE_PATIENCE = 2  # Some older servers say nothing to a method that they do not know.


class ServerInfo(msgspec.Struct, rename="camel"):
    capabilities: Json = {}
    instructions: str | None = None
    protocol_version: str | None = None
    supported_versions: list[str] = []


async def handshake(channel: Channel, seconds: float, *, probe_first: bool) -> ServerInfo:
    """Find the child's era, and leave it ready for calls."""
    probe = channel.start("server/discover", {}, seconds) if probe_first else None
    if probe:
        with trio.move_on_after(PROBE_PATIENCE):
            greeting, probe = _read(await probe.reply()), None
            if MODERN in greeting.supported_versions:
                return _as_modern(channel, greeting)
    channel.modern = False
    hello = backend_side.initialize_params(channel.offered)
    reply = await channel.start("initialize", hello, seconds).reply()
    if (greeting := _read(reply)).protocol_version in backend_side.CHILD_VERSIONS:
        if probe:
            channel.calls.pop(probe.id, None)
        return await _as_legacy(channel, greeting)
    if reply.error and (probe or not probe_first):  # Modern after all, and slow to start.
        channel.modern = True
        greeting = _read(await (probe or channel.start("server/discover", {}, seconds)).reply())
        if MODERN in greeting.supported_versions:
            return _as_modern(channel, greeting)
    said = reply.error["message"] if reply.error else f"version {greeting.protocol_version}"
    why = f"it speaks no version of MCP that this gateway does ({said[:200]})"
    raise Refused(Reason.BACKEND_UNAVAILABLE, why, detail=why)


def _read(reply: Reply) -> ServerInfo:
    try:
        return msgspec.convert(decoded(reply.result or {}), ServerInfo)
    except (ValueError, RecursionError):
        return ServerInfo()


def _as_modern(channel: Channel, greeting: ServerInfo) -> ServerInfo:
    if wanted := backend_side.list_change_filter(greeting.capabilities):
        channel.listen(wanted)
    return greeting


async def _as_legacy(channel: Channel, greeting: ServerInfo) -> ServerInfo:
    channel.notify("notifications/initialized", {})
    if channel.offered and "logging" in greeting.capabilities:
        # The level is the process's, so take everything and filter for each client.
        with suppress(Refused):
            await channel.start("logging/setLevel", {"level": "debug"}, PROBE_PATIENCE).reply()
    return greeting


def ping(channel: Channel) -> Call:
    return channel.start("server/discover" if channel.modern else "ping", {}, float("inf"))


class Subscriptions:
    """The resources that one child has been asked to watch."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._streams: dict[str, int] = {}

    async def add(self, uri: str, capabilities: Json, seconds: float) -> Reply:
        if not self._channel.modern:
            return await self._channel.start("resources/subscribe", {"uri": uri}, seconds).reply()
        if not backend_side.has_feature(capabilities, "resources", "subscribe"):
            return Reply(error={"code": METHOD_NOT_FOUND, "message": "No subscriptions here."})
        if uri not in self._streams:
            self._streams[uri] = self._channel.listen({"resourceSubscriptions": [uri]})
        return Reply(result={})

    def remove(self, uri: str, seconds: float) -> None:
        if not self._channel.modern:
            with suppress(Refused):
                self._channel.start("resources/unsubscribe", {"uri": uri}, seconds)
        elif uri in self._streams:
            self._channel.notify("notifications/cancelled", {"requestId": self._streams.pop(uri)})
